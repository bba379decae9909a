import pytest

import spicefast
from spicefast import DataError, UsageError
from spicefast.training import checkpoints
from tests.samples import SMALL, get_ring_sequences, serialize_model


class SimulatedCrash(Exception):
    pass


@pytest.mark.parametrize(("name", "save_count"), [("mlp", 77), ("rnn", 40), ("hmm", 3), ("auto", 30)])
def test_resumed_training_matches_uninterrupted_training(trained, tmp_path, monkeypatch, name, save_count):
    save = checkpoints.Checkpoint.save
    calls = []

    def save_or_crash(self, *args, **kwargs):
        monkeypatch.setattr(checkpoints, "SAVE_INTERVAL_SECONDS", 0 if len(calls) + 1 == crash_at else 999)
        save(self, *args, **kwargs)
        calls.append(1)
        if len(calls) == crash_at:
            raise SimulatedCrash

    def train_model(**options):
        calls.clear()
        return spicefast.train(
            get_ring_sequences(), device="cpu", threads=1, output=tmp_path / "model", **SMALL[name], **options
        )

    monkeypatch.setattr(checkpoints.Checkpoint, "save", save_or_crash)
    crash_at = None
    expected = serialize_model(train_model())
    total_save_count = len(calls)
    crash_at = save_count
    with pytest.raises(SimulatedCrash):
        train_model()
    crash_at = None
    with pytest.raises(UsageError, match="other data or options"):
        train_model(seed=1, resume=True)
    assert serialize_model(train_model(resume=True)) == expected
    assert len(calls) < total_save_count
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_checkpoint_load_reports_damaged_file(tmp_path):
    (tmp_path / "state").write_bytes(b"half a checkpoint")
    with pytest.raises(DataError, match="checkpoint is damaged"):
        checkpoints.Checkpoint(tmp_path / "state", resume=True).load()
