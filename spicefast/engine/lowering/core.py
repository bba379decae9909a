"""The part of a graph that both the exported file and the CUDA engine run: from prefixes to probabilities."""

from typing import NamedTuple

import numpy as np
import onnx

from spicefast.data.vocabulary import Vocabulary
from spicefast.data.windows import get_narrowest_dtype
from spicefast.engine.base import Engine
from spicefast.engine.builder import Builder, describe_tensor
from spicefast.engine.lowering.automaton import lower_automaton, lower_hmm
from spicefast.engine.lowering.events import lower_event_network
from spicefast.engine.lowering.mixture import lower_mixture
from spicefast.engine.lowering.neighbours import lower_neighbours
from spicefast.engine.lowering.networks import lower_network
from spicefast.engine.lowering.ngram import lower_approximate_match, lower_ngram
from spicefast.engine.lowering.prefixes import Prefixes, Requirements
from spicefast.engine.lowering.retrieval import lower_retrieval
from spicefast.engine.tensor import Tensor
from spicefast.errors import UsageError
from spicefast.predictors.approximate_match import ApproximateMatchNGram
from spicefast.predictors.automaton import Automaton, HiddenMarkov
from spicefast.predictors.base import Predictor
from spicefast.predictors.events import EventModelWrapper, EventNetwork
from spicefast.predictors.mixture import Mixture
from spicefast.predictors.neighbours import Neighbours
from spicefast.predictors.ngram import NGramModel
from spicefast.predictors.retrieval import Retrieval

# The names of the core's inputs, which `Prefixes` describes, and of its output.
SYMBOLS = "core.symbols"
ENDS = "core.ends"
LENGTHS = "core.lengths"
MAX_LENGTH = "core.max_length"
COLUMNS = "core.columns"
PROBABILITIES = "core.probabilities"


class CoreGraph(NamedTuple):
    model: onnx.ModelProto
    requirements: Requirements


def build_core(predictor: Predictor, dtype: str = "float32") -> CoreGraph:
    """Lower `predictor`. `dtype` is the data type of the matrix products in its window networks."""
    graph = Builder()
    prefixes = reference_inputs(graph, predictor.vocabulary)
    graph.add_alias(lower_predictor(predictor, prefixes, dtype), PROBABILITIES)
    return declare_core(graph.model, predictor.vocabulary, prefixes.requirements)


def reference_inputs(graph: Builder, vocabulary: Vocabulary) -> Prefixes:
    """Return the core's inputs, which `declare_core` declares or earlier nodes compute."""
    return Prefixes(
        vocabulary,
        symbols=Tensor(graph, SYMBOLS, np.dtype(get_narrowest_dtype(vocabulary.input_size))),
        ends=Tensor(graph, ENDS, np.dtype(np.int32)),
        lengths=Tensor(graph, LENGTHS, np.dtype(np.int32)),
        max_length=Tensor(graph, MAX_LENGTH, np.dtype(np.int64)),
        columns=Tensor(graph, COLUMNS, np.dtype(np.float64)),
    )


def declare_core(model: onnx.ModelProto, vocabulary: Vocabulary, requirements: Requirements) -> CoreGraph:
    """Replace the inputs and outputs of `model`, whose nodes are exactly those of a core."""
    inputs = [
        describe_tensor(SYMBOLS, get_narrowest_dtype(vocabulary.input_size), ["events"]),
        describe_tensor(ENDS, np.int32, ["batch", 1]),
        describe_tensor(LENGTHS, np.int32, ["batch", 1]),
    ]
    if requirements.reads_whole_prefix:
        inputs.append(describe_tensor(MAX_LENGTH, np.int64, []))
    if requirements.column_count:
        inputs.append(describe_tensor(COLUMNS, np.float64, ["events", "columns"]))
    del model.graph.input[:]
    del model.graph.output[:]
    model.graph.input.extend(inputs)
    model.graph.output.append(describe_tensor(PROBABILITIES, np.float32, ["batch", vocabulary.output_size]))
    return CoreGraph(model, requirements)


def lower_predictor(predictor: Predictor, prefixes: Prefixes, dtype: str) -> Tensor:
    """Return float32 (batch, outputs): the distribution of the next symbol after each prefix."""
    match predictor:
        case EventModelWrapper():
            return lower_predictor(predictor.inner, prefixes, dtype)
        case Mixture():
            expert_rows = [lower_predictor(expert, prefixes, dtype) for expert in predictor.experts]
            return lower_mixture(predictor, prefixes, expert_rows)
        case NGramModel():
            return lower_ngram(predictor, prefixes)
        case ApproximateMatchNGram():
            return lower_approximate_match(predictor, prefixes)
        case HiddenMarkov():
            return lower_hmm(predictor, prefixes)
        case Automaton():
            return lower_automaton(predictor, prefixes)
        case Retrieval():
            return lower_retrieval(predictor, prefixes)
        case Neighbours():
            return lower_neighbours(predictor, prefixes)
        case EventNetwork():
            return lower_event_network(predictor, prefixes)
        case Engine():
            return lower_network(predictor.network, prefixes, dtype)
    raise UsageError(
        f"A model of type {type(predictor).__name__} cannot be converted to ONNX, "
        "because `lower_predictor` has no case for it. Give one of spicefast's own methods."
    )
