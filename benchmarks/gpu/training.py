"""Time `train` end to end, on the demo's generated data."""

import time

import spicefast
from benchmarks.test_training import train_pytorch_baseline
from spicefast.benchmark.demo import SequenceGenerator
from spicefast.tasks.evaluate.metrics import compute_observed_ndcg

THREADS = 2
# On the CPU, these methods come within 0.02 of the best possible NDCG@5.
SCORE_TOLERANCE = 0.03


def _time_training(method, sequence_count, device, **options):
    """Print the duration, the score and the optimal score. Return (model, corpus, seconds)."""
    source = SequenceGenerator(0)
    options = {"device": device, "threads": THREADS, "progress": False, **options}
    corpus = source.generate_sequences(sequence_count)
    # Warm up, to exclude kernel compilation and CUDA initialisation.
    spicefast.train(corpus.slice(0, 200), method, **options | {"epochs": 1})
    start_time = time.perf_counter()
    model = spicefast.train(corpus, method, **options)
    seconds = time.perf_counter() - start_time
    prefixes, targets, optimal_rankings = source.generate_prefixes(5000)
    score, optimal_score = (
        compute_observed_ndcg(x, targets) for x in (model.rank(prefixes).symbols, optimal_rankings)
    )
    print(
        f"{method}, {corpus.positions:,} positions: {seconds:.1f} s, "
        f"NDCG@5 {score:.4f} of {optimal_score:.4f}"
    )
    if score < optimal_score - SCORE_TOLERANCE:
        raise SystemExit(f"{method} did not learn the source.")
    return model, corpus, seconds


def time_mlp_training(device, directory):
    model, corpus, our_seconds = _time_training("mlp", 20_000, device, vectors="learned")
    score, peer_seconds = train_pytorch_baseline(corpus, THREADS, device)
    print(f"On validation data it has {model.info()['validation_ndcg5']:.4f}")
    print(
        f"A plain PyTorch loop reaches its best, {score:.4f}, "
        f"in {peer_seconds:.1f} s: {peer_seconds / our_seconds:.2f}x"
    )


def time_mixture_training(device, directory):
    for method in "auto", "compact":
        _time_training(method, 3000, device)
