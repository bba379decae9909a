"""Inputs that several test files share."""

import csv
import functools
import io
import json
from datetime import datetime, timedelta
from unittest import mock

import numpy as np
import onnx
import pytest
from hypothesis import strategies as st

import spicefast
from spicefast import Corpus, Vocabulary
from spicefast.data.columns import Schema
from spicefast.engine.runtime import get_cuda_error
from spicefast.predictors.automaton import Automaton
from spicefast.predictors.mixture import Mixture, build_fixed_gate
from spicefast.store import model_file
from spicefast.training import retrieval
from spicefast.training.context import TrainingContext
from spicefast.training.events import networks
from spicefast.training.splitting.holdout import HoldoutSplit

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(get_cuda_error() is not None, reason=f"{get_cuda_error()}")]
DEVICES = ["cpu", pytest.param("cuda", marks=ON_GPU)]
_QUICK = {"window": 5, "dim": 8, "epochs": 6}
SMALL = {
    "mlp": {"method": "mlp", "hidden": (48, 32), **_QUICK},
    "mlp-sum": {"method": "mlp", "hidden": (48,), "combine": "sum", "tune_embeddings": True, **_QUICK},
    "cnn": {"method": "cnn", "heights": (2, 4, 5), "maps": 16, **_QUICK},
    "lstm": {"method": "lstm", "units": 20, **_QUICK},
    "dan": {"method": "dan", "hidden": (32, 32, 32), **_QUICK},
    "rnn": {"method": "rnn", "units": 16, "hidden": (12,), "epochs": 3},
    "hmm": {"method": "hmm", "states": 13, "epochs": 40},
    "hmm-tied": {"method": "hmm", "tied": True, "states": 30, "epochs": 5},
    "neighbours": {"method": "neighbours", "epochs": 3},
    "auto": {"method": "auto", "epochs": 3},
    "compact": {"method": "compact", "epochs": 3},
    "wngm-order-9": {"method": "wngm", "orders": [9]},
    "3gram": {"method": "3gram"},
    "wngm": {"method": "wngm"},
    "kn": {"method": "kn"},
    "kn-order-9": {"method": "kn", "order": 9, "discounts": "standard"},
    "spectral": {"method": "spectral"},
    "spectral-baseline": {"method": "spectral", "baseline": True, "rank": 8},
}
NETWORKS = [name for name, options in SMALL.items() if "window" in options]


@functools.cache
def get_ring_sequences():
    """Return random walks on a ring of seven symbols. 80% of the steps go to the next symbol."""
    rng = np.random.default_rng(0)
    steps = (rng.choice([1, 2, 4], rng.integers(0, 30), p=[0.8, 0.15, 0.05]) for _ in range(500))
    return [((np.cumsum(walk) - 1) % 7).tolist() for walk in steps]


