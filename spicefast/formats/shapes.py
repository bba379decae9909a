"""Heuristics on a sample of text rows that detect a title, a header, and time or sequence columns."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain, pairwise

from spicefast.formats.parsing.time_formats import looks_like_time
from spicefast.formats.parsing.times import is_epoch
from spicefast.formats.tables import names as roles

type Rows = Sequence[Sequence[str]]

# Maximum number of rows, and of columns, that the heuristics inspect.
SAMPLE_SIZE = 60
MAX_TITLE_ROWS = 30
# A pattern is significant if its probability of occurring by chance is below this threshold.
SIGNIFICANCE_LEVEL = 1e-4
NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_TIME_OF_DAY = re.compile(r"\S*\d:\d\d?:\d\d\S*")
_SPACED_DATE = re.compile(r"\d\d? \d\d?, \d{4}")
_WORD_SEPARATOR = re.compile(r"[\s,;|>]+")


def are_nearly_all_true(flags: Sequence[object]) -> bool:
    return bool(flags) and sum(map(bool, flags)) >= 0.9 * len(flags)


def transpose_sample(rows: Rows) -> list[tuple[str, ...]]:
    """Transpose the leading `rows` into columns, truncated to the shortest row and to the sample size."""
    return list(zip(*(row[:SAMPLE_SIZE] for row in rows[:SAMPLE_SIZE]), strict=False))


def drop_title_rows(rows: Rows) -> Rows:
    """Drop the first few rows of a table, if they are narrower than all the others."""
    filled_counts = [sum(map(bool, row)) for row in rows[: 2 * MAX_TITLE_ROWS]]
    width = Counter(filled_counts[::-1]).most_common(1)[0][0] if filled_counts else 0
    start = next((n for n, size in enumerate(filled_counts) if size >= min(width, max(width - 1, 2))), 0)
    is_table = len(set(map(len, rows[start + 1 :]))) == 1 and len(rows) - start > min(start, 3)
    return rows[start:] if is_table and start <= MAX_TITLE_ROWS else rows


def has_header(rows: Rows, by_rarity: float = SIGNIFICANCE_LEVEL) -> bool:
    """Whether the first row is a header: conventional column names, or words above numbers or times.

    It is also a header if its cells never recur, and the probability of that is below `by_rarity`.
    """
    if (
        len(rows) < 2
        or len(set(first_row := rows[0])) < len(first_row)
        or any(map(looks_like_time, first_row[:SAMPLE_SIZE]))
    ):
        return False
    body = rows[1:]
    widths = set(map(len, rows[1:]))
    is_rectangular = len(first_row) > 1 and len(widths) == 1 and max(widths) - len(first_row) in (0, 1)
    is_numbered = sum(any(map(str.isdigit, name)) for name in first_row) * 2 > len(first_row) > 1
    is_non_numeric = not any(NUMBER.fullmatch(_WORD_SEPARATOR.split(name)[0]) for name in first_row)
    has_known_names = is_non_numeric and any(
        roles.find_conventional_columns(first_row, role) for role in ("case", "activity", "sequence")
    )
    if not (
        is_rectangular
        or (is_numbered and max(widths) <= len(first_row))
        or (has_known_names and len(first_row) <= 2)
    ):
        return False
    counts = Counter(chain.from_iterable(body))
    if any(name in counts for name in first_row if name):
        return False
    has_numbers = len(body) > 1 and any(all(map(NUMBER.fullmatch, cells)) for cells in transpose_sample(body))
    if has_known_names or (
        is_non_numeric and is_rectangular and (has_numbers or find_time_column(body) is not None)
    ):
        return True
    # If the other rows are mostly duplicates, an unusual first row is only a rare sequence.
    is_varied = len(set(map(tuple, body))) > min(len(body) // 2, 5)
    return (
        (is_non_numeric or is_rectangular)
        and is_varied
        and estimate_all_unseen_probability(counts, len(first_row)) < by_rarity
    )


def estimate_all_unseen_probability(counts: Counter[str], draw_count: int) -> float:
    """Return the Good-Turing estimate of the probability that `draw_count` more symbols are all unseen."""
    singleton_count = sum(count == 1 for count in counts.values())
    return ((singleton_count + 1) / (counts.total() + 2)) ** draw_count


def is_time_like_column(cells: Sequence[str]) -> bool:
    if are_nearly_all_true([is_epoch(cell) for cell in cells]):
        return len(set(cells)) > 1
    # Fast path: the first and last cells rule out most columns.
    is_time = [looks_like_time(x) or _TIME_OF_DAY.fullmatch(x) for x in (*cells[:1], *cells[-1:])]
    return any(is_time) and are_nearly_all_true(
        [looks_like_time(x) or _TIME_OF_DAY.fullmatch(x) for x in cells]
    )


def find_time_column(rows: Rows) -> int | None:
    """Return the first time column's index. If several columns are all time-like, they hold symbols."""
    is_time_column = list(map(is_time_like_column, transpose_sample(rows)))
    return (
        is_time_column.index(True)
        if any(is_time_column) and not (all(is_time_column) and len(is_time_column) > 1)
        else None
    )


def find_sequence_columns(columns: Sequence[Sequence[str]]) -> list[int]:
    """Return the columns whose cells hold several codes, or the only one with varying numbers of words."""
    tokenized_columns = {
        index: [_WORD_SEPARATOR.split(cell.strip("[](){} ")) for cell in cells]
        for index, cells in enumerate(columns)
        if cells and not looks_like_time(cells[0]) and not _SPACED_DATE.fullmatch(cells[0])
    }
    multiword_columns = {
        index: cells for index, cells in tokenized_columns.items() if max(map(len, cells)) > 1
    }
    indices = []
    for index, cells in multiword_columns.items():
        words = list(chain.from_iterable(cells))
        are_codes = all(any(map(str.isdigit, word)) for word in words if word)
        is_varied = len(set(map(len, cells))) > 1 and len(set(map(tuple, cells))) * 2 > len(cells)
        if are_codes or (len(multiword_columns) == 1 and is_varied and len(words) >= 2.5 * len(cells)):
            indices.append(index)
    return indices


def share_symbols(a: Sequence[str], b: Sequence[str]) -> bool:
    """Whether the Jaccard similarity of the values in `a` and `b` is at least 1/3."""
    a_values = set(a)
    b_values = set(b)
    return len(a_values & b_values) * 3 >= len(a_values | b_values) > 0


def is_increasing_counter(cells: Sequence[str]) -> bool:
    if len(cells) < 4 or not all(cell.isdecimal() and len(cell) < 20 for cell in cells):
        return False
    differences = {int(b) - int(a) for a, b in pairwise(cells)}
    return min(differences) > 0 and (len(cells) >= 8 or (differences == {1} and int(cells[0]) <= 1))
