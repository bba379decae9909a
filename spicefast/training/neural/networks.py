"""The networks in PyTorch. Their parts match `engine.network.Network` one for one."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from spicefast.data.vocabulary import Vocabulary
from spicefast.engine.network import Layer
from spicefast.errors import UsageError
from spicefast.training.registry import Cnn, Dan, Lstm, Mlp, WindowMethod
from spicefast_kernels import Array

# An ONNX file holds at most 2 GB.
_MAX_PARAMETERS = 400_000_000


class EncoderModule(nn.Module):
    """The encoder, which maps a window's embeddings to `width` features."""

    kind: str
    width: int

    def export_layers(self) -> tuple[Layer, ...]:
        return tuple(
            convert_linear_layer(module) for module in self.modules() if isinstance(module, nn.Linear)
        )


class ConvolutionEncoderModule(EncoderModule):
    def __init__(self, dim: int, heights: Sequence[int], maps: int) -> None:
        super().__init__()
        self.kind = "filters"
        self.width = maps * len(heights)
        self.groups = nn.ModuleList(nn.Linear(height * dim, maps) for height in heights)
        self.spans = [height * dim for height in heights]

    def forward(self, vectors: Tensor) -> Tensor:
        flat = vectors.flatten(1)
        features = []
        for group, span in zip(self.groups, self.spans, strict=True):
            if span == flat.shape[1]:
                features.append(group(flat))
            else:
                features.append(group(flat.unfold(1, span, vectors.shape[2]).contiguous()).amax(1))
        return (torch.cat(features, 1) if len(features) > 1 else features[0]).relu()


class PoolingEncoderModule(EncoderModule):
    def __init__(self, kind: str, dim: int, width: int) -> None:
        super().__init__()
        self.kind = kind
        self.width = width
        self.linear = nn.Linear(dim, width)

    def forward(self, vectors: Tensor) -> Tensor:
        return torch.relu(self.linear(vectors.sum(1) if self.kind == "sum" else vectors.mean(1)))


class LstmEncoderModule(EncoderModule):
    def __init__(self, kind: str, dim: int, units: int) -> None:
        super().__init__()
        self.kind = kind
        self.width = units
        self.lstm = nn.LSTM(dim, units, batch_first=kind == "lstm")

    def forward(self, vectors: Tensor) -> Tensor:
        state: Tensor = self.lstm(vectors)[1][0]
        return state[0]

    def export_layers(self) -> tuple[Layer, ...]:
        def reorder_gates(name: str) -> Array:
            i, f, c, o = self.lstm.get_parameter(name).chunk(4)
            return to_array(torch.cat([i, o, f, c]))

        return tuple(
            Layer(reorder_gates(f"weight_{side}_l0"), reorder_gates(f"bias_{side}_l0"))
            for side in ("ih", "hh")
        )


class Module(nn.Module):
    def __init__(self, inputs: int, dim: int, first: EncoderModule, widths: Sequence[int]) -> None:
        super().__init__()
        self.embedding = nn.Embedding(inputs, dim)
        self.first = first
        self.dense = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise([first.width, *widths]))

    def compute_logits(self, value: Tensor, outputs: Tensor | None = None) -> Tensor:
        """Return the logits, of only `outputs` if those are given."""
        *hidden, output_layer = self.dense
        for layer in hidden:
            value = layer(value).relu()
        weight = output_layer.get_parameter("weight")
        bias = output_layer.get_parameter("bias")
        if outputs is None:
            return nn.functional.linear(value, weight, bias)
        return nn.functional.linear(value, weight.index_select(0, outputs), bias.index_select(0, outputs))


class WindowNetwork(Module):
    def forward(self, windows: Tensor) -> Tensor:
        return self.compute_logits(self.first(self.embedding(windows)))


