"""Count n-grams, smooth them and query them."""
