"""From a cell's text to its value, in the same way for files, data frames, pipes and calls."""
