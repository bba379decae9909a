"""The exported file, as stock onnxruntime and spicefast itself run it."""

import json
import os
import pickle
import re
import subprocess

import numpy as np
import onnx
import polars as pl
import pytest

import spicefast
from spicefast import DataError, UsageError
from spicefast.data.columns import encode_attribute_value
from spicefast.engine import builder, runtime
from spicefast.engine.lowering.attributes import encode_texts
from spicefast.store import onnx_file
from tests.engine.saved_models import SAVED_MODELS
from tests.paths import PROJECT_DIRECTORY
from tests.samples import (
    CountingPredictor,
    build_classifier,
    draw_columns,
    format_json_lines,
    generate_claims,
    get_ring_sequences,
    train_claims_model,
)

PREFIXES = [[], [0], [0, 1, 99, 3], [6] * 40, *get_ring_sequences()[:20]]


def export_saved_model(name, directory, **options):
    model = spicefast.load(SAVED_MODELS[0].with_stem(name), device="cpu", precision="fp32")
    model.export(directory / "model.onnx", **options)
    return model, directory / "model.onnx"


def run_stock_onnxruntime(path, feed):
    session = runtime.ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    return dict(zip((x.name for x in session.get_outputs()), session.run(None, feed), strict=True))


def pad_rows(rows, fill, dtype):
    width = max(map(len, rows))
    return np.array([[*row, *[fill] * (width - len(row))] for row in rows], dtype)


def build_feed(batch, padding=-12345):
    feed = {"symbols": pad_rows(list(batch), padding, np.int64), "lengths": batch.lengths}
    if batch.columns is not None:
        for index, name in enumerate(["times", "attribute.team"]):
            feed[name] = pad_rows(np.split(batch.columns[:, index], batch.offsets[1:-1]), 7, np.float64)
    return feed


def list_domains(graph):
    subgraphs = [x.g for node in graph.node for x in node.attribute if x.HasField("g")]
    return {node.domain for node in graph.node}.union(*map(list_domains, subgraphs))


@pytest.mark.parametrize("name", [path.stem for path in SAVED_MODELS])
def test_stock_onnxruntime_matches_saved_model(name, tmp_path):
    model, path = export_saved_model(name, tmp_path, top=3)
    onnx.checker.check_model(path, full_check=True)
    assert list_domains(onnx.load(path).graph) == {""}
    batch = model.vocabulary.encode(PREFIXES)
    if name == "events":
        batch = batch.with_columns(draw_columns(len(batch.symbols)))
    feed = build_feed(batch)
    if name == "outcomes":
        feed["attribute.team"] = np.full(feed["symbols"].shape, "", object)
    outputs = run_stock_onnxruntime(path, feed)
    rows = outputs["probabilities"]
    np.testing.assert_allclose(rows, model.predictor.probabilities(batch, batch.lengths), atol=1e-4)
    np.testing.assert_array_equal(outputs["top_ids"], np.argsort(-rows, kind="stable")[:, :3])
    np.testing.assert_array_equal(outputs["top_probabilities"], -np.sort(-rows)[:, :3])

    empty_outputs = run_stock_onnxruntime(path, {name: array[:0] for name, array in feed.items()})
    assert [x.shape for x in empty_outputs.values()] == [(0, x.shape[1]) for x in outputs.values()]

    loaded = spicefast.load(path)
    np.testing.assert_allclose(loaded.rank(PREFIXES, 8).probs, model.rank(PREFIXES, 8).probs, atol=1e-4)
    assert loaded.info()["method"] == model.info()["method"]


@pytest.mark.parametrize("name", ["auto", "members", "neighbours", "cnn"])
def test_graph_takes_empty_prefixes_and_invalid_ids(name, tmp_path):
    model, path = export_saved_model(name, tmp_path)
    batch = model.vocabulary.encode([[], [0, "unseen"]])
    empty_probs, unknown_probs = model.predictor.probabilities(batch, batch.lengths)
    rows = run_stock_onnxruntime(path, {"symbols": np.empty((2, 0), np.int64), "lengths": np.array([0, 0])})[
        "probabilities"
    ]
    np.testing.assert_allclose(rows, [empty_probs] * 2, atol=1e-4)
    symbols = np.array([[0, -1], [0, 7], [0, 1 << 40]])
    rows = run_stock_onnxruntime(path, {"symbols": symbols, "lengths": np.array([2, 2, 99])})["probabilities"]
    np.testing.assert_allclose(rows, [unknown_probs] * 3, atol=1e-4)


