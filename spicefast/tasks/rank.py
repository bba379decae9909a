"""Rank the next symbols of each prefix."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Dataset, Label
from spicefast.data.vocabulary import Vocabulary
from spicefast.engine.placement import Workload
from spicefast.errors import UsageError
from spicefast.formats.results.output import Output
from spicefast.formats.results.table import SymbolColumn, Table
from spicefast.predictors.base import Predictor
from spicefast.predictors.filters import RankingFilter, apply_ranking_filter
from spicefast.predictors.rollout import MultiStepPredictor
from spicefast.tasks.as_of import NO_SILENCE, Silence
from spicefast.tasks.pipeline import InputBatch, Task, slice_dataset
from spicefast.tasks.results import Results
from spicefast_kernels import Array

_CELLS_PER_BATCH = 1 << 20
_MAX_GPU_BATCH_ROWS = 1 << 18


@dataclass(frozen=True)
class RankTask(Task):
    top: int
    horizon: int = 1
    probs: bool = False
    """Whether to write probabilities even in output formats that omit them by default."""
    ends_with: Sequence[int] = ()
    filter: RankingFilter | None = None
    silence: Silence = NO_SILENCE
    max_batch_rows: int = 1 << 15

    @property
    def workload(self) -> Workload:
        return Workload.RANKING if self.horizon == 1 else Workload.STEPPING

    def enlarge_batches(self) -> "RankTask":
        return replace(self, max_batch_rows=_MAX_GPU_BATCH_ROWS)

    def split_into_batches(self, data: Dataset, vocabulary: Vocabulary) -> Iterable[Dataset]:
        return slice_dataset(
            data, min(max(_CELLS_PER_BATCH // min(self.top, vocabulary.output_size), 1), self.max_batch_rows)
        )

    def estimate_row_size(self, vocabulary: Vocabulary) -> int:
        return min(self.top, vocabulary.output_size) // 10 + 1

    def compute_table(self, predictor: Predictor, corpus: Corpus, batch: InputBatch) -> Table:
        allows_end = self.filter is None or bool(self.filter.outputs[-1])
        predictor = self.condition_predictor(predictor, batch, allows_end)
        horizon_predictor = predictor if self.horizon == 1 else MultiStepPredictor(predictor, self.horizon)
        ranker = apply_ranking_filter(horizon_predictor, self.filter)
        ids, probs, _ = ranker.query_prefixes(corpus, corpus.lengths, self.top)
        return Table(len(ids), batch.data.ids, {"next": SymbolColumn(ids), "probs": probs})

    def check_output(self, output: Output) -> None:
        if output.kind == "npy" and self.probs:
            raise UsageError(f"{output.path}: .npy output holds ids alone. Write .csv or .jsonl instead.")

    def select_output_columns(self, table: Table, output: Output, is_spice: bool) -> tuple[Table, bool]:
        if output.kind == "npy" or (is_spice and not self.probs and output.kind != "jsonl"):
            table = table._replace(columns={"next": table.columns["next"]})
        return table, is_spice


class Rankings(Sequence[list[Label | None]]):
    """The likeliest next symbols of each prefix, as `Model.rank` returns them.

    It is a sequence with one list of labels for each prefix, best first. None stands for the end of the
    sequence. If a filter allows too few symbols, the list is short, and its row in the arrays ends with -2
    and NaN.

    Attributes:
        ids: Each prefix's case id, or else its number.
        probs: The probabilities, as a float32 array with a row for each prefix.
        symbols: The rankings as an int32 array, with -1 for the end. It holds the labels if those are whole
            numbers, and otherwise their indices in `model.vocabulary.labels`.

    Example:
        >>> model = spicefast.train([["open", "edit"], ["open", "edit"], ["open"]], "kn")
        >>> rankings = model.rank({"a": ["open"], "b": ["open", "edit"]}, top=1)
        >>> dict(zip(rankings.ids, rankings))
        {'a': ['edit'], 'b': [None]}
    """

    __slots__ = ("_best", "_names", "_vocabulary", "probs")

    def __init__(
        self, top_ids: Array, probs: Array, vocabulary: Vocabulary, case_ids: Sequence[Any] | None
    ) -> None:
        self._best = top_ids
        self._vocabulary = vocabulary
        self._names = case_ids
        self.probs = probs
        """float32, (prefixes, top)."""

    @property
    def ids(self) -> Sequence[Any]:
        """Each prefix's case id, or else its number."""
        return range(len(self)) if self._names is None else self._names

    @property
    def symbols(self) -> Array:
        """int32, (prefixes, top): whole-number labels, or indices in `vocabulary.labels`; -1 for END."""
        return self._vocabulary.as_numbers(self._best)

    def __len__(self) -> int:
        return len(self._best)

    @overload
    def __getitem__(self, index: int) -> list[Label | None]: ...
    @overload
    def __getitem__(self, index: slice) -> "Rankings": ...
    def __getitem__(self, index: int | slice) -> "list[Label | None] | Rankings":
        if isinstance(index, slice):
            return Rankings(self._best[index], self.probs[index], self._vocabulary, self.ids[index])
        outcomes = self._vocabulary.outcomes
        return [outcomes[i] for i in self._best[index].tolist() if i >= 0]

    def __iter__(self) -> Iterator[list[Label | None]]:
        outcomes = self._vocabulary.outcomes
        return ([outcomes[i] for i in row if i >= 0] for row in self._best.tolist())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"Rankings([{', '.join(map(repr, self[:5]))}{', ...' * (len(self) > 5)}])"

    def to_pandas(self) -> Any:
        """Convert the rankings to a pandas DataFrame.

        Returns:
            A row for each prefix, with `id`, `next_1`, ... and `prob_1`, ... The end is None.

        Example:
            >>> model = spicefast.train([["open", "edit"], ["open", "edit"], ["open"]], "kn")
            >>> list(model.rank([["open"]], top=2).to_pandas().columns)
            ['id', 'next_1', 'next_2', 'prob_1', 'prob_2']
        """
        return self._to_results().to_pandas()

    def to_polars(self) -> Any:
        """Convert the rankings to a Polars DataFrame.

        Returns:
            The columns of `to_pandas`. Labels are text unless all are whole numbers, and the end is null.

        Example:
            >>> model = spicefast.train([["open", "edit"], ["open", "edit"], ["open"]], "kn")
            >>> model.rank([["open"]], top=1).to_polars()["next_1"].to_list()
            ['edit']
        """
        return self._to_results().to_polars()

    def _to_results(self) -> Results:
        columns: dict[str, Any] = {"next": SymbolColumn(self._best), "probs": self.probs}
        return Results(Table(len(self), self._names, columns), self._vocabulary)
