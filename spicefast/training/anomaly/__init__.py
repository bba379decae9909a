"""Fit the anomaly detector."""
