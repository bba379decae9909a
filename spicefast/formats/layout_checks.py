"""Heuristics that detect a file being read with the wrong layout.

They run only where spicefast inferred the layout. A layout that the user specifies is not checked.
"""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain, groupby, pairwise

from spicefast.formats import shapes
from spicefast.formats.shapes import SAMPLE_SIZE, SIGNIFICANCE_LEVEL, Rows
from spicefast.formats.source import quote_excerpt
from spicefast_kernels import Array

type Suggester = Callable[[], str | None]
"""Returns options that read the file as a table, if there are any."""

_MIN_ROWS = 3
_LOG_LINE = re.compile(
    r".{0,100}?(\d:\d\d:\d\d|\d{4}[-./]\d\d[-./]\d\d|\d{3}.*\b(TRACE|DEBUG|INFO|WARN(ING)?|ERROR|FATAL)\b)"
)
_WORD = re.compile(r"\s\W?[^\W\d]{2}")
_FORCE_LINES_HINT = "To read each line as a sequence all the same, give --format lines."
_NO_HEADER = "this looks like an event table with no header row"


def detect_wrong_line_layout(
    rows: Rows, separator: str, has_ids: bool, may_be_short: bool, suggest: Suggester
) -> str | None:
    """Return an error message with a remedy if the sampled `rows` are not one sequence each, else None."""
    cause = rows and _diagnose_layout(rows, separator, has_ids, may_be_short, suggest)
    return f"{cause}. {_FORCE_LINES_HINT}" if cause else None


def has_only_single_events(lengths: Array) -> bool:
    """Whether every sequence has length 1, which suggests that the table was grouped incorrectly."""
    return len(lengths) >= _MIN_ROWS and bool((lengths == 1).all())


def _diagnose_layout(
    rows: Rows, separator: str, has_ids: bool, may_be_short: bool, suggest: Suggester
) -> str | None:
    table = shapes.drop_title_rows(rows)
    header = table[0] if shapes.has_header(table) else None
    body = table[header is not None :]
    lines = [separator.join(row) for row in rows[:SAMPLE_SIZE]]
    is_rectangular = len(set(map(len, body))) == 1 and len(body[0]) > 1

    def add_table_hint(cause: str) -> str:
        separator_option = "" if separator in " \t;,|" else f"--separator {shlex.quote(separator)} "
        options = suggest()
        return (
            f"{cause}. Give {separator_option}{options}"
            if options
            else f"{cause}. Name the columns with --case and --activity"
        )

    if _is_log(lines, is_rectangular and (separator != " " or len(rows[0]) <= 5)):
        return (
            "these are raw log lines. Parse each into an event key first, with a log parser such as Drain3, "
            "and give a table of a session and a key"
        )
    if re.match(r"[#%]+\s", lines[0]) and not lines[-1].startswith(lines[0][0]):
        return (
            f"the first line, {quote_excerpt(lines[0])}, looks like a comment. "
            "Delete what stands above the data"
        )
    if (
        all(line[:1] + line[-1:] in ("[]", "()") and line.count(line[0]) == 1 for line in lines)
        and len(rows[0]) > 1
    ):
        return "each line is a list in brackets. Give --separator tab --sequence 1"
    if is_rectangular and (indices := shapes.find_sequence_columns(shapes.transpose_sample(body))):
        return add_table_hint(f"each cell of column {indices[0] + 1} holds a whole sequence")
    if header is not None and not is_rectangular and len(header) == 2:
        return (
            f"the first line, {quote_excerpt(lines[0])}, looks like a header. Delete it, "
            "and give --case 1 for ids"
        )
    if header is not None:
        return add_table_hint(
            "the first line looks like a header, but it does not name a case and an activity"
        )
    if is_rectangular and (column := shapes.find_time_column(body)) is not None:
        return add_table_hint(f"{_NO_HEADER}: column {column + 1} holds times")
    if is_rectangular and _is_first_field_a_case(body):
        return add_table_hint(f"{_NO_HEADER}: the first field repeats, as a case does")
    if not has_ids and _is_first_field_an_id(rows):
        cause = "the first field of each line looks like an id"
        # Lines of equal length whose adjacent columns share no symbols are rows of a table.
        is_table = is_rectangular and not any(
            set(a) & set(b) for a, b in pairwise(shapes.transpose_sample(body)[1:])
        )
        return add_table_hint(cause) if is_table else f"{cause}. Give --format lines --case 1"
    if _has_length_lines(rows):
        return "some lines hold only the length of the next. Keep the lines that are sequences"
    if token := _find_separator_token(rows[:SAMPLE_SIZE]):
        return f"{quote_excerpt(token)} stands between the symbols. Give --separator {shlex.quote(token)}"
    if shapes.find_time_column([row[:8] for row in rows[:SAMPLE_SIZE] if len(row) > 1]) is not None:
        return "there are times among the symbols. Make it a table, with an event a row"
    has_enough_evidence = len(rows) >= _MIN_ROWS or min(map(len, lines)) >= 30
    if not may_be_short and max(map(len, rows)) == 1 + has_ids and has_enough_evidence:
        options = "--case 1 --activity 2" if has_ids else _suggest_for_single_tokens(lines)
        return f"every line is one token, so there is nothing to learn. Give {options}"
    return None


