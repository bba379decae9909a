"""Parsing of attribute columns."""

import math
from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest

import spicefast
from spicefast import DataError, UsageError
from spicefast.data.columns import TEXT, encode_attribute_value
from tests.samples import format_claims_csv, generate_claims


@pytest.mark.parametrize(
    "values",
    [
        [7, "7", " 7 ", 7.0, "7,0", np.int8(7)],
        [1234.5, "1,234.5", "1.234,5", "1234,50"],
        ["Caf\u00e9", "CAFE\u0301"],
        [True, "true"],
        [date(2024, 3, 30), "2024-03-30", np.datetime64("2024-03-30")],
    ],
)
def test_encode_attribute_value_is_equal_for_equivalent_values(values):
    assert len(set(map(encode_attribute_value, values))) == 1


def test_encode_attribute_value_treats_identifiers_as_text_and_blanks_as_missing():
    assert max(map(encode_attribute_value, ["007", "1" * 20, "inf"])) <= TEXT
    assert all(math.isnan(encode_attribute_value(x)) for x in (None, "", math.nan, math.inf, pd.NA, pd.NaT))


@pytest.mark.parametrize(("cell", "is_warned"), [("12.5 kg", True), ("$1,200", False), ("Value 2", False)])
def test_read_warns_of_amount_with_unit(caplog, cell, is_warned):
    spicefast.read(pl.DataFrame(generate_claims()[:20]).with_columns(amount=pl.lit(cell)), use="amount")
    assert ("remove the unit" in caplog.text) == is_warned


def test_json_nan_is_read_as_missing_value(tmp_path):
    (tmp_path / "log").write_text('{"case": 1, "event": "a", "x": NaN}\n{"case": 1, "event": "b", "x": 2}\n')
    np.testing.assert_array_equal(spicefast.read(tmp_path / "log", use="x").corpus.columns[:, 1], [np.nan, 2])


def test_read_gives_same_columns_for_split_log(tmp_path):
    for name, rows in (
        ("all.csv", generate_claims()[:90]),
        ("a.csv", generate_claims()[:40]),
        ("b.csv", generate_claims()[40:90]),
    ):
        (tmp_path / name).write_text(format_claims_csv(rows))
    expected, actual = (
        spicefast.read([tmp_path / x for x in names], use="team")
        for names in (["all.csv"], ["a.csv", "b.csv"])
    )
    np.testing.assert_array_equal(actual.corpus.columns, expected.corpus.columns)


def test_use_option_rejects_invalid_columns(tmp_path):
    frame = pl.DataFrame(generate_claims()[:20])
    with pytest.raises(DataError, match=r"no column is 'tean'; there are .*'team'"):
        spicefast.read(frame, use="tean")
    with pytest.raises(UsageError, match="already the time"):
        spicefast.read(frame, use="time")
    (tmp_path / "lines.txt").write_text("a b\nb c\n")
    with pytest.raises(UsageError, match="Leave out --use"):
        spicefast.read(tmp_path / "lines.txt", use="team")


def test_ambiguous_amounts_require_decimal_option(read_text):
    text = "case;activity;amount\n1;a;950\n1;b;1.200\n"
    with pytest.raises(DataError, match=r"'1\.200' can be read two ways\. Give --decimal ,, or --decimal \."):
        read_text(text, use="amount")
    assert read_text(text, use="amount", decimal=",").corpus.columns[:, 1].tolist() == [950, 1200]


def test_read_strips_currency_from_amounts(read_text):
    data = read_text('case,activity,amount\n1,a,"$1,200.50"\n1,b,-$3\n1,c,7 EUR\n1,d,5%\n', use="amount")
    assert data.corpus.columns[:, 1].tolist() == [1200.5, -3, 7, 5]
