"""The saved models that the engine's tests lower to graphs."""

from spicefast.store.manifest import FORMAT_VERSION
from tests.paths import MODELS_DIRECTORY

SAVED_MODELS = sorted(MODELS_DIRECTORY.glob(f"v{FORMAT_VERSION}/*.model"))
