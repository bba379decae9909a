"""`Tracker`, `watch`, and the results of commands whose input pipe pauses."""

import json
import queue
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import spicefast
from spicefast.data.columns import LiveEvents
from tests import naive
from tests.samples import train_claims_model

ACTIVITIES = ["Create order", "Prüfung", "pay, now", "ship"]


@pytest.fixture(scope="module")
def orders_model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("orders")
    rows = (
        f'{case},"{activity}",{index}\n' for case in range(60) for index, activity in enumerate(ACTIVITIES)
    )
    (directory / "log.csv").write_text("Nr,What,When\n" + "".join(rows))
    spicefast.train(
        directory / "log.csv", "kn", case="Nr", activity="What", time="When", output=directory / "model"
    )
    return directory / "model"


@pytest.mark.kernels
@given(st.lists(st.integers(0, 4), max_size=40), st.integers(1, 6), st.integers(0, 40))
def test_tracker_restarts_idle_cases_regardless_of_batching(trained, cases, idle, split_index):
    model = trained("kn")
    symbols = [n % 7 for n in range(len(cases))]
    single_tracker = model.tracker(idle=idle)
    batch_tracker = model.tracker(idle=idle)
    expected = list(map(single_tracker.add, cases, symbols))
    assert [row["position"] for row in expected] == naive.compute_event_positions(cases, idle)
    first_batch = list(batch_tracker.add_many(cases[:split_index], symbols[:split_index]))
    assert len(batch_tracker) == len(set(cases[:split_index][-idle - 1 :]))
    actual = first_batch + list(
        batch_tracker.add_many(np.array(cases[split_index:]), np.array(symbols[split_index:]))
    )
    assert actual == [{**row, "surprise": pytest.approx(row["surprise"])} for row in expected]


def test_tracker_stays_usable_after_invalid_case_id(trained):
    tracker = trained("kn").tracker()
    tracker.add("old", 0)
    with pytest.raises(spicefast.DataError, match="NaN"):
        tracker.add_many(["old", *range(40), float("nan")], [0] * 42)
    tracker.close(39)
    assert (len(tracker), tracker.add_many(["old", 39], [1, 1]).position.tolist()) == (1, [2, 1])


def test_tracker_memory_is_bounded_by_active_cases(trained):
    tracker = trained("kn").tracker(idle=2000)
    for start in range(0, 100_000, 5000):
        tracker.add_many(range(start, start + 5000), [0] * 5000)
    assert len(tracker._cases) < 10_000
    tracker.close(99_999)
    assert (len(tracker), tracker.add(99_999, 1)["position"], tracker.add(99_998, 1)["position"]) == (
        2000,
        1,
        2,
    )


@pytest.mark.parametrize(
    "text",
    [
        '{"case": "7", "activity": "Create order"}\n{"case": 8, "activity": "x"}\n\n'
        '{"Case": 7, "Activity": "Prüfung"}',
        '{"Nr": 7, "What": "Create order"}\n{"Nr": 8, "What": "x", "more": {}}\n'
        '{"Nr": 7, "What": "Prüfung"}\n',
        "When,What,Nr\r\n1,Create order,7\r\n,,\r\n1,x,8\r\nWhen,What,Nr\r\n2,Pru\u0308fung, 7\r\n",
        '\ufeffExport of today\n\nCASE ID;Activity\n7;"Create order"\n8;x\n7;Prüfung\n',
    ],
)
def test_watch_reads_jsonl_and_csv_variants(run, orders_model_path, tmp_path, text):
    (tmp_path / "events").write_bytes(text.encode())
    result = run("watch", tmp_path / "events", "--model", orders_model_path, "--top", 1)
    rows = list(map(json.loads, result.out.splitlines()))
    assert (result.status, [(row["id"], row["position"]) for row in rows]) == (
        0,
        [("7", 1), ("8", 1), ("7", 2)],
    )
    assert (rows[0]["next"], rows[2]["next"], list(rows[0])[:4]) == (
        ["Prüfung"],
        ["pay, now"],
        ["id", "next", "probs", "surprise"],
    )
    assert rows[2]["surprise"] < 0.1 < 60 < rows[1]["surprise"]
    assert "1 unknown symbol" in result.err


