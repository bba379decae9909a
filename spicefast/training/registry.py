"""The training methods. Each is one class that defines `train`'s options, their validation and their help."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from spicefast.options import MAX_CONTEXT_LENGTH, OptionSpec
from spicefast.training.options import Method, declare_option

Optimizer = Literal["adamw", "muon", "sgd", "rmsprop"]
Variant = Literal["classic", "prefix", "suffix", "factor"]

MAX_STATES = 8192
_MAX_LAYER_WIDTH = 16384
_MAX_UNITS = 4096
_MAX_VECTOR_LENGTH = 1024


@dataclass(frozen=True)
class BudgetedMethod(Method):
    budget: float | None = declare_option(None, "finish within about this many seconds", 0.001, 1_000_000_000)


@dataclass(frozen=True)
class IterativeMethod(BudgetedMethod):
    epochs: int | None = declare_option(
        None, "the most passes over the data, by default set by its size", 1, 1_000_000
    )


@dataclass(frozen=True)
class Auto(IterativeMethod):
    purpose = "The best accuracy. It tries several kinds of model, and mixes the best."
    name = "auto"
    is_ensemble = True
    trainer = "spicefast.training.auto.fit:train_auto"
    predictor = "spicefast.predictors.mixture:Mixture"


@dataclass(frozen=True)
class Compact(Auto):
    purpose = "Faster ranking than auto, for a little accuracy."
    name = "compact"
    trainer = "spicefast.training.auto.fit:train_compact"


@dataclass(frozen=True)
class KneserNey(BudgetedMethod):
    purpose = "Training in seconds, and the fastest ranking. A Kneser-Ney n-gram model."
    name = "kn"
    trainer = "spicefast.training.ngram.fit:train_kneser_ney"
    predictor = "spicefast.predictors.ngram:NGramModel"

    order: int | None = declare_option(
        None, "the longest n-gram, by default chosen on validation data", 1, MAX_CONTEXT_LENGTH
    )
    discounts: Literal["tuned", "standard"] = declare_option(
        "tuned", "fit the discounts on validation data, or use KenLM's"
    )


@dataclass(frozen=True)
class Trigram(Method):
    purpose = "The paper's baseline: counts of what follows the last two symbols."
    name = "3gram"
    trainer = "spicefast.training.ngram.fit:train_trigram"
    predictor = KneserNey.predictor


@dataclass(frozen=True)
class WeightedNGram(Trigram):
    purpose = "The paper's weighted mean of several n-gram models."
    name = "wngm"
    trainer = "spicefast.training.ngram.fit:train_weighted"

    orders: Sequence[int] | None = declare_option(
        None, "the lengths of the n-grams, by default 2 to 6", 1, MAX_CONTEXT_LENGTH
    )
    weights: Sequence[float] | None = declare_option(None, "a weight for each order", 1e-9, 1e9)


@dataclass(frozen=True)
class Neighbours(IterativeMethod):
    purpose = "Catalogues of thousands to millions of items."
    name = "neighbours"
    trainer = "spicefast.training.neighbours.fit:train_neighbours"
    predictor = "spicefast.predictors.neighbours:Neighbours"


@dataclass(frozen=True)
class Hmm(IterativeMethod):
    purpose = "Processes with hidden state. A hidden Markov model."
    name = "hmm"
    trainer = "spicefast.training.hmm.fit:train_hmm"
    predictor = "spicefast.predictors.automaton:HiddenMarkov"

    states: int | None = declare_option(
        None, "how many hidden states, by default set by the data's size", 1, MAX_STATES
    )
    tied: bool | None = declare_option(None, "each state emits one symbol")


@dataclass(frozen=True)
class Spectral(BudgetedMethod):
    purpose = "A weighted automaton that you can inspect, learned from a Hankel matrix."
    name = "spectral"
    trainer = "spicefast.training.spectral.fit:train_spectral"
    predictor = "spicefast.predictors.automaton:Automaton"

    rank: int | None = declare_option(None, "how many states, by default chosen on validation data", 1, 2048)
    variant: Variant = declare_option(
        "factor", "count whole sequences (classic), or their prefixes, suffixes or factors"
    )
    basis_length: int | None = declare_option(None, "the longest word that is a row or a column", 0, 64)
    basis_size: int | None = declare_option(
        None, "how many of the most frequent words to keep", 1, 100_000_000
    )
    baseline: bool = declare_option(False, "use the settings of the competition's baseline")


@dataclass(frozen=True)
class NeuralMethod(IterativeMethod):
    predictor = None

    optimizer: Optimizer = declare_option("adamw", "the update rule")
    learning_rate: float | None = declare_option(
        None, "the peak rate, by default set by the optimiser", 1e-9, 100
    )
    batch_size: int | None = declare_option(
        None, "examples in a step, by default set by the data's size", 1, 1 << 20
    )


@dataclass(frozen=True)
class Rnn(NeuralMethod):
    purpose = "Long-range structure, as in language. An LSTM over the whole prefix."
    name = "rnn"
    trainer = "spicefast.training.neural.rnn:train_rnn"

    optimizer: Optimizer = declare_option("muon", "the update rule")
    units: int | None = declare_option(
        None, "the state's size, by default set by the data's size", 1, _MAX_UNITS
    )
    dim: int | None = declare_option(
        None, "the size of a symbol's vector, by default set by the state's", 1, _MAX_VECTOR_LENGTH
    )
    hidden: Sequence[int] = declare_option(
        (), "the sizes of extra layers before the output", 1, _MAX_LAYER_WIDTH
    )
    dropout: float | None = declare_option(
        None, "the share of units to drop, by default set by the data's size", 0, 0.9
    )


@dataclass(frozen=True)
class WindowMethod(NeuralMethod):
    trainer = "spicefast.training.neural.paper:train_window_network"

    window: int = declare_option(15, "how many symbols the network sees", 1, MAX_CONTEXT_LENGTH)
    dim: int = declare_option(30, "the size of a symbol's vector", 1, _MAX_VECTOR_LENGTH)
    vectors: Literal["cbow", "learned"] | None = declare_option(
        None, "where the symbols' vectors come from, by default cbow if gensim is installed"
    )
    tune_embeddings: bool = declare_option(False, "update CBOW's vectors in training")


@dataclass(frozen=True)
class Mlp(WindowMethod):
    purpose = "The paper's multilayer perceptron over the last 15 symbols."
    name = "mlp"

    hidden: Sequence[int] = declare_option((750, 1000), "the layers' sizes", 1, _MAX_LAYER_WIDTH)
    combine: Literal["concat", "sum"] = declare_option("concat", "how the window's vectors are joined")


@dataclass(frozen=True)
class Cnn(WindowMethod):
    purpose = "The paper's convolutional network."
    name = "cnn"

    heights: Sequence[int] | None = declare_option(
        None,
        "how many symbols each filter sees, by default the six largest numbers that fit",
        1,
        MAX_CONTEXT_LENGTH,
    )
    maps: int = declare_option(200, "filters of each height", 1, _MAX_UNITS)


@dataclass(frozen=True)
class Lstm(WindowMethod):
    purpose = "The paper's LSTM."
    name = "lstm"

    units: int = declare_option(32, "the state's size", 1, _MAX_UNITS)


@dataclass(frozen=True)
class Dan(WindowMethod):
    purpose = "The paper's deep averaging network."
    name = "dan"

    hidden: Sequence[int] = declare_option((300, 300, 300), "the layers' sizes", 1, _MAX_LAYER_WIDTH)


_METHOD_CLASSES: list[type[Method]] = [
    Auto,
    Compact,
    KneserNey,
    Neighbours,
    Hmm,
    Rnn,
    Spectral,
    Mlp,
    Cnn,
    Lstm,
    Dan,
    Trigram,
    WeightedNGram,
]
METHODS = {method.name: method for method in _METHOD_CLASSES}


class FamilySpec(NamedTuple):
    """The import paths of a model family of `auto`, as `module:name`, so that loading imports no trainer."""

    family: str
    """A subclass of one of the interfaces in `spicefast.training.auto.family`."""
    predictor: str | None = None
    """The ArrayModel that loads its members, unless a method already names it."""


AUTO_FAMILIES = [
    FamilySpec("spicefast.training.auto.families.ngram:NGramFamily"),
    FamilySpec("spicefast.training.auto.families.neighbours:NeighboursFamily"),
    FamilySpec(
        "spicefast.training.auto.families.event_network:EventNetworkFamily",
        predictor="spicefast.predictors.events:EventNetwork",
    ),
    FamilySpec(
        "spicefast.training.auto.families.retrieval:RetrievalFamily",
        predictor="spicefast.predictors.retrieval:Retrieval",
    ),
    FamilySpec("spicefast.training.auto.families.hmm:HmmFamily"),
    FamilySpec("spicefast.training.auto.families.rnn:RnnFamily"),
    FamilySpec("spicefast.training.auto.families.student:MlpStudentFamily"),
]
"""In training order. The first is the baseline."""
_WRAPPERS = ("spicefast.predictors.events:TimePredictor", "spicefast.predictors.outcomes:OutcomePredictor")

if TYPE_CHECKING:
    type MethodName = str
else:
    MethodName = Literal[tuple(METHODS)]


def get_method_class(name: str) -> type[Method]:
    return METHODS[OptionSpec(MethodName).validate("method", name)]


def list_predictor_classes() -> set[str]:
    paths = [method.predictor for method in METHODS.values()] + [spec.predictor for spec in AUTO_FAMILIES]
    return {*_WRAPPERS, *filter(None, paths)}
