"""Inference tasks: ranking, suffix prediction, online tracking, anomaly detection and evaluation."""
