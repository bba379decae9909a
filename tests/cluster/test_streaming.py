"""Commands on a Dask cluster at 127.0.0.1 give the results of a single process."""

import gzip
import json
import os
import signal

import psutil
import pytest

import spicefast
from spicefast import DataError
from spicefast.cluster import connection, streaming
from spicefast.tasks import pipeline
from tests.samples import build_classifier, format_spice, get_ring_sequences


@pytest.fixture(scope="module")
def cluster():
    with connection.connect_cluster("local", 2) as cluster:
        yield cluster._client


@pytest.fixture
def address(cluster, monkeypatch):
    monkeypatch.setattr(streaming, "_MIN_PART", 1000)
    return cluster.scheduler.address


def assert_cluster_matches_local(run, address, directory, name, *command):
    results = [
        run(*command, "-o", directory / f"{index}{name}", *scheduler_options)
        for index, scheduler_options in enumerate([[], ["--scheduler", address]])
    ]
    assert [result.status for result in results] == [0, 0], results
    assert (directory / f"0{name}").read_bytes() == (directory / f"1{name}").read_bytes()
    return results


@pytest.mark.parametrize("name", [".ranking", ".npy", ".csv.gz", ".jsonl", ".parquet"])
def test_infer_on_cluster_writes_same_bytes_as_local(run, files, address, name):
    files.prefixes.write_bytes(
        b"\xef\xbb\xbf" + format_spice([*get_ring_sequences() * 4, [99]]).replace("\n", "\r\n").encode()
    )
    for result in assert_cluster_matches_local(
        run, address, files.directory, name, "infer", files.prefixes, "--model", files.model
    ):
        assert "1 unknown symbol" in result.err


@pytest.mark.parametrize("options", [["--samples", 40], ["--outcome", 3]])
def test_complete_on_cluster_matches_local_for_user_classifier(run, files, address, options):
    files.model.write_bytes(build_classifier(7))
    files.prefixes.write_text(format_spice([row[:2] for row in get_ring_sequences() * 5]))
    command = "complete", files.prefixes, "--onnx", files.model, "--longest", 4, *options
    assert_cluster_matches_local(run, address, files.directory, ".jsonl", *command)


@pytest.mark.parametrize("command", ["infer", "surprise"])
@pytest.mark.parametrize("input_name", ["folder", "folder/a.csv", "folder/b.spice.gz", "folder/c.jsonl"])
def test_cluster_matches_local_for_every_input_format(run, files, trained, address, command, input_name):
    trained("auto").save(files.model)
    (directory := files.directory / "folder").mkdir()
    rows = [row for row in get_ring_sequences() if row]
    for name in "a.csv", "b.spice.gz", "c.jsonl", "d.txt":
        spicefast.convert({f"case {index}": row for index, row in enumerate(rows)}, directory / name)
    (directory / "f.txt").write_bytes(b"1 2 3\n" * 900 + "1 é 3\n".encode("cp1252"))
    (directory / "e.abbadingo").write_text("2 2\n0 1 1\n1 1 0\n")
    assert_cluster_matches_local(
        run, address, files.directory, ".csv", command, files.directory / input_name, "--model", files.model
    )


@pytest.mark.parametrize(
    ("truncated_length", "message"), [(3, "line 501: the line promises"), (0, "promises 5000 sequences")]
)
def test_cluster_reports_same_data_error_as_local(files, address, truncated_length, message):
    text = format_spice(get_ring_sequences())
    files.prefixes.write_text(
        text[:-truncated_length] if truncated_length else text.replace("500", "5000", 1)
    )
    with pytest.raises(DataError, match=message):
        spicefast.load(files.model, scheduler=address).infer(files.prefixes, files.out)
    assert not files.out.exists()


def test_benchmark_on_cluster_matches_local_scores(run, address, tmp_path):
    for problem in 1, 2:
        (tmp_path / f"{problem}.spice.train.gz").write_bytes(
            gzip.compress(format_spice(get_ring_sequences()[:: problem * 9]).encode())
        )
        (tmp_path / f"{problem}.spice.prefix.public").write_text(format_spice([[0], [5, 5]]))
        (tmp_path / f"{problem}.spice.target.public").write_text("1 1 0.5 2 0.5\n1 6 0.2 2 0.8\n")
    local_report, cluster_report = (
        json.loads(
            run(
                "benchmark",
                tmp_path,
                "--methods",
                "3gram,kn",
                "--json",
                "--results",
                tmp_path / str(len(scheduler_options)),
                *scheduler_options,
            ).out
        )
        for scheduler_options in ([], ["--scheduler", address])
    )
    assert local_report["sums"] == cluster_report["sums"]
    assert [x["score"] for x in local_report["results"]] == [x["score"] for x in cluster_report["results"]]


def test_local_cluster_listens_only_on_loopback_without_http_routes(cluster):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    listening = [x.laddr for process in processes for x in process.net_connections() if x.status == "LISTEN"]
    assert {address.ip for address in listening} == {"127.0.0.1"}
    assert not cluster.cluster.scheduler.http_application.applications


def test_infer_recovers_from_killed_worker(files, cluster, address, monkeypatch):
    files.prefixes.write_text(format_spice(get_ring_sequences() * 40))
    spicefast.load(files.model).infer(files.prefixes, files.out)
    write_results = pipeline.write_results
    worker_pids = set(cluster.run(os.getpid).values())

    def kill_worker_midway(results):
        for index, result in enumerate(results):
            if index == 2:
                os.kill(min(worker_pids), signal.SIGKILL)
            yield result

    monkeypatch.setattr(
        pipeline,
        "write_results",
        lambda task, results, *args: write_results(task, kill_worker_midway(results), *args),
    )
    spicefast.load(files.model, scheduler=address).infer(files.prefixes, files.directory / "again")
    assert (files.directory / "again").read_bytes() == files.out.read_bytes()
    assert min(worker_pids) not in cluster.run(os.getpid).values()
