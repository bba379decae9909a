"""Turn an attribute's texts into the numbers that `columns.encode_attribute_value` gives them, inside a
graph.
"""

from collections.abc import Iterable, Sequence
from itertools import batched

import numpy as np

from spicefast.data.columns import TEXT, encode_attribute_value
from spicefast.engine.tensor import Tensor, look_up, where

_PLAIN_NUMBER = r"[-+]?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d\d?)?"
# Less than every text hash, so unseen texts cannot collide with known ones.
_FIRST_UNSEEN_VALUE = TEXT - 2.0**49
# RE2 limits the size of one pattern.
_TEXTS_PER_PATTERN = 128


def encode_texts(strings: Tensor, known_texts: Iterable[str]) -> Tensor:
    """Return float64 (strings,). Each distinct unseen text gets a unique value."""
    texts_by_value = {encode_attribute_value(text): text.strip() for text in sorted(known_texts)}
    distinct, first_indices, inverse = strings.graph.add_multi_output_node(
        "Unique", [strings.reshape(-1)], [None, "int64", "int64"], {}
    )
    is_number = _match_pattern(distinct, _PLAIN_NUMBER)
    # Cast fails on non-numeric strings, so those are replaced first.
    numbers = where(is_number, distinct, first_indices.astype(object)).astype("float64")
    other_values = where(is_number, numbers, _FIRST_UNSEEN_VALUE - first_indices.astype("float64"))
    codes = _find_codes(distinct, ["", *texts_by_value.values()])
    known_values = look_up(np.array([np.nan, np.nan, *texts_by_value]), codes)
    return where(codes > 0, known_values, other_values).take(inverse)


def _find_codes(strings: Tensor, texts: Sequence[str]) -> Tensor:
    """Return each string's index in `texts` plus 1, or else 0. Letter case and outer spaces are ignored.

    Only a regular expression ignores case in every locale, and it only says whether it matches. So each bit
    of the result has its own patterns.
    """
    terms = []
    for bit in range(len(texts).bit_length()):
        escaped = (_escape_text(text) for code, text in enumerate(texts, 1) if code >> bit & 1)
        for group in batched(escaped, _TEXTS_PER_PATTERN, strict=False):
            is_match = _match_pattern(strings, rf"(?i)\s*({'|'.join(group)})\s*")
            terms.append(is_match.astype("int64") * (1 << bit))
    return sum(terms[1:], start=terms[0])


def _match_pattern(strings: Tensor, pattern: str) -> Tensor:
    return strings.apply("RegexFullMatch", dtype=bool, pattern=pattern)


def _escape_text(text: str) -> str:
    return "".join(x if x.isalnum() else rf"\x{{{ord(x):x}}}" for x in text)
