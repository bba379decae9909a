"""Choose the device of each job. One job never uses two, so a prefix's result is independent of its batch."""

import logging
from enum import Enum, auto

from spicefast.errors import UsageError
from spicefast.options import Device, Precision
from spicefast.predictors.base import Predictor

_log = logging.getLogger(__name__)


class Workload(Enum):
    """The type of query that a job makes to its predictor."""

    RANKING = auto()
    """The ranking after each whole sequence."""
    STEPPING = auto()
    """A query after each added symbol. A graph keeps no state, so it reprocesses its context each time."""
    MEMBERS = auto()
    """The outputs of a mixture's members, which a graph does not expose."""


def resolve_device(device: Device, precision: Precision) -> Device:
    """Return "cpu" or "cuda". No kind of model has been measured faster on a GPU, so "auto" is the CPU."""
    if (device, precision) in (("cpu", "fp16"), ("cuda", "int8")):
        raise UsageError(
            f"precision={precision!r} does not run on device={device!r}: int8 runs only on the CPU, "
            "and fp16 only on CUDA. Change the device or the precision."
        )
    return "cuda" if device == "cuda" or precision == "fp16" else "cpu"


class Placement:
    """A predictor on the CPU, and if `device` and `precision` ask for it, the same model on a GPU."""

    def __init__(self, predictor: Predictor, device: Device = "cpu", precision: Precision = "auto") -> None:
        self.on_cpu = predictor
        self._on_gpu: Predictor | None = None
        self._gpu_workloads: set[Workload] = set()
        if resolve_device(device, precision) == "cuda":
            # Imported lazily, so that models that run on CPU kernels avoid importing onnx and onnxruntime.
            from spicefast.engine.cuda import open_on_cuda

            engine = open_on_cuda(predictor.symbol_predictor, precision)
            self._on_gpu = predictor.with_symbol_predictor(engine)
            self._gpu_workloads.add(Workload.RANKING)
            # With an unbounded context, stepping would take quadratic time.
            if engine.context is not None:
                self._gpu_workloads.add(Workload.STEPPING)

    def uses_gpu(self, workload: Workload) -> bool:
        return workload in self._gpu_workloads

    def select_predictor(self, workload: Workload) -> Predictor:
        return self._on_gpu if self._on_gpu and self.uses_gpu(workload) else self.on_cpu

    def start_job(self, workload: Workload) -> Predictor:
        """As `select_predictor`, but warn if a GPU was requested and `workload` runs on the CPU."""
        if self._on_gpu is None:
            return self.on_cpu
        if not self.uses_gpu(workload):
            _log.warning("This job runs on the CPU. With this model, a GPU only ranks the next symbol.")
        return self.select_predictor(workload)
