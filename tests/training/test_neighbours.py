import functools

import numpy as np
import pytest

import spicefast
from spicefast import Corpus
from spicefast.predictors.neighbours import Neighbours
from spicefast.training.neighbours import examples
from tests.samples import generate_baskets, serialize_model


@functools.cache
def get_basket_split():
    rows = generate_baskets(1200, 2500)
    return rows[:2000], rows[2000:]


@pytest.mark.parametrize("method", ["auto", "compact"])
def test_auto_selects_only_neighbours_for_sparse_catalogue(method):
    train, test = get_basket_split()
    model = spicefast.train(train, method, epochs=2)
    options = {"top": 20, "last": True, "no_end": True}
    assert isinstance(model.predictor.unwrap(), Neighbours)
    ngram_scores = spicefast.train(train, "kn").evaluate(test, **options)
    assert model.evaluate(test, **options)["recall"] > 1.5 * ngram_scores["recall"]
    assert model.surprise([test[0], list(range(0, 1200, 100))]).score.argmax() == 1


def test_neighbours_training_is_independent_of_thread_count():
    serial, parallel = (
        spicefast.train(get_basket_split()[0][:300], "neighbours", epochs=1, threads=n) for n in (1, 2)
    )
    assert serialize_model(serial) == serialize_model(parallel)


def test_neighbours_training_stops_when_budget_expires():
    model = spicefast.train(get_basket_split()[0], "neighbours", epochs=1_000_000, budget=0.001)
    assert model.info()["cut_short_by"] == "budget"
    assert model.evaluate(get_basket_split()[1])["perplexity"] < 300


@pytest.mark.parametrize("fold_index", range(3))
def test_build_fold_excludes_scorer_examples_from_table_data(fold_index):
    """Every event has a unique symbol here."""
    lengths = np.random.default_rng(0).integers(30, size=100)
    corpus = Corpus(np.arange(lengths.sum()), np.append(0, np.cumsum(lengths)))
    eos_id = corpus.bound
    table_corpus, (windows, targets, may_end) = examples.build_fold(corpus, fold_index, eos_id)
    assert sorted([*table_corpus.symbols, *targets[targets != eos_id]]) == corpus.symbols.tolist()
    has_predecessor = (targets != eos_id) & (windows[:, -1] != eos_id)
    assert (targets == windows[:, -1] + 1)[has_predecessor].all()
    assert (targets[may_end] == eos_id).sum() == (targets == eos_id).sum() == 4


@pytest.mark.parametrize("fold_index", range(2))
def test_build_fold_holds_out_suffix_of_single_sequence(fold_index):
    table_corpus, (_, targets, _) = examples.build_fold(Corpus.from_sequences([range(100)]), fold_index, 100)
    assert (table_corpus.symbols.tolist(), targets.tolist()) == (list(range(90)), list(range(90, 101)))


@pytest.mark.parametrize("name", list(Neighbours.ARRAYS))
def test_neighbours_validate_rejects_inconsistent_arrays(trained, name):
    predictor = trained("neighbours").predictor
    with pytest.raises(ValueError, match=f"`{name}` must have shape"):
        Neighbours(
            "neighbours",
            predictor.vocabulary,
            predictor.arrays | {name: predictor.arrays[name][:-1]},
            predictor.settings,
        ).validate()
