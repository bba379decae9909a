"""Exports to ARPA and word2vec files."""

import numpy as np
import pytest

import spicefast
from spicefast import UsageError
from tests.samples import SMALL, get_ring_sequences


def compute_arpa_probability(table, words):
    if words in table:
        return table[words][0]
    return table.get(words[:-1], (1, 1))[1] * compute_arpa_probability(table, words[1:])


@pytest.mark.parametrize(
    "options", [*(SMALL[x] for x in ("kn", "kn-order-9", "wngm")), {"method": "kn", "order": 1}]
)
def test_arpa_export_matches_model_probabilities(run, tmp_path, options):
    rows = [[f"step {x}" for x in row] for row in get_ring_sequences()]
    model = spicefast.train(rows, output=tmp_path / "model", threshold=False, **options)
    assert run("export", tmp_path / "model", "-o", tmp_path / "model.arpa").status == 0
    header, *sections, footer = (tmp_path / "model.arpa").read_text().split("\n\n")
    entries = [[line.split("\t") for line in section.splitlines()[1:]] for section in sections]
    assert (header.splitlines()[1:], footer) == (
        [f"ngram {n}={len(x)}" for n, x in enumerate(entries, 1)],
        "\\end\\\n",
    )
    table = {
        tuple(x[1].split()): (10 ** float(x[0]), 10 ** float([*x, 0][2])) for part in entries for x in part
    }
    for prefix in [], rows[0][:2], rows[1][:12], ["step 3", "step 3", "step 1"]:
        rankings = model.rank([prefix], 8)
        context = ["<s>", *(x.replace(" ", "_") for x in prefix)]
        actual = [
            compute_arpa_probability(table, (*context, (x or "</s>").replace(" ", "_"))) for x in rankings[0]
        ]
        np.testing.assert_allclose(actual, rankings.probs[0], rtol=1e-4)


@pytest.mark.parametrize("word", ["<unk>", "<UNK>", "other"])
def test_arpa_export_has_one_unknown_word(word, tmp_path):
    spicefast.train([["a", word, "b"], ["a", "b"]], "kn", order=2, threshold=False).export(
        tmp_path / "x.arpa"
    )
    header, unigrams, *_ = (tmp_path / "x.arpa").read_text().split("\n\n")
    entries = [line.split("\t") for line in unigrams.splitlines()[1:]]
    assert f"ngram 1={len(entries)}" in header.splitlines()
    ((log_prob, *_),) = (entry for entry in entries if entry[1].lower() == "<unk>")
    assert (float(log_prob) == -99) == (word == "other")


@pytest.mark.parametrize("name", ["mlp", "rnn"])
def test_word2vec_export_loads_in_gensim(trained, name, tmp_path):
    models = pytest.importorskip("gensim.models")
    trained(name).export(tmp_path / "symbols.vec.gz")
    vectors = models.KeyedVectors.load_word2vec_format(tmp_path / "symbols.vec.gz")
    assert vectors.index_to_key == list("0123456")
    np.testing.assert_allclose(vectors.vectors, trained(name).predictor.network.embedding[:7], atol=1e-6)


@pytest.mark.parametrize(("name", "file_name"), [("mlp", "x.arpa"), ("kn", "x.vec"), ("kn", "x.txt")])
def test_export_refuses_unsupported_format(trained, name, file_name, tmp_path):
    with pytest.raises(UsageError):
        trained(name).export(tmp_path / file_name)
    assert not list(tmp_path.iterdir())
