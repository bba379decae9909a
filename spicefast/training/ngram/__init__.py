"""Count n-grams, and train `kn`, `3gram` and `wngm`."""
