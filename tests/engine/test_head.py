import numpy as np
import pytest

from spicefast.engine import runtime
from spicefast.engine.head import HeadSpec, build_head
from tests import naive
from tests.samples import DEVICES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("width", "k"),
    [(1, 1), (24, 5), (24, 24), (256, 9), (257, 5), (5000, 100), (5001, 5), (20_000, 3), (20_000, 20)],
)
def test_head_top_k_prefers_lower_id_on_ties(width, k, device):
    rng = np.random.default_rng(0)
    values = np.array([0, 1e-30, 0.25, np.nextafter(np.float32(0.25), np.float32(1)), 1], np.float32)
    rows = np.vstack([rng.choice(values[:count], (10, width)) for count in range(1, 6)])
    # The largest values are rare, so that they lie in different chunks.
    rows[::2] *= rng.random(rows[::2].shape) < 10 / width
    session = runtime.create_session(build_head(width, HeadSpec(k)), device)
    ids, probs = session.run(["ids", "probs"], {"probabilities": rows, "row_count": np.array([45])})
    assert ids.tolist() == naive.select_top_k(rows[:45], k)
    np.testing.assert_array_equal(probs, np.take_along_axis(rows[:45], ids, axis=1))
