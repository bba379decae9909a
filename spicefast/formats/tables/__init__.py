"""Formats with columns: event logs, and tables with a sequence in each row."""
