"""Short forms of the queries that many tests make."""

from spicefast.data.prefixes import build_targets, zero_prefix_lengths


def rank_prefixes(predictor, batch, k, first=None):
    """Return the ids and probabilities of the top `k`. By default, only whole sequences are ranked."""
    result = predictor.query_prefixes(batch, batch.lengths if first is None else first, k)
    return result.ids, result.probs


def rank_and_score(predictor, batch, k):
    """Query every prefix, with the symbol that follows it as the target."""
    targets = build_targets(batch, predictor.vocabulary.eos_id)
    return predictor.query_prefixes(batch, zero_prefix_lengths(batch), k, targets=targets)
