"""The file that `export` writes for any model: one ONNX graph, with the manifest in its metadata."""

import base64
import io
import json
from collections.abc import Iterable
from dataclasses import asdict, replace

from spicefast.engine.graph_engine import GraphEngine
from spicefast.engine.lowering.core import declare_core
from spicefast.engine.lowering.portable import build_portable
from spicefast.engine.lowering.prefixes import Requirements
from spicefast.engine.validation import references_file
from spicefast.predictors.base import Predictor
from spicefast.predictors.events import EventModelWrapper
from spicefast.store import archive, onnx_file
from spicefast.store.manifest import Manifest, read_vocabulary, translate_decode_errors
from spicefast.validation import check_integer, check_invariant

_MAX_WRAPPERS = 2


def serialize_exported_model(predictor: Predictor, manifest: Manifest, top: int) -> bytes:
    graph = build_portable(predictor, manifest.reading.get("use", []), top)
    description = predictor.symbol_predictor.describe()
    fields = {
        "kind": onnx_file.EXPORTED_KIND,
        "description": description,
        "core_nodes": [graph.core_nodes.start, graph.core_nodes.stop],
        "requirements": asdict(graph.requirements),
    }
    model = graph.builder.model
    labels = [x if type(x) is int else str(x) for x in predictor.vocabulary.labels]
    model.metadata_props.add(key="labels", value=json.dumps(labels))
    if time_model := predictor.time_model:
        model.metadata_props.add(key="clock", value=time_model.schema.clock)
    if outcome_model := predictor.outcome_model:
        model.metadata_props.add(key="target_labels", value=json.dumps(outcome_model.target_labels))
        model.metadata_props.add(
            key="outcomes", value=json.dumps([labels[x] for x in outcome_model.outcome_symbols])
        )
    if wrappers := _serialize_wrappers(predictor):
        fields["wrappers"] = base64.b64encode(wrappers).decode()
    # The anomaly detector may score with one member of a mixture, which a graph does not expose.
    manifest = replace(manifest, detector=None)
    return onnx_file.serialize_with_manifest(
        model, manifest, description["method"], predictor.vocabulary, fields
    )


def open_exported(file: onnx_file.ExportedOnnxModel, name: str, classes: Iterable[str]) -> Predictor:
    """Extract the core subgraph from `file`, and open it on onnxruntime's CPU provider."""
    model, header = file
    # onnxruntime's errors share no narrower base than Exception.
    with translate_decode_errors(name, Exception):
        check_invariant(
            not references_file(model), "its tensors must be inline, got a reference to another file"
        )
        start, stop = header["core_nodes"]
        del model.graph.node[stop:]
        del model.graph.node[:start]
        del model.metadata_props[:]
        vocabulary = read_vocabulary(header)
        graph = declare_core(model, vocabulary, Requirements(**header["requirements"]))
        engine = GraphEngine(graph, vocabulary, {**header["description"], "exported": True})
        engine.query(engine.initial_states(1), 1)

        def read_wrappers(data: bytes, depth: int = 0) -> tuple[Predictor, Manifest]:
            check_integer("depth of wrappers", depth, 0, _MAX_WRAPPERS)
            if not data:
                return engine, Manifest()
            return archive.read_archive(data, name, classes, lambda member: read_wrappers(member, depth + 1))

        return read_wrappers(base64.b64decode(header.get("wrappers", "")))[0]


def _serialize_wrappers(predictor: Predictor) -> bytes:
    """spicefast predicts times and outcomes with its kernels, so it needs their arrays besides the graph."""
    if not isinstance(predictor, EventModelWrapper):
        return b""
    stream = io.BytesIO()
    archive.write_archive(predictor, Manifest(), [_serialize_wrappers(predictor.inner)], stream)
    return stream.getvalue()
