"""End-to-end workflows built on the API: the SPiCe benchmark, the demo and the guides' samples."""
