"""Find the SPiCe problem files, run the jobs that have no cached result, and build the report."""

import hashlib
import json
import logging
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from numba.core import event

import spicefast_kernels
from spicefast import api
from spicefast.benchmark import published
from spicefast.errors import DataError, SpicefastError, UnavailableError, UsageError
from spicefast.options import Device, Split, validate_option
from spicefast.parallel.threads import resolve_thread_count
from spicefast.store.files import PathLike, atomic_write, check_output
from spicefast.training.extra import require_train_extra
from spicefast.training.registry import METHODS

_log = logging.getLogger(__name__)
_FILE_NAME_PATTERN = re.compile(
    r"(\d+)\.spice\.(train|(?:prefix|target)\.(?:public|private))(?:\.gz)?", re.IGNORECASE
)
_BASELINE = "spectral-baseline"
_DEFAULT_METHODS = ("3gram", _BASELINE, "wngm", "kn", "spectral", "mlp", "cnn", "lstm")
_GPU_METHODS = [name for name, method in METHODS.items() if method.may_use_gpu()]
_CACHE_ROOT_KEY = "spicefast_benchmark"


def run_benchmark(
    folder: PathLike,
    methods: Sequence[str] | None = None,
    problems: Sequence[int] | None = None,
    *,
    split: Split = "public",
    results: PathLike | None = None,
    seed: int = 0,
    device: Device = "auto",
    threads: int | None = None,
    scheduler: str | None = None,
) -> dict[str, Any]:
    """Train each method on each SPiCe problem, and score it beside the published scores.

    A run that fails is reported, and the others go on.

    Args:
        folder: The competition's archive, whose files may be gzipped.
        methods: Those of `train`, or "spectral-baseline". By default the paper's six, "kn" and "spectral".
        problems: Their numbers. By default, 1 to 15.
        split: The test sets to show: "public" or "private".
        results: A file that keeps each result, so that a later call with the same code and data reuses it.
        seed, device, threads: As in `train`.
        scheduler: A Dask scheduler's address, or "local". Its workers then share the runs.

    Returns:
        What `spicefast benchmark --json` prints.

    Example:
        >>> _ = spicefast.sample("paper")
        >>> report = spicefast.run_benchmark("spice", ["3gram", "kn"], [0])
        >>> [run["method"] for run in report["results"]]
        ['3gram', 'kn']
    """
    seed = validate_option("seed", seed)
    device = validate_option("device", device)
    split = validate_option("split", split)
    methods = _resolve_methods(methods)
    files_by_problem, skipped = _find_problem_files(
        folder, list(dict.fromkeys(published.PROBLEMS if problems is None else map(int, problems))), split
    )
    cache = _ResultCache(results)
    cache_keys = {}
    source_digest = compute_code_digest()
    failed = []
    for problem, files in files_by_problem.items():
        digests = {role: _hash_file(path) for role, path in sorted(files.items())}
        for method in methods:
            identity = json.dumps([source_digest, method, seed, device, digests])
            cache_keys[problem, method] = hashlib.sha256(identity.encode()).hexdigest()
    pending_pairs = [pair for pair, key in cache_keys.items() if key not in cache.done]
    for problem, method in (pair for pair in cache_keys if pair not in pending_pairs):
        _log.info(
            "Problem %d, %s: %.4f (done earlier).",
            problem,
            method,
            cache.done[cache_keys[problem, method]][split],
        )
    jobs = [(files_by_problem[problem], method, seed, device) for problem, method in pending_pairs]
    for job_index, result in _run_jobs(jobs, threads, scheduler):
        problem, method = pending_pairs[job_index]
        if isinstance(result, str):
            _log.warning("Problem %d, %s failed: %s", problem, method, result)
            failed.append({"problem": problem, "method": method, "error": result})
            del cache_keys[problem, method]
        else:
            cache.add(cache_keys[problem, method], result)
            _log.info("Problem %d, %s: %.4f.", problem, method, result[split])
    runs = []
    for (problem, method), key in cache_keys.items():
        run = cache.done[key]
        published_score = published.get_public_score(method, problem) if split == "public" else None
        runs.append(
            {"problem": problem, "method": method, **run, "score": run[split], "published": published_score}
        )
    # Sums can be compared only if they are over the same problems.
    comparable_runs = [run for run in runs if all(run["problem"] != failure["problem"] for failure in failed)]
    selection = _select_best_methods(comparable_runs)
    return {
        "split": split,
        "results": runs,
        "sums": {
            method: _sum_scores([run for run in comparable_runs if run["method"] == method])
            for method in methods
        },
        "selection": selection,
        "selection_sum": _sum_scores(selection) if selection else None,
        "skipped": skipped,
        "failed": failed,
    }


