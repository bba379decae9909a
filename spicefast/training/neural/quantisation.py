"""Calibrate a network's int8 quantisation, and measure the resulting loss in NDCG@5."""

from dataclasses import replace

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import iter_prefix_batches, zero_prefix_lengths
from spicefast.data.windows import extract_windows
from spicefast.engine import cpu_lstm, graphs, runtime
from spicefast.engine.cpu import CpuEngine, build_cpu_engine
from spicefast.engine.network import MAX_INT8_NDCG_LOSS, LayerQuantization, Network, QuantizationConfig
from spicefast.predictors.states import States
from spicefast.tasks.evaluate.evaluation import compute_validation_ndcg
from spicefast.tasks.evaluate.metrics import compute_expected_ndcg
from spicefast.training.context import TrainingContext
from spicefast.training.overhead import estimate_overhead_seconds
from spicefast_kernels import Array, topk
from spicefast_kernels.networks import fold

_SAMPLE_SIZE = 8192
_MAX_CELLS = 1 << 24
# The fractions of a layer's output variance that its pruned units may account for, most aggressive first.
_PRUNED_VARIANCE_FRACTIONS = (0.1, 0.05, 0.02, 0.01, 0.003, 0.001, 1e-4, 0.0)
# The int8 kernels work on 16 columns at a time.
_COLUMN_ALIGNMENT = 16


def calibrate_int8(network: Network, context: TrainingContext) -> Network:
    sample = context.train.select(context.train.sample_mask(8 * _SAMPLE_SIZE, context.seed))
    _, sample, min_prefix_lengths = next(
        iter_prefix_batches(sample, zero_prefix_lengths(sample), 16 * _SAMPLE_SIZE)
    )
    if network.encoder.is_recurrent:
        return _calibrate_recurrent(network, sample, context)
    return _calibrate_and_prune(
        network,
        extract_windows(sample, min_prefix_lengths, network.window, network.vocabulary.eos_id, np.int32),
        context,
    )


