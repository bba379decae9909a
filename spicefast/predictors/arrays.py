"""The base class of the models that are stored as named arrays."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from spicefast.data.corpus import as_readonly
from spicefast.data.vocabulary import Vocabulary
from spicefast.predictors.base import Predictor, StatefulPredictor
from spicefast_kernels import Array


class ArrayModel(StatefulPredictor):
    """A Predictor made of named arrays."""

    KIND: ClassVar[str]
    ARRAYS: ClassVar[Mapping[str, str]]
    """The dtype of each array. Integers are saved in the narrowest dtype that holds them."""
    OFFSET_ARRAYS: ClassVar[tuple[str, ...]] = ()
    """The names of the offset arrays. They are delta-encoded on disk, which needs far fewer bits."""

    def __init__(
        self,
        method: str,
        vocabulary: Vocabulary,
        arrays: Mapping[str, Array],
        settings: Mapping[str, Any],
        members: Sequence[Predictor] = (),
    ) -> None:
        self.members = tuple(members)
        self.method = method
        self.vocabulary = vocabulary
        self.settings = dict(settings)
        self.arrays = {
            name: as_readonly(np.asarray(arrays[name], dtype)) for name, dtype in self.ARRAYS.items()
        }

    @abstractmethod
    def validate(self) -> Self:
        """Validate everything that the kernels assume, with the checks in `spicefast.validation`."""

    def describe(self) -> dict[str, Any]:
        return {"method": self.method, **self.settings}
