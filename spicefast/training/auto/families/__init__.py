"""The model families of `auto` and `compact`. `registry.AUTO_FAMILIES` lists them in training order."""
