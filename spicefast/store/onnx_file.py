"""A network as one standard ONNX file, with its manifest in the metadata."""

import math
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from spicefast.data.vocabulary import Vocabulary
from spicefast.engine import graphs
from spicefast.engine.encoders import ENCODERS
from spicefast.engine.network import Layer, LayerQuantization, Network, QuantizationConfig
from spicefast.options import MAX_CONTEXT_LENGTH
from spicefast.store.manifest import (
    Manifest,
    ModelFileError,
    build_not_a_model_error,
    read_header,
    read_vocabulary,
    translate_decode_errors,
)
from spicefast.validation import (
    check_finite,
    check_integer,
    check_invariant,
    check_not_empty,
    check_range,
    check_setting,
    check_shape,
)
from spicefast_kernels import Array

_MANIFEST_KEY = "spicefast"
_CHECKSUM_KEY = "spicefast.crc32"
EXPORTED_KIND = "graph"


def serialize_network(network: Network, manifest: Manifest) -> bytes:
    int8_config = network.int8 and {
        "loss": network.int8.loss,
        "layers": [
            {"peak": x.activation_max, "dropped": x.pruned_units, "means": x.means}
            for x in network.int8.layers
        ],
    }
    fields = {
        "window": network.window,
        "encoder": network.encoder.name,
        "training": network.training,
        "int8": int8_config,
    }
    model = graphs.build_standard_graph(network).model
    return serialize_with_manifest(model, manifest, network.method, network.vocabulary, fields)


def serialize_with_manifest(
    model: onnx.ModelProto, manifest: Manifest, method: str, vocabulary: Vocabulary, fields: Mapping[str, Any]
) -> bytes:
    """Add the manifest and a checksum to the metadata. `fields` are as in `Manifest.dumps`."""
    graph_bytes = model.graph.SerializeToString()
    header = manifest.dumps(method, vocabulary, {**fields, "graph_bytes": len(graph_bytes)})
    model.metadata_props.add(key=_MANIFEST_KEY, value=header)
    model.metadata_props.add(key=_CHECKSUM_KEY, value=_checksum(graph_bytes, header))
    return bytes(model.SerializeToString())


class ExternalOnnxModel(NamedTuple):
    """A graph that another tool created or modified, which must be run unchanged."""

    model: onnx.ModelProto
    vocabulary: Vocabulary | None
    """None unless the graph was derived from a spicefast network."""


class ExportedOnnxModel(NamedTuple):
    """A file that `export` wrote."""

    model: onnx.ModelProto
    header: dict[str, Any]


def parse_onnx_model(
    data: bytes, name: str
) -> tuple[Network | ExternalOnnxModel | ExportedOnnxModel, Manifest]:
    if not data.startswith(b"\x08"):
        raise build_not_a_model_error(name)
    with translate_decode_errors(name, DecodeError):
        model = onnx.ModelProto.FromString(data)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        if not metadata.keys() & {_MANIFEST_KEY, _CHECKSUM_KEY}:
            check_setting("graph.node", len(model.graph.node), model.graph.node, "have at least 1 entry")
            check_setting(
                "opset_import", len(model.opset_import), model.opset_import, "have at least 1 entry"
            )
            return ExternalOnnxModel(model, None), Manifest(format_version=None)
        header = read_header(metadata[_MANIFEST_KEY], name)
        is_exported = header.get("kind") == EXPORTED_KIND
        checksum = _checksum(model.graph.SerializeToString(), metadata[_MANIFEST_KEY])
        if metadata[_CHECKSUM_KEY] == checksum:
            return ExportedOnnxModel(model, header) if is_exported else _read_network(
                model.graph, header
            ), Manifest.from_header(header)
        check_invariant(
            not _has_original_size(model.graph, header),
            "its checksum is wrong (expected {}, got {})",
            metadata[_CHECKSUM_KEY],
            checksum,
        )
        if is_exported:
            raise ModelFileError(
                f"{name}: another tool has changed this exported graph, so spicefast cannot run it. "
                "Give the file that `spicefast export` wrote, or the model itself."
            )
        return ExternalOnnxModel(model, read_vocabulary(header)), Manifest.from_header(header)


def _has_original_size(graph: onnx.GraphProto, header: dict[str, Any]) -> bool:
    """Distinguish corruption, which preserves the graph's byte size, from a rewrite by another tool."""
    if "graph_bytes" in header:
        return bool(header["graph_bytes"] == graph.ByteSize())
    try:
        return bool(
            graphs.build_standard_graph(_read_network(graph, header)).model.graph.ByteSize()
            == graph.ByteSize()
        )
    except (ValueError, LookupError):
        return False


