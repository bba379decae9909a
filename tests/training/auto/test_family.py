"""A model family joins `auto` through its own class and one entry in `registry.AUTO_FAMILIES`."""

from functools import partial

import pytest

import spicefast
from spicefast import UnavailableError
from spicefast.training import registry
from spicefast.training.auto.candidate import Candidate
from spicefast.training.auto.family import MemberFamily
from spicefast.training.ngram.fit import fit_kneser_ney
from tests.samples import get_ring_sequences


class BigramFamily(MemberFamily):
    name = "toy bigram"
    budget_fraction = 0.01

    def add_members(self, context, selection):
        assert context.budget.remaining_seconds < 0.02 * selection.context.budget.remaining_seconds
        fit = partial(fit_kneser_ney, vocabulary=context.vocabulary, order=2, smoothing_parameters=None)
        refit = partial(fit, context.corpus)
        candidate = Candidate(self.name, fit(context.train), refit, group=self.name, latency=30)
        selection.add_trained(candidate, context)


class InapplicableFamily(BigramFamily):
    name = "inapplicable model"

    def is_applicable(self, context):
        return False


class FailingFamily(MemberFamily):
    name = "failing model"

    def add_members(self, context, selection):
        raise UnavailableError("The device failed.")


def register_families(monkeypatch, *families, predictor=None):
    specs = [registry.FamilySpec(f"{__name__}:{family.__name__}", predictor) for family in families]
    monkeypatch.setattr(registry, "AUTO_FAMILIES", [registry.AUTO_FAMILIES[0], *specs])


@pytest.mark.parametrize("other_family", [InapplicableFamily, FailingFamily])
def test_registered_family_is_candidate_and_skipped_family_is_not(monkeypatch, tmp_path, other_family):
    register_families(monkeypatch, other_family, BigramFamily)
    spicefast.train(get_ring_sequences(), budget=100_000, output=tmp_path / "model")
    names = [row["name"] for row in spicefast.load(tmp_path / "model").info()["candidates"]]
    assert [name for name in names if not name.startswith("kn")] == ["toy bigram"]


def test_registered_family_makes_its_predictor_loadable(monkeypatch):
    register_families(monkeypatch, BigramFamily, predictor="toy:Predictor")
    assert "toy:Predictor" in registry.list_predictor_classes()
