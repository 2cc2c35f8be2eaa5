"""The `gensim` trainer of word2vec.

The tests load this file by path on Python 3.13, the latest version for which PyPI has gensim. It must therefore
import only numpy and gensim, and use no later syntax.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
from gensim.models import Word2Vec
from gensim.models.callbacks import CallbackAny2Vec
from gensim.models.word2vec import MAX_WORDS_IN_BATCH


def train_vectors(
    tokens: np.ndarray,
    offsets: np.ndarray,
    counts: np.ndarray,
    *,
    factors: int,
    context: int,
    negatives: int,
    epochs: int,
    learning_rates: tuple[float, float],
    subsampling_threshold: float,
    seed: int,
    advance: Callable[[float], None],
) -> np.ndarray:
    """Train with the contract of `cbow.train_vectors`. `advance` is called after each epoch."""
    model = Word2Vec(
        vector_size=factors,
        window=context,
        negative=negatives,
        min_count=1,
        alpha=learning_rates[0],
        min_alpha=learning_rates[1],
        sample=subsampling_threshold,
        seed=seed % 2**32,
        workers=1,  # more workers are not deterministic
    )
    vocabulary = {str(token): int(counts[token]) for token in np.flatnonzero(counts)}
    model.build_vocab_from_freq(vocabulary)
    corpus = _Corpus(tokens, offsets)
    model.train(corpus, total_words=len(tokens), epochs=epochs, callbacks=[_ProgressCallback(advance)])
    return model.wv[list(vocabulary)]


class _Corpus:
    """Iterates over sentences of strings, since gensim interprets an integer token as a row index."""

    def __init__(self, tokens: np.ndarray, offsets: np.ndarray) -> None:
        self.tokens = tokens
        self.offsets = offsets

    def __iter__(self) -> Iterator[list[str]]:
        words = np.arange(self.tokens.max(initial=0) + 1).astype(str).astype(object)
        for start, stop in pairwise(self.offsets.tolist()):
            # gensim ignores the tokens of a sentence past MAX_WORDS_IN_BATCH.
            for first in range(start, stop, MAX_WORDS_IN_BATCH):
                yield words[self.tokens[first : min(first + MAX_WORDS_IN_BATCH, stop)]].tolist()


class _ProgressCallback(CallbackAny2Vec):
    def __init__(self, advance: Callable[[float], None]) -> None:
        self.advance = advance

    def on_epoch_end(self, model: Word2Vec) -> None:
        self.advance(1)
