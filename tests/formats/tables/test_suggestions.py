"""Column options that error messages suggest."""

import polars as pl
import pytest

import spicefast
from spicefast import DataError
from tests.reading import parse_suggestions, read_cases


@pytest.mark.parametrize("header", ["", "nr,wer,was\n"])
def test_suggestion_skips_row_id_column(tmp_path, header):
    (tmp_path / "log").write_text(header + "".join(f"{n},u{n // 4},e{n % 3}\n" for n in range(24)))
    with pytest.raises(DataError) as error:
        spicefast.read(tmp_path / "log")
    assert read_cases(tmp_path / "log", **parse_suggestions(str(error.value))[0])["u1"] == [
        "e1",
        "e2",
        "e0",
        "e1",
    ]


def test_each_list_column_is_suggested(tmp_path):
    pl.DataFrame({"who": ["u", "v"], "seen": [[1, 2], [3, 4]], "bought": [[2, 2], [4]]}).write_parquet(
        tmp_path / "log"
    )
    with pytest.raises(DataError) as error:
        spicefast.read(tmp_path / "log")
    assert [x["sequence"] for x in parse_suggestions(str(error.value))] == ["seen", "bought"]


def test_no_options_are_suggested_if_none_is_valid(read_text):
    with pytest.raises(DataError, match="Name the columns with --case and --activity"):
        read_text("wer,was\n" + "".join(f"u{n},e{n}\n" for n in range(20)))
