"""Fitting models. Only the networks need the `train` extra."""
