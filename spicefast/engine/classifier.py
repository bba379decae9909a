"""Run a user's ONNX classifier over windows, without converting it to a `Network`."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.dataset import MAX_LABELS, Dataset, Sequences
from spicefast.data.vocabulary import DUMMY, END, Vocabulary, parse_integer_label
from spicefast.engine import runtime
from spicefast.engine.base import CachedWindowPredictor
from spicefast.engine.builder import Builder
from spicefast.engine.class_labels import find_class_labels, keep_only_scores
from spicefast.engine.device_errors import DeviceError, describe_device_error
from spicefast.engine.validation import references_file
from spicefast.errors import DataError, UsageError
from spicefast.formatting import format_count
from spicefast.options import MAX_CONTEXT_LENGTH
from spicefast_kernels import Array

_log = logging.getLogger(__name__)
_FLOAT_DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64", "tensor(float16)": "float16"}
_INPUT_DTYPES = _FLOAT_DTYPES | {f"tensor(int{bits})": f"int{bits}" for bits in (8, 16, 32, 64)}
# Enough rows for a fast product, and few enough for most networks' activations to stay in the cache.
_BLOCK_ROWS = {"cpu": 512, "cuda": 1 << 13}
_MAX_BLOCK_ELEMENTS = 1 << 22
_PROBE_ROWS = 16


class Classifier(CachedWindowPredictor):
    """The input is the rows of `build-windows --prefixes`. The output has a column per symbol, then END.

    If the graph lists other classes than 0 to n, the columns are those classes, with -1 for END.
    """

    def __init__(self, model: Any, name: str, vocabulary: Vocabulary | None, device: str = "cpu") -> None:
        """If `vocabulary` is None, the symbols are the output's column indices."""
        self._name = name
        self._device = device
        self._model = model
        self._session = self._create_session(model)
        inputs = self._session.get_inputs()
        outputs = self._session.get_outputs()
        if (len(inputs), len(outputs)) != (1, 1):
            cause = f"it has {format_count(len(inputs), 'input')} and {format_count(len(outputs), 'output')}"
            raise self._build_error(cause, "one of each")
        self._input_name = inputs[0].name
        input_type = inputs[0].type
        shape = inputs[0].shape
        if len(shape) != 2 or type(shape[1]) is not int or not 1 <= shape[1] <= MAX_CONTEXT_LENGTH:
            expected = f"the shape (batch, k), with k a fixed number up to {MAX_CONTEXT_LENGTH}"
            raise self._build_error(f"its input has the shape {tuple(shape)}", expected)
        if input_type not in _INPUT_DTYPES or outputs[0].type not in _FLOAT_DTYPES:
            expected = "signed integers or floats in, and floats out"
            raise self._build_error(f"it turns a {input_type} into a {outputs[0].type}", expected)
        super().__init__(shape[1])
        self._fixed_rows = shape[0] if type(shape[0]) is int and shape[0] > 0 else None
        self._block_rows = self._fixed_rows or _BLOCK_ROWS[device]
        if self._block_rows == 1:
            _log.warning("%s takes one window at a time. It is far faster with a dynamic batch axis.", name)
        self._probe_model(vocabulary, np.dtype(_INPUT_DTYPES[input_type]))

    def reopen(self, device: str) -> "Classifier":
        return Classifier(self._model, self._name, self.vocabulary, device)

    @property
    def context(self) -> int:
        return self.window

    @property
    def runs_on(self) -> str:
        return "CUDA" if self._device == "cuda" else "the CPU"

    def describe(self) -> dict[str, Any]:
        output = "probabilities" if self._softmax is None else "logits"
        return {"method": "classifier", "window": self.window, "output": output}

    def iter_blocks(self, windows: Array) -> Iterator[tuple[slice, Array]]:
        for start in range(0, len(windows), self._block_rows):
            block = self._run_session(self._input_values.take(windows[start : start + self._block_rows]))
            if self._softmax is None:
                block += 0  # Turns -0.0 into 0.0, as top-k needs.
            else:
                (block,) = self._softmax.run(None, {"logits": block})
            if block.shape[1] != self._column_count or not 0 <= block.min() <= block.max() <= 1.01:
                raise self._build_error(
                    "it gave a row that is not a distribution", "finite logits or probabilities"
                )
            yield slice(start, start + len(block)), self._arrange_columns(block)

    def _arrange_columns(self, block: Array) -> Array:
        """A symbol that is not among the classes has probability 0."""
        if self._classes is None:
            return block
        rows = np.zeros((len(block), self.vocabulary.output_size), np.float32)
        rows[:, self._classes] = block
        return rows

    def _read_classes(self, vocabulary: Vocabulary | None) -> Array | None:
        """Return each column's symbol, with -1 for END, or None if the columns are in spicefast's order."""
        labels: list[Any] = find_class_labels(self._model.graph)
        if labels in ([], list(range(self._column_count))):
            return None
        symbol_count = MAX_LABELS if vocabulary is None else len(vocabulary)
        are_symbols = all(type(x) is int and END <= x < symbol_count for x in labels)
        if not (are_symbols and len(set(labels)) == len(labels) == self._column_count):
            expected = f"the numbers of labels.npy as its classes, from {END} to {symbol_count - 1:,}"
            raise self._build_error(f"its classes are {str(labels)[:60]}", expected)
        return np.array(labels)

    def _create_session(self, model: Any) -> Any:
        try:
            if references_file(model):
                raise self._build_error(
                    "it keeps data in another file", "all its weights inside (external_data=False)"
                )
            # Serialised again, so that the session runs exactly the model that was validated.
            return runtime.create_session(keep_only_scores(model).SerializeToString(), self._device)
        except (DataError, DeviceError):
            raise
        except Exception as error:  # onnxruntime's errors share no narrower base.
            if self._device != "cpu":
                raise DeviceError(describe_device_error(error)) from error
            raise DataError(
                f"{self._name}: the model is damaged, or onnxruntime cannot run it: "
                f"{describe_device_error(error)}"
            ) from None

    def _probe_model(self, vocabulary: Vocabulary | None, dtype: np.dtype[Any]) -> None:
        """Run probe windows to find the classes, the output type, and whether the unknown id is accepted."""
        self._column_count = self._run_session(np.full((1, self.window), DUMMY, dtype)).shape[1]
        self._classes = self._read_classes(vocabulary)
        if self._classes is None:
            symbol_count = self._column_count - 1
        else:
            symbol_count = int(self._classes.max()) + 1 if vocabulary is None else len(vocabulary)
        if symbol_count < 1 or (vocabulary is not None and symbol_count != len(vocabulary)):
            labels = (
                "" if vocabulary is None else f" of the vocabulary's {format_count(len(vocabulary), 'label')}"
            )
            expected = f"one for each{labels or ' symbol'}, and then one for END"
            raise self._build_error(f"its output has {format_count(symbol_count + 1, 'column')}", expected)
        self.vocabulary = _IndexVocabulary(range(symbol_count)) if vocabulary is None else vocabulary
        numbers = np.array([*range(symbol_count), DUMMY, symbol_count + 1])
        self._input_values = numbers.astype(dtype)
        self._block_rows = self._fixed_rows or min(self._block_rows, _MAX_BLOCK_ELEMENTS // symbol_count + 1)
        if (self._input_values[:-1] != numbers[:-1]).any():
            raise self._build_error(f"its input is {dtype}", f"a type that holds {symbol_count:,} symbols")
        probe_windows = (
            np.linspace(0, symbol_count - 1, _PROBE_ROWS * self.window)
            .astype(np.int64)
            .reshape(self.window, -1)
            .T
        )
        rows = self._run_session(self._input_values[probe_windows[: self._block_rows]])
        is_normalised = rows.min() >= 0 and np.abs(rows.sum(axis=1) - 1).max() < 0.01
        self._softmax = None if is_normalised else _softmax()
        # The model's embedding may have no row for the unknown id. The padding id is then used instead.
        try:
            accepts_unknown = self._input_values[-1] == symbol_count + 1 and self._accepts_symbol(
                self._input_values[-1]
            )
        except (DataError, DeviceError):
            accepts_unknown = False
        self._input_values[-1] = self._input_values[-1] if accepts_unknown else DUMMY

    def _accepts_symbol(self, symbol_id: Any) -> bool:
        return bool(np.isfinite(self._run_session(np.full((1, self.window), symbol_id)).max()))

    def _run_session(self, windows: Array) -> Array:
        row_count = len(windows)
        if self._fixed_rows:
            windows = np.pad(windows, [(0, self._fixed_rows - row_count), (0, 0)], mode="edge")
        try:
            (block,) = self._session.run(None, {self._input_name: windows})
        except Exception as error:
            if self._device != "cpu":
                raise DeviceError(describe_device_error(error)) from error
            expected = f"room for every symbol, and for the padding, {DUMMY}"
            raise self._build_error(
                f"it failed on a window ({describe_device_error(error)})", expected
            ) from None
        if block.ndim != 2 or len(block) != len(windows):
            raise self._build_error(f"its output has the shape {block.shape}", "(batch, symbols + 1)")
        return np.ascontiguousarray(block[:row_count], np.float32)

    def _build_error(self, cause: str, expected: str) -> DataError:
        return DataError(f"{self._name} cannot be run as a classifier: {cause}. Export it with {expected}.")


class _IndexVocabulary(Vocabulary):
    """The vocabulary of a classifier without labels: its column indices."""

    def encode(self, sequences: Sequences) -> Corpus:
        data = Dataset.from_sequences(sequences)
        ids = super().encode(data)
        is_text = any(isinstance(x, str) and parse_integer_label(x) is None for x in data.labels or ())
        if is_text and len(ids.symbols) and self.count_unknown(ids) == len(ids.symbols):
            raise UsageError(
                "These symbols are text, and the classifier knows only numbers. "
                "Give the vocabulary.json that `build-windows` wrote with --vocabulary."
            )
        return ids


def _softmax() -> Any:
    graph = Builder()
    probs = graph.add_node("Softmax", graph.add_input("logits", "float32", "batch", "outputs"))
    graph.add_output(probs, "probs", "batch", "outputs")
    return runtime.create_session(graph.serialize())