class WholePrefixNetwork(Module):
    """An LSTM over summed symbol and position embeddings. The output layer may be tied to the former."""

    first: LstmEncoderModule

    def __init__(
        self, inputs: int, dim: int, units: int, widths: Sequence[int], positions: int, dropout: float
    ) -> None:
        super().__init__(inputs, dim, LstmEncoderModule("rnn", dim, units), widths)
        self.place_embedding = nn.Embedding(positions, dim)
        nn.init.zeros_(self.place_embedding.weight)
        self.dropout = dropout
        self.has_tied_weights = dim == units and len(widths) == 1
        if self.has_tied_weights:
            nn.init.normal_(self.dense[-1].get_parameter("weight"), std=dim**-0.5)
            del self.embedding
        nn.init.ones_(self.first.lstm.get_parameter("bias_hh_l0").data[units : 2 * units])

    def compute_embeddings(self) -> Tensor:
        """The unknown symbol, the last input, is never trained, so it gets the mean vector."""
        if self.has_tied_weights:
            known_vectors = self.dense[-1].get_parameter("weight") * self.first.width**0.5 / 2
        else:
            known_vectors = self.embedding.weight[:-1]
        return torch.cat([known_vectors, known_vectors.mean(0, keepdim=True)])

    def forward(
        self,
        symbols: Tensor,
        times: Tensor,
        state: tuple[Tensor, Tensor] | None,
        position_mask: Tensor | None = None,
        outputs: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Map `symbols` of shape (steps, sequences) to logits and the final state.

        `position_mask`, if given, is a mask of the positions for which to compute logits.
        """
        positions = self.place_embedding(times.clamp(max=self.place_embedding.num_embeddings - 1))
        steps, final_state = self.first.lstm(
            self._apply_dropout(nn.functional.embedding(symbols, self.compute_embeddings()) + positions, 0.5),
            state,
        )
        steps = self._apply_dropout(steps, 1)
        return self.compute_logits(
            steps.flatten(0, 1) if position_mask is None else steps[position_mask], outputs
        ), final_state

    def _apply_dropout(self, steps: Tensor, rate_factor: float) -> Tensor:
        """Drop the same units at every step of a sequence, which also needs far fewer random numbers."""
        if not (self.training and self.dropout):
            return steps
        return steps * nn.functional.dropout(torch.ones_like(steps[:1]), self.dropout * rate_factor)


def validate_parameter_count(build: Callable[[], Module]) -> int:
    """Return the parameter count of the network from `build`. Raise UsageError above `_MAX_PARAMETERS`."""
    with torch.device("meta"):
        size = sum(p.numel() for p in build().parameters())
    if size > _MAX_PARAMETERS:
        raise UsageError(
            f"The network would have {size:,} weights; the limit is {_MAX_PARAMETERS:,}. Shrink it."
        )
    return size


def build_window_network(vocabulary: Vocabulary, options: WindowMethod) -> Module:
    dim = options.dim
    window = options.window
    first: EncoderModule
    hidden: list[int] = []
    match options:
        case Lstm():
            first = LstmEncoderModule("lstm", dim, options.units)
        case Cnn():
            heights = options.heights or range(max(window - 5, 1), window + 1)
            if max(heights) > window:
                raise UsageError(
                    f"A filter of height {max(heights)} does not fit a window of {window}. Lower it."
                )
            first = ConvolutionEncoderModule(dim, heights, options.maps)
        case Dan():
            width, *hidden = options.hidden
            first = PoolingEncoderModule("mean", dim, width)
        case Mlp():
            width, *hidden = options.hidden
            first = (
                PoolingEncoderModule("sum", dim, width)
                if options.combine == "sum"
                else ConvolutionEncoderModule(dim, [window], width)
            )
    return WindowNetwork(vocabulary.input_size, dim, first, [*hidden, vocabulary.output_size])


def convert_linear_layer(linear: nn.Module) -> Layer:
    return Layer(to_array(linear.get_parameter("weight")), to_array(linear.get_parameter("bias")))


def to_array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().numpy().copy()
