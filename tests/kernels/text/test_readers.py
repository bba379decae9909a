"""The readers' kernels, compared with reference implementations from the standard library."""

import json
from contextlib import suppress
from datetime import datetime
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spicefast.formats.lines import jsonl
from spicefast.formats.parsing.time_formats import Part
from spicefast.formats.parsing.times import join_lines, parse_times
from spicefast.formats.source import Source
from spicefast.formats.tables import records, xes
from spicefast.formats.tables.order import Cases
from spicefast_kernels.text import xes as scanner
from spicefast_kernels.text.interning import StringInterner

pytestmark = pytest.mark.kernels
TEXTS = st.text("a7 é\"\\<>&'/,]\n", max_size=4)


@given(st.lists(st.lists(st.binary(max_size=2) | st.sampled_from([b"a", b"ab", b"ba"]))), st.integers(1, 50))
def test_string_interner_numbers_strings_by_first_occurrence_despite_collisions(batches, hash_count):
    interner = StringInterner()
    expected_codes = {}
    for batch in batches:
        known_count = len(expected_codes)
        expected = [expected_codes.setdefault(text, len(expected_codes)) for text in batch]
        codes, new_rows = interner.add(
            np.frombuffer(b"".join(batch), np.uint8),
            np.array(list(map(len, batch)), np.uint32),
            np.array([sum(text) % hash_count for text in batch], np.uint64),
        )
        assert codes.tolist() == expected
        assert new_rows.tolist() == list(map(expected.index, range(known_count, len(expected_codes))))


@given(st.integers(0, 999), st.sampled_from([1, 5, 17, 40, 300]), st.booleans())
def test_sort_rows_matches_stable_sort_by_case_and_time(seed, row_count, backwards):
    case_indices, times = np.random.default_rng(seed).integers([3, 20], size=(row_count, 2)).T.copy()
    cases = Cases(case_indices.astype(np.int32), 4)
    rows = sorted(range(row_count)[:: 1 - 2 * backwards], key=case_indices.__getitem__)
    order = cases.sort_rows([times], cases.file_order, backwards)
    assert order.tolist() == sorted(rows, key=lambda row: (case_indices[row], times[row]))


@given(st.integers(0, 999), st.sets(st.integers(1, 29), max_size=4))
def test_count_steps_matches_signs_of_time_differences(seed, split_points):
    case_indices, times = np.random.default_rng(seed).integers([3, 5], size=(30, 2)).T.copy()
    cases = Cases(case_indices.astype(np.int32), 4, [0, *sorted(split_points)])
    signs = [
        np.sign(times[after] - times[before])
        for before, after in pairwise(cases.file_order.tolist())
        if case_indices[before] == case_indices[after]
        and not any(before < split <= after for split in split_points)
    ]
    assert cases.count_steps(times, cases.file_order, True) == tuple(map(signs.count, (1, -1, 0)))


@given(
    st.lists(st.tuples(*map(st.integers, [0] * 6, [9999, 13, 32, 23, 60, 59])), min_size=1),
    st.integers(-12, 12),
)
def test_parse_times_matches_strptime(all_fields, offset):
    texts = ["{:04}-{}-{} {}:{}:{}.25".format(*fields) + f"{offset:+03}:30" for fields in all_fields]
    expected = np.full(len(texts), np.nan)
    for index, text in enumerate(texts):
        with suppress(ValueError):
            expected[index] = datetime.strptime(text, "%Y-%m-%d %H:%M:%S.%f%z").timestamp()
    parsed = parse_times(join_lines(texts), (Part.TIMESTAMP,), ["day-first"], False)
    np.testing.assert_allclose(parsed.seconds["day-first"], expected, rtol=1e-15)


SYMBOL_LISTS = st.lists(TEXTS | st.integers(-9, 9) | st.just(1.5), max_size=3)
OBJECTS = st.fixed_dictionaries(
    {"id": st.text("ab", max_size=2) | st.integers(0, 9), "n": TEXTS, "symbols": SYMBOL_LISTS}
)


@given(
    st.lists(SYMBOL_LISTS, min_size=1) | st.lists(OBJECTS, min_size=1),
    st.booleans(),
    st.sampled_from([",", " , "]),
)
def test_parse_flat_block_matches_json_decoder(values, ensure_ascii, separator):
    lines = [json.dumps(x, ensure_ascii=ensure_ascii, separators=(separator, ":")) for x in values]
    actual = jsonl._parse_flat_block({}, "\r\n\n".join([*lines, ""]).encode())
    expected = records.parse_sequences(list(map(records.DECODER.decode, lines)), {})
    assert (list(actual), actual.ids) == (list(expected), expected.ids)


@given(st.lists(st.sampled_from(['"a"', "7", "x", "null", *'[]{},:"\\ ', '"id"', '"symbols"']), max_size=9))
def test_parse_flat_block_accepts_only_valid_json(tokens):
    for first_line in '["a"]', '{"id": 1, "symbols": []}':
        lines = [first_line, "".join(tokens)]
        if (actual := jsonl._parse_flat_block({}, "\n".join([*lines, ""]).encode())) is not None:
            expected = records.parse_sequences([records.DECODER.decode(x) for x in lines if x.strip()], {})
            assert list(actual) == list(expected)


def test_parse_flat_block_returns_none_for_trailing_carriage_return():
    assert jsonl._parse_flat_block({}, b'["a"]\n["b"]\r') is None


ATTRIBUTES = st.dictionaries(st.sampled_from(["a", "concept:name", "a longer key"]), TEXTS)
IGNORED_MARKUP = ["", "<!-- <event> -->", "<![CDATA[</trace>]]>", "<?x > ?>", "<list><event/></list>"]


@given(
    st.lists(st.lists(ATTRIBUTES, max_size=3), min_size=1, max_size=4),
    st.sampled_from(IGNORED_MARKUP),
    st.integers(1, 200),
)
def test_scan_blocks_recovers_xes_written_by_element_tree(tmp_path_factory, traces, markup, block_bytes):
    log = ElementTree.Element("{urn:xes}log")
    for trace in traces:
        parent = ElementTree.SubElement(log, "{urn:xes}trace")
        for event in trace:
            element = ElementTree.SubElement(parent, "{urn:xes}event")
            element.extend(ElementTree.Element("string", value=x, key=key) for key, x in event.items())
    path = tmp_path_factory.getbasetemp() / "scanned"
    path.write_bytes(ElementTree.tostring(log).replace(b"><", f">{markup}<".encode()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("spicefast.formats.source.BLOCK_BYTES", block_bytes)
        patch.setattr("spicefast.formats.source._HEAD_BYTES", 8)
        patch.setattr(xes, "_BLOCK_BYTES", block_bytes)
        blocks = list(xes._scan_blocks(Source(path)))
    actual = []
    for block in blocks:
        for row, key, value in zip(
            block.rows, block.get_values(block.rows, 2), block.get_values(block.rows), strict=True
        ):
            if row[0] == scanner.NEW_TRACE:
                actual.append([])
            elif row[0] == scanner.NEW_EVENT:
                actual[-1].append({})
            else:
                assert row[1] == scanner.hash_name(key.encode())
                actual[-1][-1][key] = value
    assert actual == traces
