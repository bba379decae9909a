"""Anomaly detection: flag the sequences that are unlike the training data."""
