"""Train hidden Markov models and probabilistic automata by EM."""
