"""Turn users' options for filtering into a Filter."""

from functools import lru_cache

from spicefast.data.vocabulary import Vocabulary
from spicefast.formats import symbol_list
from spicefast.formats.symbol_list import AllowedSymbols
from spicefast.options import validate_option
from spicefast.predictors.filters import RankingFilter


class FilterCache:
    """An LRU cache of filters for a server's requests: building one takes a pass over the vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._build_cached_filter = lru_cache(8)(
            lambda _identity, *options: RankingFilter.from_options(vocabulary, *options)
        )

    def get(self, no_end: bool, no_repeats: bool, only: AllowedSymbols) -> RankingFilter | None:
        if no_end is no_repeats is False and only is None:
            return None
        labels = symbol_list.read_allowed_labels(only, self._vocabulary)
        # A frozenset that the caller passed is also keyed by identity. If it matched an equal but distinct
        # set in the cache, every request would compare the two item by item.
        identity = id(labels) if labels is only else None
        return self._build_cached_filter(
            identity, validate_option("no_end", no_end), validate_option("no_repeats", no_repeats), labels
        )
