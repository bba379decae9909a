"""Choose the list that holds the events, in rows that are cases."""

from collections.abc import Mapping, Sequence

from spicefast.formats.ambiguity import AmbiguousLayout
from spicefast.formats.context import ReadContext
from spicefast.formats.source import quote_excerpt
from spicefast.formats.tables import names as roles


def choose_event_list(
    scalars: Sequence[str], lists: Mapping[str, Sequence[str]], context: ReadContext, name: str
) -> str | None:
    """Return the key of the list of events, or None if each row is itself an event.

    `lists` has the keys of the objects in each list, such as `events.time`. `name` is that of the table.
    """
    activities = [*context.options.get("activity", context.saved_layout.get("activity", ()))]
    if named := [key for key, keys in lists.items() if set(activities) & set(keys)]:
        return named[0]
    if "sequence" in context.options or set(activities) & set(scalars):
        return None
    timed = [key for key, keys in lists.items() if any(map(roles.is_time_name, keys))]
    candidates = [key for key, keys in lists.items() if roles.find_conventional_columns(keys, "activity")]
    if "activity" in context.options:
        return next(
            (x for x in lists if any(y.casefold().startswith(f"{x.casefold()}.") for y in activities)), None
        )
    row_activities = [scalars[i] for i in roles.find_conventional_columns(scalars, "activity")]
    # An event may list details, such as products. Those have no times of their own.
    if row_activities and not set(candidates) & set(timed):
        return None
    # A row with an activity and a time may be an event, even so.
    row_activities = row_activities if any(map(roles.is_time_name, scalars)) else []
    candidates = [key for key in candidates if key in timed] or timed or candidates or list(lists)
    if len(candidates) > 1 or row_activities:
        keys = [
            lists[key][i]
            for key in candidates
            for i in roles.find_conventional_columns(lists[key], "activity")
        ]
        holders = [
            *(f"the list {quote_excerpt(key)}" for key in candidates),
            *["the rows"] * bool(row_activities),
        ]
        cause = f"{name}: {' and '.join(holders)} could each hold the events."
        alternatives = [{"activity": key} for key in (*keys, *row_activities)]
        raise AmbiguousLayout(cause if keys else f"{cause} Name a key of one with --activity.", alternatives)
    return next(iter(candidates), None)
