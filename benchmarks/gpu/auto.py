"""`auto` on a GPU compared with all CPU cores, on the SPiCe problems in SPICEFAST_DATA.

Without that data, the one problem is generated.
"""

import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import spicefast
from benchmarks.gpu.timing import report_goal, time_interleaved
from benchmarks.workloads import SPICE_PROBLEMS, find_public_set, find_training_file, sample_unshared_prefixes
from spicefast.benchmark.demo import SequenceGenerator
from spicefast.formats.lines import spice
from spicefast.parallel.threads import resolve_thread_count

PREFIX_COUNTS = {"cuda": 2_000_000, "cpu": 5000}
SCORE_TOLERANCE = 0.001
SPEEDUP_GOAL = 3
GENERATED = "generated"


def get_data_directory():
    return Path(os.environ["SPICEFAST_DATA"]) if "SPICEFAST_DATA" in os.environ else None


def list_problems():
    if (data_directory := get_data_directory()) is None:
        return [GENERATED]
    return [problem for problem in SPICE_PROBLEMS if any(data_directory.rglob(f"{problem}.spice.train*"))]


def train_models(device, directory):
    """Train each problem's model on one core, as for the CPU's figures, and write its prefixes."""
    with ProcessPoolExecutor(resolve_thread_count(None), get_context("spawn")) as pool:
        list(pool.map(partial(_prepare_problem, device, directory), list_problems()))


def _prepare_problem(device, directory, problem):
    if problem == GENERATED:
        corpus = SequenceGenerator(0).generate_sequences(5000)
    else:
        corpus = spicefast.read(find_training_file(get_data_directory(), problem)).corpus
    prefixes = sample_unshared_prefixes(corpus, PREFIX_COUNTS[device])
    (directory / f"{problem}.prefixes").write_bytes(spice.dumps(prefixes))
    if not (path := directory / f"{problem}.zip").exists():
        spicefast.train(corpus, output=path, device="cpu", threads=1, threshold=False, progress=False)


def time_file_to_file(device, directory):
    speedups = []
    failures = []
    for problem in list_problems():
        path = directory / f"{problem}.zip"
        if not path.exists():
            print(f"Problem {problem}: NOT RUN, because the part auto-models has not trained its model")
            failures.append(problem)
            continue
        cpu_model = spicefast.load(path, device="cpu")
        start_time = time.perf_counter()
        device_model = _load_graph(path, device)
        print(
            f"Problem {problem}: opened on {device_model.runs_on} in {time.perf_counter() - start_time:.1f} s"
        )
        if not _check_rankings(device_model, spicefast.load(path, device="cpu", precision="fp32"), problem):
            failures.append(problem)
            continue
        files = directory / f"{problem}.prefixes", directory / "rankings.npy"
        candidates = {
            "the graph": partial(device_model.infer, *files),
            "the CPU": partial(cpu_model.infer, *files),
        }
        speedups.append(time_interleaved(candidates, PREFIX_COUNTS[device], 3)[1]["the CPU"])
    if failures:
        raise SystemExit(f"These problems were not timed: {failures}")
    mean = statistics.geometric_mean(speedups)
    print(
        f"Geometric mean of {len(speedups)} problems: "
        f"the graph is {mean:.2f}x {resolve_thread_count(None)} cores"
    )
    if device == "cuda":
        report_goal(f"{SPEEDUP_GOAL} times the CPU", mean >= SPEEDUP_GOAL)


def _load_graph(path, device):
    """With `--device cpu`, the exported graph runs on the CPU provider."""
    if device == "cpu":
        model = spicefast.load(path, device="cpu")
        path = path.with_suffix(".onnx")
        model.export(path)
    return spicefast.load(path, device=device)


def _check_rankings(model, reference, problem):
    """Return whether `model` scores as `reference` does on the public set, or else ranks as it does."""
    if problem == GENERATED:
        prefixes = SequenceGenerator(0).generate_prefixes(5000)[0]
        top_symbols = [x.rank(prefixes, 1).symbols for x in (model, reference)]
        agreement = np.mean(np.equal(*top_symbols))
        print(f"It has the best symbol of the CPU in fp32 for {agreement:.2%} of the prefixes")
        return agreement > 0.99
    prefixes, targets = find_public_set(get_data_directory(), problem)
    score, expected = (spicefast.score(x.rank(prefixes), targets) for x in (model, reference))
    print(f"NDCG@5 {score:.5f}, and {expected:.5f} on the CPU in fp32")
    return abs(score - expected) <= SCORE_TOLERANCE
