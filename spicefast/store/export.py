"""Write a model in the format that its file name picks."""

from collections.abc import Iterable
from pathlib import Path

from spicefast.errors import UsageError
from spicefast.formats.registry import get_file_suffix
from spicefast.formats.results.exports import export_arpa, export_vectors
from spicefast.formats.results.output import Output
from spicefast.options import validate_option
from spicefast.parallel.threads import Pool
from spicefast.predictors.base import Predictor
from spicefast.store.files import PathLike
from spicefast.store.manifest import Manifest


def export_model(predictor: Predictor, manifest: Manifest, path: PathLike, top: int) -> None:
    """`top` is the length of the ranking that an ONNX graph outputs."""

    def export_onnx(predictor: Predictor) -> Iterable[bytes | memoryview]:
        from spicefast.store.exported import serialize_exported_model

        return [serialize_exported_model(predictor, manifest, validate_option("top", top))]

    exporters = {".onnx": export_onnx, ".arpa": export_arpa, ".vec": export_vectors}
    suffix = get_file_suffix(path)
    if suffix not in exporters:
        raise UsageError(f"{path}: the name picks the format. End it with .onnx, .arpa or .vec.")
    if suffix == ".onnx" and Path(path).suffix.lower() == ".gz":
        raise UsageError(f"{path}: onnxruntime cannot open a compressed graph. End the name with .onnx.")
    if predictor.symbol_predictor.describe().get("exported"):
        raise UsageError("This model is itself an export. Give the file that `spicefast train` wrote.")
    with Pool() as pool:
        Output(path, by_suffix=False).write(exporters[suffix](predictor), pool)
