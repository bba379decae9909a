"""Train RecTools' SASRec until its validation loss stops falling, and score each test line's last item.

It runs in a separate environment. Each line's second-last item is the validation data, as in the papers.
"""

import gzip
import json
import sys
import tempfile
import time

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import Trainer, seed_everything
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import SASRecModel


def mask_last_interactions(interactions):
    return (~interactions.duplicated(Columns.User, keep="last")).to_numpy()


def main(path, threads):
    torch.set_num_threads(int(threads))
    seed_everything(0)
    with gzip.open(path, "rt") as lines:
        rows = [line.split() for line in lines]
    events = [
        (user, item, 1.0, position) for user, row in enumerate(rows) for position, item in enumerate(row[:-1])
    ]
    frame = pd.DataFrame(events, columns=[Columns.User, Columns.Item, Columns.Weight, Columns.Datetime])
    dataset = Dataset.construct(frame.assign(datetime=pd.to_datetime(frame.datetime, unit="D")))
    with tempfile.TemporaryDirectory() as directory:
        callbacks = [
            EarlyStopping("val_loss", patience=20),
            ModelCheckpoint(directory, monitor="val_loss"),
        ]
        trainer = Trainer(
            accelerator="cpu", max_epochs=500, callbacks=callbacks, logger=False, enable_progress_bar=False
        )
        model = SASRecModel(
            n_factors=64,
            n_heads=2,
            dropout_rate=0.5,
            session_max_len=50,
            get_val_mask_func=mask_last_interactions,
            get_trainer_func=lambda: trainer,
        )
        start_time = time.perf_counter()
        model.fit(dataset)
        training_seconds = time.perf_counter() - start_time
        # The model fits a copy of the trainer.
        checkpoint = model.fit_trainer.checkpoint_callback
        model.lightning_model.load_state_dict(
            torch.load(checkpoint.best_model_path, weights_only=False)["state_dict"]
        )
    ranking_seconds = []
    for _ in range(5):
        start_time = time.perf_counter()
        recommendations = model.recommend(
            np.arange(len(rows)), dataset, 10, filter_viewed=True, on_unsupported_targets="ignore"
        )
        ranking_seconds.append(time.perf_counter() - start_time)
    ranks = recommendations[
        recommendations[Columns.Item] == [rows[user][-1] for user in recommendations[Columns.User]]
    ][Columns.Rank]
    scores = {"recall": len(ranks) / len(rows), "ndcg": (1 / np.log2(ranks + 1)).sum() / len(rows)}
    times = {
        "training": training_seconds,
        "ranking": np.median(ranking_seconds),
        "epochs": model.fit_trainer.current_epoch,
    }
    print(json.dumps(scores | times))


if __name__ == "__main__":
    main(*sys.argv[1:])
