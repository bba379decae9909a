"""Train `neighbours`: build its co-occurrence tables, learn its embeddings, and fit its scorer."""
