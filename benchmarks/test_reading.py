"""Reading event logs, against other XES readers and against a read and sort in Polars."""

import gzip
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import spicefast


@pytest.mark.parametrize("peer", ["r4pm", "rustxes"])
def test_xes(compare_speed, data_directory, tmp_path, peer):
    """Events per second, from the unpacked BPI 2012 log. Peers keep every attribute; spicefast keeps three.

    pm4py reads with one of these two.
    """
    module = pytest.importorskip(peer)
    read = getattr(module, "df", module).import_xes
    path = tmp_path / "log.xes"
    path.write_bytes(gzip.decompress((data_directory / "logs/bpic2012.xes.gz").read_bytes()))
    data = compare_speed(lambda: spicefast.read(path), lambda: read(str(path)), peer, 1, 262_200, rounds=3)
    assert len(data.corpus.symbols) == 262_200


def test_json_lines(compare_speed, tmp_path):
    """Prefixes per second through `infer`, from ids and 8 symbols to CSV, against a Polars read alone."""
    rows = np.random.default_rng(0).integers(30, size=(1_000_000, 8))
    model = spicefast.train(rows[:20_000], "kn")
    path = tmp_path / "prefixes.jsonl"
    spicefast.convert({f"user-{n}": row for n, row in enumerate(rows.tolist())}, path)
    count = compare_speed(
        lambda: model.infer(path, tmp_path / "out.csv"), lambda: pl.read_ndjson(path), "Polars", 1, len(rows)
    )
    assert count == len(rows)


@pytest.mark.parametrize("order", ["by-time", "by-case"])
def test_csv(compare_speed, report, order, tmp_path):
    """Events per second, for ten million events of 500,000 cases. The peer keeps ids as text too."""
    rng = np.random.default_rng(0)
    event_count = 10_000_000
    pl.select(
        case="case-" + pl.Series(rng.integers(500_000, size=event_count)).cast(pl.String),
        activity="Activity " + pl.Series(rng.integers(40, size=event_count)).cast(pl.String),
        time=pl.from_epoch(pl.Series(np.sort(rng.integers(1_600_000_000, 1_700_000_000, event_count)))),
    ).sort("case" if order == "by-case" else "time", maintain_order=True).write_csv(
        tmp_path / "log.csv", datetime_format="%Y-%m-%d %H:%M:%S"
    )

    def peer():
        frame = pl.read_csv(tmp_path / "log.csv", schema_overrides={"time": pl.Datetime})
        return frame.sort("case", "time", maintain_order=True)

    data = compare_speed(
        lambda: spicefast.read(tmp_path / "log.csv"), peer, "Polars", 0.83, event_count, rounds=3
    )
    assert next(iter(data)) == peer().filter(case=data.ids[0])["activity"].to_list()
    code = "import sys, spicefast; spicefast.read(sys.argv[1]); print(open('/proc/self/status').read())"
    status = subprocess.check_output([sys.executable, "-c", code, tmp_path / "log.csv"], text=True)
    peak_bytes = int(status.partition("VmHWM:")[2].split()[0]) * 1024
    memory_ratio = peak_bytes / (tmp_path / "log.csv").stat().st_size
    report(f"peak memory {memory_ratio:.2f} times the file")
    assert memory_ratio <= 1.6
