"""Type validation of training options."""

import numpy as np
import pytest

import spicefast
from tests.samples import get_ring_sequences


@pytest.mark.parametrize(
    "options", [{"order": 2.5}, {"order": True}, {"order": [3]}, {"seed": 1.5}, {"threads": 1.5}]
)
def test_train_rejects_non_integer_options(options):
    with pytest.raises(spicefast.UsageError, match="whole numbers"):
        spicefast.train(get_ring_sequences(), "kn", **options)


def test_train_saves_numpy_integer_options(tmp_path):
    spicefast.train(
        get_ring_sequences(),
        "spectral",
        seed=np.int64(1),
        basis_length=np.int64(1),
        output=tmp_path / "model",
    )
    assert spicefast.info(tmp_path / "model")["basis_length"] == 1


@pytest.mark.parametrize("flag", ["tied", "threshold", "resume"])
def test_train_rejects_non_boolean_flags(flag):
    with pytest.raises(spicefast.UsageError, match="Give True or False"):
        spicefast.train(get_ring_sequences(), "hmm", **{flag: "false"})
