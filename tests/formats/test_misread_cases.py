"""The exports in `cases/misread`, each with a column, list or file that is easy to misread."""

import json
import re

import pytest

import spicefast
from spicefast import DataError
from tests.paths import CASES_DIRECTORY
from tests.reading import get_gaps, parse_args, parse_suggestions, read_cases

MISREAD_DIRECTORY = CASES_DIRECTORY / "misread"
EXPECTATIONS = json.loads((MISREAD_DIRECTORY / "answers.json").read_text())
ERROR_PATTERNS = {
    "elided-array.csv": r"row 3: the list was cut short with \.\.\.",
    "events-outside-traces.xes": "line 6: an event belongs to no trace",
    "null-mark.tsv": "row 3: 'session_id' is empty or missing",
    "lake-table": "is a Delta table",
    "place-column.csv": "'add_to_cart_order' would order the events differently.*--time add_to_cart_order",
    "second-has-time": r"a\.csv has no time column 'time'",
}


@pytest.mark.parametrize("name", EXPECTATIONS)
def test_convert_reads_sample_or_reports_cause(run, name):
    expected = EXPECTATIONS[name]
    result = run("convert", MISREAD_DIRECTORY / name, *expected["args"])
    if name in ERROR_PATTERNS:
        assert "refuse" in expected or "or_refuse" in expected
        assert (result.status, result.out) == (1, "")
        assert re.search(ERROR_PATTERNS[name], result.err)
        return
    rows = map(json.loads, result.out.splitlines())
    assert {str(row["id"]): row["symbols"] for row in rows} == expected["sequences"]
    if "gaps" in expected:
        assert (
            get_gaps(spicefast.read(MISREAD_DIRECTORY / name, **parse_args(expected["args"])))
            == expected["gaps"]
        )


@pytest.mark.parametrize(
    "name", [x for x in EXPECTATIONS if EXPECTATIONS[x]["args"] and x not in ERROR_PATTERNS]
)
def test_sample_without_options_is_read_or_gets_valid_suggestion(name):
    expected = list(EXPECTATIONS[name]["sequences"].values())
    try:
        alternatives = [{}] if read_cases(MISREAD_DIRECTORY / name) else []
    except DataError as error:
        alternatives = parse_suggestions(str(error))
    assert expected in [
        list(read_cases(MISREAD_DIRECTORY / name, **options).values()) for options in alternatives
    ]


def test_read_infers_one_number_format_per_column():
    amounts = spicefast.read(MISREAD_DIRECTORY / "amounts-de.csv", use="amount").corpus.columns[:, 1]
    assert amounts.tolist() == [950, 1200, 12_500, 1200.5, 1_250_000, 0.75, 1.25, 0.5, 1200]


def test_read_rejects_files_within_delta_table():
    with pytest.raises(DataError, match="is a Delta table"):
        spicefast.read(sorted((MISREAD_DIRECTORY / "lake-table").glob("*.parquet")))


def test_read_rejects_sheet_over_cell_limit():
    with pytest.raises(DataError, match=r"row 1,048,576 and column XFD.*limit of 16,777,216 cells"):
        spicefast.read(MISREAD_DIRECTORY / "stray-cell.xlsx")


def test_xes_trace_default_is_read_as_attribute():
    assert spicefast.read(MISREAD_DIRECTORY / "trace-global.xes", use="amt").corpus.columns[
        :, 1
    ].tolist() == [3, 3]
