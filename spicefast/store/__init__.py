"""Atomic file output, and the model file formats."""
