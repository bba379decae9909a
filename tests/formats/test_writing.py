"""Output of `convert` in each format."""

from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import spicefast
from spicefast import DataError
from tests.formats.helpers import ATTRIBUTES_XES, WRITABLE_FORMATS


def test_convert_excludes_abbadingo_labels_and_lengths(tmp_path):
    (tmp_path / "in.abbadingo").write_text("2 2\n1 3 A C A\n1 1 C\n")
    spicefast.convert(tmp_path / "in.abbadingo", tmp_path / "out.fasta")
    assert (tmp_path / "out.fasta").read_text() == ">0\nACA\n>1\nC\n"


TEXTS = st.lists(st.sampled_from([*"a7=-'\",;\t\n <&é#", "-1", "NA"]), min_size=1, max_size=3).map("".join)


@pytest.mark.parametrize("format_name", sorted({*WRITABLE_FORMATS} - {"spice"}))
@given(st.dictionaries(TEXTS, st.lists(TEXTS, max_size=3), min_size=1, max_size=3))
def test_convert_round_trips_or_raises_data_error(tmp_path_factory, format_name, cases):
    path = tmp_path_factory.getbasetemp() / f"converted-{format_name}"
    try:
        spicefast.convert(cases, path, format_name)
    except DataError:
        assert format_name not in ("jsonl", "json", "xes")
        return
    data = spicefast.read(path, format=format_name)
    assert list(data) == list(cases.values())
    assert data.ids == (list(cases) if format_name not in ("lines", "chars", "spmf", "abbadingo") else None)


def test_convert_does_not_drop_ambiguous_dates(write_csv_files, tmp_path):
    path = write_csv_files("case,activity,time / 1,a,01/02/2024 / 1,b,01/03/2024")
    assert spicefast.convert(path, tmp_path / "out.jsonl") == 1
    with pytest.raises(DataError, match="--dates day-first, or --dates month-first"):
        spicefast.convert(path, tmp_path / "out.csv")


def test_written_xes_declares_extensions_and_types(tmp_path):
    (tmp_path / "log.csv").write_text(
        "case,activity,time,org:resource,due,case:size\n1,a,2024-03-01 09:00,7,30.04.2024,2\n"
    )
    spicefast.convert(tmp_path / "log.csv", tmp_path / "log.xes", use=["resource", "due", "size"])
    log = ElementTree.parse(tmp_path / "log.xes").getroot()

    def list_attributes(parent):
        return [(x.tag.partition("}")[2], x.get("key"), x.get("value")) for x in parent if x.get("key")]

    assert [x.get("prefix") for x in log.findall("{*}extension")] == ["concept", "time", "org"]
    assert list_attributes(log.find("{*}trace")) == [("string", "concept:name", "1"), ("int", "size", "2")]
    assert list_attributes(log.find(".//{*}event"))[1:] == [
        ("date", "time:timestamp", "2024-03-01T09:00:00"),
        ("string", "org:resource", "7"),
        ("date", "due", "2024-04-30T00:00:00"),
    ]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet", "xes"])
def test_convert_preserves_times_and_named_attributes(tmp_path, suffix):
    (tmp_path / "log.xes").write_text(ATTRIBUTES_XES)
    use = ["resource", "amount", "enddate"]
    output_path = tmp_path / f"out.{suffix}"
    spicefast.convert(tmp_path / "log.xes", output_path, use=use)
    original, converted = (spicefast.read(path, use=use) for path in (tmp_path / "log.xes", output_path))
    assert (list(converted), converted.schema.clock) == (list(original), "utc")
    np.testing.assert_array_equal(converted.corpus.columns, original.corpus.columns)
    assert suffix != "csv" or ",'=x," in output_path.read_text()


def test_convert_preserves_attribute_text(tmp_path):
    cells = ["1.10", "12E3", "+44", "North", "NORTH", "2024-05-01", "7", ""]
    rows = "".join(f"1,a,10:0{n}:00,{cell}\n" for n, cell in enumerate(cells))
    (tmp_path / "log.csv").write_text(f"case,activity,time,note\n{rows}")
    spicefast.convert(tmp_path / "log.csv", tmp_path / "out.csv", use="note", case="case")
    expected = [f"1,a,{36_000 + 60 * n},{cell}" for n, cell in enumerate(cells)]
    assert (tmp_path / "out.csv").read_text().splitlines()[1:] == expected
