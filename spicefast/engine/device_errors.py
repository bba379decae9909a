"""Translate errors from GPU libraries into messages for users."""

import re

from spicefast.errors import UnavailableError

_CAUSE_BY_PATTERN = {
    r"driver version is insufficient|driver on your system is too old": (
        "the NVIDIA driver is too old: CUDA 13 needs version 580 or later"
    ),
    r"no CUDA-capable device": "the NVIDIA driver finds no GPU",
    r"no kernel image|NoKernelImage": "the card is too old: it needs compute capability 7.5 or later",
    r"out of memory|Failed to allocate memory|ALLOC_FAILED": "the GPU has too little free memory",
    r"libcudnn|cudnn\w*\.dll|cuDNN is unavailable": "cuDNN 9 is missing; `pip install '.[cuda]'` adds it",
}
_MAX_MESSAGE_LENGTH = 300


class DeviceError(UnavailableError):
    """The GPU failed."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"CUDA is not usable: {self.cause}. Use device cpu, with the precision on auto."


def describe_device_error(error: Exception) -> str:
    if isinstance(error, DeviceError):
        return error.cause
    text = " ".join(str(error).split())
    matching_causes = (
        cause for pattern, cause in _CAUSE_BY_PATTERN.items() if re.search(pattern, text, re.IGNORECASE)
    )
    # onnxruntime's messages start with a source location, so truncation keeps more of the end.
    return next(
        matching_causes,
        text if len(text) <= _MAX_MESSAGE_LENGTH else f"{text[:100]} ... {text[100 - _MAX_MESSAGE_LENGTH :]}",
    )
