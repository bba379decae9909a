"""Read a target column. It is read as an attribute, and `data.targets` then splits it from the inputs."""

from dataclasses import replace

from spicefast.data.dataset import Dataset
from spicefast.errors import DataError
from spicefast.formats.context import ReadContext
from spicefast.formats.tables import names as roles


def add_target(context: ReadContext, target: str | None) -> ReadContext:
    """Return a context that also reads the column `target`. With a model, the column may be absent."""
    if target is None:
        return context
    if context.vocabulary is None:
        return replace(context, target=target)
    layout = context.saved_layout.copy()
    layout["use"] = [*layout.get("use", []), target]
    layout.setdefault("decimal", ".")
    return replace(context, saved_layout=layout, target=target)


def find_target(data: Dataset, target: str) -> str:
    """Return the name of the attribute of `data` that `target` refers to."""
    names = list(data.schema.attributes)
    if not names:
        raise DataError(f"--target {target!r} needs a table with an event in each row, and that column.")
    # A column's number refers to the file, whose target is read last.
    if target.isdecimal() and target not in names:
        return names[-1]
    matches = roles.find_attribute_columns(names, target)
    if len(matches) != 1:
        raise DataError(f"{roles.describe_lookup_error(names, matches, 'target', target)}. Correct --target.")
    return names[matches[0]]
