"""`auto` and `compact`: train candidates of several model families, and mix the best."""
