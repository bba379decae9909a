"""Signatures of well-known unsupported file types, with a remedy for each."""

import re

from spicefast.errors import DataError
from spicefast.formats.source import Source

_OCEL_MESSAGE = (
    "is an object-centric (OCEL) log, in which an event has no single case. "
    "Flatten it on one object type, as pm4py's `ocel_flattening` does, and save that as CSV or XES"
)
_BINARY_SIGNATURES = {
    rb"\x08|PK\x03\x04": "is a model or a zip. Give sequences, or unpack it",
    rb"BZh[1-9]1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a": "is not compressed by gzip. Unpack it",
    rb"\xd0\xcf\x11\xe0": "is an old or a protected workbook. Save it as .xlsx or CSV",
    rb"SQLite format 3\0": "is a database. Export its events as CSV, and flatten them if it is an OCEL log",
    rb"\x80[\x02-\x05]|\x93NUMPY|ARROW1\0": "is a pickle, NumPy or Arrow file. Pass its data from Python",
    rb"%PDF-|\x89PNG": "is a document or a picture. Give sequences",
}
_TEXT_SIGNATURES = {
    rb'\s*\{.*?"(ocel:(global-\w+|events|objects)|objectTypes|eventTypes)"\s*:': _OCEL_MESSAGE,
    rb"\s*<(?:(?!<trace).)*?<(object-types|event-types|events|objects)[\s>/]": _OCEL_MESSAGE,
    rb"[^\r\n]*\bocel:(eid|activity)\b[^\r\n]*\bocel:type:": _OCEL_MESSAGE,
    rb"@[^\n]*\n[A-Za-z]+\r?\n\+": "is FASTQ. Convert it to FASTA, as `seqtk seq -a` does",
    rb"\s*(<.*?)?<WorkflowLog\b": "is an MXML log. Convert it to XES, as ProM and Disco can",
}


def check_bytes(source: Source) -> None:
    _reject_signatures(source.name, source.start, _BINARY_SIGNATURES)


def check_text(source: Source) -> None:
    if (position := source.head.find(b"\0")) >= 0:
        line_number = source.head.count(b"\n", 0, position) + 1
        raise DataError(
            f"{source.name}, line {line_number}: there is a NUL byte, so this is not text. Save it as CSV."
        )
    _reject_signatures(source.name, source.head, _TEXT_SIGNATURES)


def _reject_signatures(source_name: str, head: bytes, signatures: dict[bytes, str]) -> None:
    for pattern, message in signatures.items():
        if re.match(pattern, head, re.DOTALL):
            raise DataError(f"{source_name} {message}.")
