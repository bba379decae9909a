"""Infer a column's role from its name."""

import re
from collections.abc import Sequence
from functools import lru_cache

from spicefast.errors import DataError
from spicefast.formats.context import NONE, ReadContext
from spicefast.formats.source import quote_excerpt

# Names in descending priority. Names joined by | have equal priority, so a table with two is ambiguous.
_CONVENTIONS = {
    "case": "caseconceptname caseid case casekey casename casenumber caseno traceid trace processinstanceid "
    "processinstance sessionid|session|usersession|sequenceid|blockid "
    "applicationid|ticketid|ticket|orderid|incidentid|incident|srnumber|patientid|requestid|visitid "
    "sequence userid|user|visitorid|visitor|customerid|customer id",
    "activity": "conceptname eventconceptname activity activityname activityid activitylabel "
    "activitytype eventname "
    "event|eventtype|action|actiontype|task|taskname|symbol|page|pageid|url|item|itemid|logkey step",
    "time": "timetimestamp eventtimetimestamp completetimestamp timestamp completetime endtimestamp endtime "
    "eventtimestamp eventtime datetime time eventdate date enddate starttimestamp starttime startdate ts",
    "sequence": "symbols sequence|tokens|events|activities|prefix|pages|items|steps|path|history",
}
_RANKS = {
    role: {name: rank for rank, tier in enumerate(names.split()) for name in tier.split("|")}
    for role, names in _CONVENTIONS.items()
}
# These names may instead denote a row id, the event's index in its case, or the actor.
AMBIGUOUS_CASE_NAMES = {"sequence", "userid", "user", "visitorid", "visitor", "customerid", "customer", "id"}
_HINTS = {
    "case": re.compile("case|session|user|visit|customer|patient|trace|distinct|^number$|(id|key)$"),
    "activity": re.compile(
        "activit|event|action|item|product|categor|movie|page|status|state|type|code|name"
    ),
}
_TIME_RELATED = re.compile(
    "time|date|datum|zeit|fecha|stamp|epoch|^(year|month|week|day|hour|minute|second|ts|when)$"
)
_EVENT_TIME = re.compile("(ed|_)at$|created|occurred|logged|unix|^(t|ts|start|end)$")
# These four are matched against each word of a name.
_OTHER_TIME = re.compile(r"due|\w*birth\w*|dob|deadline|plan|planned|expir\w+|version|duration|elapsed")
_DURATION = re.compile(
    r"processing|spent|wait\w*|dwell|response|latency|zone|timezone|on|per|taken|total|load|since"
    "|length|talk|hold|run|handle|handling"
)
_START = re.compile("start(ed)?|beginn?|began")
_END = re.compile("end(ed|e)?|complet(e|ed|ion)|finish(ed)?|stop(ped)?")
_POSITION = re.compile(
    "(event|step|visit|hit|sort|seq|sequence)?"
    "(seq|sequence|pos|position|index|idx|order|sorting|offset|no|nr|num|number)"
)
_POSITION_WORD = re.compile(
    "seq|sequence|pos|position|index|idx|ordinal|rank|step|line|row|tick|frame|turn|offset|sort"
)
_FRACTION = re.compile(
    r"(ts|time|timestamp)?(usec|nsec|nanos|nanoseconds?|micros|microseconds?)|[mun]s|msec|millis|milliseconds?"
)
# Generic words, which do not identify the subject of a start or end time.
_INTERVAL_WORDS = re.compile("event|activity|task|time|date|datetime|timestamp|ts|at|on|utc")
_IDENTIFIER = re.compile("(id|key|code|no|number|phone|amount|price|size|bytes|hash)$")
_ROW_IDS = {"id", "rowid", "eventid", "logid", "lineid"}
_TIME_WORDS = re.compile("date|time|stamp|year|month|day|hour|minute|second|min|sec")
_UNIT_SUFFIX = re.compile(r"\s*[\[(](m?s|sec|seconds|utc|gmt)[\])]$", re.IGNORECASE)
# RecBole's headers give each column's type.
_TYPE_SUFFIX = re.compile(r":(token|float)(_seq)?$")


@lru_cache(4096)
def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", _TYPE_SUFFIX.sub("", name.casefold()))


def split_words(name: str) -> list[str]:
    return [
        word.casefold()
        for word in re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*", _TYPE_SUFFIX.sub("", name))
    ]


