"""The context for a reader: the user's options, and the layout of the model's training data."""

import codecs
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, cast

from spicefast.data.sessions import format_duration, parse_duration
from spicefast.data.vocabulary import Vocabulary
from spicefast.errors import UsageError
from spicefast.formats.registry import validate_format
from spicefast.options import DATE_ORDERS, MAX_ATTRIBUTES, ReadOptions

NONE = "none"
"""As the `time` option, keeps the file's order. As the `case` option, makes all rows one sequence."""


class Layout(TypedDict, total=False):
    """How data was read. Unlike in `ReadOptions`, each column has the name that the file gave it."""

    format: str
    separator: str
    case: str
    activity: list[str]
    time: list[str]
    dates: str
    use: list[str]
    sequence: str
    encoding: str
    decimal: str
    session_gap: str


def load_saved_layout(layout: Mapping[str, Any]) -> Layout:
    """Validate a model's stored `layout`, and return the part that can apply to other data."""
    return cast(
        Layout, validate_read_options({k: v for k, v in layout.items() if (k, v) != ("format", "frame")})
    )


@dataclass(frozen=True)
class ReadContext:
    options: ReadOptions = field(default_factory=ReadOptions)
    purpose: Literal["learn", "describe", "answer"] = "learn"
    """With "answer", every input sequence needs an output row, however short it is."""
    saved_layout: Layout = field(default_factory=Layout)
    """The layout of the model's training data. It is the default wherever it matches the input."""
    vocabulary: Vocabulary | None = None
    is_live: bool = False
    """Whether to produce results as soon as a pipe pauses."""
    keeps_times: bool = False
    """Whether to keep an event log's times, and not merely order it by them."""
    is_verbatim: bool = False
    """Whether attributes keep their exact text, because they will be written back out."""
    block_bytes: int | None = None
    """How much of a text file to read at a time, if not the default."""
    target: str | None = None
    """The column of the cases' labels, which is read as the last attribute."""
    is_trial: bool = False
    """Whether this read only tests candidate options, in which case nothing is logged."""

    @property
    def attribute_names(self) -> list[str]:
        """The columns that the user named as attributes, and the target if there is no model yet."""
        targets = [self.target] if self.target is not None and self.vocabulary is None else []
        return [*self.options.get("use", ()), *targets]

    @property
    def session_gap(self) -> str | None:
        gap = str(self.options.get("session_gap", self.saved_layout.get("session_gap", NONE)))
        return None if gap == NONE else gap

    @property
    def reads_times(self) -> bool:
        return self.keeps_times or self.session_gap is not None

    @property
    def requires_times(self) -> bool:
        """Whether times that cannot be read are an error. A model can be trained without them."""
        return self.purpose == "answer" or self.is_verbatim or self.session_gap is not None

    @property
    def fallback_encoding(self) -> str | None:
        """The encoding of text that is not Unicode, if the training data named one."""
        return None if (name := self.saved_layout.get("encoding", "utf")).startswith("utf") else name

    def compute_known_fraction(self, symbols: Iterable[str]) -> float:
        """Return the fraction of `symbols` that are in the model's vocabulary, or 0 with no model."""
        if self.vocabulary is None or not (symbol_list := list(symbols)):
            return 0
        ids = self.vocabulary.ids
        unknown_id = self.vocabulary.unk_id
        return sum(ids[symbol] != unknown_id for symbol in symbol_list) / len(symbol_list)


def validate_read_options(options: Mapping[str, Any]) -> ReadOptions:
    """Validate and normalise the options of `ReadOptions`. A value of None selects the default."""
    validated = {
        name: value for name, value in options.items() if value is not None and value not in ((), [])
    }
    for name, value in validated.items():
        if name not in ReadOptions.__annotations__:
            raise UsageError(
                f"There is no option {name}. For reading: {', '.join(ReadOptions.__annotations__)}."
            )
        if name in ("activity", "time", "use"):
            validated[name] = list(map(str, value)) if isinstance(value, list | tuple) else [str(value)]
        elif name == "format":
            validated[name] = validate_format(value)
        else:
            validated[name] = format_duration(value) if name == "session_gap" else str(value)
    if len(validated.get("use", ())) > MAX_ATTRIBUTES:
        raise UsageError(f"{len(validated['use'])} attributes are named. Use at most {MAX_ATTRIBUTES}.")
    if "separator" in validated:
        separator = {"space": " ", "tab": "\t", "\\t": "\t"}.get(
            validated["separator"], validated["separator"]
        )
        if not separator or not separator.replace("\t", "").isprintable() or '"' in separator:
            raise UsageError(
                f"separator is {separator!r}. Give characters other than a quote, `tab` or `space`."
            )
        validated["separator"] = separator
    if (
        "dates" in validated
        and validated["dates"] not in (*DATE_ORDERS, "serial")
        and "%" not in validated["dates"]
    ):
        raise UsageError(
            f"dates is {validated['dates']!r}. Give {', '.join(DATE_ORDERS)}, serial or a strptime pattern."
        )
    for name, choices in ("decimal", (".", ",")), ("duplicates", ("drop", "keep")):
        if validated.get(name, choices[0]) not in choices:
            raise UsageError(f"{name} is {validated[name]!r}. Give {choices[0]!r} or {choices[1]!r}.")
    if validated.get("session_gap", NONE) != NONE:
        parse_duration(validated["session_gap"], "session_gap")
    if "encoding" in validated:
        try:
            "".encode(validated["encoding"])
        except (LookupError, ValueError):
            raise UsageError(
                f"encoding is {validated['encoding']!r}. Give one such as utf-8 or cp1252."
            ) from None
        validated["encoding"] = codecs.lookup(validated["encoding"]).name
    return cast(ReadOptions, validated)


def split_read_options(options: Mapping[str, Any]) -> tuple[ReadOptions, dict[str, Any]]:
    """Return the validated options of `ReadOptions`, and the remaining options."""
    reading = validate_read_options({name: options.get(name) for name in ReadOptions.__annotations__})
    return reading, {
        name: value for name, value in options.items() if name not in ReadOptions.__annotations__
    }
