"""The command line's exit status, error messages and output files after an error."""

import pytest

from spicefast.formats import source
from spicefast.training import extra
from tests.samples import format_spice, get_ring_sequences


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("infer nowhere --onnx model", 1, "nowhere: No such file"),
        ("infer prefixes --onnx train", 1, "train: not a spicefast model"),
        ("infer model --onnx model", 1, "model is a model"),
        ("infer prefixes --onnx model -o prefixes", 2, "also an input"),
        ("infer prefixes --onnx model -o ./link", 2, "also an input"),
        ("infer prefixes --onnx model -o no/out", 2, "does not exist"),
        ("infer prefixes --onnx model -o .", 2, "is a folder"),
        ("infer prefixes --onnx model -o out.npy --probs", 2, "ids alone"),
        ("infer prefixes --onnx model --top 0", 2, "top is 0"),
        ("infer prefixes --onnx model --threads 0", 2, "threads is 0"),
        ("infer prefixes --onnx model --device cpu --precision fp16", 2, "fp16 only on CUDA"),
        ("train train -o model --resume", 2, "no checkpoint to resume from"),
        ("train train -o kn.arpa --method kn", 2, "is not written as .arpa"),
        ("train train -o auto.onnx", 2, "End the name with .zip"),
        ("train train -o /proc/model", 2, "/proc/model cannot be written"),
        ("build-windows train -o /proc/windows", 2, "/proc/windows cannot be written"),
        ("infer prefixes --onnx model -o out.zip", 2, "is not written as .zip"),
        ("evaluate train --model model --report out.pdf", 2, "End the name with .html"),
        ("evaluate train --vocabulary train", 2, "Give that with --model"),
        ("sample process -o train", 2, "is a file"),
        ("evaluate train --top 2 --anomalous train", 2, "Use one at a time"),
        ("train train -o train", 2, "also an input"),
        ("train train -o out --method cnn --units 4", 2, "no option units"),
        ("train train -o out --method mlp --hidden x", 2, "--hidden is 'x'"),
        ("train train -o out --method cnn --heights 16", 2, "does not fit"),
        ("train train -o out --method wngm --orders 2,3 --weights 1", 2, "one weight"),
        ("train train -o out --method kn --device cuda", 2, "runs on the CPU"),
        ("train train -o out --method kn --order 5000", 2, "order is 5000"),
        ("infer prefixes --onnx model --horizon 33", 2, "horizon is 33"),
        ("infer prefixes/x --onnx model", 1, "Check the path"),
        ("train train -o out --method hmm --tied --states 3", 2, "a state for each"),
        ("benchmark train", 1, "not a folder"),
        ("benchmark . --methods best", 2, "no method 'best'"),
        ("build-windows train -o model", 2, "is a file"),
        ("build-windows train -o out -k 0", 2, "window is 0"),
        ("info \x1b[2J", 1, r"\x1b[2J: No such file"),
    ],
)
def test_errors_print_one_line_and_change_no_file(run, files, monkeypatch, command, status, message):
    monkeypatch.chdir(files.directory)
    (files.directory / "link").symlink_to(files.model)
    original_contents = {path: path.read_bytes() for path in files.directory.iterdir()}
    result = run(*command.split())
    assert (result.status, result.out, result.err.count("\n")) == (status, "", 1)
    assert message in result.err
    assert {path: path.read_bytes() for path in files.directory.iterdir()} == original_contents


def test_missing_extra_error_gives_install_command(run, files, monkeypatch):
    monkeypatch.setattr(extra, "find_spec", lambda name: None)
    for command in ["demo"], ["train", files.train, "--method", "mlp", "-o", files.out]:
        result = run(*command)
        assert result.status == 1
        assert "pip install '.[train]'" in result.err


def test_infer_keeps_existing_output_after_error_in_last_block(run, files, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", 200)
    files.prefixes.write_text(format_spice(get_ring_sequences())[:-3])
    files.out.write_text("earlier")
    result = run("infer", files.prefixes, "--onnx", files.model, "-o", files.out)
    assert "line 501" in result.err
    assert files.out.read_text() == "earlier"
    assert len(list(files.directory.iterdir())) == 4
