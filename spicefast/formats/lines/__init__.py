"""Formats with one sequence per line or per multi-line record. They are read in blocks."""
