"""Read the SPiCe competition's rankings and targets files, and compute its score from them."""

import logging
import math
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from tokenize import TokenError

import numpy as np

from spicefast.data.vocabulary import END
from spicefast.errors import DataError
from spicefast.formats.source import get_display_name, quote_excerpt, read_numbered_lines
from spicefast.formatting import format_count
from spicefast.store.files import PathLike
from spicefast.tasks.evaluate import metrics
from spicefast_kernels import Array

_log = logging.getLogger(__name__)
# With fewer lines, a symbol that is never a target is indistinguishable from END encoded as another id.
_MIN_LINES = 10


def score_rankings(rankings: PathLike | Array, targets: PathLike) -> float:
    """Return the mean NDCG@5. Raise DataError if `rankings` does not appear to match `targets`."""
    source_name = "the array" if isinstance(rankings, np.ndarray) else get_display_name(rankings)
    scores = array("d")
    shifted_scores = array("d")
    previous_ranking = None
    ranking_count = 0
    target_count = 0
    ranked_ids = set[int]()
    support_counts = Counter[int]()
    ranked_at_end_counts = Counter[int]()
    for ranking, target in zip_longest(read_rankings(rankings), read_targets(targets)):
        ranking_count = ranking_count + (ranking is not None)
        target_count = target_count + (target is not None)
        if target is None:
            continue
        support_counts.update(target[1].keys())
        if previous_ranking is not None:
            shifted_scores.append(metrics.compute_ndcg(previous_ranking, *target))
        if (previous_ranking := ranking) is not None:
            scores.append(metrics.compute_ndcg(ranking, *target))
            ranked_ids.update(ranking)
            ranked_at_end_counts.update(ranking[:5] if END in target[1] else ())
    if not ranking_count or not target_count:
        raise DataError(
            f"{get_display_name(targets) if ranking_count else source_name} is empty. "
            "It needs one line a prefix."
        )
    if target_count not in (ranking_count, ranking_count + 1):
        raise DataError(
            f"{source_name} has {format_count(ranking_count, 'ranking')} and {get_display_name(targets)} has "
            f"{format_count(target_count, 'target')}. Give the files of the same prefixes."
        )
    never_ranks_end = END not in ranked_ids and (
        ranking_count >= _MIN_LINES or isinstance(rankings, np.ndarray)
    )
    # An id that encodes END is the highest one, and is ranked where END is a target but is seldom one itself.
    max_id = max(ranked_ids)
    encodes_end = max_id > max(support_counts) or (
        2 * ranked_at_end_counts[max_id] > support_counts[END] > max(10 * support_counts[max_id], _MIN_LINES)
    )
    if never_ranks_end and ranked_at_end_counts[max_id] and encodes_end:
        raise DataError(
            f"{source_name} never ranks -1, but ranks {max_id} where a sequence ends. "
            "Write the end of a sequence as -1, as `Rankings.symbols` does."
        )
    if target_count > ranking_count:
        if line_number := _find_missing_line(np.subtract(shifted_scores, scores), sum(scores)):
            raise DataError(
                f"{source_name} lacks a ranking near line {line_number}: "
                "from there on, each fits the next target better. Rank all the prefixes again."
            )
        _log.warning(
            "%s has one line more than there are rankings. It scores 0, as in the official scorer.", targets
        )
    return math.fsum(scores) / target_count


def _find_missing_line(gains: Array, total_score: float) -> int:
    """Return the 1-based line number at which a ranking appears to be missing, or 0 if there is none.

    `gains` is each ranking's score on the next line's target minus its score on its own target.
    """
    suffix_sums, suffix_square_sums = (np.cumsum(x[::-1])[::-1] for x in (gains, gains**2))
    index = int(np.argmax(suffix_sums))
    # Lines may fit better by chance, so a gain must be three standard errors, or double the score.
    return (
        index + 1
        if suffix_sums[0] > max(total_score, 1)
        or suffix_sums[index] > 3 * math.sqrt(suffix_square_sums[index])
        else 0
    )


def read_rankings(path: PathLike | Array) -> Iterator[list[int]]:
    if isinstance(path, np.ndarray) or Path(path).suffix.lower() == ".npy":
        yield from _read_array(path)
        return
    for line_number, fields in read_numbered_lines(path):
        try:
            ranking = list(map(int, fields))
        except ValueError:
            ranking = []
        if not ranking or min(ranking) < -1:
            raise DataError(
                f"{get_display_name(path)}, line {line_number}: "
                f"{quote_excerpt(b' '.join(fields))} is not a ranking. "
                "Give lines of symbols such as `3 0 -1 2 1`, or a .npy file."
            )
        yield ranking


def _read_array(path: PathLike | Array) -> Iterator[list[int]]:
    source_name = "The array" if isinstance(path, np.ndarray) else path
    format_error = DataError(
        f"{source_name} is not a whole table of integers. Give `Rankings.symbols`, or `infer`'s output."
    )
    try:
        table = path if isinstance(path, np.ndarray) else np.lib.format.open_memmap(path, mode="r")
    except (ValueError, SyntaxError, TokenError) as error:
        raise format_error from error
    if table.ndim != 2 or not table.shape[1] or table.dtype.kind not in "iu":
        raise format_error
    for start in range(0, len(table), 4096):
        yield from table[start : start + 4096].tolist()


def read_targets(path: PathLike) -> Iterator[tuple[float, dict[int, float]]]:
    """Yield each line's ideal DCG and its probabilities by symbol."""
    for line_number, fields in read_numbered_lines(path):
        try:
            ideal_dcg = float(fields[0])
            pairs = list(zip(map(int, fields[1::2]), map(float, fields[2::2]), strict=True))
        except ValueError:
            ideal_dcg, pairs = 0.0, []
        if not (pairs and 0 < ideal_dcg < math.inf and all(0 <= p <= 1.000001 for _, p in pairs)):
            raise DataError(
                f"{get_display_name(path)}, line {line_number}: "
                f"{quote_excerpt(b' '.join(fields))} is not a target. "
                "Give the ideal DCG, then `symbol probability` pairs."
            )
        yield ideal_dcg, dict(reversed(pairs))
