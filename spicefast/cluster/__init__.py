"""Send work to the workers of a Dask scheduler. It needs the `cluster` extra."""
