"""Sequences as arrays, with users' labels and ids."""
