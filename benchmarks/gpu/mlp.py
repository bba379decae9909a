"""The paper's MLP compared with its saved file in stock onnxruntime, and its weights in plain PyTorch."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import spicefast
from benchmarks.gpu import machine
from benchmarks.gpu.timing import report_goal, time_interleaved
from benchmarks.workloads import windows_to_prefixes
from spicefast.benchmark.demo import SequenceGenerator
from spicefast.engine import runtime
from spicefast.engine.cuda import open_graph
from spicefast.engine.head import HeadSpec, build_head
from spicefast.engine.lowering import core
from spicefast.engine.staging import CONCURRENT_RUNS
from spicefast.engine.tensor import as_int64
from spicefast.formats.lines import spice

TOP_K = 5
PEER_BATCH_SIZE = 1 << 15
# The runs that are timed together on the device, and the prefixes in the file.
RUN_COUNTS = {"cuda": 100, "cpu": 4}
PREFIX_COUNTS = {"cuda": 8_000_000, "cpu": 40_000}
DTYPES = {"cuda": "float16", "cpu": "float32"}
WINDOWS_GOAL = 100_000_000
PEER_GOAL = 2
OURS = "spicefast"
STOCK = "stock onnxruntime"
TORCH = "plain PyTorch"


def time_on_device(device, directory):
    """From windows on the device to results that stay there. Stock onnxruntime stops at the logits."""
    path = train_paper_mlp(directory)
    predictor = spicefast.load(path, device="cpu").predictor
    network = predictor.network
    windows = sample_windows(network, PEER_BATCH_SIZE)
    run_count = RUN_COUNTS[device]

    def repeat_concurrently(function, count):
        """The engine overlaps this many runs, so each onnxruntime candidate does."""
        pool = ThreadPoolExecutor(CONCURRENT_RUNS)
        return lambda: all(pool.map(lambda _: bool(function()), range(count)))

    def open_ours():
        engine = open_graph(predictor, device, "auto" if device == "cuda" else "fp32")
        batch = windows_to_prefixes(windows[: engine.batch_size])
        arrays = {
            core.SYMBOLS: batch.symbols.astype(np.int8),
            core.ENDS: batch.offsets[1:, None].astype(np.int32),
            core.LENGTHS: batch.lengths[:, None].astype(np.int32),
        }
        feed = {name: runtime.to_ort_value(array, device) for name, array in arrays.items()}
        head = runtime.create_session(build_head(network.vocabulary.output_size, HeadSpec(TOP_K)), device)

        def rank_batch():
            head_feed = {"probabilities": engine.run_core(feed), "row_count": as_int64(len(batch))}
            return runtime.run_session(head, head_feed, {"ids": device, "probs": device})

        return repeat_concurrently(rank_batch, run_count * len(windows) // len(batch))

    def open_stock():
        session = _open_stock_session(path, device)
        feed = {"windows": runtime.to_ort_value(windows.astype(np.int64), device)}
        return repeat_concurrently(lambda: runtime.run_session(session, feed, {"logits": device}), run_count)

    def open_torch():
        rank_batch, to_device = _load_in_torch(network, device)
        batch = to_device(windows)
        # Reading one id waits for the device.
        return lambda: [rank_batch(batch) for _ in range(run_count)][-1][0, 0].item()

    candidates = _open_candidates(device, open_ours, open_stock, open_torch)
    rate, _ = time_interleaved(candidates, run_count * len(windows))
    if device == "cuda" and OURS in candidates:
        report_goal(f"{WINDOWS_GOAL:,} windows a second", rate >= WINDOWS_GOAL)


def time_file_to_file(device, directory):
    """The peers use spicefast's reader, which is far faster than one in plain Python."""
    path = train_paper_mlp(directory)
    cpu_model = spicefast.load(path, device="cpu")
    network = cpu_model.predictor.network
    windows = sample_windows(network, PREFIX_COUNTS[device])
    source = directory / "mlp.prefixes"
    source.write_bytes(spice.dumps(windows_to_prefixes(windows)))

    def infer_with(name, model):
        return lambda: model.infer(source, directory / f"{name}.npy", TOP_K)

    def rank_with(name, rank_batch):
        def rank_file():
            rows = spicefast.build_windows(spicefast.read(source).corpus, network.window, prefixes=True)[0]
            batches = np.split(rows, range(PEER_BATCH_SIZE, len(rows), PEER_BATCH_SIZE))
            with ThreadPoolExecutor(CONCURRENT_RUNS) as pool:
                ids = np.concatenate(list(pool.map(rank_batch, batches)))
            np.save(directory / f"{name}.npy", network.vocabulary.numbers[ids])

        return rank_file

    def open_stock():
        session = _open_stock_session(path, device)
        return rank_with(
            STOCK, lambda x: np.argsort(-session.run(None, {"windows": x.astype("i8")})[0])[:, :TOP_K]
        )

    def open_torch():
        rank_batch, to_device = _load_in_torch(network, device)
        return rank_with(TORCH, lambda batch: rank_batch(to_device(batch)).cpu().numpy())

    candidates = _open_candidates(
        device, lambda: infer_with(OURS, spicefast.load(path, device=device)), open_stock, open_torch
    )
    reference = spicefast.load(path, device="cpu", precision="fp32")
    expected = reference.rank(windows_to_prefixes(windows[:20_000]), 1).symbols[:, 0]
    for name, rank_file in candidates.items():
        rank_file()
        agreement = np.mean(np.load(directory / f"{name}.npy")[: len(expected), 0] == expected)
        print(
            f"{name} has the best symbol of the CPU in fp32 for {agreement:.2%} of {len(expected):,} prefixes"
        )
        if agreement < 0.97:
            raise SystemExit(f"{name} ranks wrongly.")
    cpu_name = f"{OURS} on {cpu_model.runs_on}"
    _, speedups = time_interleaved(candidates | {cpu_name: infer_with(cpu_name, cpu_model)}, len(windows), 3)
    if device == "cuda" and len(candidates) == 3:
        report_goal(f"{PEER_GOAL} times the faster peer", min(speedups[STOCK], speedups[TORCH]) >= PEER_GOAL)


