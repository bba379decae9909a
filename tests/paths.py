"""The directories that tests read from."""

from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).parent.parent
CASES_DIRECTORY = PROJECT_DIRECTORY / "tests/cases"
MODELS_DIRECTORY = PROJECT_DIRECTORY / "tests/models"
