"""ONNX classifiers that other tools wrote or rewrote."""

import json
import pickle

import numpy as np
import onnx
import pytest
from scipy.special import softmax

import spicefast
from spicefast import DataError
from spicefast.engine import runtime
from tests.paths import CASES_DIRECTORY, MODELS_DIRECTORY
from tests.samples import CountingPredictor, build_classifier, build_logit_table, get_ring_sequences

PREFIXES = [[], [0], [6, 5, 4, 3], [1, 1]]
CLASSIFIER_DIRECTORY = CASES_DIRECTORY / "classifier"


def load_classifier(tmp_path, content, **options):
    (tmp_path / "own.onnx").write_bytes(content)
    return spicefast.load(tmp_path / "own.onnx", device="cpu", **options)


def test_rank_treats_negative_zero_as_zero(tmp_path):
    predictor = CountingPredictor()
    row = np.float32([[-0.0, 0.75, -0.0, 0.25, *[-0.0] * 4]])
    predictor.probabilities = lambda batch, first: row

    def set_constant_output(model):
        model.graph.initializer.append(onnx.numpy_helper.from_array(row, "row"))
        model.graph.node.insert(4, onnx.helper.make_node("Shape", ["logits"], ["shape"]))
        model.graph.node[5].CopyFrom(onnx.helper.make_node("Expand", ["row", "shape"], ["y"]))

    for model in (
        spicefast.Model(predictor),
        load_classifier(tmp_path, build_classifier(7, edit=set_constant_output)),
    ):
        assert model.rank([[0]], 4) == [[1, 3, 0, 2]]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kind": "int8"},
        {"kind": "float32", "last": "Softmax"},
        {"last": "LogSoftmax"},
        {"batch": 1},
        {"batch": 3},
    ],
)
def test_classifier_receives_rows_of_build_windows(tmp_path, options):
    model = pickle.loads(pickle.dumps(load_classifier(tmp_path, build_classifier(7, **options))))
    windows = spicefast.build_windows(PREFIXES, 3, prefixes=True)[0]
    expected = softmax(build_logit_table(7)[windows + 2].sum(axis=1), axis=1)
    rankings = model.rank(PREFIXES * 40, 8)
    np.testing.assert_allclose(
        rankings.probs[:4], np.take_along_axis(expected, rankings.symbols[:4], 1), rtol=1e-5
    )
    assert [row[0] for row in rankings] == [None if i == 7 else i for i in expected.argmax(axis=1)] * 40


def test_classifier_takes_text_labels_from_vocabulary_file(run, tmp_path):
    (data_path := tmp_path / "data.txt").write_text("pay ship pay\nship cancel\n")
    spicefast.save_windows(data_path, tmp_path, 3)
    model = load_classifier(tmp_path, build_classifier(3), vocabulary=tmp_path / "vocabulary.json")
    top_ids = spicefast.load(tmp_path / "own.onnx").rank([[1, 2, 1], [2, 0]], 1).symbols[:, 0]
    options = "--onnx", tmp_path / "own.onnx", "--vocabulary", tmp_path / "vocabulary.json"
    actual = [line.split(",")[1] for line in run("infer", data_path, *options).out.splitlines()[1:]]
    assert actual == [["cancel", "pay", "ship", "(case ends)"][i] for i in top_ids]
    assert json.loads(run("evaluate", data_path, *options, "--json").out) == model.evaluate(data_path)
    assert run("infer", data_path, *options, "-o", tmp_path / "vocabulary.json").status == 2
    assert "--vocabulary" in run("infer", data_path, *options[:2]).err
    with pytest.raises(DataError, match="need 32"):
        load_classifier(tmp_path, build_classifier(3), vocabulary=[10, 20, 30])
    with pytest.raises(DataError, match=r"8 columns.*3 labels"):
        load_classifier(tmp_path, build_classifier(7), vocabulary=tmp_path / "vocabulary.json")


def test_classifier_without_unknown_id_treats_unknown_symbol_as_padding(tmp_path):
    for row_count, is_padding in (9, True), (11, False):
        unknown_probs, padded_probs = (
            load_classifier(tmp_path, build_classifier(7, rows=row_count)).rank([[99, 1], [1]]).probs
        )
        assert np.array_equal(unknown_probs, padded_probs) == is_padding


