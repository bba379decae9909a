import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spicefast import Corpus
from spicefast.training.splitting.holdout import HoldoutSplit
from tests.samples import get_ring_sequences


def convert_to_lists(corpus):
    return [row.tolist() for row in corpus]


@given(st.lists(st.sampled_from([0, 1, 7, 30, 400, 9000]), min_size=1, max_size=40), st.booleans())
def test_holdout_split_bounds_validation_size_and_loses_no_symbols(lengths, holds_out_newest):
    corpus = Corpus(np.arange(sum(lengths)), np.cumsum([0, *lengths]))
    split = HoldoutSplit(corpus, 0, holds_out_newest)
    if not split.has_holdout:
        assert split.train is split.valid is corpus
        assert corpus.positions < 1000
        return
    assert sorted([*split.train.symbols, *split.valid.symbols]) == corpus.symbols.tolist()
    assert 0 < split.valid.positions <= corpus.positions / 5 + len(corpus)
    assert set(split.valid.symbols) <= set(split.refit_data.symbols)
    # Every sequence in `refit_data` starts where an original sequence starts.
    assert {row[0] for row in split.refit_data if len(row)} <= set(corpus.offsets)


def test_holdout_split_keeps_short_sequences_whole():
    corpus = Corpus.from_sequences(get_ring_sequences())
    split = HoldoutSplit(corpus, 0)
    assert sorted(convert_to_lists(split.train) + convert_to_lists(split.valid)) == sorted(
        get_ring_sequences()
    )
    assert split.valid.positions == pytest.approx(corpus.positions / 10, rel=0.05)
    assert (
        convert_to_lists(split.valid)
        == convert_to_lists(HoldoutSplit(corpus, 0).valid)
        != convert_to_lists(HoldoutSplit(corpus, 1).valid)
    )


def test_holdout_split_takes_contiguous_newest_range_before_end():
    split = HoldoutSplit(Corpus.from_sequences([[n] for n in range(1000)]), 0, holds_out_newest=True)
    assert [n for n in split.train.symbols if n >= 934] == list(range(984, 1000))


def test_holdout_split_takes_range_near_end_of_long_sequences():
    split = HoldoutSplit(Corpus.from_sequences([range(999), range(999)]), 0)
    assert convert_to_lists(split.train) == [[*range(866), *range(966, 999)]] * 2
    assert convert_to_lists(split.valid) == [list(range(866, 966))] * 2


def test_refit_data_contains_all_validation_symbols():
    split = HoldoutSplit(Corpus(np.arange(600_000), [0, 300_000, 600_000]), 0)
    assert np.isin(split.valid.symbols, split.refit_data.symbols).all()


def test_limit_validation_keeps_training_data():
    split = HoldoutSplit(Corpus.from_sequences(get_ring_sequences() * 10), 0)
    limited = split.limit_validation(500)
    assert limited.train is split.train
    assert 400 < limited.valid.positions <= 500
    assert limited.refit_data.symbols.tolist() == split.valid.symbols[-500:].tolist()