def test_metadata_has_labels_in_order_of_id(tmp_path):
    model = spicefast.train([["pay", "öffnen", 7, 1.5]], "kn")
    model.export(tmp_path / "model.onnx")
    metadata = {x.key: x.value for x in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert json.loads(metadata["labels"]) == [7, "1.5", "pay", "öffnen"]
    assert model.vocabulary.labels == (7, 1.5, "pay", "öffnen")


@pytest.fixture(scope="module")
def running_claims():
    """Each case's first events. Some `team` values are null, in another letter case, unseen or numeric."""
    teams = [None, "FAST", " sLow ", "new", "newer", "12"]
    rows = [row for row in generate_claims()[:300] if row["activity"] in ("open", "check")]
    return pl.DataFrame(
        [row | {"team": teams[index // 5 % 6]} if index % 5 < 2 else row for index, row in enumerate(rows)]
    )


def test_graph_takes_raw_times_and_attributes(running_claims, tmp_path):
    model = train_claims_model()
    model.export(tmp_path / "model.onnx")
    cases = running_claims.group_by("case", maintain_order=True).agg(
        "activity", pl.col("team").fill_null(""), "amount", pl.col("time").dt.epoch("s")
    )
    feed = build_feed(model.vocabulary.encode(cases["activity"].to_list())) | {
        "times": pad_rows(cases["time"].to_list(), 0, np.float64),
        "attribute.team": pad_rows(cases["team"].to_list(), "", object),
        "attribute.amount": pad_rows(cases["amount"].to_list(), 0, np.float64),
    }
    outputs = run_stock_onnxruntime(tmp_path / "model.onnx", feed)
    expected_probs = model.rank(running_claims, as_of="last-event").probs
    np.testing.assert_allclose(outputs["top_probabilities"], expected_probs, atol=1e-4)
    no_events = {name: 0 * x if name == "lengths" else x[:, :0] for name, x in feed.items()}
    first_choices = run_stock_onnxruntime(tmp_path / "model.onnx", no_events)["top_ids"][:, 0]
    assert set(first_choices) == {model.vocabulary.ids["open"]}
    expected = model.complete(running_claims, as_of="last-event")
    for name in "wait", "remaining":
        quantiles = np.column_stack([getattr(expected, name + suffix) for suffix in ("_low", "", "_high")])
        np.testing.assert_array_equal(outputs[name], quantiles)


def test_loaded_export_reads_columns_and_predicts_times(running_claims, tmp_path):
    model = train_claims_model()
    model.export(tmp_path / "model.onnx")
    loaded = pickle.loads(pickle.dumps(spicefast.load(tmp_path / "model.onnx")))
    np.testing.assert_allclose(loaded.rank(running_claims).probs, model.rank(running_claims).probs, atol=1e-4)
    results, expected = (x.complete(running_claims.head(8)) for x in (loaded, model))
    assert (results.rest, results.remaining.tolist()) == (expected.rest, expected.remaining.tolist())


def test_event_model_keeps_texts_only_for_categorical_attribute():
    assert [train_claims_model().predictor.get_texts(index) for index in range(2)] in (
        [["fast", "slow"], []],
        [["slow", "fast"], []],
    )


def test_model_without_texts_gets_numeric_input_and_notice(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("spicefast.predictors.events.EventModel.get_texts", lambda *_: [])
    train_claims_model().export(tmp_path / "model.onnx")
    types = {x.name: x.type.tensor_type.elem_type for x in onnx.load(tmp_path / "model.onnx").graph.input}
    assert types["attribute.team"] == onnx.TensorProto.DOUBLE
    assert re.findall(r"texts of '(\w+)' only as hashes", caplog.text) == ["team"]


def test_export_command_writes_file_that_infer_runs(run, files):
    path = files.directory / "model.onnx"
    assert run("export", files.model, "-o", path).status == 0
    result = run("infer", files.prefixes, "--onnx", path)
    assert result.out == run("infer", files.prefixes, "--model", files.model, "--precision", "fp32").out
    assert "as an ONNX graph" in result.err
    assert "not its ONNX export" in run("surprise", files.train, "--model", path).err
    assert "itself an export" in run("export", path, "-o", files.directory / "again.onnx").err
    assert "End the name with .onnx" in run("export", files.model, "-o", f"{path}.gz").err


@pytest.mark.parametrize("name", ["kn", "events"])
def test_watch_gives_same_rankings_with_export(name, tmp_path):
    model, path = export_saved_model(name, tmp_path)
    events = [{"case": index % 3, "activity": index % 7} for index in range(20)]
    (tmp_path / "events.jsonl").write_text(format_json_lines(events))
    rankings = []
    for watcher in model, spicefast.load(path):
        watcher.watch(tmp_path / "events.jsonl", tmp_path / "out.jsonl")
        rankings.append([json.loads(x)["next"] for x in (tmp_path / "out.jsonl").read_text().splitlines()])
    assert len(rankings[0]) == 20
    assert rankings[0] == rankings[1]


def test_export_of_model_without_times_has_no_times_input(tmp_path):
    log = pl.DataFrame(generate_claims(150)).drop("time")
    model = spicefast.train(log, "compact", use="amount", device="cpu", threads=2, threshold=False)
    model.export(tmp_path / "model.onnx")
    feed = {
        "symbols": [[model.vocabulary.ids[x] for x in ("open", "check", "escalate")]] * 2,
        "lengths": [3, 3],
    }
    outputs = run_stock_onnxruntime(
        tmp_path / "model.onnx", feed | {"attribute.amount": [[50.0] * 3, [950.0] * 3]}
    )
    assert [model.vocabulary.labels[x] for x in outputs["top_ids"][:, 0]] == ["pay", "refuse"]


def test_encode_texts_matches_encode_attribute_value():
    known_texts = [*(f"Team {index}" for index in range(300)), "PayPal", "a|b (c)", "Öl\nÉ", "x.*"]
    cells = [*known_texts, "payPAL", " team 7 ", "öL\né", "", " ", "12", "-1.5e3", "xy", "a", "xy"]
    graph = builder.Builder()
    graph.add_output(encode_texts(graph.add_input("cells", object, "count"), known_texts), "values", "count")
    (values,) = runtime.create_session(graph.serialize()).run(None, {"cells": np.array(cells, object)})
    np.testing.assert_array_equal(values[:-3], [encode_attribute_value(cell) for cell in cells[:-3]])
    assert values[-1] == values[-3] != values[-2]
    assert values[-3:].max() < values[: len(known_texts)].min()


def test_export_refuses_model_too_large_for_one_file(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "MAX_CONSTANT_BYTES", 1000)
    with pytest.raises(UsageError, match=r"too large for one ONNX graph.* the limit is 1,000"):
        trained("kn").export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_export_refuses_user_defined_models(tmp_path):
    for model in spicefast.Model(CountingPredictor()), spicefast.Model.open(build_classifier(7)):
        with pytest.raises(UsageError, match="cannot be converted to ONNX"):
            model.export(tmp_path / "model.onnx")


def flip_weight_bit(model):
    tensor = max(model.graph.initializer, key=lambda x: len(x.raw_data))
    tensor.raw_data = bytes([tensor.raw_data[0] ^ 1]) + tensor.raw_data[1:]


def reference_other_file(model):
    """Point an initializer at an external file, and update the checksum to match."""
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "weights.bin")
    *_, header, checksum = model.metadata_props
    checksum.value = onnx_file._checksum(model.graph.SerializeToString(), header.value)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (flip_weight_bit, "checksum is wrong"),
        (lambda model: model.graph.node.pop(), "another tool has changed"),
        (reference_other_file, "another file"),
    ],
)
def test_load_refuses_changed_export(edit, message, tmp_path):
    model = onnx.load(export_saved_model("kn", tmp_path)[1])
    edit(model)
    with pytest.raises(DataError, match=message):
        spicefast.Model.open(model.SerializeToString())


@pytest.mark.parametrize("name", ["auto", "members", "neighbours", "kn"])
def test_node_client_in_docs_gives_same_rankings(name, tmp_path):
    if "SPICEFAST_NODE_MODULES" not in os.environ:
        pytest.skip("SPICEFAST_NODE_MODULES does not name the client's packages; `nox` installs them")
    (source,) = re.findall(r"```js\n(.*?)```", (PROJECT_DIRECTORY / "docs/onnx.md").read_text(), re.DOTALL)
    assert len(source.splitlines()) < 40
    (tmp_path / "rank.mjs").write_text(source)
    (tmp_path / "node_modules").symlink_to(os.environ["SPICEFAST_NODE_MODULES"])
    model, path = export_saved_model(name, tmp_path)
    prefixes = PREFIXES * 6
    output = subprocess.check_output(
        ["node", tmp_path / "rank.mjs", path], input=format_json_lines(prefixes), text=True
    )
    assert list(map(json.loads, output.splitlines())) == list(model.rank(prefixes))
