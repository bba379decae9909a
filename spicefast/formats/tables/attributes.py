"""The columns of an event table that `--use` names."""

import logging
import re
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, NamedTuple

from spicefast.data.columns import TEXT, warn_missing_column
from spicefast.errors import DataError, UsageError
from spicefast.formats.ambiguity import AmbiguousLayout
from spicefast.formats.context import ReadContext
from spicefast.formats.parsing import amounts
from spicefast.formats.parsing.attributes import parse_attribute, parse_labels, parse_verbatim
from spicefast.formats.source import quote_excerpt
from spicefast.formats.tables import names as roles
from spicefast.formats.tables.table_source import TableSource
from spicefast.formats.tables.values import CategoryEncoder, cast_to_string, format_iso_datetimes
from spicefast_kernels import Array

if TYPE_CHECKING:
    import polars as pl

_log = logging.getLogger(__name__)
_NUMBER_WITH_UNIT = re.compile(r"-?\d[\d.,]* \D{1,4}")
_MAX_SAMPLE_SIZE = 10_000


def resolve_attribute_columns(
    names: Sequence[str], context: ReadContext, source_name: str
) -> dict[str, int | None]:
    """Map attribute names to column indices. With a model, use its names, and None for an absent column."""
    requested_names = context.attribute_names
    trained_names = context.saved_layout.get("use", [])
    columns: list[int] = []
    for name in requested_names:
        if len(matches := roles.find_attribute_columns(names, name)) != 1:
            raise DataError(
                f"{source_name}: {roles.describe_lookup_error(names, matches, 'attribute', name)}. "
                f"Correct --{'target' if name == context.target else 'use'}."
            )
        columns = [*(index for index in columns if name != context.target or index not in matches), *matches]
    if context.vocabulary is None:
        return {names[i]: i for i in columns}
    matched = {
        x: next(iter(roles.find_attribute_columns(names, x, by_number=False)), None) for x in trained_names
    }
    renamed = [i for i in columns if i not in matched.values()]
    absent = [x for x in trained_names if matched[x] is None]
    if renamed and len(renamed) > len(absent):
        raise UsageError(
            f"This model does not use {quote_excerpt(names[renamed[-1]])}. Give --use when you train."
        )
    if renamed and len(absent) > 1:
        raise UsageError(
            f"{source_name}: {quote_excerpt(names[renamed[0]])} could stand for "
            f"{' or '.join(map(quote_excerpt, absent))}. "
            "Give the columns the names that they had in training."
        )
    return matched | dict(zip(absent, renamed, strict=False))


def get_default_decimal_mark(format_options: Mapping[str, str], context: ReadContext) -> str | None:
    """Return the decimal mark for ambiguous numbers, or None if the model was saved without one."""
    trained = context.saved_layout
    if "decimal" in context.options:
        return context.options["decimal"]
    if "use" in trained and "decimal" not in trained:
        return None
    is_like_training = "separator" in format_options and format_options["separator"] == trained.get(
        "separator"
    )
    return trained.get("decimal", ".") if is_like_training else "."


class AttributeValues(NamedTuple):
    values: list[Array | None]
    """Each attribute's value in each row, or None if the table lacks it."""
    texts: dict[str, dict[float, str]]
    """For each attribute, the text of each value that is not a plain number."""
    decimal_mark: str | None


class AttributeCollector:
    """Accumulates a table's attribute columns chunk by chunk."""

    def __init__(self, table: TableSource, context: ReadContext, case: int | None) -> None:
        self._table = table
        self._context = context
        self._indices_by_name = resolve_attribute_columns(table.names, context, table.name)
        for name, column in self._indices_by_name.items():
            if column is None:
                if not context.is_trial and name != context.target:
                    warn_missing_column(table.name, name)
            elif column == case:
                raise UsageError(
                    f"{table.name}: {quote_excerpt(name)} is already the case. Leave it out of --use."
                )
            elif column in table.find_list_columns():
                raise DataError(
                    f"{table.name}: {quote_excerpt(name)} holds lists. Use a column of single values."
                )
        self._numberings = {
            i: CategoryEncoder(table.format_options["format"])
            for i in self._indices_by_name.values()
            if i is not None
        }
        self.columns = list(self._numberings)
        self._target_columns = (
            [] if context.target is None else roles.find_attribute_columns(table.names, context.target)
        )

    def add(self, cells: Mapping[int, "pl.Series"]) -> None:
        for index, numbering in self._numberings.items():
            numbering.add(cast_to_string(format_iso_datetimes(cells[index])).fill_null(""))

    def finish(self, dates: str | None) -> AttributeValues:
        """`dates` is the date format of the log's time column."""
        numbered = {index: numbering.finish() for index, numbering in self._numberings.items()}
        marks = self._resolve_decimal_marks({index: cells for index, (_, cells) in numbered.items()})
        result = AttributeValues([], {}, "," if "," in marks.values() else next(iter(marks.values()), None))
        for name, index in self._indices_by_name.items():
            if index is None:
                result.values.append(None)
                result.texts[name] = {}
                continue
            codes, cells = numbered[index]
            if self._context.is_verbatim:
                values = parse_verbatim(cells)
            elif index in self._target_columns:
                values = parse_labels(cells)
            else:
                values = parse_attribute(cells, dates, marks[index])
            result.values.append(values[codes])
            # Values up to `TEXT` are hashes, so their source text is kept for output.
            result.texts[name] = {
                x: cell for x, cell in zip(values.tolist(), cells, strict=True) if x <= TEXT
            }
            self._warn_of_units(list(islice(result.texts[name].values(), 100)))
        return result

    def _resolve_decimal_marks(self, columns: dict[int, list[str]]) -> dict[int, str | None]:
        """Infer each column's decimal mark from its unambiguous numbers, or else from the other columns."""
        context = self._context
        default = get_default_decimal_mark(self._table.format_options, context)
        if default is None or "decimal" in context.options or context.is_verbatim:
            return dict.fromkeys(columns, default)
        samples = {index: cells[:_MAX_SAMPLE_SIZE] for index, cells in columns.items()}
        marks = {index: amounts.detect_decimal_mark(cells) for index, cells in samples.items()}
        table_mark = next(filter(None, marks.values()), None) if self._table.is_text else None
        # Semicolons suggest a decimal comma, but do not prove it.
        if (
            table_mark is None
            and self._table.format_options.get("separator") == ";"
            and context.saved_layout.get("separator") != ";"
        ):
            example = next(filter(amounts.is_ambiguous, chain.from_iterable(samples.values())), None)
            if example is not None:
                cause = f"{self._table.name}: numbers such as {quote_excerpt(example)} can be read two ways."
                raise AmbiguousLayout(cause, [{"decimal": ","}, {"decimal": "."}])
        return {index: mark or table_mark or default for index, mark in marks.items()}

    def _warn_of_units(self, texts: list[str]) -> None:
        if texts and all(map(_NUMBER_WITH_UNIT.fullmatch, texts)) and not self._context.is_verbatim:
            _log.warning(
                "Values such as %s are read as names. For amounts, remove the unit.", quote_excerpt(texts[0])
            )
