"""Training data, resident on the device in a narrow integer type, and its loss under a network."""

import math
from collections.abc import Iterator
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import build_targets, zero_prefix_lengths
from spicefast.data.vocabulary import Vocabulary
from spicefast.data.windows import extract_windows, get_narrowest_dtype
from spicefast.training.neural.cuda_graphs import StepOutputs, round_up_to_bucket
from spicefast_kernels import Array

# Truncated backpropagation through time covers this many steps. The state is carried across chunks.
_BPTT_STEPS = 128
# With more than twice this many outputs, training uses a sampled softmax over the batch's targets and about
# this many other outputs.
_SAMPLED_OUTPUTS = 1536
_IGNORE_INDEX = -100


class Examples(Protocol):
    labels: Tensor
    carried_state: list[Tensor]
    """The recurrent state that is carried from one batch to the next."""
    supports_cuda_graphs: bool
    """Whether a GPU can run `compute_loss` without synchronising with the CPU."""

    def count_batches(self, batch_size: int) -> int:
        """Return the approximate number of batches per epoch."""

    def iter_batches(self, batch_size: int, shuffle: torch.Generator | None) -> Iterator[Any]: ...

    def prepare_batch(self, batch: Any) -> tuple[int, *tuple[Tensor, ...]]:
        """Return the factor that converts the batch's mean loss to a sum, followed by the batch's tensors."""

    def compute_loss(self, model: nn.Module, count: int, *tensors: Tensor) -> StepOutputs:
        """Return the mean loss, followed by the next value of `carried_state`."""


class WindowExamples:
    """`labels` is each window's next symbol, or a row of probabilities for it."""

    def __init__(self, inputs: Tensor, labels: Tensor) -> None:
        self.inputs = inputs
        self.labels = labels
        self.supports_cuda_graphs = labels.is_cuda
        self.carried_state: list[Tensor] = []

    @classmethod
    def from_corpus(
        cls, vocabulary: Vocabulary, window: int, threads: int, corpus: Corpus, device: torch.device
    ) -> Self:
        dtype = get_narrowest_dtype(vocabulary.input_size)
        eos_id = vocabulary.eos_id
        inputs = extract_windows(corpus, zero_prefix_lengths(corpus), window, eos_id, dtype, threads)
        return cls(
            torch.from_numpy(inputs).to(device),
            torch.from_numpy(build_targets(corpus, eos_id, dtype)).to(device),
        )

    def count_batches(self, batch_size: int) -> int:
        return math.ceil(len(self.labels) / batch_size)

    def iter_batches(self, batch_size: int, shuffle: torch.Generator | None) -> Iterator[Tensor]:
        example_count = len(self.labels)
        order = (
            torch.randperm(example_count, generator=shuffle) if shuffle else torch.arange(example_count)
        ).to(self.labels.device)
        return iter(torch.split(order, batch_size))

    def prepare_batch(self, batch: Tensor) -> tuple[int, Tensor]:
        return len(batch), batch

    def compute_loss(self, model: nn.Module, count: int, *tensors: Tensor) -> StepOutputs:
        inputs, labels = (x.index_select(0, *tensors) for x in (self.inputs, self.labels))
        labels = labels.float() if labels.ndim == 2 else labels.long()
        return (functional.cross_entropy(model(inputs.int()), labels),)


class SequenceExamples:
    """`labels` is the concatenated sequences. The END after each is also the first input of the next."""

    def __init__(self, labels: Tensor, lengths: Array, output_size: int) -> None:
        self.labels = labels
        self._sizes = lengths + 1
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._inclusion_probs = None
        if output_size > 2 * _SAMPLED_OUTPUTS:
            weights = (torch.bincount(labels.int(), minlength=output_size) + 1.0) ** 0.75
            self._inclusion_probs = (weights * _SAMPLED_OUTPUTS / weights.sum()).clamp(max=1)
        self.supports_cuda_graphs = labels.is_cuda and self._inclusion_probs is None
        self.carried_state: list[Tensor] = []

    @classmethod
    def from_corpus(cls, vocabulary: Vocabulary, corpus: Corpus, device: torch.device) -> Self:
        labels = build_targets(corpus, vocabulary.eos_id, get_narrowest_dtype(vocabulary.input_size))
        return cls(torch.from_numpy(labels).to(device), corpus.lengths, vocabulary.output_size)

    def count_batches(self, batch_size: int) -> int:
        return sum(1 for _ in self.iter_batches(batch_size, shuffle=None))

    def iter_batches(
        self, batch_size: int, shuffle: torch.Generator | None
    ) -> Iterator[tuple[Array, int, int]]:
        """Yield indices of similar-length sequences, a start step, and `batch_size` to scale the loss."""
        # Jitter the lengths, or every sequence of a batch would end at the same step.
        noise = torch.rand(len(self._sizes), generator=shuffle).numpy() if shuffle else 0.0
        order = np.argsort(-self._sizes * (1 + 0.3 * noise), kind="stable")
        groups = []
        while len(order):
            count = max(batch_size // min(int(self._sizes[order[0]]), _BPTT_STEPS), 1)
            groups.append(order[:count])
            order = order[count:]
        for i in torch.randperm(len(groups), generator=shuffle).tolist() if shuffle else range(len(groups)):
            for start in range(0, self._sizes[groups[i]].max(), _BPTT_STEPS):
                yield groups[i], start, batch_size

    def prepare_batch(self, batch: tuple[Array, int, int]) -> tuple[int, *tuple[Tensor, ...]]:
        group, start, batch_size = batch
        spans = np.stack([self._sizes[group], self._starts[group]])
        device = self.labels.device
        steps = min(_BPTT_STEPS, int(spans[0].max()) - start)
        if self.supports_cuda_graphs:
            steps = round_up_to_bucket(steps)
            spans = np.pad(spans, [(0, 0), (0, round_up_to_bucket(len(group)) - len(group))])
        times = torch.arange(start, start + steps, device=device)[:, None]
        tensors = [times, torch.from_numpy(spans).to(device, non_blocking=True)]
        return batch_size, *(tensors + self.carried_state if start else tensors)

    def compute_loss(self, model: nn.Module, count: int, *tensors: Tensor) -> StepOutputs:
        times, (sizes, starts), *carried = tensors
        is_valid = times < sizes
        indices = starts + torch.minimum(times, sizes - 1)
        targets = self.labels[indices].long()
        position_mask = None
        output_ids = None
        logit_correction = None
        if self.supports_cuda_graphs:
            targets = torch.where(is_valid, targets, _IGNORE_INDEX).flatten()
        else:
            targets = targets[is_valid]
            position_mask = is_valid
        if self._inclusion_probs is not None and model.training:
            # Dividing each term by its inclusion probability keeps the softmax denominator unbiased.
            inclusion_probs = self._inclusion_probs.index_fill(0, targets, 1)
            output_ids = torch.nonzero(torch.rand_like(inclusion_probs) < inclusion_probs)[:, 0]
            targets = torch.searchsorted(output_ids, targets)
            logit_correction = inclusion_probs[output_ids].log()
        logits, state = model(
            self.labels[indices - 1].int(), times, tuple(carried) or None, position_mask, output_ids
        )
        logits = logits if logit_correction is None else logits - logit_correction
        loss = functional.cross_entropy(logits, targets, ignore_index=_IGNORE_INDEX, reduction="sum")
        return loss / count, *(part.detach() for part in state)
