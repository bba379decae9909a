"""`auto`'s exported graphs in stock onnxruntime, against spicefast's kernels in the same precision."""

import numpy as np
import onnx
import pytest

import spicefast
from benchmarks.test_event_logs import READ_OPTIONS
from benchmarks.workloads import SPICE_PROBLEMS, find_public_set, get_model_path, get_or_train_model, run_cli
from spicefast.data.columns import TEXT
from spicefast.data.prefixes import argsort_by_length
from spicefast.engine import runtime
from spicefast.tasks.evaluate.metrics import compute_observed_ndcg
from tests.queries import rank_prefixes

BATCH_SIZE = 128
SCORE_TOLERANCE = 0.001
TIMED_PREFIXES = 2048


def build_feeds(session, batch, schema=None):
    """Return the inputs of each batch of similar lengths, and the order of their rows."""
    order = argsort_by_length(batch)
    string_inputs = {x.name for x in session.get_inputs() if x.type == "tensor(string)"}
    feeds = []
    for rows in np.split(order, range(BATCH_SIZE, len(order), BATCH_SIZE)):
        lengths = batch.lengths[rows]
        events = np.minimum(batch.offsets[rows, None] + np.arange(lengths.max()), len(batch.symbols) - 1)
        feed = {"symbols": batch.symbols[events].astype(np.int64), "lengths": lengths}
        if schema:
            feed["times"] = batch.times[events]
            for index, (attribute, texts) in enumerate(schema.attributes.items(), 1):
                values = batch.columns[events, index]
                name = f"attribute.{attribute}"
                feed[name] = _decode_values(values, texts) if name in string_inputs else values
        feeds.append(feed)
    return feeds, order


def _decode_values(values, texts):
    return np.frompyfunc(lambda x: "" if np.isnan(x) else texts[x] if x <= TEXT else str(x), 1, 1)(values)


@pytest.fixture
def compare_export(compare_speed, report, tmp_path):
    def compare_export(path, batch, compute_score, schema=None):
        """`compute_score` takes the top 5 ids of each prefix of `batch`. Return the export and its score."""
        exported = tmp_path / "model.onnx"
        usage = run_cli("export", path, "-o", exported)
        onnx.checker.check_model(exported, full_check=True)
        options = runtime.ort.SessionOptions()
        options.intra_op_num_threads = 1
        session = runtime.ort.InferenceSession(exported, options, ["CPUExecutionProvider"])

        def rank_feeds(feeds, order):
            return np.concatenate([session.run(["top_ids"], feed)[0] for feed in feeds])[np.argsort(order)]

        predictor = spicefast.load(path, device="cpu", precision="fp32").predictor
        score = compute_score(rank_feeds(*build_feeds(session, batch, schema)))
        expected = compute_score(rank_prefixes(predictor, batch, 5)[0])
        report(
            f"NDCG@5 {score:.5f}, and {expected:.5f} in spicefast; {exported.stat().st_size / 1e6:.2f} MB, "
            f"written in {usage.seconds:.1f} s and {usage.gigabytes:.1f} GB"
        )
        assert abs(score - expected) <= SCORE_TOLERANCE

        sample = batch.take(np.random.default_rng(0).permutation(len(batch))[:TIMED_PREFIXES])
        feeds = build_feeds(session, sample, schema)
        compare_speed(
            lambda: rank_feeds(*feeds),
            lambda: rank_prefixes(predictor, sample, 5),
            "the kernels",
            None,
            len(sample),
            rounds=3,
        )
        return exported, expected

    return compare_export


@pytest.mark.parametrize("problem", SPICE_PROBLEMS)
def test_spice(compare_export, report, data_directory, get_training_file, problem, tmp_path):
    path = get_or_train_model(get_training_file(problem), "auto", problem)
    vocabulary = spicefast.load(path, warm_up=False).vocabulary
    prefixes, targets = find_public_set(data_directory, problem)
    batch = vocabulary.encode(spicefast.read(prefixes))
    exported, expected = compare_export(
        path, batch, lambda ids: spicefast.score(vocabulary.numbers[ids], targets)
    )
    run_cli("infer", prefixes, "--onnx", exported, "-o", tmp_path / "rankings.npy")
    score = spicefast.score(np.load(tmp_path / "rankings.npy"), targets)
    report(f"NDCG@5 {score:.5f} with infer --onnx")
    assert abs(score - expected) <= SCORE_TOLERANCE


@pytest.mark.parametrize("name", READ_OPTIONS)
def test_event_log(compare_export, data_directory, name):
    """Train on the first 80% of the cases, and rank after every event of the others."""
    log = spicefast.read(data_directory / f"logs/{name}.xes.gz", **READ_OPTIONS[name])
    training_count = len(log) * 4 // 5
    if not (path := get_model_path("auto", name)).exists():
        spicefast.train(log.slice(0, training_count), output=path, threads=1, device="cpu")
    vocabulary = spicefast.load(path, warm_up=False).vocabulary
    cases = vocabulary.encode(log.slice(training_count, len(log)))
    starts = cases.offsets[:-1].repeat(cases.lengths)
    ends = np.arange(1, len(cases.symbols) + 1)
    targets = np.where(np.isin(ends, cases.offsets), vocabulary.eos_id, np.roll(cases.symbols, -1))
    compare_export(
        path,
        cases.gather_ranges(starts, ends - starts),
        lambda ids: compute_observed_ndcg(ids, targets),
        log.schema,
    )


@pytest.mark.parametrize("name", ["diginetica", "beauty", "lastfm"])
def test_catalogue(compare_export, data_directory, name):
    """Rank each test sequence's last item, with no filter."""
    path = get_or_train_model(data_directory / f"items/{name}.train.txt.gz", "auto", name)
    vocabulary = spicefast.load(path, warm_up=False).vocabulary
    sessions = vocabulary.encode(spicefast.read(data_directory / f"items/{name}.test.txt.gz"))
    targets = sessions.symbols[sessions.offsets[1:] - 1]
    compare_export(
        path,
        sessions.gather_ranges(sessions.offsets[:-1], sessions.lengths - 1),
        lambda ids: compute_observed_ndcg(ids, targets),
    )
