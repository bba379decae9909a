"""How models and results are written to their paths."""

import zipfile

import pytest

import spicefast
from spicefast.store.files import atomic_write
from tests.samples import serialize_model


def test_save_writes_network_as_archive_for_zip_suffix(trained, tmp_path):
    trained("mlp").save(tmp_path / "model.zip")
    assert zipfile.ZipFile(tmp_path / "model.zip").read("network.onnx") == serialize_model(trained("mlp"))
    assert serialize_model(spicefast.load(tmp_path / "model.zip")) == serialize_model(trained("mlp"))


def test_save_refuses_to_overwrite_training_file(files):
    with pytest.raises(spicefast.UsageError, match="also an input"):
        spicefast.train(files.train, "3gram").save(files.train)


def test_atomic_write_keeps_permissions_of_replaced_file(tmp_path):
    (tmp_path / "private").touch(0o600)
    with atomic_write(tmp_path / "private") as stream:
        stream.write(b"new")
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600
