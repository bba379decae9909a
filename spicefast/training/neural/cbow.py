"""Symbol vectors from gensim's CBOW."""

import numpy as np
from gensim.models import Word2Vec

from spicefast.data.corpus import Corpus
from spicefast.data.vocabulary import Vocabulary
from spicefast.parallel.threads import limit_blas_threads
from spicefast.training.budget import Budget
from spicefast_kernels import Array

# The vectors converge well before this many tokens, so a larger corpus is sampled.
_MAX_TOKENS = 2_000_000
_TOKENS_PER_SECOND = 500_000
_MAX_EPOCHS = 10
# gensim silently ignores the rest of a longer sentence.
_MAX_SENTENCE_LENGTH = 10_000


@limit_blas_threads()
def train_cbow_embedding(
    corpus: Corpus, vocabulary: Vocabulary, dim: int, seed: int, budget: Budget
) -> Array:
    """Return a vector for each input id. Those of padding and of symbols not in the sample are random."""
    max_tokens = int(
        min(max(budget.remaining_seconds * _TOKENS_PER_SECOND, _MAX_SENTENCE_LENGTH), _MAX_TOKENS)
    )
    sample = corpus.select(corpus.sample_mask(max_tokens, seed))
    # Tokens are strings, because gensim interprets an integer token as an index.
    token_names = np.array([str(i) for i in range(vocabulary.output_size)], object)
    sentences = []
    for sequence in sample:
        tokens = [*token_names[sequence[:max_tokens]], token_names[vocabulary.eos_id]]
        sentences += [
            tokens[i : i + _MAX_SENTENCE_LENGTH] for i in range(0, len(tokens), _MAX_SENTENCE_LENGTH)
        ]
    epochs = min(max(max_tokens // sample.positions, 1), _MAX_EPOCHS)
    # Results are reproducible only with `workers=1`. Subsampling would discard most tokens of a small
    # alphabet, hence `sample=0`.
    model = Word2Vec(
        sentences, vector_size=dim, window=2, sg=0, sample=0, min_count=1, workers=1, epochs=epochs, seed=seed
    )
    table = np.random.default_rng(seed).standard_normal((vocabulary.input_size, dim))
    trained_ids = [i for i in range(len(vocabulary)) if token_names[i] in model.wv.key_to_index]
    if len(trained_ids) > 1:
        table[trained_ids] = _whiten_vectors(model.wv[token_names[trained_ids].tolist()].astype(np.float64))
    return table.astype(np.float32)


def _whiten_vectors(vectors: Array) -> Array:
    """Decorrelate the vectors. The first layer could undo this linear map, but learns much faster with it."""
    left, singular_values, right = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
    whitened = (left * (singular_values / (singular_values + 0.01 * singular_values[0]))) @ right
    return np.asarray(whitened / np.sqrt(np.mean(whitened**2)))
