"""word2vec embeddings of titles, with each user's history as a sentence."""

from dataclasses import dataclass

import numpy as np
from pydantic import Field

from hiersql.data.dataset import Data, LeaveOneOutBatch
from hiersql.kernels.sparse import expand_indptr
from hiersql.models.base import Model, SearchSpace
from hiersql.models.factorization.factors import (
    MAX_FACTORS,
    SEARCHED_FACTORS,
    Factors,
    check_factor_memory,
    normalize_rows,
)
from hiersql.models.sequential.sequences import Baskets, build_baskets, mark_run_starts, sum_recent_vectors
from hiersql.models.sequential.trainers import TrainerParameters, import_trainer
from hiersql.utils import parallel
from hiersql.utils.logging import show_progress

# The initial and the final rate. 0.05 is the original's rate for CBOW; gensim's default is that for skip-gram.
_LEARNING_RATES = (0.05, 0.0001)
_SUBSAMPLING_THRESHOLD = 0.001


class Word2Vec(TrainerParameters, Model):
    """score(u, i) = the cosine between the vector of i and the sum of the unit vectors of u's recent titles.

    The vectors are trained by CBOW (Mikolov, Chen, Corrado and Dean, 2013) on each user's titles in time order.
    Consecutive repeats of a title count once, and each basket is shuffled. A cosine ignores a title's frequency, so
    the default `beta` of -1 multiplies it by the title's popularity.
    """

    name = "word2vec"
    uses_rating_values = False

    factors: int = Field(64, ge=1, le=MAX_FACTORS, description="The embedding dimension.")
    context: int = Field(10, ge=1, le=1000, description="The context window size, in titles on either side.")
    epochs: int = Field(5, ge=1, le=1000, description="The number of passes over the histories.")
    negatives: int = Field(5, ge=1, le=100, description="The number of negative samples per token.")
    min_count: int | None = Field(
        None,
        ge=1,
        description="The minimum count of a title that gets a vector. By default half the mean count, at most 10.",
    )
    recent: int = Field(
        100, ge=1, le=10**6, description="The number of most recent titles that form the user vector."
    )
    beta: float = Field(
        -1.0, ge=-4, le=4, description="The popularity penalty: scores are divided by popularity ^ beta."
    )

    def get_search_space(self, data: Data) -> SearchSpace:
        return super().get_search_space(data) | {"factors": SEARCHED_FACTORS, "recent": (1, 3, 10, 30, 100)}

    def fit(self, data: Data, seed: int) -> Word2VecScorer:
        check_factor_memory(data, self.factors, copies=4)
        title_vectors = self.compute_title_vectors(build_baskets(data), seed)
        return Word2VecScorer(title_vectors, self.recent).with_users(data)

    def compute_title_vectors(self, baskets: Baskets, seed: int) -> np.ndarray:
        """Return a unit vector for each title, or 0 if its count is below `min_count`."""
        train_vectors = import_trainer(self.trainer)
        tokens, offsets = build_sentences(baskets, seed)
        counts = np.bincount(tokens, minlength=baskets.titles.shape[1])
        vectors = np.zeros((len(counts), self.factors), np.float32)
        default_min_count = np.clip(counts.sum() // max(2 * int(np.count_nonzero(counts)), 1), 1, 10)
        counts[counts < (self.min_count or default_min_count)] = 0
        if not counts.any():
            return vectors
        with parallel.limit_blas_to_one_thread(), show_progress("Fitting word2vec", self.epochs) as advance:
            embeddings = train_vectors(
                tokens,
                offsets,
                counts,
                factors=self.factors,
                context=self.context,
                negatives=self.negatives,
                epochs=self.epochs,
                learning_rates=_LEARNING_RATES,
                subsampling_threshold=_SUBSAMPLING_THRESHOLD,
                seed=seed,
                advance=advance,
            )
        embeddings = normalize_rows(embeddings)
        # Centre the vectors: their common component would make all cosines high.
        vectors[counts > 0] = embeddings - embeddings.mean(axis=0)
        return normalize_rows(vectors)


@dataclass(frozen=True)
class Word2VecScorer(Factors):
    recent: int

    def fold_in(self, data: Data | LeaveOneOutBatch) -> np.ndarray:
        return normalize_rows(sum_recent_vectors(data, self.title_vectors, self.recent))

    def fold_in_leave_one_out(self, batch: LeaveOneOutBatch) -> np.ndarray:
        return self.fold_in(batch)


def build_sentences(baskets: Baskets, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated title indices of all users, and the offsets of each user's sentence, as in CSR."""
    rows = expand_indptr(baskets.titles.indptr)
    # A random fraction added to the basket index shuffles the titles within each basket.
    order = np.argsort(rows + np.random.default_rng(seed).random(len(rows)))
    titles = baskets.titles.indices[order]
    is_first = mark_run_starts(baskets.users[rows])
    mask = is_first | mark_run_starts(titles)
    return titles[mask], np.append(np.flatnonzero(is_first[mask]), np.count_nonzero(mask))