def _read_network(graph: onnx.GraphProto, header: dict[str, Any]) -> Network:
    """Read the weights from the initializers. The nodes are never run: the engine builds its own graph."""
    arrays = {
        tensor.name: np.frombuffer(tensor.raw_data, "<f4").reshape(tensor.dims)
        for tensor in graph.initializer
        if tensor.data_type == onnx.TensorProto.FLOAT
    }
    for name, array in arrays.items():
        check_not_empty(name, array)
        check_finite(name, array)
    network = Network(
        method=str(header["method"]),
        vocabulary=read_vocabulary(header),
        window=int(header["window"]),
        encoder=ENCODERS[header["encoder"]],
        embedding=arrays["embedding"],
        first_layers=_read_layers(arrays, "first"),
        dense_layers=_read_layers(arrays, "dense"),
        positions=arrays.get("place_embedding"),
        int8=_read_int8_config(header["int8"]),
        training=dict(header["training"]),
    )
    _check_shapes(network)
    _check_int8_config(network)
    return network


def _checksum(graph: bytes, header: str) -> str:
    return f"{zlib.crc32(header.encode(), zlib.crc32(graph)):08x}"


def _read_layers(arrays: dict[str, Array], group: str) -> tuple[Layer, ...]:
    layer_count = sum(name.startswith(f"{group}.") for name in arrays) // 2
    return tuple(
        Layer(arrays[f"{group}.{i}.weight"], arrays[f"{group}.{i}.bias"]) for i in range(layer_count)
    )


def _read_int8_config(config: dict[str, Any] | None) -> QuantizationConfig | None:
    if config is None:
        return None
    layers = [
        LayerQuantization(float(x["peak"]), list(map(int, x["dropped"])), list(map(float, x["means"])))
        for x in config["layers"]
    ]
    return QuantizationConfig(layers, None if config["loss"] is None else float(config["loss"]))


def _check_shapes(network: Network) -> None:
    check_integer("window", network.window, 1, MAX_CONTEXT_LENGTH)
    check_shape("embedding", network.embedding, (network.vocabulary.input_size, None))
    for group, layers in ("first", network.first_layers), ("dense", network.dense_layers):
        check_setting(group, len(layers), layers, "have at least 1 layer")
        for index, layer in enumerate(layers):
            check_shape(f"{group}.{index}.weight", layer.weight, (None, None))
            check_shape(f"{group}.{index}.bias", layer.bias, layer.weight.shape[:1])
    check_invariant(
        network.encoder.matches_shapes(network),
        "`first` and `place_embedding` must fit encoder {} with window {}, embedding size {} and {} outputs, "
        "got shapes {} and {}",
        network.encoder.name,
        network.window,
        network.dim,
        network.widths[0],
        [layer.weight.shape for layer in network.first_layers],
        None if network.positions is None else network.positions.shape,
    )
    output_sizes = [*network.widths[1:], network.vocabulary.output_size]
    for index, (layer, output_size) in enumerate(zip(network.dense_layers, output_sizes, strict=True)):
        check_shape(f"dense.{index}.bias", layer.bias, (output_size,))


def _check_int8_config(network: Network) -> None:
    if network.int8 is None:
        return
    layers = network.int8.layers
    widths = network.widths
    check_setting("int8.layers", len(layers), len(layers) == len(widths), "have {} entries", len(widths))
    if network.encoder.is_recurrent:
        units = layers[0].pruned_units
        check_setting("int8.layers[0].dropped", units, not units, "be empty for a recurrent encoder")
    for index, (layer, width) in enumerate(zip(layers, widths, strict=True)):
        name = f"int8.layers[{index}]"
        check_setting(
            f"{name}.peak",
            layer.activation_max,
            0 < layer.activation_max < math.inf,
            "be positive and finite",
        )
        unit_count = len(layer.pruned_units)
        check_setting(f"{name}.dropped", unit_count, unit_count < width, "have fewer than {} units", width)
        check_range(f"{name}.dropped", np.array(layer.pruned_units), 0, width - 1, allow_empty=True)
        means = np.array(layer.means)
        check_shape(f"{name}.means", means, (unit_count,))
        check_finite(f"{name}.means", means)
