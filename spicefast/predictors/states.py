"""A batch of model states, one for each prefix."""

from collections.abc import Iterator, Sequence

import numpy as np

from spicefast_kernels import Array


class States:
    """Named arrays with a row for each prefix. Their contents are private to the predictor.

    A predictor that is built on others keeps their states as its `children`.
    """

    __slots__ = ("arrays", "children")

    def __init__(self, *children: "States", **arrays: Array) -> None:
        self.children = children
        self.arrays = arrays

    @classmethod
    def concatenate(cls, parts: Sequence["States"]) -> "States":
        children = map(cls.concatenate, zip(*(part.children for part in parts), strict=True))
        return cls(*children, **{name: np.concatenate([x[name] for x in parts]) for name in parts[0].arrays})

    def __getitem__(self, name: str) -> Array:
        return self.arrays[name]

    def __len__(self) -> int:
        for array in self.arrays.values():
            return len(array)
        return len(self.inner)

    @property
    def inner(self) -> "States":
        """The only child, which a wrapper keeps for the predictor inside it."""
        (child,) = self.children
        return child

    @property
    def row_bytes(self) -> int:
        return sum(array.itemsize * int(np.prod(array.shape[1:])) for array in self._iter_arrays())

    def take(self, rows: Array | slice) -> "States":
        """Return the states at the indices `rows`, which may repeat. A slice returns a view."""
        result = States(*[child.take(rows) for child in self.children]) if self.children else States()
        for name, array in self.arrays.items():
            result.arrays[name] = array[rows] if isinstance(rows, slice) else array.take(rows, axis=0)
        return result

    def put(self, rows: Array | slice, states: "States") -> None:
        for name, array in self.arrays.items():
            array[rows] = states.arrays[name]
        if self.children:
            for child, values in zip(self.children, states.children, strict=True):
                child.put(rows, values)

    def deduplicate(self) -> tuple["States", Array]:
        """Return the unique states, and the index among them of each row."""
        arrays = list(self._iter_arrays())
        if len(self) < 2 or any(array.dtype == object for array in arrays):
            return self, np.arange(len(self))
        byte_rows = [np.ascontiguousarray(array).reshape(len(self), -1).view(np.uint8) for array in arrays]
        keys = np.hstack(byte_rows).view(f"V{self.row_bytes}")[:, 0]
        _, first_indices, inverse_indices = np.unique(keys, return_index=True, return_inverse=True)
        return self.take(first_indices), inverse_indices

    def _iter_arrays(self) -> Iterator[Array]:
        yield from self.arrays.values()
        for child in self.children:
            yield from child._iter_arrays()
