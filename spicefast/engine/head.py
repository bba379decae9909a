"""The small graph that reduces probabilities on their device, so that only the result is copied back."""

from typing import NamedTuple

import numpy as np

from spicefast.engine.builder import Builder
from spicefast.engine.tensor import as_int64, where
from spicefast.engine.top_k import select_top_k

_EXCLUDED = -1.0


class HeadSpec(NamedTuple):
    """The inputs are `probabilities` and `row_count`. Each output has the first `row_count` rows."""

    k: int = 0
    """If positive, the outputs `ids` and `probs` have the top k. An excluded output has probability -1."""
    is_filtered: bool = False
    """Adds the inputs `is_allowed`, by output, and `excluded`, flat indices into `probabilities`."""
    has_targets: bool = False
    """Adds the input `targets` and the output `likelihoods`."""

    @property
    def returns_rows(self) -> bool:
        """With nothing else requested, the output `rows` has the probabilities themselves."""
        return not (self.k or self.has_targets)


def build_head(output_count: int, spec: HeadSpec) -> bytes:
    graph = Builder()
    rows = graph.add_input("probabilities", "float32", "batch", output_count)
    rows = graph.add_node("Slice", rows, as_int64(0), graph.add_input("row_count", "int64", 1))
    results = {"rows": (rows, output_count)} if spec.returns_rows else {}
    if spec.has_targets:
        results["likelihoods"] = rows.take_along_rows(graph.add_input("targets", "int32", "row_count", 1)), 1
    if spec.is_filtered:
        rows = where(graph.add_input("is_allowed", bool, output_count), rows, _EXCLUDED)
        excluded = graph.add_input("excluded", "int32", 1, "excluded_count")
        fill = graph.add_node(
            "Expand", np.array(_EXCLUDED, np.float32), excluded.apply("Shape", dtype="int64")
        )
        rows = rows.reshape(1, -1).put_along_rows(excluded, fill).reshape(-1, output_count)
    if spec.k:
        probs, ids = select_top_k(rows, output_count, spec.k)
        results |= {"ids": (ids.astype("int32"), spec.k), "probs": (probs, spec.k)}
    for name, (value, width) in results.items():
        graph.add_output(value, name, "row_count", width)
    return graph.serialize()
