"""Sample data and helpers that the tests of `spicefast.formats` share."""

from datetime import UTC, datetime

import spicefast
from spicefast.formats.registry import FORMATS, import_format_module

WRITABLE_FORMATS = [name for name in FORMATS if hasattr(import_format_module(name), "write")]

FIRST_NOON, SECOND_NOON = (datetime(2024, 3, day, 12, tzinfo=UTC).timestamp() for day in (30, 31))

ATTRIBUTES_XES = """<log><trace><string key="concept:name" value="1"/><int key="AMOUNT_REQ" value="20"/>
<date key="enddate" value="2030-01-01T00:00:00Z"/>
<event><string key="concept:name" value="b"/>
<date key="time:timestamp" value="2024-03-31T14:00:00+02:00"/></event>
<event><string key="concept:name" value="a"/><date key="time:timestamp" value="2024-03-30T13:00:00+01:00"/>
<string key="org:resource" value="=x"/></event></trace>
<trace><string key="concept:name" value="2"/>
<event><string key="concept:name" value="a"/><date key="time:timestamp" value="2024-03-30T12:00:00Z"/></event>
</trace></log>"""


def read_case_list(data, **options):
    """Return (name, symbols) pairs in reading order, with each name as a string."""
    data = spicefast.read(data, **options)
    return list(zip(map(str, data.get_names()), data, strict=True))


def read_cases_by_id(data, **options):
    """Return each case's symbols by its id, which keeps its original type."""
    data = spicefast.read(data, **options)
    return dict(zip(data.ids, data, strict=True))
