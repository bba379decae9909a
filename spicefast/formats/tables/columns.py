"""Find an event table's case and activity among its columns."""

from collections.abc import Collection

from spicefast.errors import DataError, UsageError
from spicefast.formats.context import NONE, ReadContext
from spicefast.formats.source import quote_excerpt
from spicefast.formats.tables import names as roles
from spicefast.formats.tables.table_source import TableSource


class UnknownColumnsError(DataError):
    """The column names of `table` do not identify the case and the activity."""

    def __init__(self, cause: str, table: TableSource) -> None:
        super().__init__(f"{cause} Name the columns with --case and --activity.")
        self.cause = cause
        self.table = table


def find_requested_columns(table: TableSource, role: str, context: ReadContext) -> list[int] | None:
    """Return the columns that the options name for `role`, or the training data's if all are present."""
    if role in context.options:
        requested_names = roles.to_name_list(context.options.get(role))
        return (
            []
            if requested_names == [NONE] and NONE not in table.names
            else [roles.require_column(table.names, x, role, table.name) for x in requested_names]
        )
    trained_names = roles.to_name_list(context.saved_layout.get(role))
    if trained_names == [NONE]:
        return []
    matches = [roles.find_matching_columns(table.names, x, role, by_number=False) for x in trained_names]
    return [columns[0] for columns in matches] if matches and all(len(x) == 1 for x in matches) else None


def find_case_and_activity(table: TableSource, context: ReadContext) -> tuple[int | None, list[int]]:
    """The case is None if all the rows are one sequence."""
    names = table.names
    list_indices = table.find_list_columns()
    case = find_requested_columns(table, "case", context)
    activity = find_requested_columns(table, "activity", context)
    if case is None:
        case = _require_single_column(table, _find_case_candidates(table, list_indices), "case")
    if not activity:
        candidates = _find_by_convention(table, "activity", [*list_indices, *case])
        # ProM exports a trace's name under the key that is otherwise an event's.
        if (
            case
            and [names[i] for i in candidates] == ["concept:name"]
            and table.get_cells(candidates[0]) == table.get_cells(case[0])
        ):
            candidates = (
                _find_by_convention(table, "activity", [*list_indices, *case, *candidates]) or candidates
            )
        # A column such as `activity_id` may be unique to each event, and then is not the activity.
        if len(table.sample) > 3 and all(
            len(set(table.get_cells(i))) == len(table.sample) and _is_key_name(table.names[i])
            for i in candidates
        ):
            candidates = (
                _find_by_convention(table, "activity", [*list_indices, *case, *candidates]) or candidates
            )
        activity = _require_single_column(table, candidates, "activity")
    if case == activity:
        raise UsageError(
            f"{table.name}: {quote_excerpt(names[case[0]])} is both the case and the activity. "
            "Name two columns."
        )
    return next(iter(case), None), activity


def find_id_column(table: TableSource, context: ReadContext, excluded: Collection[int]) -> int | None:
    """Return the index of the column that identifies each row's sequence, or None."""
    candidates = find_requested_columns(table, "case", context)
    if candidates is None:
        # R and pandas write their row names under an empty header.
        candidates = _find_by_convention(table, "case", excluded) or [0] * (
            table.names[0] == "" and 0 not in excluded
        )
    return next(iter(candidates), None)


def _find_by_convention(table: TableSource, role: str, excluded: Collection[int]) -> list[int]:
    """A column of the table outranks one from a directory's name."""
    names = ["" if i in excluded else name for i, name in enumerate(table.names)]
    stored_names = ["" if i in table.derived_indices else name for i, name in enumerate(names)]
    return roles.find_conventional_columns(stored_names, role) or roles.find_conventional_columns(names, role)


def _is_key_name(name: str) -> bool:
    """Whether `name` denotes an id or a key: true for `loan_id`, false for `amount_paid`."""
    return roles.split_words(name)[-1:] in (["id"], ["key"]) or (
        name.isalpha() and name.lower().endswith("id")
    )


def _find_case_candidates(table: TableSource, excluded: Collection[int]) -> list[int]:
    candidates = _find_by_convention(table, "case", excluded)
    names = list(map(roles.normalize_name, table.names))
    if not candidates or names[candidates[0]] not in roles.AMBIGUOUS_CASE_NAMES:
        return candidates
    key_indices = [
        i
        for i, name in enumerate(table.names)
        if _is_key_name(name) and not roles.score_role_hint(name, "activity")
    ]
    key_indices += [
        i for i, name in enumerate(names) if name in roles.AMBIGUOUS_CASE_NAMES and "sequence" in names
    ]
    candidates = [
        i
        for i in dict.fromkeys([*candidates, *key_indices])
        if i not in excluded and (i in candidates or i not in table.derived_indices)
    ]
    return [
        i
        for i in candidates
        if not roles.is_row_id_name(names[i]) or len(set(table.get_cells(i))) < len(table.sample)
    ] or candidates


def _require_single_column(table: TableSource, candidates: list[int], role: str) -> list[int]:
    if len(candidates) == 1:
        return candidates
    if candidates:
        raise DataError(
            f"{table.name}: {roles.describe_lookup_error(table.names, candidates, role)}. "
            f"Name the column with --{role}."
        )
    cause = (
        roles.describe_lookup_error(table.names, [], role)
        if table.has_header
        else "the table has no header row"
    )
    raise UnknownColumnsError(f"{table.name}: {cause}.", table)
