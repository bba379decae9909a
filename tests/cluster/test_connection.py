import socket

from spicefast.cluster import connection
from spicefast.engine import driver


def test_unreachable_scheduler_gives_one_line_error(run, files, monkeypatch):
    monkeypatch.setattr(connection, "_CONNECT_SECONDS", 0.5)
    with socket.socket() as unconnected_socket:
        unconnected_socket.bind(("127.0.0.1", 0))
        closed_address = f"tcp://127.0.0.1:{unconnected_socket.getsockname()[1]}"
        result = run("infer", files.prefixes, "--model", files.model, "--scheduler", closed_address)
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert f"No scheduler answers at {closed_address}" in result.err


def test_local_cluster_starts_one_worker_per_gpu(monkeypatch):
    monkeypatch.setattr(driver, "get_device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    with connection.connect_cluster("local", 4, use_gpus=True) as cluster:
        assert cluster.threads == 4
        visible_devices = cluster._client.run(
            lambda: __import__("os").environ["CUDA_VISIBLE_DEVICES"]
        ).values()
    assert sorted(visible_devices) == ["3", "5"]
