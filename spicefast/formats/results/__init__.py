"""The output formats for results, which `score` also reads back."""