def is_sequence_name(name: str, scalars: Sequence[str]) -> bool:
    """Whether a row's one list is its sequence, and not a detail of an event, such as its tags."""
    return get_name_rank(name, "sequence") is not None or (
        len(scalars) <= 2 and not any(map(is_time_related, scalars))
    )


def get_name_rank(name: str, role: str) -> int | None:
    """Return the rank of `name` for `role` (0 is best), or None. A nested key is ranked by its last part."""
    name = _UNIT_SUFFIX.sub("", name) if role == "time" else name
    ranks = _RANKS[role]
    last = normalize_name(name.rpartition(".")[2])
    # `product.id` is not the event's id, and every nested name ranks after every top-level one.
    return ranks.get(
        normalize_name(name), ranks[last] + len(ranks) if last in ranks and last != "id" else None
    )


def score_role_hint(name: str, role: str) -> int:
    """Return a score from 0 to 2 for how strongly `name` suggests `role`, for suggestions in messages."""
    return 2 if get_name_rank(name, role) is not None else bool(_HINTS[role].search(normalize_name(name)))


def is_time_related(name: str) -> bool:
    return bool(_TIME_RELATED.search(normalize_name(name)))


def _get_last_key(name: str) -> str:
    return name.rpartition(".")[2]


def _has_word(name: str, pattern: re.Pattern[str]) -> bool:
    """A compound word such as `duedate` is also matched without its date or time suffix."""
    stems = (re.sub("(date|time|timestamp)$", "", word) for word in split_words(name))
    return any(map(pattern.fullmatch, [*split_words(name), *stems]))


def is_time_name(name: str) -> bool:
    key = _get_last_key(name)
    return is_time_related(name) or is_time_related(key) or bool(_EVENT_TIME.search(key.lower()))


def is_date_name(name: str) -> bool:
    """Whether six digits under this name may be a date."""
    return bool(re.search("date|day", normalize_name(name)))


def is_calendar_name(name: str) -> bool:
    """Whether `name` implies a date, so that the column's numbers cannot be seconds since midnight."""
    return not {"date", "datetime", "timestamp", "datum"}.isdisjoint(split_words(name))


def is_other_time(name: str) -> bool:
    """Whether the name says that the column is not about when the event took place."""
    return _has_word(name, _OTHER_TIME)


def is_duration_name(name: str) -> bool:
    return _has_word(name, _DURATION)


def is_start_name(name: str) -> bool:
    return _has_word(name, _START)


def is_end_name(name: str) -> bool:
    return _has_word(name, _END)


def is_position_name(name: str) -> bool:
    return bool(_POSITION.fullmatch(normalize_name(_get_last_key(name))))


def has_position_word(name: str) -> bool:
    return _has_word(name, _POSITION_WORD) or bool(re.search("order$|^orderin", normalize_name(name)))


def is_fraction_name(name: str) -> bool:
    """Whether the column may hold the fraction of a second that another column's time lacks."""
    return bool(_FRACTION.fullmatch(normalize_name(name)))


def are_interval_names(time_name: str, other_name: str) -> bool:
    """Whether `other_name` is the start or the end time of the same subject as `time_name`."""
    time_subject, other_subject = (
        [
            x
            for x in split_words(_get_last_key(name))
            if not (_INTERVAL_WORDS.fullmatch(x) or is_start_name(x) or is_end_name(x))
        ]
        for name in (time_name, other_name)
    )
    sides = [(is_start_name(name), is_end_name(name)) for name in (time_name, other_name)]
    return time_subject == other_subject and any(sides[1]) and sides[0] != sides[1]


def is_identifier_name(name: str) -> bool:
    return bool(_IDENTIFIER.search(normalize_name(name)))


def is_row_id_name(name: str) -> bool:
    return normalize_name(name) in _ROW_IDS


def get_subject(name: str) -> str:
    """Return what a time's name is about, such as `end` for `end_date`."""
    return _TIME_WORDS.sub("", normalize_name(name))


def find_same_column(names: Sequence[str], name: str) -> int | None:
    """Return the index of the column that another table calls `name`."""
    indices = find_matching_columns(names, name, "case", by_number=False)
    return indices[0] if len(indices) == 1 else None


