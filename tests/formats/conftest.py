"""Fixtures that write content to a temporary file and read it."""

import pytest

import spicefast
from spicefast.formats import source
from tests.formats.helpers import read_case_list, read_cases_by_id


@pytest.fixture(params=[4, 1 << 19], ids=["tiny-blocks", "one-block"])
def read_in_blocks(request, tmp_path, monkeypatch):
    """Return a function that reads `content` as a `Dataset`, with each value of `BLOCK_BYTES`."""
    monkeypatch.setattr(source, "BLOCK_BYTES", request.param)

    def write_and_read(content, name="data", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return spicefast.read(tmp_path / name, **options)

    return write_and_read


@pytest.fixture
def read_content(tmp_path):
    """Return a function that maps case names to symbols. The default file name has no suffix."""

    def write_and_read(content, name="data", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return dict(read_case_list(tmp_path / name, **options))

    return write_and_read


@pytest.fixture
def read_log(tmp_path):
    """Return a function that maps case ids to symbols. The default file name ends in `.csv`."""

    def write_and_read(content, name="log.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_cases_by_id(tmp_path / name, **options)

    return write_and_read


@pytest.fixture
def write_csv_files(tmp_path):
    """Return a function that writes one file per text, with " / " as the line separator."""

    def write_texts(*texts):
        (directory := tmp_path / "log").mkdir(exist_ok=True)
        for index, text in enumerate(texts):
            (directory / f"part{index}.csv").write_text(text.replace(" / ", "\n") + "\n")
        return directory

    return write_texts


@pytest.fixture
def read_text(tmp_path):
    """Return a function that reads `text` as a `Dataset`."""

    def write_and_read(text, name="log.csv", **options):
        (tmp_path / name).write_text(text)
        return spicefast.read(tmp_path / name, **options)

    return write_and_read
