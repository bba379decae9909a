"""Build an ONNX model node by node."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper

from spicefast.engine.tensor import Operand, Tensor
from spicefast.errors import UsageError
from spicefast_kernels import Array

IR_VERSION = 9
OPSET = 20
# Protobuf cannot serialise a message of 2 GiB. The remainder is for the nodes and the metadata.
MAX_CONSTANT_BYTES = 2_000_000_000
_CONTRIB_DOMAIN = "com.microsoft"
_CONTRIB_OPS = {"QGemm"}


class Builder:
    """Appends nodes to one model. An array or a number that is passed to a node becomes a constant."""

    def __init__(self) -> None:
        self.model = onnx.ModelProto(ir_version=IR_VERSION, producer_name="spicefast")
        self.model.graph.name = "spicefast"
        self.model.opset_import.add(domain="", version=OPSET)
        self._graph = self.model.graph
        """The graph that receives nodes: the main graph, or the body of a loop."""
        self._name_prefix = ""
        self._constant_names: set[str] = set()
        self._constant_bytes = 0

    @property
    def node_count(self) -> int:
        return len(self._graph.node)

    def add_input(self, name: str, dtype: DTypeLike, *shape: int | str) -> Tensor:
        self._graph.input.append(describe_tensor(name, dtype, shape))
        return Tensor(self, name, np.dtype(dtype))

    def add_output(self, value: Tensor, name: str, *shape: int | str) -> None:
        self.add_alias(value, name)
        self._graph.output.append(describe_tensor(name, value.dtype, shape))

    def add_alias(self, value: Tensor, name: str) -> Tensor:
        """Return `value` under a fixed name."""
        self._graph.node.add(op_type="Identity", input=[value.name], output=[name])
        return Tensor(self, name, value.dtype)

    def add_constant(
        self, value: ArrayLike, dtype: DTypeLike | None = None, name: str | None = None
    ) -> Tensor:
        """Add an initializer. If `name` is taken or None, a name is generated."""
        array = np.asarray(value, dtype)
        self._constant_bytes += array.nbytes
        if self._constant_bytes > MAX_CONSTANT_BYTES:
            raise UsageError(
                f"This model is too large for one ONNX graph: its tables take at least "
                f"{self._constant_bytes:,} bytes, and the limit is {MAX_CONSTANT_BYTES:,}. "
                "Train a smaller one, as with --method compact or a lower --order."
            )
        if name is None or name in self._constant_names:
            name = f"{self._name_prefix}constant{len(self._graph.initializer)}"
        self._constant_names.add(name)
        # Appending a tensor from `numpy_helper` would copy its data again.
        data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
        data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        self._graph.initializer.add(name=name, dims=array.shape, data_type=data_type, raw_data=data)
        return Tensor(self, name, array.dtype)

    def add_node(
        self, op: str, *inputs: Operand | None, dtype: DTypeLike | None = None, **attributes: Any
    ) -> Tensor:
        """Add a node with one output, whose `dtype` defaults to that of the first input."""
        return self.add_multi_output_node(op, inputs, [dtype], attributes)[0]

    def add_multi_output_node(
        self,
        op: str,
        inputs: Sequence[Operand | None],
        dtypes: Sequence[DTypeLike | None],
        attributes: Mapping[str, Any],
    ) -> list[Tensor]:
        """Add a node with an output for each of `dtypes`. An input of None is an omitted optional input."""
        tensors = [x if x is None or isinstance(x, Tensor) else self.add_constant(x) for x in inputs]
        default_dtype = next(x.dtype for x in tensors if x is not None)
        stem = f"{self._name_prefix}{op.lower()}{self.node_count}"
        outputs = [
            Tensor(self, f"{stem}_{index}", default_dtype if dtype is None else np.dtype(dtype))
            for index, dtype in enumerate(dtypes)
        ]
        node = self._graph.node.add(
            op_type=op,
            input=["" if x is None else x.name for x in tensors],
            output=[x.name for x in outputs],
        )
        node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
        if op in _CONTRIB_OPS:
            node.domain = _CONTRIB_DOMAIN
            if len(self.model.opset_import) == 1:
                self.model.opset_import.add(domain=_CONTRIB_DOMAIN, version=1)
        return outputs

    def add_loop(
        self, trip_count: Tensor, initial: Sequence[Tensor], body: Callable[..., Sequence[Tensor]]
    ) -> list[Tensor]:
        """Repeat `state = body(*state)`, and return the last state. `body` may use the enclosing tensors."""
        outer_graph = self._graph
        outer_prefix = self._name_prefix
        self._name_prefix = prefix = f"{outer_prefix}loop{self.node_count}."
        self._graph = body_graph = onnx.GraphProto(name=f"{prefix}body")
        self.add_input(f"{prefix}iteration", "int64")
        # The condition is passed through with no node, so that it never leaves the host.
        self.add_input(f"{prefix}condition", bool)
        body_graph.output.append(body_graph.input[-1])
        state = [Tensor(self, f"{prefix}state{index}", x.dtype) for index, x in enumerate(initial)]
        body_graph.input.extend(describe_tensor(x.name, x.dtype, None) for x in state)
        body_graph.output.extend(describe_tensor(x.name, x.dtype, None) for x in body(*state))
        self._graph = outer_graph
        self._name_prefix = outer_prefix
        inputs: list[Operand] = [trip_count, np.array(True), *initial]
        return self.add_multi_output_node("Loop", inputs, [x.dtype for x in initial], {"body": body_graph})

    def add_weights(self, layer: tuple[Array, Array], name: str) -> tuple[Tensor, Tensor]:
        weight, bias = layer
        return (
            self.add_constant(weight, "float32", f"{name}.weight"),
            self.add_constant(bias, "float32", f"{name}.bias"),
        )

    def add_gemm(self, value: Tensor, layer: tuple[Array, Array], name: str) -> Tensor:
        return self.add_node("Gemm", value, *self.add_weights(layer, name), transB=1)

    def serialize(self) -> bytes:
        return bytes(self.model.SerializeToString())


def describe_tensor(name: str, dtype: DTypeLike, shape: Sequence[int | str] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
