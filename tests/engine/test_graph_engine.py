"""What the graph engine sends, keeps on the device and copies back."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import spicefast
from spicefast import Corpus
from spicefast.data.prefixes import build_targets, zero_prefix_lengths
from spicefast.engine import driver, graph_engine, runtime, staging
from spicefast.engine.cuda import open_graph
from spicefast.engine.head import HeadSpec, build_head
from spicefast.engine.lowering import core
from spicefast.predictors.filters import FilteredPredictor, RankingFilter
from tests.engine.saved_models import SAVED_MODELS
from tests.queries import rank_and_score, rank_prefixes
from tests.samples import ON_GPU, get_ring_sequences

BATCH = Corpus.from_sequences([[], [0, 8, 2], [1, 2] * 16, [3] * 70, *get_ring_sequences()[:60]])


def load_predictor(name):
    return spicefast.load(SAVED_MODELS[0].with_stem(name), device="cpu", precision="fp32").predictor


@pytest.fixture
def transfers(monkeypatch):
    """Record the number of bytes copied to the host, and the input feeds of the core graph."""
    transfers = SimpleNamespace(host_bytes=0, core_feeds=[])
    run_session = runtime.run_session

    def record_run(session, feed, devices, into=()):
        transfers.host_bytes += sum(array.nbytes for array in into)
        if core.SYMBOLS in feed:
            transfers.core_feeds.append(feed)
        return run_session(session, feed, devices, into)

    monkeypatch.setattr(runtime, "run_session", record_run)
    return transfers


def rank_filtered(predictor):
    return rank_prefixes(
        FilteredPredictor(predictor, RankingFilter.from_options(predictor.vocabulary, True, True, None)),
        BATCH,
        3,
    )


QUERIES = {
    "probabilities": lambda x: [x.probabilities(BATCH, BATCH.lengths // 2)],
    "top_k": lambda x: rank_prefixes(x, BATCH, 3),
    "filtered": rank_filtered,
    "observe": lambda x: rank_and_score(x, BATCH, 3),
    "likelihood": lambda x: [
        x.query(
            x.compute_states(BATCH, zero_prefix_lengths(BATCH)), targets=build_targets(BATCH, 7)
        ).likelihoods
    ],
}


@pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)
@pytest.mark.parametrize("name", ["mlp", "auto"])
def test_query_copies_only_its_results_to_host(name, query, transfers):
    predictor = load_predictor(name)
    results = query(open_graph(predictor, "cpu", "fp32"))
    assert transfers.host_bytes == sum(array.nbytes for array in results)
    for result, expected in zip(results, query(predictor), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_window_model_receives_only_its_windows_in_narrowest_dtype(transfers):
    rank_prefixes(open_graph(load_predictor("mlp"), "cpu", "fp32"), BATCH, 3)
    assert (
        sum(feed[core.SYMBOLS].nbytes for feed in transfers.core_feeds) == np.minimum(BATCH.lengths, 5).sum()
    )


def test_recurrent_model_gets_batches_of_similar_lengths(transfers):
    engine = open_graph(load_predictor("rnn"), "cpu", "fp32")
    rank_prefixes(engine, BATCH, 3)
    sorted_lengths = np.sort(BATCH.lengths)[::-1]
    assert [feed[core.MAX_LENGTH] for feed in transfers.core_feeds] == sorted_lengths[
        :: engine.batch_size
    ].tolist()
    assert {len(feed[core.LENGTHS]) for feed in transfers.core_feeds} == {engine.batch_size}


def test_batch_size_follows_device_memory_and_row_width(monkeypatch):
    monkeypatch.setattr(graph_engine, "MAX_BATCH_SIZES", {"cuda": 1 << 15})
    batch_sizes = []
    for memory, row_width in (1 << 34, 1000), (1 << 34, 20_000), (1 << 40, 20_000), (1 << 20, 1 << 22):
        monkeypatch.setattr(driver, "get_total_memory", lambda memory=memory: memory)
        batch_sizes.append(graph_engine._choose_batch_size("cuda", row_width))
    assert batch_sizes == [1 << 15, 2048, 8192, 1]


def test_staging_buffer_allocates_disjoint_slices_then_falls_back_to_heap():
    memory = np.full(600, 255, np.uint8)
    buffer = staging.StagingBuffer(memory)
    arrays = [buffer.copy_padded(np.array([index, 7]), 20, np.int32) for index in range(4)]
    assert [array.tolist() for array in arrays] == [[index, 7, *[0] * 18] for index in range(4)]
    assert [np.shares_memory(array, memory) for array in arrays] == [True, True, True, False]


def test_staging_pool_limits_concurrent_runs(monkeypatch):
    monkeypatch.setattr(driver, "allocate_pinned", lambda _: np.zeros(8, np.uint8))
    monkeypatch.setattr(staging, "_allocate_buffers", staging._allocate_buffers.__wrapped__)
    pool = staging.StagingPool("cuda")
    barrier = threading.Barrier(staging.CONCURRENT_RUNS, timeout=20)

    def get_address(_):
        with pool.acquire() as buffer:
            barrier.wait()
            return buffer.allocate((1,), np.uint8).ctypes.data

    with ThreadPoolExecutor(2 * staging.CONCURRENT_RUNS) as executor:
        addresses = set(executor.map(get_address, range(2 * staging.CONCURRENT_RUNS)))
    assert len(addresses) == staging.CONCURRENT_RUNS


def list_cpu_operators(model):
    options = runtime.ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = runtime.ort.InferenceSession(model, options, ["CUDAExecutionProvider"])
    parts = session.get_provider_graph_assignment_info()
    return [node for part in parts if part.ep_name != "CUDAExecutionProvider" for node in part.get_nodes()]


@pytest.mark.parametrize("name", [pytest.param(path.stem, marks=ON_GPU) for path in SAVED_MODELS])
def test_core_graph_runs_only_shape_arithmetic_on_cpu(name):
    model = core.build_core(load_predictor(name), "float16").model
    shapes = {node.output[0] for node in model.graph.node if node.op_type == "Shape"}
    shape_nodes = [node for node in model.graph.node if node.op_type == "Mul" and node.input[0] in shapes]
    operators = [node.op_type for node in list_cpu_operators(model.SerializeToString())]
    assert set(operators) <= {"Mul"}
    assert len(operators) <= len(shape_nodes)


@pytest.mark.parametrize("width", [pytest.param(width, marks=ON_GPU) for width in (8, 5000)])
def test_head_graph_runs_entirely_on_gpu(width):
    assert list_cpu_operators(build_head(width, HeadSpec(5, is_filtered=True, has_targets=True))) == []


@pytest.mark.skipif(runtime.get_cuda_error() is None, reason="this machine has a working GPU")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_list_cpu_operators_detects_fallback():
    assert list_cpu_operators(build_head(8, HeadSpec(5)))
