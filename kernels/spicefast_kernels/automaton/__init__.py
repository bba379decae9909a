"""The forward pass of hidden Markov models and weighted automata."""
