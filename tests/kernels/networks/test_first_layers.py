"""The kernels for a network's first layer: folded lookup tables and the LSTM."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spicefast import Corpus, Vocabulary
from spicefast.engine import cpu_lstm
from spicefast.engine.encoders import ENCODERS
from spicefast.engine.network import Layer, Network
from spicefast_kernels.networks import fold, lstm
from tests import naive
from tests.kernels.strategies import seeds
from tests.samples import draw_prefix_requests

pytestmark = pytest.mark.kernels


@given(seeds, st.lists(st.integers(1, 7), min_size=1, max_size=3), st.booleans())
def test_apply_folded_layer_matches_reference(seed, heights, is_quantized):
    rng = np.random.default_rng(seed)
    dtypes = (np.int16, np.uint8) if is_quantized else (np.float32, np.float32)
    tables = [rng.integers(-999, 999, (height, 4, fold.LANES)).astype(dtypes[0]) for height in heights]
    rows = rng.integers(4, size=(5, 7), dtype=np.int32)
    out = np.empty((5, len(heights) * fold.LANES), dtypes[1])
    fold.apply_folded_layer(rows, np.concatenate(tables).ravel(), np.array(heights), 0.25, 255.0, out)
    assert (
        out == np.array([naive.apply_folded_layer(row, tables, 0.25, 255) for row in rows]).astype(dtypes[1])
    ).all()


@given(seeds, draw_prefix_requests(largest=2), st.integers(1, 40))
def test_cpu_lstm_matches_reference(seed, request, units):
    rows, min_lengths = request
    normal = np.random.default_rng(seed).standard_normal
    layers = tuple(Layer(normal((4 * units, n), "f4") / n**0.5, normal(4 * units, "f4")) for n in (3, units))
    output_layer = Layer(np.zeros((4, units), "f4"), np.zeros(4, "f4"))
    network = Network(
        "rnn",
        Vocabulary(range(3)),
        6,
        ENCODERS["rnn"],
        4 * normal((5, 3), "f4"),
        layers,
        (output_layer,),
        normal((6, 3), "f4"),
    )
    expected = np.reshape(
        [naive.run_lstm(network, prefix) for prefix in naive.list_prefixes(rows, min_lengths)], (-1, units)
    )
    for int8, tolerance in (False, 1e-4), (True, 0.08):
        runner = cpu_lstm.CpuLstm(cpu_lstm.pad_lstm_to_simd_width(network), int8)
        actual = runner.run(Corpus.from_sequences(rows), min_lengths)[0][:, :units]
        np.testing.assert_allclose((actual - 128.0) / 127 if int8 else actual, expected, atol=tolerance)


def test_cpu_lstm_computes_shared_prefix_once(trained, monkeypatch):
    runner = cpu_lstm.CpuLstm(cpu_lstm.pad_lstm_to_simd_width(trained("rnn").predictor.network), False)
    step_batch_sizes = []
    monkeypatch.setattr(
        cpu_lstm,
        "apply_lstm_gates",
        lambda products, *args: (
            step_batch_sizes.append(len(products)),
            lstm.apply_lstm_gates(products, *args),
        ),
    )
    batch = Corpus.from_sequences([[0, 1, 2], [0, 1, 3, 3], [0, 1], [4]] * 5)
    runner.run(batch, batch.lengths)
    assert step_batch_sizes == [2, 1, 2, 1]
