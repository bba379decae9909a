"""`nox` runs the linters and the tests. `nox -s benchmarks` times spicefast beside its peers."""

import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox
import nox.command

nox.options.sessions = ["lint", "cbow", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = False
nox.options.download_python = "never"

# Packages are installed uncompiled. With this set, each process of the tests would compile PyTorch anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

MIN_PYTHON_VERSION = "3.13"
# uv downloads PyTorch's CUDA libraries once, and links them into each environment.
FAST_BACKEND = "uv|venv"
PEERS_DIRECTORY = Path(".peers").absolute()
BENCHMARK_ARGUMENTS = [
    ["-m", "untimed", "-n", "auto", "--maxschedchunk=1"],
    ["-m", "not untimed and not two_cores"],
    ["-m", "two_cores", "--threads=2"],
]
GENSIM_TEST_FILES = ["tests/training/neural/test_cbow.py", "tests/store/test_export.py"]
PROJECT = nox.project.load_toml("pyproject.toml")


def get_dependency_group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, name)


@nox.session(venv_backend=FAST_BACKEND)
def lint(session: nox.Session) -> None:
    session.install(*get_dependency_group("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", env={"PYTHONPATH": os.pathsep.join([".", "kernels"])})


@nox.session(venv_backend=FAST_BACKEND)
def tests(session: nox.Session) -> None:
    """mypy runs here too, because it needs the same gigabytes of PyTorch."""
    session.install(
        "--no-compile",
        "-e",
        ".[train,cluster]",
        *get_dependency_group("types"),
        *get_dependency_group("test"),
    )
    install_node_client(session)
    if session.posargs:
        session.run("pytest", *session.posargs)
        return

    def run_background_checks() -> None:
        session.run("mypy", silent=True)
        # Out-of-bounds accesses in kernels are silent unless they are compiled with bounds checks.
        # The other tests run the kernels as users do.
        session.run("pytest", "-m", "kernels", env={"NUMBA_BOUNDSCHECK": "1"}, silent=True)

    with ThreadPoolExecutor(1) as executor:
        background_checks = executor.submit(run_background_checks)
        # The tests of one file share trained models, so each file stays on one worker.
        session.run("pytest", "--numprocesses=2", "--dist=loadfile", "-m", "not kernels")
        background_checks.result()


def install_node_client(session: nox.Session) -> None:
    """Install what the client in docs/onnx.md imports. Outside CI, its test is skipped if npm is missing."""
    if not shutil.which("npm") and "CI" not in os.environ:
        return
    directory = Path(session.virtualenv.location, "node").absolute()
    # The package's install script only downloads libraries for CUDA.
    options = "--prefix", directory, "--ignore-scripts", "--no-audit", "--no-fund"
    session.run_install(
        "npm", "install", *options, "onnxruntime-node", "protobufjs", external=True, silent=True
    )
    session.env["SPICEFAST_NODE_MODULES"] = str(directory / "node_modules")


@nox.session(python=MIN_PYTHON_VERSION, venv_backend=FAST_BACKEND)
def cbow(session: nox.Session) -> None:
    """Run the tests that need gensim, on the last Python that it has a build for."""
    try:
        session.install("--no-compile", "-e", ".[train]", *get_dependency_group("test"))
        session.run("pytest", "-k", "cbow or gensim", *GENSIM_TEST_FILES)
    finally:
        # A small disk has no room for two copies of PyTorch's CUDA libraries.
        shutil.rmtree(session.virtualenv.location)


@nox.session
def benchmarks(session: nox.Session) -> None:
    """Measure the figures, and draw the README's chart. Arguments go to pytest, to run only a part."""
    session.install("-e", ".[train,cluster]", *get_dependency_group("benchmarks"))
    install_peers(session)
    if session.posargs:
        has_test_path = any(argument.startswith("benchmarks") for argument in session.posargs)
        session.run("pytest", *["benchmarks"] * (not has_test_path), *session.posargs)
        return
    # Run every command, even if an earlier one fails.
    commands = [
        ["pytest", "benchmarks", "--benchmark-quiet", "--durations=10", *arguments]
        for arguments in BENCHMARK_ARGUMENTS
    ]
    commands += [["python", "-m", "benchmarks.chart"]] * ("SPICEFAST_DATA" in os.environ)
    failed_commands = []
    for command in commands:
        try:
            session.run(*command)
        except nox.command.CommandFailed:
            failed_commands.append(" ".join(command))
    if failed_commands:
        session.error(f"These failed: {'; '.join(failed_commands)}")


@nox.session(venv_backend="none")
def gpu(session: nox.Session) -> None:
    """Check and time a GPU in under eight minutes, in the active environment and with no download."""
    session.run("python", "-m", "benchmarks.gpu", *session.posargs)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Fuzz the readers and the model loader, each for two minutes unless libFuzzer's flags say otherwise."""
    session.install("-e", ".", "atheris")
    for target in "readers", "models":
        session.run("python", "fuzz/run.py", target, *session.posargs or ["-max_total_time=120"])


@nox.session(venv_backend="none")
@nox.parametrize("source", ["wheel", "git"])
def install(session: nox.Session, source: str) -> None:
    """Install outside the checkout: rank without the `train` extra, and then run the demo with it."""
    project = Path.cwd()
    with tempfile.TemporaryDirectory() as directory, session.chdir(directory):
        session.run(sys.executable, "-m", "venv", "env")
        pip, spicefast = (str(Path(directory, "env/bin", name)) for name in ("pip", "spicefast"))
        # Older pips take only a URL with a host.
        url = project.as_uri().replace("file://", "git+file://localhost")
        if source == "wheel":
            session.run(pip, "wheel", "-q", "--no-deps", project)
            url = next(Path(directory).glob("*.whl")).as_uri()
        session.run(pip, "install", "-q", f"spicefast @ {url}")
        Path("prefixes").write_text("1 7\n2 0 1\n")
        ranking = session.run(
            spicefast,
            "infer",
            "prefixes",
            "--onnx",
            project / "tests/models/v1/mlp.model",
            silent=True,
            stderr=None,
        )
        if not str(ranking).startswith("2 "):
            session.error(f"infer gave {ranking!r}")
        session.run(pip, "install", "-q", f"spicefast[train] @ {url}")
        session.run(spicefast, "demo")


@nox.session(python=MIN_PYTHON_VERSION)
def lowest(session: nox.Session) -> None:
    """Run the tests with every dependency at its lower bound."""
    extras = PROJECT["project"]["optional-dependencies"]
    requirements = [*PROJECT["project"]["dependencies"], *extras["train"], *extras["cluster"]]
    session.install(
        "-e",
        ".",
        *(requirement.replace(">=", "==") for requirement in requirements),
        *get_dependency_group("test"),
    )
    session.run("pytest", *session.posargs)


def install_peers(session: nox.Session) -> None:
    """Install each peer that this machine can. The benchmarks skip the cases of any other."""
    PEERS_DIRECTORY.mkdir(exist_ok=True)
    for name, install in {
        "hmmlearn": lambda: session.install("hmmlearn==0.3.*"),
        "LightGBM": lambda: session.install("lightgbm"),
        "rustxes": lambda: session.install("rustxes"),
        "r4pm": lambda: session.install("r4pm"),
        "vlmc": lambda: session.install("vlmc==0.3.*"),
        "tokengrams": lambda: install_in_separate_venv(session, "tokengrams", "tokengrams==0.3.*"),
        "KenLM, which needs CMake, a C++ compiler and Boost,": lambda: install_kenlm(session),
        "scikit-splearn": lambda: install_in_separate_venv(
            session, "splearn", "numpy<2", "scikit-splearn==1.2.*"
        ),
        "RecTools": lambda: install_in_separate_venv(session, "rectools", "numpy<2", "rectools[torch]"),
    }.items():
        try:
            install()
        except nox.command.CommandFailed:
            session.warn(f"{name} could not be installed.")


def install_kenlm(session: nox.Session) -> None:
    if (PEERS_DIRECTORY / "kenlm/bin/lmplz").exists():
        session.install(str(PEERS_DIRECTORY / "kenlm-0.3.0"))
        return
    session.run(
        "pip", "download", "-q", "--no-deps", "--no-binary=kenlm", "kenlm==0.3.0", "-d", PEERS_DIRECTORY
    )
    shutil.unpack_archive(PEERS_DIRECTORY / "kenlm-0.3.0.tar.gz", PEERS_DIRECTORY, filter="data")
    # The binding that it ships was generated for older Pythons, and no longer compiles.
    session.install("cython")
    session.run("cython", "--cplus", "-3", PEERS_DIRECTORY / "kenlm-0.3.0/python/kenlm.pyx")
    session.install(str(PEERS_DIRECTORY / "kenlm-0.3.0"))
    build = PEERS_DIRECTORY / "kenlm"
    session.run(
        "cmake",
        "-S",
        PEERS_DIRECTORY / "kenlm-0.3.0",
        "-B",
        build,
        "-DCMAKE_BUILD_TYPE=Release",
        external=True,
    )
    session.run("cmake", "--build", build, "--target", "lmplz", "--parallel", "2", external=True)


def install_in_separate_venv(session: nox.Session, name: str, *requirements: str) -> None:
    """Install a peer that needs NumPy 1 or an older Python in a separate Python 3.11 environment."""
    session.run("python3.11", "-m", "venv", PEERS_DIRECTORY / name, external=True)
    session.run(PEERS_DIRECTORY / name / "bin/pip", "install", "-q", *requirements, external=True)
