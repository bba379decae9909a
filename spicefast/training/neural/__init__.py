"""Train networks with PyTorch."""

from spicefast.training.neural.openmp import import_torch

# This runs before any module of the package imports torch.
import_torch()
