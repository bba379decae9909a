"""Train weighted automata from Hankel matrices."""
