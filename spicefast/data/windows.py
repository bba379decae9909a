"""The paper's training pairs: the previous k symbols, and the next one."""

import numpy as np
from numpy.typing import DTypeLike

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import count_rows, iter_prefix_batches
from spicefast.parallel.threads import Pool
from spicefast_kernels import Array
from spicefast_kernels.windows import fill_windows

_ROWS_PER_TASK = 1 << 19


def get_narrowest_dtype(bound: int) -> DTypeLike:
    """Return the narrowest signed dtype that holds every number below `bound`."""
    return np.min_scalar_type(-max(bound, 1))


def extract_windows(
    corpus: Corpus, first: Array, k: int, padding_id: int, dtype: DTypeLike, threads: int = 1
) -> Array:
    """Return the last `k` symbols of each prefix from `first[i]` up, padded on the left."""
    out = np.empty((count_rows(corpus, first), k), dtype)

    def fill_batch(task: tuple[slice, Corpus, Array]) -> None:
        rows, part, part_first = task
        fill_windows(part.symbols, part.offsets, part_first, padding_id, out[rows])

    if threads == 1:
        fill_batch((slice(None), corpus, first))
    else:
        with Pool(threads) as pool:
            pool.run(fill_batch, list(iter_prefix_batches(corpus, first, _ROWS_PER_TASK)))
    return out
