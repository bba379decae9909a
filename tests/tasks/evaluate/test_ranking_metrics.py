"""Recall, MRR and NDCG of filtered and unfiltered rankings."""

import json

import numpy as np
import pytest

from spicefast import DataError, UsageError
from tests.samples import get_ring_sequences


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("filters", [{}, {"no_end": True, "no_repeats": True}, {"only": [1, 2, 3, 4]}])
@pytest.mark.parametrize("top", [2, 7])
def test_evaluate_recall_mrr_and_ndcg_match_definitions(trained, last, filters, top):
    model = trained("kn")
    rows = [[], [99], *get_ring_sequences()[:30]]
    examples = [(row[:n], [*row, None][n]) for row in rows for n in range(len(row) + 1)]
    examples = (
        [(row[:-1], row[-1]) for row in rows if row]
        if last
        else [x for x in examples if x[1] is not None or not filters]
    )
    rankings = model.rank([prefix for prefix, _ in examples], top, **filters)
    ranks = np.array(
        [
            x.index(target) + 1 if target in x else np.inf
            for x, (_, target) in zip(rankings, examples, strict=True)
        ]
    )
    result = model.evaluate(rows, top=top, last=last, **filters)
    assert [result[x] for x in ("positions", "recall", "mrr", "ndcg")] == pytest.approx(
        [len(examples), np.isfinite(ranks).mean(), np.mean(1 / ranks), np.mean(1 / np.log2(ranks + 1))]
    )


@pytest.mark.parametrize("model_arguments", [["--folds", 2, "--method", "kn"], ["--method", "kn"], None])
def test_evaluate_command_accepts_ranking_options(run, files, model_arguments):
    files.out.write_text("5\n")
    command = [
        "evaluate",
        files.train,
        *(model_arguments or ["--model", files.model]),
        "--top",
        3,
        "--last",
        "--only",
        files.out,
    ]
    rows = [row for row in get_ring_sequences()[400 * (model_arguments == ["--method", "kn"]) :] if row]
    result = json.loads(run(*command, "--json").out)
    assert "rest_similarity" not in result
    assert result["recall"] == result["mrr"] == result["baseline"]["recall"]
    assert result["recall"] == pytest.approx(np.mean([row[-1] == 5 for row in rows]))
    assert "Recall@3" in run(*command, "--report", files.directory / "a.html").out
    assert "MRR@3" in (files.directory / "a.html").read_text()


def test_evaluate_rejects_undefined_ranking_metrics(trained):
    with pytest.raises(DataError, match="are empty"):
        trained("kn").evaluate([[]], last=True)
    with pytest.raises(UsageError, match="recall of their own"):
        trained("kn").evaluate([[1]], top=3, anomalous=[[2]])
