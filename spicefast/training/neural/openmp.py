"""Import PyTorch with a short OpenMP spin-wait.

By default an idle GNU OpenMP thread spins 300,000 times before it sleeps, which makes training many times
slower when another program occupies a core. The setting changes no result. The runtime reads it once, when it
loads, so it has no effect if the host program has already imported PyTorch.
"""

import os
from importlib import import_module

# Tens of microseconds: enough to span the gap between consecutive operations, and far below a time slice.
_SPIN_COUNT = 1000


def import_torch() -> None:
    """Set GOMP_SPINCOUNT during the import only, unless the user has set it or OMP_WAIT_POLICY."""
    if "GOMP_SPINCOUNT" in os.environ or "OMP_WAIT_POLICY" in os.environ:
        import_module("torch")
        return
    os.environ["GOMP_SPINCOUNT"] = str(_SPIN_COUNT)
    try:
        import_module("torch")
    finally:
        os.environ.pop("GOMP_SPINCOUNT", None)
