import numpy as np

import spicefast
from spicefast import Corpus
from spicefast.training.auto import policy
from spicefast.training.auto.candidate import Candidate
from spicefast.training.auto.selection import Selection
from spicefast.training.context import TrainingContext
from spicefast.training.splitting.holdout import HoldoutSplit
from tests.training.auto.helpers import CyclePredictor


def build_selection(members, latencies_ns, families):
    context = TrainingContext(
        HoldoutSplit(Corpus.from_sequences([np.arange(15) % 3] * 3000), 0),
        CyclePredictor.vocabulary,
        threads=2,
    )
    selection = Selection(context)
    for member, latency, family in zip(members, latencies_ns, families, strict=True):
        selection.add(Candidate("", member, None, family, latency))
    return selection


def test_choose_members_trades_accuracy_against_latency():
    # The first member is correct at 10 of 15 lengths, the second at the others, and the third at none.
    members = [
        CyclePredictor(lambda n: n >= 5),
        CyclePredictor(lambda n: n < 5),
        CyclePredictor(lambda n: n < 0),
    ]
    selection = build_selection(members, [100, 100_000, 100], "abc")
    assert {0, 1} <= set(selection.choose_members(policy.LatencyPenalty(0.01, 0)))
    assert 1 not in selection.choose_members(policy.LatencyPenalty(1, 0))
    assert 1 in selection.choose_members(policy.LatencyPenalty(1, 200_000))
    assert 1 in selection.choose_members(policy.LatencyPenalty(1, 0), required=(1,))


def test_choose_members_keeps_one_per_group_and_drops_redundant_members():
    members = [CyclePredictor(lambda n: n >= 5), CyclePredictor(lambda n: n < 5)]
    assert build_selection(members, [100, 100], "aa").choose_members(policy.AUTO_PENALTY) == (0,)
    members = [spicefast.train([np.arange(15) % 3] * 3000, "kn", order=n).predictor for n in (1, 16)]
    assert build_selection(members, [100, 100], "ab").choose_members(policy.AUTO_PENALTY) == (1,)


def test_add_trained_with_less_validation_data_keeps_training_data():
    selection = build_selection([CyclePredictor(lambda n: n >= 5)], [100], "a")
    context = selection.context
    selection.add_trained(
        selection.candidates[0], context.with_split(context.split.subsample_train(1000).limit_validation(500))
    )
    assert selection.context.train is context.train
    assert (
        [len(x.target_probs) for x in selection.scores]
        == [selection.context.valid.positions] * 2
        < [600, 600]
    )
