"""NumPy files written a batch of rows at a time."""

from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from spicefast_kernels import Array


def write_array_batches(stream: BinaryIO, parts: Iterable[Array]) -> None:
    """Write the parts as one array. NumPy pads the header so that the row count can be filled in last."""
    header = None
    row_count = 0
    for part in parts:
        if header is None:
            header = np.lib.format.header_data_from_array_1_0(part)
            np.lib.format.write_array_header_1_0(stream, header)
        stream.write(part.data)
        row_count += len(part)
    assert header is not None
    stream.seek(0)
    np.lib.format.write_array_header_1_0(stream, {**header, "shape": (row_count, *header["shape"][1:])})
