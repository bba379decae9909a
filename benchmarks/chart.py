"""Measure accuracy and speed on one SPiCe problem, and draw them.

With `--redraw`, the chart is drawn again from the saved measurements.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

os.environ["RAYON_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import matplotlib.pyplot as plt
import numpy as np

import spicefast
from benchmarks import stock
from benchmarks.workloads import (
    find_public_set,
    find_training_file,
    get_or_train_model,
    sample_spliced_prefixes,
)

PROBLEM = 8
ROUND_COUNT = 5
DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"


def prepare_ranking(file, prefixes):
    # Reload the model, so that its top-k cache is empty in each round.
    model = spicefast.load(file, device="cpu")
    return lambda: model.rank(prefixes, threads=1).symbols


def list_candidates(path, corpus, directory):
    """Yield (name, is_ours, prefix count, function that maps prefixes to the callable to time)."""
    for method, count in {
        "auto": 30_000,
        "mlp": 200_000,
        "compact": 500_000,
        "kn": 1_000_000,
    }.items():
        yield method, True, count, partial(prepare_ranking, get_or_train_model(path, method, PROBLEM))
    mlp = get_or_train_model(path, "mlp", PROBLEM)
    vocabulary = spicefast.load(mlp).vocabulary
    for name, engine in {"MLP in onnxruntime": stock.PLAIN_EXPORT, "MLP, int8": "quantize_static"}.items():

        def prepare(prefixes, engine=engine):
            run = stock.prepare_engines(mlp, vocabulary.encode(prefixes), 1, directory)[engine]
            return lambda: vocabulary.numbers[select_top_5(np.concatenate(run()))]

        yield name, False, 20_000, prepare
    yield "vlmc", False, 20_000, fit_markov_chain(corpus)


def fit_markov_chain(corpus):
    """A depth of 2 scores best on this problem. The symbol `end` delimits each sequence."""
    import vlmc

    end = corpus.bound
    chain = vlmc.VLMC(end + 1, max_depth=2)
    chain.fit([[end, *row.tolist(), end] for row in corpus])

    def prepare(prefixes):
        rows = [[end, *row.tolist()][-2:] for row in prefixes]
        symbols = np.append(np.arange(end), -1)
        return lambda: symbols[select_top_5(np.array(list(map(chain.predict_proba, rows))))]

    return prepare


def select_top_5(rows):
    return np.argsort(-rows, axis=1)[:, :5]


def measure_candidates():
    data_directory = Path(os.environ["SPICEFAST_DATA"])
    training_path = find_training_file(data_directory, PROBLEM)
    prefixes_path, targets = find_public_set(data_directory, PROBLEM)
    corpus = spicefast.read(training_path).corpus
    results = {}
    prefixes = sample_spliced_prefixes(corpus, 1_000_000)
    with tempfile.TemporaryDirectory() as directory:
        entries = list(list_candidates(training_path, corpus, Path(directory)))
        for name, is_ours, _, prepare in entries:
            score = spicefast.score(prepare(spicefast.read(prefixes_path).corpus)(), targets)
            results[name] = {"ours": is_ours, "ndcg5": round(score, 4), "rates": []}
        # Interleave the candidates, because CPU speed drifts.
        for name, _, count, prepare in entries * ROUND_COUNT:
            workload = prepare(prefixes.slice(0, count))
            start_time = time.perf_counter()
            workload()
            results[name]["rates"].append(round(count / (time.perf_counter() - start_time)))
    (DOCS_DIRECTORY / "chart.json").write_text(json.dumps(results, indent=1) + "\n")


def draw_chart():
    plt.rcParams |= {"svg.hashsalt": "spicefast", "svg.fonttype": "none", "font.size": 10}
    figure, axes = plt.subplots(figsize=(7.5, 3.8), layout="constrained")
    for name, result in json.loads((DOCS_DIRECTORY / "chart.json").read_text()).items():
        point = statistics.median(result["rates"]), result["ndcg5"]
        colour = "#1769aa" if result["ours"] else "#7b8794"
        axes.plot(*point, "o" if result["ours"] else "s", color=colour)
        # The one peer with close neighbours on both sides is labelled above its point.
        label = f"spicefast {name}" if result["ours"] else name
        is_label_above = result["ours"] or "onnxruntime" in name
        label_options = {
            "textcoords": "offset points",
            "ha": "center",
            "va": "bottom" if is_label_above else "top",
        }
        axes.annotate(label, point, (0, 7 if is_label_above else -7), color=colour, **label_options)
    axes.set(xscale="log", xlabel="Prefixes ranked a second, on one core", ylabel="NDCG@5")
    axes.set_title(f"SPiCe problem {PROBLEM}: up and to the right is better", fontsize=11)
    axes.margins(0.17, 0.18)
    axes.grid(color="#e4e7eb")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS_DIRECTORY / "chart.svg", metadata={"Date": None, "Creator": None})
    return figure


if __name__ == "__main__":
    if "--redraw" not in sys.argv:
        measure_candidates()
    draw_chart()