def train_paper_mlp(directory):
    if not (path := directory / "mlp.onnx").exists():
        options = {"vectors": "learned", "epochs": 1, "device": "cpu", "threads": 2, "progress": False}
        spicefast.train(SequenceGenerator(0).generate_sequences(2000), "mlp", output=path, **options)
    return path


def sample_windows(network, count):
    """The windows are uniformly random, so that cache hits are rare."""
    rng = np.random.default_rng(0)
    return rng.integers(len(network.vocabulary), size=(count, network.window), dtype=np.int32)


def _open_stock_session(path, device):
    return runtime.ort.InferenceSession(path, providers=[runtime.PROVIDERS[device]])


def _load_in_torch(network, device):
    """Return a function from windows to the best ids, in fp16 on a GPU, and one that moves windows there."""
    import torch

    dtype = getattr(torch, DTYPES[device])
    embedding = torch.tensor(network.embedding, dtype=dtype, device=device)
    *hidden, last = (
        [torch.tensor(array, dtype=dtype, device=device) for array in layer]
        for layer in network.first_layers + network.dense_layers
    )

    def rank_batch(windows):
        value = torch.nn.functional.embedding(windows, embedding).flatten(1)
        for layer in hidden:
            value = torch.nn.functional.linear(value, *layer).relu_()
        return torch.nn.functional.linear(value, *last).float().softmax(1).topk(TOP_K).indices

    return rank_batch, lambda windows: torch.from_numpy(windows).to(device).int()


def _open_candidates(device, open_ours, open_stock, open_torch):
    """Open each available candidate, and print the reason for each unavailable one."""
    candidates = {}
    ort_error = machine.get_onnxruntime_error(device)
    for name, open_candidate, error in [
        (OURS, open_ours, ort_error),
        (STOCK, open_stock, ort_error),
        (TORCH, open_torch, machine.get_torch_error(device)),
    ]:
        if error:
            print(f"{name}: NOT RUN, because {error}")
        else:
            candidates[name] = open_candidate()
    return candidates
