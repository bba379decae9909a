"""Learn from sequences of symbols and rank what comes next."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spicefast.errors import DataError, SpicefastError, UnavailableError, UsageError
from spicefast.version import __version__ as __version__

if TYPE_CHECKING:
    from spicefast.api import (
        back_test,
        convert,
        cross_validate,
        hankel,
        info,
        load,
        read,
        score,
        train,
    )
    from spicefast.benchmark.demo import run_demo
    from spicefast.benchmark.run import run_benchmark
    from spicefast.benchmark.samples import sample
    from spicefast.data.corpus import Corpus
    from spicefast.data.dataset import Dataset
    from spicefast.data.vocabulary import Vocabulary
    from spicefast.model import Model
    from spicefast.predictors.base import Predictor
    from spicefast.tasks.anomaly.surprise import Surprises
    from spicefast.tasks.rank import Rankings
    from spicefast.tasks.results import Results
    from spicefast.tasks.watch import Tracker
    from spicefast.tasks.windows import build_windows, save_windows

__all__ = [
    "Corpus",
    "DataError",
    "Dataset",
    "Model",
    "Predictor",
    "Rankings",
    "Results",
    "SpicefastError",
    "Surprises",
    "Tracker",
    "UnavailableError",
    "UsageError",
    "Vocabulary",
    "back_test",
    "build_windows",
    "convert",
    "cross_validate",
    "hankel",
    "info",
    "load",
    "read",
    "run_benchmark",
    "run_demo",
    "sample",
    "save_windows",
    "score",
    "train",
]

# The module of each export, imported lazily to keep `import spicefast` fast. The default is `api`.
_EXPORT_MODULES = {
    "Corpus": "data.corpus",
    "Dataset": "data.dataset",
    "Model": "model",
    "Predictor": "predictors.base",
    "Rankings": "tasks.rank",
    "Results": "tasks.results",
    "Surprises": "tasks.anomaly.surprise",
    "Tracker": "tasks.watch",
    "Vocabulary": "data.vocabulary",
    "build_windows": "tasks.windows",
    "save_windows": "tasks.windows",
    "run_benchmark": "benchmark.run",
    "run_demo": "benchmark.demo",
    "sample": "benchmark.samples",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'spicefast' has no attribute {name!r}")
        value = globals()[name] = getattr(
            import_module(f"spicefast.{_EXPORT_MODULES.get(name, 'api')}"), name
        )
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
