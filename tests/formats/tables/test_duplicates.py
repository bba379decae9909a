"""Deduplication of events in overlapping files."""

import pytest

import spicefast
from spicefast import DataError
from tests.reading import read_cases


def test_deduplication_keeps_repeats_within_one_file(write_csv_files):
    first_file = "case,activity,time / 1,a,1 / 1,b,2 / 1,b,2"
    assert read_cases(write_csv_files(first_file, f"{first_file} / 1,c,3")) == {"1": ["a", "b", "b", "c"]}


def test_deduplication_keeps_coincidentally_equal_events_in_shards(write_csv_files):
    shards = ["case,activity,time / 1,x,9" + "".join(f" / 1,a,{t}" for t in range(n, 20, 2)) for n in (0, 1)]
    assert read_cases(write_csv_files(*shards))["1"].count("x") == 2


@pytest.mark.parametrize(
    ("texts", "expected_drop", "expected_keep"),
    [
        (["case,activity,time / 1,a,1 / 1,b,2", "case,activity,time / 1,b,2 / 1,c,3"], "abc", "abbc"),
        (["case,activity,time / 1,a,09:00 / 1,b,10:00"] * 2, "ab", "aabb"),
        ([f"case,activity,time,id / 1,a,1,{n} / 1,b,2,{n + 5}" for n in (1, 2)], "ab", "aabb"),
        (
            ["case,activity,time / 1,b,1 / 1,c,2", "case,activity,time / 1,a,1 / 1,b,1 / 1,c,2"],
            "abc",
            "babcc",
        ),
        (["case,activity / 1,a / 1,b", "case,activity / 1,a / 1,b / 1,c"], "abc", "ababc"),
    ],
)
def test_ambiguous_repeats_require_duplicates_option(write_csv_files, texts, expected_drop, expected_keep):
    path = write_csv_files(*texts)
    with pytest.raises(DataError, match="--duplicates drop, or --duplicates keep"):
        spicefast.read(path)
    assert ["".join(read_cases(path, duplicates=x)["1"]) for x in ("drop", "keep")] == [
        expected_drop,
        expected_keep,
    ]
