"""What the command line imports, and its help, version and shell completion."""

import gzip
import os
import subprocess
import sys

import typer

import spicefast
from spicefast.cli import app
from spicefast.training.registry import METHODS


def run_python(code, *args, **options):
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, args)], capture_output=True, check=True, **options
    )


def test_infer_reads_stdin_without_importing_training_libraries(files):
    code = """
import atexit, os, sys
heavy = {"torch", "gensim", "tqdm"}
atexit.register(lambda: print(heavy & set(sys.modules), os.environ["ORT_DISABLE_TELEMETRY"]))
from spicefast.cli import main
main()
"""
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "0"}
    compressed = gzip.compress(files.prefixes.read_bytes())
    result = run_python(
        code, "infer", "-", "--onnx", files.model, "--top", 1, input=compressed, env=environment
    )
    assert result.stdout == b"2\n0\n6\nset() 1\n"


def test_cli_import_does_not_import_numpy():
    assert run_python("import sys, spicefast.cli; print('numpy' in sys.modules)").stdout == b"False\n"


def test_help_lists_every_command_and_method(run):
    root_help, train_help = (" ".join(run(*command, "--help").out.split()) for command in ([], ["train"]))
    for command in typer.main.get_command(app).commands.values():
        assert command.help.partition("\n")[0] in root_help
    assert all(f" {name} {method.purpose}" in train_help for name, method in METHODS.items())
    assert "Options of kn: --order N" in train_help


def test_cli_prints_version_examples_and_completions(run):
    assert run("--version").out == f"spicefast {spicefast.__version__}\n"
    for command in typer.main.get_command(app).commands:
        assert f"Example: spicefast {command}" in run(command, "--help").out
    completion_variables = {
        "_SPICEFAST_COMPLETE": "complete_bash",
        "COMP_WORDS": "spicefast train x --method co",
        "COMP_CWORD": "4",
    }
    assert run_python(
        "import spicefast.cli as c; c.main()", env=os.environ | completion_variables
    ).stdout.split() == [b"compact"]
