from dataclasses import replace

import numpy as np
import pytest
import torch

import spicefast
from spicefast import Corpus, SpicefastError, Vocabulary
from spicefast.data.prefixes import build_targets
from spicefast.engine.cpu import CpuEngine, CpuRecurrentEngine
from spicefast.tasks.evaluate.evaluation import compute_validation_ndcg
from spicefast.training.neural import export, loop, networks
from spicefast.training.neural.examples import SequenceExamples
from spicefast.training.splitting.holdout import HoldoutSplit
from tests.samples import get_ring_sequences
from tests.training.neural.helpers import build_untrained_network


@pytest.mark.parametrize(
    ("method", "options", "first_shapes", "dense_shapes"),
    [
        ("mlp", {}, [(750, 450)], [(1000, 750), (11, 1000)]),
        ("cnn", {}, [(200, 30 * height) for height in range(10, 16)], [(11, 1200)]),
        ("lstm", {}, [(128, 30), (128, 32)], [(11, 32)]),
        ("lstm", {"units": 2000}, [(8000, 30), (8000, 2000)], [(11, 2000)]),
    ],
)
def test_export_network_gives_layer_shapes_of_paper(method, options, first_shapes, dense_shapes):
    network = export.export_network(
        build_untrained_network(method, 15, options), method, Vocabulary(range(10)), 15, {}
    )
    assert [layer.weight.shape for layer in network.first_layers] == first_shapes
    assert [layer.weight.shape for layer in network.dense_layers] == dense_shapes


def test_check_export_rejects_network_that_differs_from_torch():
    model = build_untrained_network("lstm", 15, {})
    network = export.export_network(model, "lstm", Vocabulary(range(10)), 15, {})
    with pytest.raises(SpicefastError, match="differs from PyTorch"):
        export.check_export(model, replace(network, embedding=-network.embedding))


def test_recorded_int8_loss_matches_measured_loss(trained):
    network = trained("cnn").predictor.network
    valid = HoldoutSplit(Corpus.from_sequences(get_ring_sequences()), 0).valid
    fp32_ndcg, int8_ndcg = (
        compute_validation_ndcg(CpuEngine(network, int8), valid, 1) for int8 in (False, True)
    )
    assert network.int8.loss == pytest.approx(fp32_ndcg - int8_ndcg)


@pytest.mark.parametrize("output_size", [8, 300], ids=["own-vectors", "shared-vectors"])
def test_exported_rnn_matches_torch_loss_on_long_sequences(output_size):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    corpus = Corpus.from_sequences([rng.integers(output_size - 1, size=n) for n in (5000, 0, 300, 290, 7)])
    model = networks.WholePrefixNetwork(
        output_size + 1, 8 if output_size > 8 else 4, 8, [output_size], 20, 0.2
    )
    vocabulary = Vocabulary(range(output_size - 1))
    torch.nn.init.normal_(model.place_embedding.weight)
    engine = CpuRecurrentEngine(export.export_network(model, "rnn", vocabulary, 20, {}), int8=False)
    examples = SequenceExamples(
        torch.from_numpy(build_targets(corpus, vocabulary.eos_id)), corpus.lengths, output_size
    )
    perplexity = spicefast.Model(engine).evaluate(corpus)["perplexity"]
    assert np.log(perplexity) == pytest.approx(loop.compute_mean_loss(model, examples), abs=1e-5)
