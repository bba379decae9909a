"""Detect the separator between the symbols of a line."""

import csv
from collections.abc import Iterable, Sequence

from spicefast.errors import DataError
from spicefast.formats.context import ReadContext

PUNCTUATION_SEPARATORS = ("\t", ";", ",", "|")
# These occur inside symbols too, as in `<s>` and `std::map`.
ARROW_SEPARATORS = ("::", "->", "=>", "→", ">")
_SAMPLE_LINES = 200


def split_lines(lines: Iterable[str], separator: str) -> list[list[str]]:
    """Return the cells of each non-empty line. This is for samples: the kernels split whole files."""
    if separator == " ":
        return [cells for line in lines if (cells := line.split())]
    rows = []
    for line in lines:
        cells = line.split(separator)
        if '"' in line and len(line) < csv.field_size_limit():
            cells = next(
                csv.reader(
                    [line.strip("\r\n").replace(separator, "\x1f")], delimiter="\x1f", skipinitialspace=True
                )
            )
            cells = [cell.replace("\x1f", separator) for cell in cells]
        if any(cells := [cell.strip() for cell in cells]):
            rows.append(cells)
    return rows


def choose_separator(lines: Sequence[str], source_name: str, context: ReadContext) -> str:
    """With a model, choose the separator that yields known symbols, since short prefixes may contain none."""
    if "separator" in context.options:
        return context.options["separator"]
    if context.vocabulary is None:
        return detect_separator(lines, source_name)
    lines = [line[: 1 << 12] for line in lines[:_SAMPLE_LINES]]
    candidates = [
        separator
        for separator in (*PUNCTUATION_SEPARATORS, *ARROW_SEPARATORS)
        if any(separator in line for line in lines)
    ]
    trained_separators = [context.saved_layout.get("separator", " ")] * (
        context.saved_layout.get("format") == "lines"
    )
    known_fractions = {
        separator: context.compute_known_fraction(
            filter(None, (cell for row in split_lines(lines, separator) for cell in row))
        )
        for separator in (*trained_separators, " ", *candidates, "\t")
    }
    if known_fractions[best := max(known_fractions, key=known_fractions.__getitem__)] > 0.5:
        return best
    if trained_separators:
        return trained_separators[0]
    if any(" " in str(label) for label in context.vocabulary.labels[:_SAMPLE_LINES]):
        return next((separator for separator in PUNCTUATION_SEPARATORS if separator in candidates), "\t")
    return detect_separator(lines, source_name)


def detect_separator(lines: Sequence[str], source_name: str) -> str:
    """Return the separator that at least 90% of multi-word lines contain. Prose has commas in fewer."""
    lines = [line.strip(" \r\n") for line in lines[: 5 * _SAMPLE_LINES]]
    for separator in (
        separator
        for separator in (*PUNCTUATION_SEPARATORS, *ARROW_SEPARATORS)
        if any(separator in line for line in lines)
    ):
        has_separator = [separator in line for line in lines if separator in line or len(line.split()) > 1]
        if separator in ARROW_SEPARATORS:
            if sum(has_separator) * 2 > len(has_separator) and _is_between_symbols(separator, lines):
                return separator
        elif separator != "\t" and _is_inside_words(separator, lines):
            continue
        elif sum(has_separator) >= 0.9 * len(has_separator) and not _may_be_token(separator, lines):
            return separator
        elif separator != "\t" and sum(has_separator) > 0.5 * len(has_separator):
            raise DataError(
                f"{source_name}: the symbols may be separated by spaces or by {separator!r}. "
                f"Give --separator space or --separator {separator!r}."
            )
    return " "


def _may_be_token(separator: str, lines: Sequence[str]) -> bool:
    """Whether `separator` may itself be a token, as in tokenised text or code: `well , it works .`"""
    is_standalone = separator in ";," and all(
        line.count(separator) == f" {line} ".count(f" {separator} ") for line in lines
    )
    return is_standalone and any(
        " " in cell for row in split_lines(lines[:_SAMPLE_LINES], separator) for cell in row
    )


def _is_between_symbols(separator: str, lines: Sequence[str]) -> bool:
    """Whether `separator` is always interior, and either surrounded by spaces or in lines with no spaces."""
    if any(line.startswith(separator) or line.endswith(separator) for line in lines):
        return False
    matching_lines = [line for line in lines if separator in line]
    return all(x.count(separator) == x.count(f" {separator} ") for x in matching_lines) or not any(
        " " in x for x in matching_lines
    )


def _is_inside_words(candidate: str, lines: Sequence[str]) -> bool:
    """Whether all words start alike but cells split at `candidate` do not, as in `/home /find?q=a,b /pay`."""

    def classify_initials(separator: str) -> set[object]:
        initials = {cell[0] for row in split_lines(lines[:_SAMPLE_LINES], separator) for cell in row if cell}
        return {(x.isdigit(), x.isupper()) if x.isalnum() else x for x in initials}

    is_spaced = any(" " in line for line in lines) and not any(f"{candidate} " in line for line in lines)
    has_multiple_words = all(" " in line for line in lines if candidate in line)
    return (
        is_spaced
        and has_multiple_words
        and len(classify_initials(" ")) == 1 < len(classify_initials(candidate))
        and not lines[0][:1].isalpha()
    )