def _suggest_for_single_tokens(tokens: Sequence[str]) -> str:
    counts = Counter(
        separator for token in tokens for separator in set(re.findall(r"(?<=\w)\W+(?=\w)", token))
    )
    separator = max(sorted(counts), key=counts.__getitem__, default="")
    if counts[separator] * 2 > len(tokens) and sum(token.count(separator) for token in tokens) > len(tokens):
        return f"--separator {shlex.quote(separator)} if that separates the symbols"
    return "--format chars if each character is a symbol, or --case none --activity 1 for one sequence"


def _is_log(lines: list[str], is_table: bool) -> bool:
    """Whether most lines have a timestamp or log level, then several words. Others may be continuations."""
    messages = [line for line in lines if _LOG_LINE.match(line) and len(_WORD.findall(line)) >= 2]
    # Table cells may contain spaces, but rarely more than 5 words per line.
    has_many_words = sum(len(_WORD.findall(line)) for line in messages) > 5 * len(messages)
    return len(messages) * 2 > len(lines) and (has_many_words or not is_table)


def _is_first_field_a_case(rows: Rows) -> bool:
    first_fields, second_fields = ([row[i] for row in rows] for i in (0, 1))
    run_count = sum(1 for _ in groupby(first_fields))
    distinct_count = len(set(first_fields))
    if len(rows) < 2 * _MIN_ROWS and not first_fields[0].isdecimal():
        return False
    # Runs of equal first fields also occur in duplicated sequences, and in sorted ones, whose columns
    # share symbols.
    columns_share_symbols = len(rows[0]) > 2 and shapes.share_symbols(
        *([row[i] for row in rows] for i in (-2, -1))
    )
    if len(set(map(tuple, rows))) < 1.5 * distinct_count or columns_share_symbols:
        return False
    # Numeric ids may coincide with symbols, so an overlap rules out only non-numeric ids.
    if not all(map(str.isdecimal, first_fields)) and not set(first_fields).isdisjoint(second_fields):
        return False
    is_long_pairs = (
        len(rows[0]) == 2 and first_fields[0].isdecimal() and len(set(second_fields)) > 2 * distinct_count
    )
    if distinct_count >= 0.9 * run_count and (
        distinct_count >= _MIN_ROWS or (is_long_pairs and len(rows) > 4)
    ):
        return True
    # Interleaved (case, activity) pairs: there are at least 100 cases, or the two columns are disjoint.
    return len(rows[0]) == 2 and (
        distinct_count >= 100 or (distinct_count >= 8 and set(first_fields).isdisjoint(second_fields))
    )


def _is_first_field_an_id(rows: Rows) -> bool:
    first_fields = [row[0] for row in rows]
    if (distinct_count := len(set(first_fields))) < _MIN_ROWS or max(map(len, rows)) == 1:
        return False
    if shapes.is_increasing_counter(first_fields) or (
        first_fields in (["0", "1", "2"], ["1", "2", "3"])
        and not any(set(first_fields) & set(x[1:]) for x in rows)
    ):
        # A counter is an id unless the second field differs from it by a constant, as in generated data.
        differences = {
            int(row[1]) - int(row[0]) if "".join(row[1:2]).isdecimal() and len(row[1]) < 20 else row[0]
            for row in rows
        }
        return len(differences) > 1
    counts = Counter(chain.from_iterable(set(row[1:]) for row in rows))
    if not any(first in counts for first in first_fields):
        # Sequences often have a few dedicated start symbols, so require many distinct values.
        has_many_values = distinct_count == len(rows) or distinct_count > max(len(rows) / 4, 50)
        return (
            has_many_values
            and shapes.estimate_all_unseen_probability(
                Counter(chain.from_iterable(x[1:] for x in rows)), distinct_count
            )
            < 10 * SIGNIFICANCE_LEVEL
        )
    # First fields are ids if all are distinct, although symbols would give over 20 equal pairs on average.
    collision_probability = sum(n * (n - 1) for n in counts.values()) / max(
        counts.total() * (counts.total() - 1), 1
    )
    return (
        distinct_count == len(rows) and collision_probability * distinct_count * (distinct_count - 1) / 2 > 20
    )


def _has_length_lines(rows: Rows) -> bool:
    """Detect multi-line records: a length line, a line of items, and a line with each item's outcome."""
    pairs = [(row[0], len(next_row)) for row, next_row in pairwise(rows) if len(row) == 1]
    are_lengths = all(text == str(length) for text, length in pairs)
    return are_lengths and len({length for _, length in pairs}) >= _MIN_ROWS


def _find_separator_token(rows: Rows) -> str | None:
    counts = Counter(chain.from_iterable(row[1:-1] for row in rows))
    candidates = [symbol for symbol in counts if symbol and not any(map(str.isalnum, symbol))]
    long_rows = [row for row in rows if len(row) > 2]
    if len(candidates) != 1 or len(long_rows) < 2:
        return None
    (separator,) = candidates
    is_between = not any(
        separator in (row[0], row[-1]) or (separator, separator) in pairwise(row) for row in rows
    )
    is_common = counts[separator] * 4 >= counts.total() and shapes.are_nearly_all_true(
        [separator in row for row in long_rows]
    )
    return separator if is_between and is_common else None
