"""Check and time ranking and training on a GPU: `python -m benchmarks.gpu`."""