@pytest.mark.parametrize("name", ["default", "no-zipmap", "one-output"])
def test_scikit_learn_export_ranks_by_its_classes(run, name):
    options = (
        "--model",
        CLASSIFIER_DIRECTORY / f"{name}.onnx",
        "--vocabulary",
        CLASSIFIER_DIRECTORY / "vocabulary.json",
    )
    lines = run("infer", CLASSIFIER_DIRECTORY / "running.txt", *options, "--top", 1).out.splitlines()
    assert [line.split(",")[1] for line in lines[1:]] == json.loads(
        (CLASSIFIER_DIRECTORY / "expected.json").read_text()
    )


def relabel_classes(classes):
    model = onnx.load(CLASSIFIER_DIRECTORY / "no-zipmap.onnx")
    (attribute,) = (x for x in model.graph.node[0].attribute if x.name == "classlabels_int64s")
    attribute.ints[:] = classes
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("classes", "expected"),
    [([-1, 1, 2, 3, 5, 8], [8, 1, None]), ([0, 1, 2, 3, 4, 5], [None, 1, 0])],
    ids=["with gaps", "END renumbered"],
)
def test_classifier_maps_columns_to_symbols_by_class_labels(tmp_path, classes, expected):
    rankings = load_classifier(tmp_path, relabel_classes(classes)).rank([[2, 1], [2, 3], [2, 3, 0]], 1)
    assert [ranking[0] for ranking in rankings] == expected


def test_classes_outside_vocabulary_are_refused(tmp_path):
    (tmp_path / "own.onnx").write_bytes(relabel_classes([-1, 0, 1, 2, 3, 9]))
    with pytest.raises(DataError, match=r"its classes are \[-1, 0, 1, 2, 3, 9\].* from -1 to 4"):
        spicefast.load(tmp_path / "own.onnx", vocabulary=CLASSIFIER_DIRECTORY / "vocabulary.json")


def make_tensor_external(tensor):
    onnx.external_data_helper.set_external_data(tensor, "weights.bin")
    tensor.ClearField("raw_data")


def move_table_to_external_constant(model):
    make_tensor_external(tensor := model.graph.initializer.pop(0))
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["table"], value=tensor))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": "length"}, "k a fixed number"),
        ({"kind": "uint8"}, "signed integers or floats"),
        ({"rows": 5}, "failed on a window"),
        ({"last": "Log"}, "not a distribution"),
        ({"last": "Transpose"}, "output has the shape"),
        ({"last": "NoSuchOperator"}, "onnxruntime cannot run it"),
        ({"edit": lambda m: m.graph.output.add(name="logits")}, "1 input and 2 outputs"),
        ({"edit": lambda m: make_tensor_external(m.graph.initializer[0])}, "another file"),
        ({"edit": move_table_to_external_constant}, "another file"),
    ],
)
def test_incompatible_classifier_is_refused(tmp_path, options, message, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_logit_table(7).tofile("weights.bin")
    with pytest.raises(DataError, match=message):
        load_classifier(tmp_path, build_classifier(7, **options)).rank(PREFIXES)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["mlp", "cnn", "lstm"])
def test_network_optimised_by_another_tool_loads_as_classifier(tmp_path, name, version):
    path = MODELS_DIRECTORY / f"v{version}/{name}.model"
    options = runtime.ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    options.graph_optimization_level = runtime.ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    runtime.ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    original, optimised = (
        spicefast.load(x, device="cpu", precision="fp32") for x in (path, tmp_path / "optimised.onnx")
    )
    assert optimised.info()["method"] == "classifier"
    np.testing.assert_allclose(
        optimised.rank([*PREFIXES, [99]]).probs, original.rank([*PREFIXES, [99]]).probs, atol=1e-5
    )
    assert optimised.surprise(get_ring_sequences()[:9]).score == pytest.approx(
        original.surprise(get_ring_sequences()[:9]).score, abs=0.01
    )


@pytest.mark.parametrize("version", [1, 2])
def test_network_with_corrupted_weight_is_not_loaded_as_classifier(tmp_path, version):
    content = bytearray((MODELS_DIRECTORY / f"v{version}/mlp.model").read_bytes())
    content[content.index(onnx.load_from_string(bytes(content)).graph.initializer[0].raw_data) + 4] ^= 1
    with pytest.raises(DataError, match="checksum is wrong"):
        load_classifier(tmp_path, content)
