"""Check whether the packages of the `train` extra are installed."""

import logging
from importlib.util import find_spec

from spicefast.errors import UnavailableError

_log = logging.getLogger(__name__)


def find_missing_packages() -> list[str]:
    return [name for name in ("torch", "tqdm") if find_spec(name) is None]


def require_train_extra(feature: str) -> None:
    if missing := find_missing_packages():
        raise UnavailableError(
            f"{feature} needs the `train` extra, and {missing[0]} is not installed. "
            "Run `pip install '.[train]'` in spicefast's folder."
        )


def uses_cbow(vectors: str | None) -> bool:
    """Whether a window network starts from CBOW's vectors. gensim does not build on every Python."""
    if vectors == "learned" or find_spec("gensim") is not None:
        return vectors != "learned"
    if vectors is not None:
        raise UnavailableError(
            "CBOW needs gensim, which is not installed. Install it, or use learned vectors."
        )
    _log.warning("gensim is not installed, so the network learns its own vectors in place of CBOW's.")
    return False