def generate_baskets(item_count, basket_count):
    """Return baskets with 90% of their items from one category of 20 items, and the rest from any."""
    rng = np.random.default_rng(0)
    categories = rng.integers(item_count // 20, size=basket_count)
    lengths = rng.integers(2, 12, basket_count)
    return [
        np.where(
            rng.random(n) < 0.9, 20 * category + rng.integers(20, size=n), rng.integers(item_count, size=n)
        ).tolist()
        for category, n in zip(categories, lengths, strict=True)
    ]


def build_small_retrieval():
    vocabulary = Vocabulary(range(7))
    return retrieval.fit_retrieval(
        retrieval.build_index(Corpus.from_sequences(get_ring_sequences()[:40]), vocabulary),
        vocabulary,
        (0, 2, 5),
        8,
        0,
    )


def draw_columns(event_count):
    """Return a time and two attributes for each event. A fifth of the values are missing."""
    rng = np.random.default_rng(0)
    columns = np.column_stack(
        [rng.exponential(3600, event_count).cumsum(), rng.integers(4, size=(event_count, 2))]
    )
    return np.where(rng.random(columns.shape) < 0.2, np.nan, columns)


@functools.cache
def build_small_time_predictor():
    """Return both event networks, trained briefly on random times and one attribute."""
    corpus = Corpus.from_sequences(get_ring_sequences()[:20])
    rng = np.random.default_rng(0)
    event_count = len(corpus.symbols)
    columns = np.column_stack(
        [
            rng.exponential(3600, event_count).cumsum(),
            rng.integers(3, size=event_count),
            np.zeros(event_count),
        ]
    )
    context = TrainingContext(
        HoldoutSplit(corpus.with_columns(columns), 0),
        Vocabulary(range(7)),
        schema=Schema("utc", {"team": {}}),
    )
    with mock.patch.object(networks, "_SMALL", (1, (64, 64))):
        return (
            networks.train_time_network(context, 3)
            .with_predictor(networks.train_next_event_network(context, 3).holdout_model.validate())
            .validate()
        )


def build_small_automaton(is_sparse):
    """Return a random automaton, with transition rows of every length up to two SIMD vectors."""
    rng = np.random.default_rng(0)
    state_count = 20
    is_nonzero = rng.random((7, state_count, state_count)) < (0.04 if is_sparse else 0.5)
    is_nonzero[0, 0] = is_nonzero[1, -1, :9] = True
    transitions = rng.random(is_nonzero.shape) * is_nonzero / 8
    readout = rng.dirichlet(np.ones(8), state_count)
    start = np.eye(state_count)[-1]
    arrays = dict(
        zip(
            Automaton.ARRAYS,
            [start, transitions, readout, np.ones(state_count), np.full(state_count, 0.05)],
            strict=True,
        )
    )
    return Automaton("automaton", Vocabulary(range(7)), arrays, {"recover": False, "leak": 0.01}).validate()


def build_small_mixture(trained):
    """Return a mixture of every type of expert, with a random gate."""
    members = [trained(name).predictor for name in ("kn-order-9", "hmm-tied", "rnn", "mlp")]
    rng = np.random.default_rng(0)
    experts = [[0, None], [0, 0.9], [1, None], [2, None], [3, None]]
    gate = {name: rng.normal(0, 0.2, array.shape) for name, array in build_fixed_gate([1] * 5).items()}
    return Mixture("auto", members[0].vocabulary, gate, {"voices": experts}, members).validate()


def serialize_model(model):
    return model_file.serialize_model(model.predictor, model.manifest)


class CountingPredictor:
    """A user-defined predictor with no base class. Probabilities are add-one counts of the prefix."""

    vocabulary = Vocabulary(range(7))

    def probabilities(self, batch, first):
        prefixes = (
            row[:n]
            for row, min_length in zip(batch, first, strict=True)
            for n in range(min_length, len(row) + 1)
        )
        counts = np.array([np.bincount(prefix, minlength=9)[:8] + 1.0 for prefix in prefixes]).reshape(-1, 8)
        return counts / counts.sum(axis=1, keepdims=True)


def build_classifier(symbols, k=3, kind="int64", last="Identity", batch="batch", rows=None, edit=None):
    """An ONNX file whose logits are the sum of a row of `build_logit_table` for each symbol, shifted by 2."""
    helper = onnx.helper
    table = build_logit_table(symbols)[:rows]
    nodes = [
        helper.make_node("Cast", ["x"], ["whole"], to=onnx.TensorProto.INT64),
        helper.make_node("Add", ["whole", "two"], ["shifted"]),
        helper.make_node("Gather", ["table", "shifted"], ["vectors"]),
        helper.make_node("ReduceSum", ["vectors", "one"], ["logits"], keepdims=0),
        helper.make_node(last, ["logits"], ["y"]),
    ]
    arrays = {"table": table, "two": np.array(2), "one": np.array([1])}
    graph = helper.make_graph(
        nodes,
        "own",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(np.dtype(kind)), [batch, k])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [batch, symbols + 1])],
        [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)])
    if edit:
        edit(model)
    return model.SerializeToString()


def build_logit_table(symbols):
    return np.random.default_rng(0).normal(size=(symbols + 4, symbols + 1)).astype(np.float32)


def format_spice(rows, alphabet=None):
    alphabet = alphabet or max((s for row in rows for s in row), default=0) + 1
    return f"{len(rows)} {alphabet}\n" + "".join(" ".join(map(str, [len(row), *row])) + "\n" for row in rows)


def draw_corpora(largest=5, longest=12, min_size=0):
    return st.lists(st.lists(st.integers(0, largest), max_size=longest), min_size=min_size, max_size=8)


@st.composite
def draw_prefix_requests(draw, largest=5, longest=12):
    """Draw sequences, and a minimum prefix length for each."""
    rows = draw(draw_corpora(largest, longest))
    return rows, np.array([draw(st.integers(0, len(row))) for row in rows], np.int64)


HEADER = ["case", "activity", "time"]


def format_table(rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    return text.getvalue()


def format_json_lines(values):
    return "".join(f"{json.dumps(value)}\n" for value in values)


DAY = 86_400


@functools.cache
def generate_claims(cases=400):
    """Return log rows. A claim opens every six hours, and is checked, decided and closed.

    A large one is refused. One that waited over a day for its check is escalated first. The fast team decides
    in an hour, and the slow one in two to four days.
    """
    rng = np.random.default_rng(0)
    rows = []
    for case in range(cases):
        amount = int(rng.integers(1, 1000))
        team = str(rng.choice(["fast", "slow"]))
        delay = int(rng.choice([rng.uniform(600, DAY / 2), rng.uniform(2 * DAY, 3 * DAY)]))
        steps = [("open", 0), ("check", delay), *[("escalate", 60)] * (delay > DAY)]
        decision_seconds = 3600 if team == "fast" else int(rng.uniform(2 * DAY, 4 * DAY))
        steps += [
            ("refuse" if amount > 700 else "pay", decision_seconds),
            ("close", int(rng.uniform(600, 7200))),
        ]
        time = datetime(2024, 1, 1) + timedelta(hours=6 * case)
        for activity, gap_seconds in steps:
            time += timedelta(seconds=gap_seconds)
            rows.append(
                {"case": f"c{case}", "activity": activity, "time": time, "team": team, "amount": amount}
            )
    return rows


def format_claims_csv(rows):
    return format_table([list(rows[0]), *(row.values() for row in rows)])


@functools.cache
def train_claims_model():
    import polars as pl

    return spicefast.train(
        pl.DataFrame(generate_claims()), "compact", use=["team", "amount"], device="cpu", threads=2
    )
