"""Small networks that the neural training tests share."""

import spicefast
from spicefast import Vocabulary
from spicefast.training.neural import networks
from spicefast.training.registry import METHODS
from tests.samples import SMALL, get_ring_sequences


def train_mlp(**overrides):
    return spicefast.train(get_ring_sequences(), device="cpu", threads=1, **{**SMALL["mlp"], **overrides})


def build_untrained_network(method, window, options):
    return networks.build_window_network(Vocabulary(range(10)), METHODS[method](window=window, **options))
