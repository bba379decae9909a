"""Files that earlier releases wrote must load with no loss. Never rewrite or remove one of them.

`python -m tests.store.test_saved_models` adds the files that a new format version or a new method lacks.
"""

import json
from dataclasses import replace
from pkgutil import resolve_name

import numpy as np
import polars as pl
import pytest

import spicefast
from spicefast.data.corpus import Corpus
from spicefast.engine.encoders import ENCODERS
from spicefast.predictors.mixture import Mixture, build_fixed_gate
from spicefast.store import manifest
from spicefast.training.events.open_cases import find_open_cases
from spicefast.training.registry import list_predictor_classes
from tests.paths import MODELS_DIRECTORY
from tests.samples import (
    SMALL,
    build_small_automaton,
    build_small_retrieval,
    build_small_time_predictor,
    draw_columns,
    generate_claims,
    get_ring_sequences,
)

PREFIXES = [[], [0], [0, 1, 2], [0, 1, 99, 3], [0, 2, 1], [6] * 20]
VERSION_1_MODEL_NAMES = [
    "mlp",
    "mlp-sum",
    "cnn",
    "lstm",
    "dan",
    "rnn",
    "hmm",
    "hmm-tied",
    "3gram",
    "wngm",
    "kn",
    "spectral",
    "auto",
    "compact",
]
# The format version that introduced each later method.
FIRST_FORMAT_VERSIONS = {"neighbours": 2}


def compute_outputs(path):
    model = spicefast.load(path, device="cpu", precision="fp32")
    rankings = model.rank(PREFIXES, 99)
    surprises = model.surprise(PREFIXES, 0.05)
    label_probs = [
        dict(zip(map(str, labels), row.tolist(), strict=True))
        for labels, row in zip(rankings, rankings.probs, strict=True)
    ]
    metadata = json.loads(json.dumps(model.info(), default=str))
    del metadata["format_version"]
    return {
        "info": metadata,
        "chances": label_probs,
        "new_counts": surprises.new_counts.tolist(),
        "anomalous": surprises.anomalous.tolist(),
    }


