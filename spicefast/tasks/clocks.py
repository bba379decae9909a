"""Check that the input's timestamps have the same clock type as the training data's."""

from spicefast.data.columns import CLOCK_NAMES, Clock
from spicefast.errors import DataError
from spicefast.predictors.base import Predictor

_MISMATCH_HINTS: dict[tuple[Clock, Clock | None], str] = {
    ("local", "utc"): "Add each time's UTC offset, as in 2024-07-01T10:00:00+09:00 or 2024-07-01T01:00:00Z",
    ("utc", "local"): "Give the training data's local time with no offset, as in 2024-07-01T10:00:00",
}


def check_clock(predictor: Predictor, clock: Clock | None) -> None:
    """Raise DataError unless `clock` is None or is that of the predictor's time model, if it has one.

    A naive timestamp is never converted: it may be in any time zone, even if the training data was in UTC.
    """
    model = predictor.time_model
    if model and clock and model.schema.clock and clock != model.schema.clock:
        hint = _MISMATCH_HINTS.get((clock, model.schema.clock), "Give times of that kind")
        raise DataError(
            f"These times are {CLOCK_NAMES[clock]}, and the model learned from "
            f"{CLOCK_NAMES[model.schema.clock]}. {hint}, or leave the times out (--time none)."
        )
