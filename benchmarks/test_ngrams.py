"""Counting, estimating and ranking against KenLM, tokengrams and vlmc."""

import json
import os
import re
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import spicefast
from benchmarks.workloads import measure_seconds, require_peer_program, sample_prefixes
from spicefast.data.prefixes import build_targets, zero_prefix_lengths
from spicefast.formats.lines.spice import dumps
from spicefast.training.ngram.counts import count_ngrams
from spicefast.training.splitting.holdout import HoldoutSplit

MILLION = 1_000_000


def prepare_lmplz(corpus, directory):
    """Return a function that estimates an order-6 model, with the fastest memory setting."""
    (directory / "text").write_text("".join(" ".join(map(str, row.tolist())) + "\n" for row in corpus))
    command = [require_peer_program("kenlm/bin/lmplz"), "-o", "6", "--discount_fallback", "-T", directory]

    def estimate(memory, *output):
        command_line = [*command, "--text", directory / "text", "-S", memory, *output]
        return subprocess.run(command_line, capture_output=True, check=True)

    sizes = "100M", "200M", "1G", "4G", "80%"
    return partial(
        estimate, min(sizes, key=lambda size: measure_seconds(partial(estimate, size, "--arpa", os.devnull)))
    )


def prepare_tokengrams(corpus, directory, queries=()):
    """Return a function that runs one of the peer's jobs, and returns its duration and results."""
    command = [require_peer_program("tokengrams/bin/python"), Path(__file__).with_name("tokengrams_peer.py")]
    # One stream, with a separator between sequences.
    np.save(directory / "tokens.npy", np.insert(corpus.symbols, corpus.offsets, corpus.bound))
    return lambda job: json.loads(
        subprocess.check_output(
            [*command, job, directory / "tokens.npy"], input=json.dumps(queries), text=True
        )
    )


@pytest.mark.untimed
@pytest.mark.parametrize("problem", [8, 11])
def test_kn_agrees_with_kenlm(get_training_file, problem, report, tmp_path):
    kenlm = pytest.importorskip("kenlm")
    split = HoldoutSplit(spicefast.read(get_training_file(problem)).corpus, 0)
    train = split.train
    valid = split.valid
    prepare_lmplz(train, tmp_path)("--arpa", tmp_path / "arpa")
    peer_model = kenlm.Model(str(tmp_path / "arpa"))
    model = spicefast.train(train, "kn", order=6, discounts="standard")
    rows = [row.tolist() for row in valid if np.isin(row, model.vocabulary.labels).all()][:500]
    expected = [10 ** score[0] for row in rows for score in peer_model.full_scores(" ".join(map(str, row)))]
    batch = model.vocabulary.encode(rows)
    targets = build_targets(batch, model.vocabulary.eos_id)
    actual = model.predictor.probabilities(batch, zero_prefix_lengths(batch))[
        np.arange(len(targets)), targets
    ]
    error = np.abs(actual / expected - 1)
    report(
        f"{len(targets):,} probabilities: off by {np.median(error):.1e} (median), {error.max():.1e} (most)"
    )
    # KenLM spreads the lowest order's leftover mass over one word more, its <unk>.
    assert error.max() < 1 / len(model.vocabulary) + 1e-4


@pytest.mark.parametrize("problem", [1, 5, 8, 11])
@pytest.mark.parametrize(
    "output", ["binary", "arpa", pytest.param("binary, two cores", marks=pytest.mark.two_cores)]
)
def test_estimate(compare_speed, get_training_file, problem, output, threads, tmp_path):
    """Symbols per second, from a text file. Both write ARPA text, or both write their own binary files."""
    corpus = spicefast.read(get_training_file(problem)).corpus
    estimate = partial(prepare_lmplz(corpus, tmp_path), "--arpa" if output == "arpa" else "--intermediate")
    (tmp_path / "data").write_bytes(dumps(corpus))

    def ours():
        model = spicefast.train(
            tmp_path / "data", "kn", order=6, discounts="standard", threads=threads, threshold=False
        )
        model.export(tmp_path / "ours.arpa") if output == "arpa" else model.save(tmp_path / "ours.zip")
        return model

    model = compare_speed(
        ours, lambda: estimate(tmp_path / "peer_output"), "lmplz", 10, corpus.positions, rounds=3
    )
    sizes = re.findall(rb"^\d (\d+) D1=", estimate(tmp_path / "peer_output").stderr, re.MULTILINE)
    # KenLM has one n-gram more, its <unk>.
    assert sum(map(int, sizes)) == model.info()["ngrams"] + 1


@pytest.mark.parametrize("problem", [1, 5, 8, 11])
def test_count(compare_speed, get_training_file, problem, tmp_path):
    """Symbols per second, up to order 6."""
    corpus = spicefast.read(get_training_file(problem)).corpus
    ours = partial(count_ngrams, corpus, corpus.bound, 6)
    trie = ours()
    nodes = [node for node in range(1, len(trie.count), 997) if max(trie.decode_ngram(node)) < trie.end]
    peer = prepare_tokengrams(corpus, tmp_path, [list(map(int, trie.decode_ngram(node))) for node in nodes])
    compare_speed(ours, lambda: peer("count")[0], "tokengrams", goal=2, item_count=corpus.positions, rounds=3)
    assert trie.count[nodes].tolist() == peer("count")[1]


def test_top_5_problem_1(compare_speed, get_training_file):
    """Prefixes per second. vlmc runs on one thread, and is given just the two symbols that it reads."""
    vlmc = pytest.importorskip("vlmc")
    corpus = spicefast.read(get_training_file(1)).corpus
    model = spicefast.train(corpus, "kn")
    prefixes = sample_prefixes(corpus, MILLION)
    peer_model = vlmc.VLMC(corpus.bound, max_depth=2)
    peer_model.fit([row.tolist() for row in corpus])
    histories = [row[-2:].tolist() for row in prefixes.slice(0, 200_000)]

    def peer():
        return np.argsort(np.array(list(map(peer_model.predict_proba, histories))), axis=1)[:, :-6:-1]

    ours = compare_speed(
        lambda: model.rank(prefixes, threads=1).symbols, peer, "vlmc", 10, MILLION, len(histories)
    )
    assert np.mean((ours[: len(histories)] == peer()[:, :1]).any(axis=1)) > 0.9


def test_top_5_problem_11(compare_speed, get_training_file, threads, tmp_path):
    """Prefixes per second. tokengrams gives raw counts after the same context, with no back-off."""
    corpus = spicefast.read(get_training_file(11)).corpus
    model = spicefast.train(corpus, "kn")
    prefixes = sample_prefixes(corpus, MILLION)
    queries = [[corpus.bound, *row.tolist()][1 - model.info()["order"] :] for row in prefixes.slice(0, 3000)]
    peer = prepare_tokengrams(corpus, tmp_path, queries)
    ours = partial(model.rank, prefixes, threads=threads)
    actual = compare_speed(
        lambda: ours().symbols, lambda: peer("rank")[0], "tokengrams", 500, MILLION, len(queries), 3
    )
    peer_top_symbols = np.array(peer("rank")[1])[:, :1]
    assert (
        np.mean(
            (actual[:3000] == np.where(peer_top_symbols == corpus.bound, -1, peer_top_symbols)).any(axis=1)
        )
        > 0.8
    )
