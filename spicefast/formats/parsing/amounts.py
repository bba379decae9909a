"""Numbers as people write them: with a decimal point or comma, groups of thousands, or a currency."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

_UNIT = re.compile(r"\s?([$€£¥₹]|%$|\b(EUR|USD|GBP|CHF)\b)\s?")
_GROUP_MARKS = r"\s'\N{RIGHT SINGLE QUOTATION MARK}"
# 007 is a name, and so is a number that is too long for a float.
_FORMATS = {
    decimal: re.compile(
        rf"[-+]?(?=[{decimal}]?\d)([1-9]\d{{0,2}}([{thousands}{_GROUP_MARKS}]\d{{3}}){{1,4}}|0|[1-9]\d{{0,14}})?"
        rf"([{decimal}]\d+)?"
    )
    for decimal, thousands in (".,", ",.")
}


def _parse_each_way(text: str) -> dict[str, float]:
    """Return the value of `text` under each decimal mark that fits it."""
    digits = _UNIT.sub("", unicodedata.normalize("NFKC", text), count=1)
    return {
        mark: float(re.sub(rf"[^-+\d{mark}]", "", digits).replace(mark, "."))
        for mark, pattern in _FORMATS.items()
        if pattern.fullmatch(digits)
    }


def parse_amount(text: str, decimal_mark: str) -> float | None:
    """`decimal_mark` decides a text that fits both marks. Return None for a text that is no number."""
    values = _parse_each_way(text)
    return values.get(decimal_mark, next(iter(values.values()), None))


def is_ambiguous(text: str) -> bool:
    """Whether `text`, such as 1,250, has one value with a decimal point and another with a decimal comma."""
    return len(set(_parse_each_way(text).values())) > 1


def detect_decimal_mark(texts: Iterable[str]) -> str | None:
    """Return the mark that most of the unambiguous `texts` use, or None if there are none."""
    votes = Counter(next(iter(marks)) for marks in map(_parse_each_way, texts) if len(marks) == 1)
    return votes.most_common(1)[0][0] if votes else None
