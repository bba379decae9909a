"""The ways to split a corpus into training data and held-out data."""