def compute_code_digest() -> str:
    """Hash spicefast's source. The digest is part of each cache key, so a code change invalidates results."""
    roots = Path(__file__).parents[1], Path(spicefast_kernels.__path__[0])
    sources = (path.read_bytes() for root in roots for path in sorted(root.rglob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()


def _run_jobs(
    jobs: list[tuple[dict[str, Path], str, int, Device]], threads: int | None, scheduler: str | None
) -> Iterator[tuple[int, dict[str, Any] | str]]:
    """Yield each job's index in completion order, with its result or its error message."""
    if scheduler is None:
        yield from enumerate(_try_run_job(*job, resolve_thread_count(threads)) for job in jobs)
        return
    from spicefast.cluster.connection import connect_cluster

    threads_per_job = 1 if scheduler == "local" else resolve_thread_count(threads or 1)
    use_gpus = any(device != "cpu" and name in _GPU_METHODS for _, name, _, device in jobs)
    with connect_cluster(scheduler, threads, use_gpus) as cluster:
        yield from cluster.as_completed(_try_run_job, [(*job, threads_per_job) for job in jobs])


def _resolve_methods(methods: Sequence[str] | None) -> list[str]:
    methods = [methods] if isinstance(methods, str) else methods
    known_methods = (*METHODS, _BASELINE)
    if unknown_methods := [method for method in methods or () if method not in known_methods]:
        raise UsageError(
            f"There is no method {unknown_methods[0]!r}. Choose from: {', '.join(known_methods)}."
        )
    selected_methods = list(dict.fromkeys(methods or _DEFAULT_METHODS))
    if networks := [
        method for method in selected_methods if method in METHODS and METHODS[method].is_network()
    ]:
        try:
            require_train_extra(f"Method {networks[0]}")
        except UnavailableError:
            if methods:
                raise
            _log.warning("Leaving out %s: they need the `train` extra.", ", ".join(networks))
            return [method for method in selected_methods if method not in networks]
    return selected_methods


def _find_problem_files(
    archive_directory: PathLike, problems: list[int], split: Split
) -> tuple[dict[int, dict[str, Path]], list[int]]:
    """Return the files of each problem that can be run, by role, and the problems that cannot."""
    if not Path(archive_directory).is_dir():
        raise DataError(
            f"{archive_directory} is not a folder. Unpack the SPiCe archive, and name its folder."
        )
    files: dict[int, dict[str, Path]] = defaultdict(dict)
    for path in sorted(
        Path(directory, name)
        for directory, _, names in os.walk(archive_directory, followlinks=True)
        for name in names
    ):
        if (match := _FILE_NAME_PATTERN.fullmatch(path.name)) and path.is_file():
            files[int(match[1])].setdefault(match[2].lower(), path.absolute())
    files_by_problem = {}
    skipped = []
    for problem in problems:
        if missing_roles := [
            role for role in ("train", f"prefix.{split}", f"target.{split}") if role not in files[problem]
        ]:
            _log.warning("Skipping problem %d: there is no %d.spice.%s.", problem, problem, missing_roles[0])
            skipped.append(problem)
        else:
            files_by_problem[problem] = files[problem]
    if not files_by_problem:
        raise DataError(
            f"{archive_directory} holds none of those problems with a {split} test set. Check the folder."
        )
    return files_by_problem, skipped


def _hash_file(path: Path) -> str | None:
    try:
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError:
        # The job reports the error when it reads the file.
        return None


def _try_run_job(*job: Any) -> dict[str, Any] | str:
    try:
        return _run_job(*job)
    except UnavailableError:
        # A missing device is not specific to one problem, so abort the benchmark.
        raise
    except (SpicefastError, OSError, MemoryError) as error:
        return str(error) or "Out of memory."


def _run_job(files: dict[str, Path], name: str, seed: int, device: Device, threads: int) -> dict[str, Any]:
    method = "spectral" if name == _BASELINE else name
    method_options: dict[str, Any] = {"baseline": True} if name == _BASELINE else {}
    options = {"seed": seed, "device": device if method in _GPU_METHODS else "cpu", "threshold": False}
    model, seconds = _time_call(
        api.train, files["train"], method, threads=threads, **options, **method_options
    )
    if model.interrupted:
        raise KeyboardInterrupt
    result: dict[str, Any] = {"train_seconds": seconds}
    model.warm_up()
    for split in get_args(Split):
        result[split] = None
        if {f"prefix.{split}", f"target.{split}"} <= files.keys():
            rankings, seconds = _time_call(model.rank, files[f"prefix.{split}"], threads=threads)
            result.setdefault("rank_seconds", seconds)
            result[split] = api.score(rankings.symbols, files[f"target.{split}"])
    return result


def _time_call[Result](function: Callable[..., Result], *args: Any, **options: Any) -> tuple[Result, float]:
    """Return the result of `function` and its elapsed seconds, excluding Numba's compile and load time."""
    compile_seconds = list[float]()
    start_time = time.perf_counter()
    with event.install_timer("numba:compiler_lock", compile_seconds.append):
        result = function(*args, **options)
    return result, time.perf_counter() - start_time - sum(compile_seconds)


def _select_best_methods(runs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return, per problem, the private score of the best method on the public set, as the paper does."""
    fully_scored_runs = [run for run in runs if run["public"] is not None and run["private"] is not None]
    selection = []
    for problem in dict.fromkeys(run["problem"] for run in fully_scored_runs):
        best_run = max(
            (run for run in fully_scored_runs if run["problem"] == problem), key=lambda run: run["public"]
        )
        published_score = published.get_selected_private_score(problem)
        selection.append(
            {
                "problem": problem,
                "method": best_run["method"],
                "score": best_run["private"],
                "published": published_score,
            }
        )
    return selection


def _sum_scores(runs: list[dict[str, Any]]) -> dict[str, Any]:
    runs = [
        run
        for run in runs
        if run["problem"] in published.PROBLEMS and run["problem"] not in published.DEFECTIVE_PROBLEMS
    ]
    published_scores = [run["published"] for run in runs]
    return {
        "problems": [run["problem"] for run in runs],
        "score": sum(run["score"] for run in runs),
        "published": sum(published_scores) if published_scores and None not in published_scores else None,
    }


class _ResultCache:
    """Results of completed runs by cache key. Each `add` atomically rewrites the whole file."""

    def __init__(self, path: PathLike | None) -> None:
        self._path = path
        self.done: dict[str, dict[str, Any]] = {}
        if path is None:
            return
        if path == "-":
            raise UsageError("The results are read again to resume, so they need a file. Name one.")
        check_output(path)
        if Path(path).exists():
            try:
                self.done = dict(json.loads(Path(path).read_bytes())[_CACHE_ROOT_KEY])
            except (ValueError, LookupError, TypeError) as error:
                raise DataError(
                    f"{path} is not a file of benchmark results. Name another for the results."
                ) from error

    def add(self, key: str, result: dict[str, Any]) -> None:
        self.done[key] = result
        if self._path is not None:
            with atomic_write(self._path) as stream:
                stream.write(json.dumps({_CACHE_ROOT_KEY: self.done}).encode())