def watch_lines(model, directory, lines):
    """Run `watch` on `lines`, of which it must skip exactly one, and return the ids in its output."""
    (directory / "events.jsonl").write_text("".join(f"{line}\n" for line in lines))
    with pytest.raises(spicefast.DataError, match=f"1 of {len(lines)} lines was left out"):
        model.watch(directory / "events.jsonl", directory / "answers.jsonl")
    return [json.loads(line)["id"] for line in (directory / "answers.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("invalid_line", "cause"),
    [
        ("oops", "cannot be parsed"),
        ('{"id": "e2", "activity": "check"}', "it has no case"),
        ('{"case": "b", "activity": "open", "time": 0}', "These times are plain numbers"),
    ],
)
def test_watch_reports_invalid_line_and_keeps_other_results(tmp_path, caplog, invalid_line, cause):
    first_line, last_line = (
        json.dumps({"id": "e1", "case": "a", "activity": activity, "time": "2024-05-01T10:00:00"})
        for activity in ("open", "check")
    )
    assert watch_lines(train_claims_model(), tmp_path, [first_line, invalid_line, last_line]) == ["a", "a"]
    assert "line 2 is left out" in caplog.text
    assert cause in caplog.text


def test_watch_keeps_results_after_keyboard_interrupt(orders_model_path, tmp_path, monkeypatch):
    def read_events(*_):
        yield LiveEvents(["a"], ["ship"])
        raise KeyboardInterrupt

    monkeypatch.setattr("spicefast.formats.live.stream_events", read_events)
    with pytest.raises(KeyboardInterrupt):
        spicefast.load(orders_model_path).watch("-", tmp_path / "answers.jsonl")
    assert json.loads((tmp_path / "answers.jsonl").read_text())["id"] == "a"


def test_watch_command_continues_after_invalid_lines(run, orders_model_path, tmp_path):
    valid_line = '{"case": 7, "activity": "ship"}\n'
    (tmp_path / "events").write_text(
        '{"note": "up"}\n' + valid_line + '{"case": 7, "activity": null}\n{"case": 7,\n' + valid_line
    )
    result = run("watch", tmp_path / "events", "--model", orders_model_path)
    assert [json.loads(line)["position"] for line in result.out.splitlines()] == [1, 2]
    assert (result.status, "line 3 is left out: it has no activity" in result.err) == (1, True)
    assert "3 of 5 lines" in result.err


def test_watch_refuses_table_without_header_unless_columns_are_given(run, orders_model_path, tmp_path):
    (tmp_path / "events").write_text("7,ship,2024-01-02\n7,ship,2024-01-03\n")
    result = run("watch", tmp_path / "events", "--model", orders_model_path)
    assert (result.status, "no header row" in result.err) == (1, True)
    assert (
        run(
            "watch", tmp_path / "events", "--model", orders_model_path, "--case", 1, "--activity", 2
        ).out.count("\n")
        == 2
    )


@contextmanager
def open_command_pipe(*args):
    """Start the command, and yield a function that writes `text` to it and returns `count` output lines."""
    command = [sys.executable, "-m", "spicefast", *map(str, args)]
    lines = queue.Queue()
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8"
    ) as process:
        threading.Thread(target=lambda: list(map(lines.put, process.stdout)), daemon=True).start()

        def send_input(text, count=1):
            process.stdin.buffer.write(text if isinstance(text, bytes) else text.encode())
            process.stdin.flush()
            return [lines.get(timeout=120) for _ in range(count)]

        try:
            yield send_input
            process.stdin.close()
            assert process.wait(60) == 0
        finally:
            process.kill()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot wait on a pipe with a time limit")
class TestPausedPipe:
    def test_watch_writes_results_before_input_ends(self, orders_model_path):
        with open_command_pipe("watch", "--model", orders_model_path) as send_input:
            assert '"next": ["Pr' in send_input(b"case,activity\n7,Create order\n7,Pr\xc3")[0]
            assert '"next": ["pay, now"' in send_input(b"\xbcfung\n")[0]

    @pytest.mark.parametrize("threads", [1, 3])
    def test_infer_writes_results_before_input_ends(self, tmp_path, threads):
        (tmp_path / "data").write_text("3 7 1 5\n" * 30)
        spicefast.train(tmp_path / "data", "kn", format="lines", output=tmp_path / "model")
        with open_command_pipe(
            "infer", "-", "--model", tmp_path / "model", "--threads", threads
        ) as send_input:
            assert send_input("3 7\n", 2)[1].startswith("0,1,")
            assert send_input("\n3\n")[0].startswith("1,7,")
            assert send_input("3 7 1\n" * 500, 500)[-1].startswith("501,5,")

    def test_surprise_writes_results_before_input_ends(self, orders_model_path):
        with open_command_pipe("surprise", "-", "--model", orders_model_path) as send_input:
            assert send_input(json.dumps(ACTIVITIES) + "\n", 2)[1].startswith("0,false,")
            assert send_input(json.dumps(ACTIVITIES[::-1]) + "\n")[0].startswith("1,true,")


@pytest.mark.parametrize("header", [b"Nr,What,When\n", b"Report\nNr,What,When\n"])
def test_infer_detects_table_in_pipe_that_pauses_after_each_line(
    orders_model_path, header, tmp_path, monkeypatch
):
    def read_line_chunks(path, pipe, block_bytes):
        for line in (header + b"7,ship,2\n7,Create order,1\n8,Create order,1\n").splitlines(keepends=True):
            pipe.is_paused = True
            yield line
        pipe.is_paused = False

    monkeypatch.setattr("spicefast.formats.source.read_raw_chunks", read_line_chunks)
    assert spicefast.load(orders_model_path).infer(tmp_path / "pipe", tmp_path / "out.jsonl") == 2


def test_watch_makes_no_event_from_rest_of_multiline_cell(orders_model_path, tmp_path, caplog):
    (tmp_path / "events.csv").write_text('Nr,What,When\n7,"ship\nlater",1\n8,"pay, now",2\n')
    with pytest.raises(spicefast.DataError, match="2 of 3 lines"):
        spicefast.load(orders_model_path).watch(tmp_path / "events.csv", tmp_path / "answers.jsonl")
    assert json.loads((tmp_path / "answers.jsonl").read_text())["id"] == "8"
    assert "line 2 is left out: a quoted cell is not closed" in caplog.text


@pytest.mark.parametrize("indent", [None, 2])
def test_watch_refuses_json_array(orders_model_path, tmp_path, indent):
    (tmp_path / "events").write_text(json.dumps([{"case": 7, "activity": "ship"}] * 3, indent=indent))
    with pytest.raises(spicefast.DataError, match="is a JSON array"):
        spicefast.load(orders_model_path).watch(tmp_path / "events", tmp_path / "answers.jsonl")
