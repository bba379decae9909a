"""The exported graph: a core, with inputs and outputs that suit a client in any language."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spicefast.engine.builder import Builder
from spicefast.engine.lowering import core
from spicefast.engine.lowering.attributes import encode_texts
from spicefast.engine.lowering.events import lower_outcomes, lower_times
from spicefast.engine.lowering.prefixes import Prefixes, Requirements
from spicefast.engine.tensor import Tensor, as_int64, concatenate, where
from spicefast.engine.top_k import select_top_k
from spicefast.predictors.base import Predictor
from spicefast.predictors.events import QUANTILE_LEVELS, EventModel, list_event_models

_log = logging.getLogger(__name__)


class PortableGraph(NamedTuple):
    builder: Builder
    core_nodes: range
    """The nodes of the core, which spicefast extracts when it loads the file."""
    requirements: Requirements


def build_portable(predictor: Predictor, attributes: Sequence[str], top: int) -> PortableGraph:
    """`attributes` are the names of the columns that `predictor` was trained with."""
    graph = Builder()
    vocabulary = predictor.vocabulary
    prefixes = core.reference_inputs(graph, vocabulary)
    batch_size = _add_inputs(prefixes, list_event_models(predictor), attributes)

    first_core_node = graph.node_count
    rows = graph.add_alias(core.lower_predictor(predictor, prefixes, "float32"), core.PROBABILITIES)
    core_nodes = range(first_core_node, graph.node_count)
    requirements = replace(prefixes.requirements)

    def add_output(value: Tensor, name: str, width: int) -> None:
        graph.add_output(graph.add_node("Slice", value, as_int64(0), batch_size), name, "batch", width)

    add_output(rows, "probabilities", vocabulary.output_size)
    k = min(top, vocabulary.output_size)
    top_probs, top_ids = select_top_k(rows, vocabulary.output_size, k)
    add_output(top_ids, "top_ids", k)
    add_output(top_probs, "top_probabilities", k)
    if time_model := predictor.time_model:
        for name, quantiles in zip(("wait", "remaining"), lower_times(time_model, prefixes), strict=True):
            add_output(quantiles, name, len(QUANTILE_LEVELS))
    if outcome_model := predictor.outcome_model:
        for name, (probs, width) in lower_outcomes(outcome_model, prefixes).items():
            add_output(probs, name, width)
    return PortableGraph(graph, core_nodes, requirements)


def _add_inputs(prefixes: Prefixes, event_models: Sequence[EventModel], attributes: Sequence[str]) -> Tensor:
    """Add the padded inputs, and compute the core's flat ones from them. Return the batch size, (1,)."""
    graph = prefixes.graph
    vocabulary = prefixes.vocabulary
    symbols = graph.add_input("symbols", "int64", "batch", "length")
    lengths = graph.add_input("lengths", "int64", "batch")
    shape = symbols.apply("Shape")
    row_length = shape.take(1)
    lengths = lengths.clip(0, row_length)
    ends = graph.add_node("Range", np.array(0), shape.take(0), np.array(1)) * row_length + lengths
    # Some operators abort on an empty batch, so it is padded with one empty prefix.
    batch_size = shape.slice(0, 1)
    padding = (1 - batch_size).clip(low=0) * as_int64(0, 1)
    for name, values in (core.ENDS, ends), (core.LENGTHS, lengths):
        graph.add_alias(graph.add_node("Pad", values, padding).astype("int32").unsqueeze(), name)
    graph.add_alias(_flatten(lengths).max(keepdims=False), core.MAX_LENGTH)

    is_known = (symbols >= 0) & (symbols < len(vocabulary))
    symbols = _flatten(where(is_known, symbols, vocabulary.unk_id))
    graph.add_alias(symbols.astype(prefixes.symbols.dtype), core.SYMBOLS)
    if event_models:
        if any(model.time_model or model.reads_times for model in event_models):
            columns = [_flatten(graph.add_input("times", "float64", "batch", "length"))]
        else:
            columns = [symbols.astype("float64") * np.nan]
        columns += [_add_attribute(graph, name, index, event_models) for index, name in enumerate(attributes)]
        graph.add_alias(concatenate([column.unsqueeze() for column in columns]), core.COLUMNS)
    return batch_size


def _flatten(values: Tensor) -> Tensor:
    """Return `values` in one dimension, and one more element, so that the result is never empty."""
    return values.graph.add_node("Pad", values.reshape(-1), as_int64(0, 1))


def _add_attribute(graph: Builder, name: str, index: int, event_models: Sequence[EventModel]) -> Tensor:
    """Add an attribute's input, which takes strings if the model knows texts for it, and else numbers."""
    input_name = f"attribute.{name}"
    texts = {text for model in event_models for text in model.get_texts(index)}
    if texts:
        strings = graph.add_input(input_name, object, "batch", "length")
        return _flatten(encode_texts(strings, texts))
    if any(model.has_text_keys(index) for model in event_models):
        _log.warning(
            "This model holds the texts of %r only as hashes, so the input %r takes numbers. "
            "Train it again for an input that takes the texts.",
            name,
            input_name,
        )
    return _flatten(graph.add_input(input_name, "float64", "batch", "length"))
