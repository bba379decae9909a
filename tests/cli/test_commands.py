import csv
import gzip
import json
import re
import subprocess
import sys
import tracemalloc

import numpy as np

import spicefast
from spicefast.formats import source
from spicefast.training import extra
from tests.samples import format_spice, get_ring_sequences


def test_train_requires_gensim_only_for_cbow(run, files, monkeypatch):
    monkeypatch.setattr(extra, "find_spec", lambda name: None if name == "gensim" else name)
    monkeypatch.setitem(sys.modules, "spicefast.training.neural.cbow", None)
    monkeypatch.delattr("spicefast.training.neural.cbow", raising=False)
    command = "train", files.train, "-o", files.out, "--epochs", 1
    assert "rnn" in run(*command).out
    assert "learns its own vectors" in run(*command, "--method", "mlp", "--hidden", 8).err
    assert "CBOW needs gensim" in run(*command, "--method", "mlp", "--vectors", "cbow").err


def test_commands_train_infer_score_and_info_work_in_sequence(run, files):
    model = files.directory / "small.onnx"
    targets = files.directory / "targets"
    assert (
        run("train", files.train, "--method", "mlp", "--hidden", "32,16", "--epochs", 3, "-o", model).status
        == 0
    )
    infer_result = run("infer", files.prefixes, "--onnx", model, "-o", files.out, "--device", "cpu")
    assert (infer_result.status, infer_result.out) == (0, "")
    assert re.fullmatch(r"Ranked 3 prefixes on the CPU in \w+ in .* s.\n", infer_result.err)
    targets.write_text("1.0 2 1.0\n1.0 0 1.0\n1.0 6 1.0\n")
    assert run("score", files.out, targets).out == "1.000000\n"
    run("infer", files.prefixes, "--model", model, "-o", files.directory / "out.npy")
    assert run("score", files.directory / "out.npy", targets).out == "1.000000\n"
    assert json.loads(run("info", model, "--json").out)["hidden"] == [32, 16]
    assert re.search(r"sequences +500\n", run("info", files.train).out)


def test_infer_writes_same_rankings_in_every_format(run, files, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", 1000)
    expected = spicefast.load(files.model).rank(get_ring_sequences(), 8)

    def run_infer(name, *options):
        result = run(
            "infer", files.train, "--onnx", files.model, "-o", files.directory / name, "--top", 99, *options
        )
        assert result.status == 0
        return files.directory / name

    np.testing.assert_array_equal(np.load(run_infer("a.NPY")), expected.symbols)
    np.testing.assert_array_equal(np.loadtxt(run_infer("a.ranking", "--probs")), expected.symbols)
    assert (
        gzip.decompress(run_infer("a.gz", "--threads", 3).read_bytes())
        == run_infer("b", "--threads", 1).read_bytes()
    )
    lines = [json.loads(line) for line in run_infer("a.jsonl").read_text().splitlines()]
    assert [(line["id"], line["next"]) for line in lines] == list(enumerate(expected))
    np.testing.assert_allclose([line["probs"] for line in lines], expected.probs, atol=1e-6)
    header, *rows = csv.reader(run_infer("a.csv", "--probs").read_text().splitlines())
    assert (header[:2], header[-1]) == (["id", "next_1"], "prob_8")
    cells = np.column_stack([np.arange(500), expected.symbols, expected.probs])
    np.testing.assert_allclose(np.array(rows, float), cells, atol=1e-6)


def test_infer_ranks_and_counts_unknown_symbols(run, tmp_path):
    spicefast.train([[4, 7, 8]], "mlp", hidden=[16], output=tmp_path / "model")
    (tmp_path / "prefixes").write_text("3 8\n1 0\n2 4 7\n1 5000\n")
    result = run("infer", tmp_path / "prefixes", "--onnx", tmp_path / "model")
    lines = [line.split() for line in result.out.splitlines()]
    assert lines[1][0] == "8"
    assert sorted(lines[0]) == ["-1", "4", "7", "8"]
    assert "2 unknown symbols" in result.err


def test_train_logs_notice_for_limit_that_method_ignores(run, files):
    result = run("train", files.train, "--method", "3gram", "--epochs", 1, "-o", files.out)
    assert result.status == 0
    assert "epochs has no effect" in result.err


def test_infer_peak_memory_is_independent_of_input_size(files, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", 1 << 14)
    model = spicefast.load(files.model)
    peaks = []
    for repeats in 1, 10, 100:
        files.prefixes.write_text(format_spice(get_ring_sequences() * repeats))
        tracemalloc.start()
        assert model.infer(files.prefixes, files.out, threads=1) == 500 * repeats
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.25 * peaks[1]


def test_demo_reaches_nearly_optimal_ndcg(run, monkeypatch):
    monkeypatch.setattr(extra, "find_spec", lambda name: None if name == "gensim" else name)
    result = run("demo", "--prefixes", 20_000)
    actual_ndcg, optimal_ndcg = map(
        float, re.search(r"NDCG@5 (.*); the best possible is (.*)\.", result.out).groups()
    )
    assert optimal_ndcg - 0.01 < actual_ndcg < optimal_ndcg + 0.002
    assert "20,000 prefixes" in result.out
    assert "gensim" not in result.err


def test_train_rnn_prints_no_third_party_output(files):
    command = ["train", files.train, "-o", files.directory / "rnn.zip", "--method", "rnn", "--epochs", "1"]
    result = subprocess.run([sys.executable, "-m", "spicefast", *command], capture_output=True, text=True)
    assert re.fullmatch(r"((Compiling|Training) .*\n)+By default, `surprise` .*\nWrote .*\n", result.stderr)
