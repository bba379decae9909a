"""Adapt ONNX classifiers from scikit-learn and LightGBM, which list their classes and output a label."""

import onnx
from onnx import numpy_helper

_LABEL_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.STRING)


def find_class_labels(graph: onnx.GraphProto) -> list[object]:
    """Return the class of each column of the scores, or an empty list if the graph lists none."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    argmax_outputs = {node.output[0] for node in graph.node if node.op_type == "ArgMax"}
    # An ensemble's own classes come after those of its members.
    for node in reversed(graph.node):
        for attribute in node.attribute:
            if attribute.name.startswith("classlabels_"):
                return [*attribute.ints, *attribute.strings]
        if (
            node.op_type == "ArrayFeatureExtractor"
            and node.input[0] in constants
            and node.input[1] in argmax_outputs
        ):
            return list(numpy_helper.to_array(constants[node.input[0]]).ravel().tolist())
    return []


def keep_only_scores(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` without its label output, and with the scores of a ZipMap as a plain tensor."""
    graph = model.graph
    if len(graph.output) == 1 and not any(node.op_type == "ZipMap" for node in graph.node):
        return model
    result = onnx.ModelProto()
    result.CopyFrom(model)
    for node in result.graph.node:
        if node.op_type == "ZipMap":
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output))
    del result.graph.value_info[:]
    del result.graph.output[:]
    for output in graph.output:
        if output.type.HasField("sequence_type"):
            result.graph.output.append(
                onnx.helper.make_tensor_value_info(output.name, onnx.TensorProto.FLOAT, None)
            )
        elif output.type.tensor_type.elem_type not in _LABEL_TYPES:
            result.graph.output.append(output)
    return result if result.graph.output else model
