"""The XES reader."""

import tracemalloc

import numpy as np
import pytest

import spicefast
from spicefast import DataError
from spicefast.data.columns import encode_attribute_value
from tests.formats.helpers import ATTRIBUTES_XES, FIRST_NOON, SECOND_NOON, read_cases_by_id

XES = """<?xml version="1.0"?>
<log xmlns="http://www.xes-standard.org/"><string key="concept:name" value="log"/>
<global scope="event"><string key="concept:name" value="default"/></global>
<trace><event><string key="concept:name" value="b"/><string key="lifecycle:transition" value="start"/>
<date key="time:timestamp" value="2024-10-27T02:10:00+01:00"/></event>
<event><string key="concept:name" value="c"/></event>
<event><string key="note" value="x"><string key="concept:name" value="nested"/></string>
<string key="concept:name" value="a &amp; z"/>
<date key="time:timestamp" value="2024-10-27T02:50:00.5+02:00"/></event>
<string key="concept:name" value="007"/></trace>
<trace><string key="concept:name" value="empty"/></trace></log>"""


def test_read_parses_traces_and_reports_malformed_xes(read_log):
    assert read_log(XES, "log") == {"007": ["a & z", "b", "c"], "empty": []}
    assert read_log(XES, "log.xes", activity=["activity", "lifecycle"])["007"] == ["a & z", "b+start", "c"]
    with pytest.raises(DataError, match="line 10: the XML is damaged or cut short"):
        read_log(XES[:-90], "log.xes")
    unnamed_event_log = XES.replace('key="concept:name" value="c"', "")
    assert read_log(unnamed_event_log, "log.xes")["007"] == ["a & z", "b", "default"]
    with pytest.raises(DataError, match="line 4: an event has no 'concept:name'"):
        read_log(unnamed_event_log.replace('scope="event"', 'scope="trace"'), "log.xes")


@pytest.mark.parametrize("encoding", ["utf-16", "iso-8859-2"])
def test_read_uses_declared_encoding(read_log, encoding):
    log = XES.replace('"1.0"', f'"1.0" encoding="{encoding}"').replace('"c"', '"č"')
    assert read_log(log.encode(encoding), "log.xes")["007"][2] == "č"


def test_unnamed_trace_gets_unique_id(read_log):
    log = XES.replace('value="empty"', "").replace('"007"', '"1"')
    assert list(read_log(log, "log.xes")) == ["1", "#1"]


def test_read_does_not_retain_log_level_attributes(read_log, tmp_path):
    read_log(XES, "log.xes")
    filler = '<string key="note" value="many words"/>' * 1_500_000
    (tmp_path / "log.xes").write_text(XES.replace("<global", f"{filler}<global"))
    tracemalloc.start()
    assert len(read_cases_by_id(tmp_path / "log.xes")) == 2
    assert tracemalloc.get_traced_memory()[1] < len(filler) * 0.8
    tracemalloc.stop()


def test_read_does_not_resolve_external_entities(read_log, tmp_path):
    (tmp_path / "other").write_text('<event><string key="concept:name" value="leaked"/></event>')
    doctype = f'<!DOCTYPE log [<!ENTITY other SYSTEM "{(tmp_path / "other").as_uri()}">]>\n<log '
    assert (
        read_log(XES.replace("<log ", doctype).replace("</trace></log>", "&other;</trace></log>"), "log")[
            "empty"
        ]
        == []
    )


def test_read_finds_key_that_first_appears_late(read_text):
    trace = '<trace><event><string key="concept:name" value="a"/>{}</event></trace>\n'
    text = f"<log>{trace.format('') * 50_000}{trace.format('<string key="org:resource" value="r"/>')}</log>"
    values = read_text(text, "log.xes", use="resource").corpus.columns[:, 1]
    assert np.flatnonzero(values == encode_attribute_value("r")).tolist() == [50_000]
    with pytest.raises(DataError, match="no column is 'absent'"):
        read_text(text, "log.xes", use="absent")


def test_convert_suggests_options_for_classifier(run, tmp_path):
    (tmp_path / "log.xes").write_text(
        '<log><classifier name="Step" keys="concept:name lifecycle:transition"/><trace><event>'
        '<string key="concept:name" value="a"/><string key="lifecycle:transition" value="start"/>'
        "</event></trace></log>"
    )
    notice = run("convert", tmp_path / "log.xes").err
    assert "'Step'. To use it, give --activity concept:name --activity lifecycle:transition" in notice


def test_read_unescapes_attribute_keys(tmp_path):
    (tmp_path / "log.xes").write_text(ATTRIBUTES_XES.replace("AMOUNT_REQ", "Priorit&#228;t"))
    assert spicefast.read(tmp_path / "log.xes", use="Priorität").corpus.columns[0, 1] == 20


def test_read_returns_event_and_case_attributes(tmp_path):
    (tmp_path / "log.xes").write_text(ATTRIBUTES_XES)
    assert spicefast.info(tmp_path / "log.xes")["attributes"] == [
        "org:resource",
        "case:AMOUNT_REQ",
        "case:enddate",
    ]
    data = spicefast.read(tmp_path / "log.xes", use=["resource", "amount"])
    expected = [
        [FIRST_NOON, encode_attribute_value("=x"), 20],
        [SECOND_NOON, np.nan, 20],
        [FIRST_NOON, np.nan, np.nan],
    ]
    np.testing.assert_array_equal(data.corpus.columns, expected)
