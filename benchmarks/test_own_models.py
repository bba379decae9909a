"""A user's own classifier against stock onnxruntime, and an exported n-gram model in KenLM."""

import numpy as np
import onnx
import pytest

import spicefast
from benchmarks import stock
from benchmarks.workloads import get_or_train_model, sample_prefixes, sample_spliced_prefixes
from spicefast.formats.lines.spice import dumps
from tests.queries import rank_and_score


@pytest.mark.parametrize("sample_inputs", [sample_prefixes, sample_spliced_prefixes])
@pytest.mark.parametrize("method", ["mlp", "lstm", "compact"])
def test_external_classifier(compare_speed, get_training_file, method, sample_inputs, threads, tmp_path):
    """File to file, against in-memory logits. The classifier is a spicefast network without its manifest."""
    network = onnx.load(get_or_train_model(get_training_file(8), method, 8), "protobuf")
    del network.metadata_props[:]
    path = tmp_path / "own.onnx"
    onnx.save(network, path)
    model = spicefast.load(path, device="cpu")
    prefixes = sample_inputs(spicefast.read(get_training_file(8)).corpus, 100_000)
    assert model.info()["method"] == "classifier"
    (tmp_path / "prefixes").write_bytes(dumps(prefixes))
    peer = stock.prepare_window_inference(path, prefixes, threads)
    compare_speed(
        lambda: spicefast.load(path, device="cpu").infer(
            tmp_path / "prefixes", tmp_path / "out", threads=threads
        ),
        peer,
        "stock onnxruntime",
        1,
        len(prefixes),
        rounds=3,
    )
    assert stock.compute_agreement(path, peer(), np.loadtxt(tmp_path / "out")[:, 0]) > 0.999


@pytest.mark.untimed
@pytest.mark.parametrize(("problem", "order"), [(1, 1), (8, 6), (11, 4)])
def test_kenlm_reads_our_arpa(report, get_training_file, problem, order, tmp_path):
    kenlm = pytest.importorskip("kenlm")
    model = spicefast.train(get_training_file(problem), "kn", order=order, threshold=False)
    model.export(tmp_path / "model.arpa")
    peer_model = kenlm.Model(str(tmp_path / "model.arpa"))
    # Reversed, so that many contexts are new and back off.
    rows = [
        row[::step] for row in spicefast.read(get_training_file(problem)).slice(0, 1000) for step in (1, -1)
    ]
    log_probs = np.array([x[0] for row in rows for x in peer_model.full_scores(" ".join(map(str, row)))])
    errors = np.abs(10**log_probs / rank_and_score(model.predictor, model.vocabulary.encode(rows), 1)[2] - 1)
    report(f"largest relative error {max(errors):.1e} in {len(errors):,} probabilities")
    assert max(errors) < 1e-4