@pytest.mark.parametrize(
    "path", sorted(MODELS_DIRECTORY.glob("*/*.model")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_saved_model_loads_and_matches_recorded_outputs(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    actual = compute_outputs(path)
    assert expected["info"].items() <= actual["info"].items()
    assert actual["chances"] == [pytest.approx(row, abs=1e-4) for row in expected["chances"]]
    assert (actual["new_counts"], actual["anomalous"]) == (expected["new_counts"], expected["anomalous"])
    # The default precision may be int8, so its top symbol need only be within 0.02 of the maximum.
    for (top_label,), expected_probs in zip(
        spicefast.load(path, device="cpu").rank(PREFIXES, 1), expected["chances"], strict=True
    ):
        assert expected_probs[str(top_label)] >= max(expected_probs.values()) - 0.02
    assert f"v{spicefast.info(path)['format_version']}" == path.parent.name


@pytest.mark.parametrize("path", sorted(MODELS_DIRECTORY.glob("v1/*.model")), ids=lambda path: path.stem)
def test_format_1_keeps_its_anomaly_scores(path):
    """Later formats have another scale, but users may have set thresholds on this one."""
    expected = json.loads((MODELS_DIRECTORY / "v1/anomaly-scores.json").read_text())[path.stem]
    actual = spicefast.load(path, device="cpu", precision="fp32").surprise(PREFIXES, 0.05).score
    assert actual.tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("path", sorted(MODELS_DIRECTORY.glob("v2/*.model")), ids=lambda path: path.stem)
def test_format_2_keeps_its_default_flags_and_scores(path):
    scores, flags = json.loads((MODELS_DIRECTORY / "v2/anomaly-scores.json").read_text())[path.stem]
    results = spicefast.load(path, device="cpu", precision="fp32").surprise(PREFIXES)
    assert results.score.tolist() == pytest.approx(scores, abs=1e-3)
    assert results.anomalous.tolist() == flags


def test_saved_export_matches_recorded_probs():
    expected = json.loads((MODELS_DIRECTORY / "v2/auto.json").read_text())["chances"]
    rankings = spicefast.load(MODELS_DIRECTORY / "v2/auto.onnx").rank(PREFIXES, 99)
    for labels, probs, expected_probs in zip(rankings, rankings.probs, expected, strict=True):
        assert dict(zip(map(str, labels), probs, strict=True)) == pytest.approx(expected_probs, abs=1e-4)


def compute_event_outputs(path):
    """Return the probabilities and times that a model with times and one attribute predicts for 3 cases."""
    rows = [(n // 4, n % 7, f"2024-03-0{1 + n // 4} 1{n % 4}:00Z", n % 3) for n in range(12)]
    frame = pl.DataFrame(rows, ["case", "activity", "time", "team"], orient="row")
    model = spicefast.load(path)
    results = model.complete(frame, samples=1)
    return [
        model.rank(frame, 99).probs.ravel().tolist(),
        results.wait.tolist(),
        results.remaining_high.tolist(),
    ]


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_saved_event_model_matches_recorded_outputs(version):
    expected = json.loads((MODELS_DIRECTORY / version / "events.columns.json").read_text())
    assert compute_event_outputs(MODELS_DIRECTORY / version / "events.model") == [
        pytest.approx(x, abs=1e-4) for x in expected
    ]


def compute_outcome_outputs(path):
    results = spicefast.load(path).complete(pl.DataFrame(generate_claims(5)).filter(activity="open"))
    return [*results.chance.tolist(), *(row["true"] for row in results.target)]


def test_saved_outcome_model_matches_recorded_outputs():
    expected = json.loads((MODELS_DIRECTORY / "v3/outcomes.columns.json").read_text())
    assert compute_outcome_outputs(MODELS_DIRECTORY / "v3/outcomes.model") == pytest.approx(
        expected, abs=1e-4
    )


def test_saved_models_cover_every_method_and_version():
    for version in range(1, manifest.FORMAT_VERSION + 1):
        names = {
            *VERSION_1_MODEL_NAMES,
            *(name for name, first_version in FIRST_FORMAT_VERSIONS.items() if first_version <= version),
        }
        assert names <= {path.stem for path in MODELS_DIRECTORY.glob(f"v{version}/*.model")}
    assert {SMALL[name]["method"] for name in names} == {options["method"] for options in SMALL.values()}, (
        "Add the method to FIRST_FORMAT_VERSIONS, and run this module."
    )


def test_newest_saved_models_cover_every_predictor_class_and_encoder():
    def flatten_predictor(predictor):
        return [
            predictor,
            *(x for member in getattr(predictor, "members", ()) for x in flatten_predictor(member)),
        ]

    paths = MODELS_DIRECTORY.glob(f"v{manifest.FORMAT_VERSION}/*.model")
    predictors = [
        x for path in paths for x in flatten_predictor(spicefast.load(path, device="cpu").predictor)
    ]
    assert set(map(resolve_name, list_predictor_classes())) <= set(map(type, predictors))
    assert {x.network.encoder.name for x in predictors if hasattr(x, "network")} == set(ENCODERS)


def write_saved_models():
    (directory := MODELS_DIRECTORY / f"v{manifest.FORMAT_VERSION}").mkdir(exist_ok=True)
    models = {
        name: spicefast.train(get_ring_sequences()[:40], device="cpu", threads=1, **SMALL[name])
        for name in [*VERSION_1_MODEL_NAMES, *FIRST_FORMAT_VERSIONS]
    }
    # `auto` is assembled from the small models, with every kind of expert and a mixture inside it.
    members = [models[name].predictor for name in ("wngm", "hmm-tied", "rnn")]
    vocabulary = models["rnn"].vocabulary
    inner_mixture = Mixture(
        "average", vocabulary, build_fixed_gate([1, 1]), {"voices": [[0, None], [1, None]]}, members[1:]
    )
    gate = {
        name: np.random.default_rng(0).normal(0, 0.2, array.shape)
        for name, array in build_fixed_gate([1] * 3).items()
    }
    mixture = Mixture(
        "auto", vocabulary, gate, {"voices": [[0, None], [0, 0.9], [1, None]]}, [members[0], inner_mixture]
    )
    models["auto"] = spicefast.Model(mixture, models["auto"].manifest)
    members = [build_small_retrieval(), build_small_automaton(False), build_small_automaton(True)]
    settings = {"voices": [[n, None] for n in range(3)]}
    mixture = Mixture("auto", vocabulary, build_fixed_gate([3, 2, 1]), settings, members)
    models["members"] = spicefast.Model(mixture, models["hmm"].manifest)
    models["labels"] = spicefast.train([[0, 1, 2], [0, "é", (1, b"x"), 2.5]] * 50, "kn")
    corpus = Corpus.from_sequences(get_ring_sequences()[:40])
    log = corpus.with_columns(draw_columns(len(corpus.symbols)) * 10)
    waits = find_open_cases(log, vocabulary, (), None, True).waits.serialize()
    models["events"] = spicefast.Model(
        build_small_time_predictor(),
        replace(models["hmm"].manifest, reading={"use": ["team"]}, waits=waits, reads_silence=True),
    )
    claims = pl.DataFrame(generate_claims(40)).with_columns(is_large=pl.col("amount") > 700)
    options = {"use": "team", "target": "is_large", "outcome": "escalate", "epochs": 1, "time": "none"}
    models["outcomes"] = spicefast.train(claims, "compact", device="cpu", threads=1, **options)
    missing_names = [name for name in models if not (directory / f"{name}.model").exists()]
    for name in missing_names:
        models[name].save(directory / f"{name}.model")
        (directory / f"{name}.json").write_text(
            json.dumps(compute_outputs(directory / f"{name}.model")) + "\n"
        )
    if "events" in missing_names:
        outputs = compute_event_outputs(directory / "events.model")
        (directory / "events.columns.json").write_text(json.dumps(outputs) + "\n")
    if "outcomes" in missing_names:
        outputs = compute_outcome_outputs(directory / "outcomes.model")
        (directory / "outcomes.columns.json").write_text(json.dumps(outputs) + "\n")
    if not (directory / "zipped.model").exists():
        write_zipped_network(directory)


def write_zipped_network(directory):
    """Save a network as an archive, which takes a `.zip` name, with the rarely set manifest fields."""
    model = spicefast.load(directory / "dan.model", device="cpu")
    updated_manifest = replace(model.manifest, ends_with=[3], cut_short_by="Ctrl-C")
    spicefast.Model(model.predictor, updated_manifest).save(directory / "zipped.zip")
    path = (directory / "zipped.zip").rename(directory / "zipped.model")
    path.with_suffix(".json").write_text(json.dumps(compute_outputs(path)) + "\n")


if __name__ == "__main__":
    write_saved_models()