def _calibrate_and_prune(network: Network, train_windows: Array, context: TrainingContext) -> Network:
    """Add the most pruned int8 config that costs at most `MAX_INT8_NDCG_LOSS` NDCG@5, or else an unpruned
    one.

    The loss on validation data is noisy, so a config must also stay within half of that tolerance when the
    fp32 network's probabilities on `train_windows` are taken as the true distribution.
    """
    valid = context.valid
    threads = context.threads
    rng = np.random.default_rng(context.seed)
    sample = train_windows[
        rng.choice(len(train_windows), min(_SAMPLE_SIZE, len(train_windows)), replace=False)
    ]
    # Some windows get random symbols, so that units which only rare inputs activate are not pruned as dead.
    noisy = sample[: len(sample) // 4 + 1].copy()
    noisy = np.where(
        rng.random(noisy.shape) < 0.2, rng.integers(network.vocabulary.input_size, size=noisy.shape), noisy
    )
    session = runtime.create_session(graphs.build_activations_graph(network))
    calibration_windows = np.concatenate([sample, noisy], dtype=np.int32)
    blocks = (
        session.run(None, {"windows": calibration_windows[start : start + 256]})
        for start in range(0, len(calibration_windows), 256)
    )
    activations = map(np.concatenate, zip(*blocks, strict=True))
    alignments = [fold.LANES if len(network.first_layers) == 1 else _COLUMN_ALIGNMENT] + [
        _COLUMN_ALIGNMENT
    ] * len(network.dense_layers)
    pruners = [
        _LayerPruner(x, layer.weight, n)
        for x, layer, n in zip(activations, network.dense_layers, alignments, strict=False)
    ]

    def configure_network(variance_fraction: float | None, loss: float | None = None) -> Network:
        return replace(
            network,
            int8=QuantizationConfig([layer.build_config(variance_fraction) for layer in pruners], loss),
        )

    # Each trial opens an engine, which takes about a tenth of the estimated overhead.
    trial_seconds = estimate_overhead_seconds(context, network.parameter_count) / 10
    if not (context.has_holdout and context.budget.remaining_seconds > 3 * trial_seconds):
        return configure_network(None)
    fp32_engine = CpuEngine(network, int8=False)
    probe = States(windows=sample[: max(_MAX_CELLS // network.vocabulary.output_size, 1)])
    reference_probs = fp32_engine.predict_proba(probe)
    fp32_expected_ndcg = _compute_expected_ndcg(reference_probs, reference_probs)
    fp32_validation_ndcg = compute_validation_ndcg(fp32_engine, valid, threads)
    for variance_fraction in _PRUNED_VARIANCE_FRACTIONS:
        if context.budget.remaining_seconds < 4 * trial_seconds:
            break
        engine = CpuEngine(configure_network(variance_fraction), int8=True)
        if (
            fp32_expected_ndcg - _compute_expected_ndcg(engine.predict_proba(probe), reference_probs)
            <= MAX_INT8_NDCG_LOSS / 2
        ):
            loss = fp32_validation_ndcg - compute_validation_ndcg(engine, valid, threads)
            if loss <= MAX_INT8_NDCG_LOSS:
                return configure_network(variance_fraction, loss)
    return configure_network(
        None,
        fp32_validation_ndcg
        - compute_validation_ndcg(CpuEngine(configure_network(None), int8=True), valid, threads),
    )


def _calibrate_recurrent(network: Network, sample: Corpus, context: TrainingContext) -> Network:
    """Add an int8 config without pruning, and the validation NDCG@5 that it loses."""
    _, sample, min_prefix_lengths = next(
        iter_prefix_batches(sample, zero_prefix_lengths(sample), _SAMPLE_SIZE)
    )
    padded_network = cpu_lstm.pad_lstm_to_simd_width(network)
    lstm = cpu_lstm.CpuLstm(padded_network, int8=False)
    if network.encoder.reads_prefix:
        features = lstm.run(sample, min_prefix_lengths)[0]
    else:
        features = lstm(
            extract_windows(sample, min_prefix_lengths, network.window, network.vocabulary.eos_id, np.int32)
        )
    activations = runtime.create_session(graphs.build_activations_graph(padded_network)).run(
        None, {"features": features}
    )
    config = QuantizationConfig(
        [LayerQuantization(max(float(np.abs(values).max()), 1e-6), [], []) for values in activations], None
    )
    if not context.has_holdout:
        return replace(network, int8=config)
    engines = (build_cpu_engine(replace(network, int8=config), int8) for int8 in (False, True))
    fp32_ndcg, int8_ndcg = (
        compute_validation_ndcg(engine, context.valid, context.threads) for engine in engines
    )
    return replace(network, int8=config._replace(loss=fp32_ndcg - int8_ndcg))


def _compute_expected_ndcg(probs: Array, reference_probs: Array) -> float:
    return compute_expected_ndcg(topk.select_top_k(probs, 5)[0], reference_probs)


class _LayerPruner:
    """Prunes one hidden layer's units, ranked by the variance that they contribute to the next layer."""

    def __init__(self, activations: Array, outgoing_weights: Array, alignment: int) -> None:
        self._alignment = alignment
        self._activation_max = max(float(np.abs(activations).max()), 1e-6)
        self._means = activations.mean(axis=0)
        importance = activations.var(axis=0).astype(np.float64) * np.square(outgoing_weights).sum(axis=0)
        self._order = np.argsort(importance, kind="stable")
        self._cumulative_importance = np.cumsum(importance[self._order]) / max(importance.sum(), 1e-300)

    def build_config(self, variance_fraction: float | None) -> LayerQuantization:
        width = len(self._order)
        kept_count = (
            width
            if variance_fraction is None
            else max(int(np.count_nonzero(self._cumulative_importance > variance_fraction)), 1)
        )
        dropped = np.sort(self._order[: max(width - -(-kept_count // self._alignment) * self._alignment, 0)])
        return LayerQuantization(
            self._activation_max, dropped.tolist(), [round(float(x), 6) for x in self._means[dropped]]
        )
