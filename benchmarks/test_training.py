"""Training the paper's MLP, against a plain PyTorch loop. Both learn their own symbol vectors."""

import time

import pytest
import torch
from torch import nn

import spicefast
from spicefast.tasks.evaluate.metrics import compute_observed_ndcg
from spicefast.training.neural.examples import WindowExamples
from spicefast.training.neural.loop import _autocast
from spicefast.training.splitting.holdout import HoldoutSplit


def train_pytorch_baseline(corpus, threads, device):
    """Return the best score of Adam at 0.001 in batches of 256, and the training time to reach it.

    It uses the same split and windows, on the device. Building the windows and validation are not timed.
    It multiplies in bfloat16 wherever spicefast does. It stops after an epoch with no improvement.
    """
    vocabulary, corpus = spicefast.Vocabulary.learn(corpus)
    split = HoldoutSplit(corpus, 0)
    examples = (
        WindowExamples.from_corpus(vocabulary, 15, 1, part, torch.device(device))
        for part in (split.train, split.valid)
    )
    train, valid = ([windows.inputs.long(), windows.labels.long()] for windows in examples)
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    layers = (
        nn.Linear(450, 750),
        nn.ReLU(),
        nn.Linear(750, 1000),
        nn.ReLU(),
        nn.Linear(1000, vocabulary.output_size),
    )
    model = nn.Sequential(nn.Embedding(vocabulary.output_size + 2, 30), nn.Flatten(), *layers).to(device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    scores = []
    seconds = 0.0
    start_time = time.perf_counter()
    for epoch in range(5):
        if epoch > 1 and scores.index(max(scores)) < len(scores) * (epoch - 1) / epoch:
            break
        for step, batch in enumerate(torch.randperm(len(train[1]), device=device).split(256), 1):
            optimizer.zero_grad()
            with _autocast(torch.device(device), bfloat16=True):
                loss = nn.functional.cross_entropy(model(train[0][batch]), train[1][batch])
            loss.backward()
            optimizer.step()
            if step % 500 == 0:
                loss.item()  # Waits for a GPU.
                seconds += time.perf_counter() - start_time
                with torch.no_grad():
                    top_ids = model(valid[0]).topk(5).indices.cpu().numpy()
                scores.append((compute_observed_ndcg(top_ids, valid[1].cpu().numpy()), seconds))
                start_time = time.perf_counter()
    return max(scores)


@pytest.mark.two_cores
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_mlp(get_training_file, device, threads, report):
    """`train` on problem 8, with more epochs until it matches the peer. The time includes every attempt."""
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    corpus = spicefast.read(get_training_file(8)).corpus
    options = {"threads": threads, "device": device, "vectors": "learned"}
    spicefast.train(corpus.slice(0, 200), "mlp", epochs=1, **options)
    peer_score, peer_seconds = train_pytorch_baseline(corpus, threads, device)
    start_time = time.perf_counter()
    for epochs in range(1, 6):
        model = spicefast.train(corpus, "mlp", epochs=epochs, **options)
        our_seconds = time.perf_counter() - start_time
        score = model.info()["validation_ndcg5"]
        report(
            f"{score:.4f} in {our_seconds:.1f} s; "
            f"the peer {peer_score:.4f} in {peer_seconds:.1f} s: {peer_seconds / our_seconds:.1f}x"
        )
        if score >= peer_score:
            break
    assert score >= peer_score
