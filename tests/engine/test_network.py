import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

import spicefast
from spicefast import Corpus, DataError
from spicefast.data.prefixes import zero_prefix_lengths
from spicefast.engine import folded_layer, runtime
from spicefast.engine.cpu import CpuEngine, open_engine
from spicefast.engine.cuda import open_graph
from spicefast.engine.lowering.core import build_core
from spicefast.engine.network import LayerQuantization, QuantizationConfig
from spicefast.store import onnx_file
from spicefast.store.manifest import Manifest
from tests.samples import NETWORKS, get_ring_sequences

BATCH = Corpus.from_sequences(get_ring_sequences()[:40])
without_gpu = pytest.mark.skipif(runtime.get_cuda_error() is None, reason="this machine has a working GPU")


def compute_all_probs(engine):
    return engine.probabilities(BATCH, zero_prefix_lengths(BATCH))


@pytest.fixture
def mlp(trained):
    return trained("mlp").predictor.network


@pytest.mark.parametrize("name", NETWORKS)
def test_engines_match_saved_network_in_stock_onnxruntime(trained, name, monkeypatch):
    network = trained(name).predictor.network
    serialized = onnx_file.serialize_network(network, Manifest())
    onnx.checker.check_model(serialized, full_check=True)
    assert [opset.domain for opset in onnx.load_from_string(serialized).opset_import] == [""]
    windows = spicefast.build_windows(BATCH, network.window)[0].astype(np.int64)
    expected = np.exp(runtime.create_session(serialized).run(None, {"windows": windows})[0])
    expected /= expected.sum(axis=1, keepdims=True)
    for precision, tolerance in ("fp32", 1e-5), ("fp16", 5e-3):
        engine = open_graph(trained(name).predictor, "cpu", precision)
        np.testing.assert_allclose(compute_all_probs(engine), expected, atol=tolerance)
    unpruned = replace(
        network,
        int8=QuantizationConfig(
            [LayerQuantization(x.activation_max, [], []) for x in network.int8.layers], 0
        ),
    )
    for max_entries in folded_layer._MAX_ENTRIES, 0:
        monkeypatch.setattr(folded_layer, "_MAX_ENTRIES", max_entries)
        np.testing.assert_allclose(compute_all_probs(CpuEngine(network, int8=False)), expected, atol=1e-5)
        assert np.abs(compute_all_probs(CpuEngine(unpruned, int8=True)) - expected).mean() < 3e-3


@pytest.mark.parametrize("name", ["mlp", "cnn", "dan"])
def test_prune_matches_fixing_units_at_their_means(trained, name):
    network = trained(name).predictor.network
    pruned_units = [*range(16), 20]
    means = np.linspace(0, 1, 17, dtype=np.float32)
    config = QuantizationConfig(
        [LayerQuantization(1, pruned_units, means.tolist()) for _ in network.widths], 0
    )
    reference_layers = []
    for layer in network.dense_layers:
        weight = layer.weight.copy()
        weight[:, pruned_units] = 0
        reference_layers.append(
            layer._replace(weight=weight, bias=layer.bias + layer.weight[:, pruned_units] @ means)
        )
    pruned = replace(network, int8=config).prune()
    assert pruned.widths == [width - 17 for width in network.widths]
    expected = compute_all_probs(
        CpuEngine(replace(network, dense_layers=tuple(reference_layers)), int8=False)
    )
    np.testing.assert_allclose(compute_all_probs(CpuEngine(pruned, int8=False)), expected, atol=1e-5)


@pytest.mark.parametrize(("loss", "precision"), [(0.001, "int8"), (0.0011, "fp32"), (None, "fp32")])
def test_open_engine_defaults_to_int8_only_within_loss_tolerance(mlp, loss, precision):
    network = replace(mlp, int8=mlp.int8._replace(loss=loss))
    assert open_engine(network).runs_on == f"the CPU in {precision}"
    assert open_engine(network, "int8").runs_on == "the CPU in int8"


def test_cuda_graph_multiplies_aligned_fp16_matrices_with_no_bias_pass(trained):
    graph = build_core(trained("mlp").predictor, "float16").model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    operators = [node.op_type for node in graph.node]
    weights = [constants[node.input[1]] for node in graph.node if node.op_type == "MatMul"]
    assert [tensor.data_type for tensor in weights] == [onnx.TensorProto.FLOAT16] * 3
    assert all(size % 8 == 0 for tensor in weights for size in tensor.dims)
    assert operators[operators.index("MatMul") :][:5] == ["MatMul", "Relu", "MatMul", "Relu", "MatMul"]


@without_gpu
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_cuda_session_never_falls_back_to_cpu(mlp):
    with pytest.raises(Exception, match="CUDA"):
        runtime.create_session(onnx_file.serialize_network(mlp, Manifest()), "cuda")


def test_parse_onnx_model_refuses_newer_format(mlp):
    model = onnx.load_from_string(onnx_file.serialize_network(mlp, Manifest()))
    manifest = json.loads(model.metadata_props[0].value)
    assert manifest["vocabulary"] == list(range(7))
    model.metadata_props[0].value = json.dumps({**manifest, "format_version": 99})
    with pytest.raises(DataError, match=r"format version 99.*Upgrade"):
        onnx_file.parse_onnx_model(model.SerializeToString(), "model")


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda network: replace(network, vocabulary=spicefast.Vocabulary(range(9))),
        lambda network: replace(network, embedding=network.embedding[:-1]),
        lambda network: replace(network, embedding=network.embedding * np.nan),
        lambda network: replace(network, window=2),
        lambda network: replace(network, dense_layers=network.dense_layers[1:]),
        lambda network: replace(network, int8=QuantizationConfig([LayerQuantization(1, [999], [0])] * 2, 0)),
        lambda network: replace(network, int8=QuantizationConfig([LayerQuantization(0, [], [])] * 2, 0)),
    ],
)
def test_parse_onnx_model_refuses_invalid_arrays_with_valid_checksum(mlp, corrupt):
    with pytest.raises(DataError, match="damaged"):
        onnx_file.parse_onnx_model(onnx_file.serialize_network(corrupt(mlp), Manifest()), "model")
