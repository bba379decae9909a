"""Reading directories and lists of paths."""

import polars as pl

import spicefast
from tests.formats.helpers import read_case_list
from tests.reading import read_cases


def test_read_concatenates_directory_files_in_name_order(tmp_path):
    for name, text in {
        "b": "1 9\n1 7\n",
        "a": "x 7\n",
        ".hidden": "y\n",
        "c": '{"id": "z", "s": ["x"]}',
    }.items():
        (tmp_path / name).write_text(text)
    data = spicefast.read(tmp_path)
    assert (list(data), data.ids) == ([["x", "7"], ["7"], ["x"]], [0, 1, "z"])


def test_read_accepts_nested_directories_and_multiple_paths(run, tmp_path):
    for day, steps in {"2024-03-02": ["pay"], "2024-03-01": ["order"]}.items():
        (directory := tmp_path / f"log/case=7/date={day}").mkdir(parents=True)
        pl.DataFrame({"activity": steps}).write_parquet(directory / "part-0.parquet")
    (tmp_path / "log/_SUCCESS").touch()
    (tmp_path / "log/README.md").write_text("Orders by day\n")
    (tmp_path / "more.csv").write_text("activity,date,case\nship,2024-03-03,7\n")
    assert read_case_list(tmp_path / "log") == [("7", ["order", "pay"])]
    assert read_case_list([str(tmp_path / "log"), str(tmp_path / "more.csv")]) == [
        ("7", ["order", "pay", "ship"])
    ]
    assert '"pay", "ship"' in run("convert", tmp_path / "log", tmp_path / "more.csv").out


def test_alphabetically_sorted_paths_are_read_in_natural_order(write_csv_files):
    paths = sorted(write_csv_files(*(f"case,activity / 1,e{n}" for n in range(11))).iterdir())
    assert read_cases(paths)["1"] == [f"e{n}" for n in range(11)]
    assert read_cases(paths[::-1])["1"][:2] == ["e9", "e8"]


def test_only_directories_below_path_add_columns(tmp_path):
    (directory := tmp_path / "session=2/exports").mkdir(parents=True)
    (directory / "log.csv").write_text("user,page\nu,a\nu,b\nv,c\n")
    for path in directory / "log.csv", directory, tmp_path:
        assert read_cases(path) == {"u": ["a", "b"], "v": ["c"]}
