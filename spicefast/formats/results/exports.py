"""Export a model for other tools: an n-gram table as ARPA, and symbol embeddings as word2vec text."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from spicefast.data.vocabulary import Vocabulary
from spicefast.errors import DataError, UsageError
from spicefast.formats.results.text import LineBuilder, pack_strings
from spicefast.formats.source import quote_excerpt
from spicefast.predictors.base import Predictor
from spicefast.predictors.ngram import NGramModel
from spicefast_kernels import Array

_log = logging.getLogger(__name__)
_BATCH_ROWS = 1 << 16
# ARPA's conventional value for log10(0).
_LOG_ZERO = -99
_KENLM_MAX_ORDER = 6
_UNKNOWN_WORDS = frozenset(["<unk>", "<UNK>"])


def export_arpa(predictor: Predictor) -> Iterator[bytes | memoryview]:
    if not isinstance(model := predictor.unwrap(), NGramModel):
        raise UsageError("Only an n-gram model can be written as ARPA. Train one with --method kn.")
    levels = model.arrays["levels"]
    children = model.arrays["children"]
    symbol = model.arrays["symbol"]
    prob = model.arrays["prob"]
    backoff = model.arrays["backoff"]
    texts = _format_words(model.vocabulary, ["</s>", "<s>"])
    # A symbol with one of these names becomes the unknown word. Otherwise, one is added.
    unknown_words = _UNKNOWN_WORDS.intersection(texts)
    if len(unknown_words) > 1:
        raise DataError(
            "'<unk>' and '<UNK>' would be the same word in ARPA. Rename one, or use one for both."
        )
    adds_unknown = not unknown_words
    words = pack_strings(texts)
    ngram_counts = [int(size) for size in np.diff(levels[1:]) if size]
    if len(ngram_counts) > _KENLM_MAX_ORDER:
        _log.warning(
            "This model has order %d. KenLM reads it only if built with that --max_order.", len(ngram_counts)
        )
    # KenLM requires a bigram, so a model of order 1 adds `<s> </s>` with the empty sequence's probability.
    header_counts = [ngram_counts[0] + adds_unknown, *(ngram_counts[1:] or [1])]
    yield "".join(
        ["\\data\\\n", *(f"ngram {n}={count}\n" for n, count in enumerate(header_counts, 1))]
    ).encode()
    for order in range(1, len(ngram_counts) + 1):
        yield f"\n\\{order}-grams:\n".encode() + f"{_LOG_ZERO}\t<unk>\t0\n".encode() * (
            order == 1 and adds_unknown
        )
        for start in range(levels[order], levels[order + 1], _BATCH_ROWS):
            nodes = np.arange(start, min(start + _BATCH_ROWS, levels[order + 1]))
            lines = LineBuilder(len(nodes), words)
            last_symbols = symbol[nodes]
            node_path = [nodes]
            while len(node_path) < order:
                node_path.insert(
                    0, np.searchsorted(children, node_path[0].astype(np.int32), side="right") - 1
                )
            lines.add_numbers(
                np.where(last_symbols > model.vocabulary.eos_id, _LOG_ZERO, _safe_log10(prob[nodes]))
            )
            lines.add_literal("\t")
            lines.add_labels(symbol[np.column_stack(node_path)], " ")
            if order < len(ngram_counts):
                lines.add_literal("\t")
                lines.add_numbers(
                    np.where(last_symbols == model.vocabulary.eos_id, 0, _safe_log10(backoff[nodes]))
                )
            yield lines.build_text()
    if len(ngram_counts) == 1:
        end_probability = model.predict_proba(model.initial_states(1))[0, -1]
        yield f"\n\\2-grams:\n{_safe_log10(end_probability):.6f}\t<s> </s>\n".encode()
    yield b"\n\\end\\\n"


def export_vectors(predictor: Predictor) -> Iterator[bytes | memoryview]:
    if (network := getattr(predictor.unwrap(), "network", None)) is None:
        raise UsageError("Only a network's symbol vectors can be exported. Train one, as with --method rnn.")
    words = pack_strings(_format_words(predictor.vocabulary))
    vocabulary_size = len(predictor.vocabulary)
    yield f"{vocabulary_size} {network.dim}\n".encode()
    for start in range(0, vocabulary_size, _BATCH_ROWS):
        ids = np.arange(start, min(start + _BATCH_ROWS, vocabulary_size))
        lines = LineBuilder(len(ids), words)
        lines.add_labels(ids)
        lines.add_literal(" ")
        lines.add_numbers(network.embedding[ids], " ")
        yield lines.build_text()


def _safe_log10(values: Array) -> Array:
    return np.asarray(np.log10(np.clip(values, 1e-37, 1), dtype=np.float64))


def _format_words(vocabulary: Vocabulary, reserved: Sequence[str] = ()) -> list[str]:
    """These formats separate words by spaces, so those within a label become underscores."""
    texts = [str(label).encode(errors="backslashreplace").decode() for label in vocabulary.labels]
    words = [*(re.sub(r"[\s\x00-\x1f\x7f-\x9f]", "_", text) or "_" for text in texts), *reserved]
    if duplicates := [word for word, count in Counter(words).items() if count > 1]:
        raise DataError(
            f"{quote_excerpt(duplicates[0])} would stand for two symbols in this format. Rename one."
        )
    if words[: len(texts)] != texts:
        _log.info("Spaces within symbols are written as underscores.")
    return words
