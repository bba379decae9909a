"""Fuzz the readers or the model loader with atheris: `nox -s fuzz`, or `python fuzz/run.py TARGET [flags]`.

Any exception other than SpicefastError is a failure. Bounds checking is on, so an out-of-bounds index in a
kernel is a failure too.
"""

import io
import logging
import os
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

TEMP_DIRECTORY = Path(tempfile.mkdtemp(prefix="spicefast-fuzz-"))
os.environ |= {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(TEMP_DIRECTORY / "cache")}

import atheris
import onnx
from google.protobuf.message import DecodeError

# Numba compiles the kernels from their bytecode, which must not be instrumented.
with atheris.instrument_imports(include=["spicefast"], exclude=["spicefast_kernels"]):
    import spicefast.formats.tables.events
    import spicefast.formats.tables.rows
    from spicefast.formats import registry
    from spicefast.model import Model
    from spicefast.runner import ExecutionOptions
    from spicefast.store import onnx_file
    from spicefast.tasks.evaluate import scoring

    FORMAT_MODULES = {name: registry.import_format_module(name) for name in registry.FORMATS}

TESTS_DIRECTORY = Path(__file__).parent.parent / "tests"
# Parquet and XLSX are excluded, because third-party libraries do all their parsing.
READ_OPTIONS = [
    {},
    *({"format": name} for name in FORMAT_MODULES if name not in ("parquet", "xlsx")),
    {"case": 1},
    {"case": 1, "sequence": 2},
    {"case": 1, "activity": 2, "time": 3},
    {"case": 1, "activity": 2, "time": [3, 4], "dates": "%d.%m.%y %H:%M:%S.%f"},
    {"case": "none", "activity": 1, "separator": "::"},
]
SAVED_MODELS = [path.read_bytes() for path in sorted(TESTS_DIRECTORY.glob("models/*/*.model"))]


def fuzz_readers(data):
    """The first byte of `data` selects the reader and its options. The other bytes are the file content."""
    path = TEMP_DIRECTORY / "data"
    path.write_bytes(data[1:])
    choice = data[0] % (len(READ_OPTIONS) + 3) if data else 0
    if choice > len(READ_OPTIONS):
        list((scoring.read_rankings, scoring.read_targets)[choice - len(READ_OPTIONS) - 1](path))
    elif data[1:].startswith((b"PAR1", b"PK")):
        return
    elif choice == len(READ_OPTIONS):
        spicefast.load(TESTS_DIRECTORY / "models/v1/kn.model").rank(path, threads=1)
    else:
        dataset = spicefast.read(path, threads=1, **READ_OPTIONS[choice])
        assert sum(map(len, dataset)) == len(spicefast.Vocabulary.learn(dataset)[1].symbols)


def generate_reader_seeds():
    for path in filter(Path.is_file, TESTS_DIRECTORY.glob("cases/**/*")):
        yield from (
            bytes([selector]) + path.read_bytes()[:400]
            for selector in (0, *range(len(READ_OPTIONS) - 5, len(READ_OPTIONS) + 1))
        )
    for option_index, options in enumerate(READ_OPTIONS):
        if hasattr(FORMAT_MODULES.get(options.get("format")), "write"):
            spicefast.convert({"x": ["A", "C", "G"], "y": ["G"]}, TEMP_DIRECTORY / "data", options["format"])
            yield from (
                bytes([selector]) + (TEMP_DIRECTORY / "data").read_bytes() for selector in (0, option_index)
            )
    yield b"\0" + b'{"case": 1, "event": "a", "ts": "1 Mar 2024 9:00 pm"}'
    yield bytes([len(READ_OPTIONS) + 1]) + b"3 0 -1"
    yield bytes([len(READ_OPTIONS) + 2]) + b"1.0 2 0.5"


def fuzz_model_loader(data):
    """`data` selects a saved model and the mutations to apply to it. Checksums are then recomputed."""
    provider = atheris.FuzzedDataProvider(data)
    content = mutate_model(provider.PickValueInList(SAVED_MODELS), provider)
    model = Model.open(
        content, "model", ExecutionOptions("cpu", provider.PickValueInList(["auto", "fp32", "int8"]))
    )
    rows = [[], [0], [0, 1, 2, 3, 4, 5, 6, 0, 1, 99, 3, 3]]
    assert len(list(model.rank(rows, 3))) == len(list(model.surprise(rows, threads=1))) == 3
    model.evaluate(rows, threads=1)


def mutate_model(content, provider):
    if content.startswith(b"PK"):
        source = zipfile.ZipFile(io.BytesIO(content))
        stream = io.BytesIO()
        selected_name = provider.PickValueInList(source.namelist())
        with zipfile.ZipFile(stream, "w") as target:
            for name in source.namelist():
                mutate = mutate_model if name.startswith("member") else splice_bytes
                target.writestr(
                    name, mutate(source.read(name), provider) if name == selected_name else source.read(name)
                )
        return stream.getvalue()
    model = onnx.ModelProto.FromString(content)
    manifest, checksum = model.metadata_props
    if provider.ConsumeBool():
        graph_bytes = splice_bytes(model.graph.SerializeToString(), provider)
        with suppress(DecodeError):
            model.graph.ParseFromString(graph_bytes)
    else:
        manifest.value = splice_bytes(manifest.value.encode(), provider).decode(errors="replace")
    checksum.value = onnx_file._checksum(model.graph.SerializeToString(), manifest.value)
    return model.SerializeToString()


def splice_bytes(content, provider):
    content = bytearray(content)
    for _ in range(provider.ConsumeIntInRange(1, 3)):
        offset = provider.ConsumeIntInRange(0, len(content))
        replacement = provider.ConsumeBytes(provider.ConsumeIntInRange(0, 4))
        content[
            offset : offset
            + (len(replacement) if provider.ConsumeBool() else provider.ConsumeIntInRange(0, 4))
        ] = replacement
    return bytes(content)


def main(target, *flags):
    fuzz_target, generate_seeds = {
        "readers": (fuzz_readers, generate_reader_seeds),
        "models": (fuzz_model_loader, lambda: [bytes(range(40))]),
    }[target]
    logging.disable()
    corpus = TEMP_DIRECTORY / "corpus"
    corpus.mkdir()
    for index, seed in enumerate(generate_seeds()):
        (corpus / str(index)).write_bytes(seed)

    def test_one_input(data):
        with suppress(spicefast.SpicefastError):
            fuzz_target(data)

    is_replay = any(not flag.startswith("-") for flag in flags)
    atheris.Setup(
        [sys.argv[0], "-timeout=60", "-rss_limit_mb=4096", *flags, *[str(corpus)] * (not is_replay)],
        test_one_input,
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