def find_conventional_columns(names: Sequence[str], role: str) -> list[int]:
    """Return the indices of the best-ranked conventional names for `role`."""
    ranks = {
        i: name_rank for i, name in enumerate(names) if (name_rank := get_name_rank(name, role)) is not None
    }
    best = [i for i, name_rank in ranks.items() if name_rank == min(ranks.values())]
    return best or [
        i
        for i, name in enumerate(names)
        if role == "activity" and normalize_name(name).startswith(role) and not is_time_related(name)
    ]


def find_matching_columns(names: Sequence[str], query: str, role: str, by_number: bool = True) -> list[int]:
    """Match `query` by exact name, 1-based number, normalised name, XES prefix (`lifecycle`) or role."""
    key = normalize_name(query)
    stem = normalize_name(query.partition(":")[0])
    if query in names:
        return [names.index(query)]
    if query.isdecimal():
        return [int(query) - 1] if by_number and 0 < int(query[:9]) <= len(names) else []
    return (
        [i for i, name in enumerate(names) if key and normalize_name(name) == key]
        or [i for i, name in enumerate(names) if key and key == normalize_name(name.partition(":")[0])]
        or [i for i, name in enumerate(names) if stem and normalize_name(name) == stem]
        or (find_conventional_columns(names, role) if key in (role, _CONVENTIONS[role].split()[0]) else [])
    )


def find_attribute_columns(names: Sequence[str], query: str, by_number: bool = True) -> list[int]:
    """Match `query` by name or number, by the part after a prefix such as `org:` or `case:`, or by a word."""
    key = normalize_name(query.rpartition(":")[2])
    if query in names or query.isdecimal():
        return find_matching_columns(names, query, "case", by_number)
    return (
        [i for i, name in enumerate(names) if key and normalize_name(name) == normalize_name(query)]
        or [i for i, name in enumerate(names) if key and normalize_name(name.rpartition(":")[2]) == key]
        or [i for i, name in enumerate(names) if by_number and key in split_words(name)]
    )


def require_column(names: Sequence[str], query: str, role: str, source_name: str) -> int:
    """Return the index of the only column that matches `query`, or raise `DataError`."""
    indices = find_matching_columns(names, query, role)
    if len(indices) != 1:
        raise DataError(
            f"{source_name}: {describe_lookup_error(names, indices, role, query)}. "
            f"Name the column with --{role}."
        )
    return indices[0]


def describe_lookup_error(
    names: Sequence[str], indices: list[int], role: str, query: str | None = None
) -> str:
    if indices:
        return f"the {role} could be {' or '.join(quote_excerpt(names[i]) for i in indices[:4])}"
    available_names = ", ".join(map(quote_excerpt, names[:12])) + ", ..." * (len(names) > 12)
    return (
        f"no column is {f'the {role}' if query is None else quote_excerpt(query)}; "
        f"there are {available_names}"
    )


def to_name_list(value: object) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())  # type: ignore[call-overload]


def list_requested_columns(context: ReadContext) -> list[str]:
    """Return all the columns that the user names."""
    return [x for role in _CONVENTIONS for x in to_name_list(context.options.get(role)) if x != NONE]


def _has_role(names: Sequence[str], role: str, context: ReadContext) -> bool:
    if requested_names := to_name_list(context.options.get(role)):
        return all(
            x == NONE or x.isdecimal() or find_matching_columns(names, x, role) for x in requested_names
        )
    trained_names = to_name_list(context.saved_layout.get(role))
    return bool(
        find_conventional_columns(names, role)
        or any(find_matching_columns(names, x, role, by_number=False) for x in trained_names)
    )


def has_event_columns(names: Sequence[str], context: ReadContext) -> bool:
    return _has_role(names, "case", context) and _has_role(names, "activity", context)


def is_header(names: Sequence[str], context: ReadContext) -> bool:
    """Whether `names` has the required columns: from the options, by convention or as in training."""
    options = context.options
    requested_names = list_requested_columns(context)
    if requested_names and all(x.isdecimal() for x in requested_names):
        # Column numbers match any row.
        return has_event_columns(names, ReadContext()) or all(
            x in names and int(x) > len(names) for x in requested_names
        )
    if "sequence" in options or (
        "sequence" in context.saved_layout and not has_event_columns(names, context)
    ):
        return bool(
            find_matching_columns(
                names,
                options.get("sequence") or context.saved_layout["sequence"],
                "sequence",
                bool(requested_names),
            )
        )
    return (len(names) > 1 or options.get("case") == NONE) and has_event_columns(names, context)
