"""Learning from the times and attributes of events."""
