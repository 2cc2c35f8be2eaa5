"""An MLP that predicts the vector of a user's next title."""

import math
import warnings
from dataclasses import dataclass

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from hiersql.data.dataset import Data, LeaveOneOutBatch
from hiersql.kernels.sparse import expand_indptr, find_entry_offsets
from hiersql.models.base import Model
from hiersql.models.factorization.factors import MAX_FACTORS, Factors, normalize_rows
from hiersql.models.factorization.svd import SVD, SVDScorer
from hiersql.models.mlp import compute_mlp_outputs
from hiersql.models.sequential.sequences import Baskets, build_baskets, mark_run_starts, sum_recent_vectors
from hiersql.models.sequential.trainers import TrainerParameters
from hiersql.models.sequential.word2vec import Word2Vec
from hiersql.utils import parallel
from hiersql.utils.errors import HiersqlError
from hiersql.utils.logging import show_progress
from hiersql.utils.memory import check_available_memory

_TRAINING_BATCH_SIZE = 256
_PREDICTION_BATCH_SIZE = 8192
_MIN_GRADIENT_UPDATES = 600


class NextItem(TrainerParameters, Model):
    """score(u, i) = MLP(u's vector, the previous title's vector, its word2vec vector) · the vector of i.

    The vectors are those of `svd`. The MLP has one hidden ReLU layer, and regresses the vector of the next title
    on the history before it by least squares (Khristenko, 2020). A basket is represented by the mean of its titles.
    """

    name = "next_item"

    factors: int = Field(64, ge=1, le=MAX_FACTORS, description="The length of each vector.")
    word2vec: bool = Field(True, description="Whether the previous title's word2vec vector is an input.")
    hidden: int = Field(96, ge=1, le=4096, description="The width of the hidden layer.")
    epochs: int = Field(10, ge=1, le=1000, description="Passes over the examples; more for small datasets.")
    learning_rate: float = Field(0.002, gt=0, le=1, description="Adam's step size.")
    regularization: float = Field(1.0, ge=0, le=1e4, description="The L2 penalty on the MLP's weights.")
    max_examples: int = Field(
        200_000, ge=1, description="The maximum number of training examples, sampled at random."
    )

    def fit(self, data: Data, seed: int) -> NextItemScorer:
        baskets = build_baskets(data)
        # Every basket but a user's first is the target of one training example.
        basket_indices = np.flatnonzero(~mark_run_starts(baskets.users))
        if not len(basket_indices):
            raise HiersqlError(
                "next_item trains on transitions between titles, and no user has different titles at different "
                "times. Load timestamps of a finer resolution, or choose another model."
            )
        if len(basket_indices) > self.max_examples:
            rng = np.random.default_rng(seed)
            basket_indices = np.sort(rng.choice(basket_indices, self.max_examples, replace=False))
        check_available_memory(
            64 * len(basket_indices) * self.factors,
            f"{len(basket_indices):,} examples",
            "Set fewer factors or max_examples.",
        )
        title_vectors = SVD(factors=self.factors).compute_title_vectors(data, seed)
        word2vec = Word2Vec(factors=self.factors, trainer=self.trainer)
        word_vectors = (
            word2vec.compute_title_vectors(baskets, seed) if self.word2vec else title_vectors[:, :0]
        )
        previous_baskets = baskets.titles[basket_indices - 1]
        target_baskets = baskets.titles[basket_indices]
        inputs = _build_inputs(
            compute_prefix_vectors(data, baskets, basket_indices, title_vectors),
            previous_baskets @ title_vectors,
            previous_baskets @ word_vectors,
        )
        basket_sizes = np.diff(target_baskets.indptr).astype(np.float32)
        targets = target_baskets @ title_vectors / basket_sizes[:, None]
        weights, biases = self._fit_mlp(inputs, targets, basket_sizes, seed)
        return NextItemScorer(title_vectors, word_vectors, weights, biases).with_users(data)

    def _fit_mlp(
        self, inputs: np.ndarray, targets: np.ndarray, basket_sizes: np.ndarray, seed: int
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the weights and the biases of both layers. An example's sample weight is its basket size."""
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.neural_network import MLPRegressor

        target_mean = np.average(targets, axis=0, weights=basket_sizes)
        target_variance = np.average(np.square(targets - target_mean).mean(axis=1), weights=basket_sizes)
        target_std = float(target_variance) ** 0.5 or 1.0
        batch_size = min(_TRAINING_BATCH_SIZE, len(inputs))
        regressor = MLPRegressor(
            hidden_layer_sizes=(self.hidden,),
            alpha=self.regularization,
            batch_size=batch_size,
            learning_rate_init=self.learning_rate,
            random_state=np.random.RandomState(seed % 2**32),
            max_iter=max(self.epochs, math.ceil(_MIN_GRADIENT_UPDATES * batch_size / len(inputs))),
            n_iter_no_change=10**6,
        )
        with (
            parallel.limit_blas_to_one_thread(),
            show_progress("Fitting next_item", None),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore", ConvergenceWarning)
            regressor.fit(inputs, (targets - target_mean) / target_std, basket_sizes / basket_sizes.mean())
        hidden_weights, output_weights = regressor.coefs_
        hidden_biases, output_biases = regressor.intercepts_
        # The output layer undoes the standardisation of the targets.
        weights = [hidden_weights, output_weights * target_std]
        biases = [hidden_biases, output_biases * target_std + target_mean]
        return weights, biases


@dataclass(frozen=True)
class NextItemScorer(Factors):
    word_vectors: np.ndarray
    weights: list[np.ndarray]
    biases: list[np.ndarray]

    def fold_in(self, data: Data) -> np.ndarray:
        return self._predict_next_vectors(SVDScorer(self.title_vectors).fold_in(data), data)

    def fold_in_leave_one_out(self, batch: LeaveOneOutBatch) -> np.ndarray:
        return self._predict_next_vectors(SVDScorer(self.title_vectors).fold_in_leave_one_out(batch), batch)

    def _predict_next_vectors(
        self, user_vectors: np.ndarray, histories: Data | LeaveOneOutBatch
    ) -> np.ndarray:
        previous_vectors = sum_recent_vectors(
            histories, np.hstack([self.title_vectors, self.word_vectors]), 1
        )
        factor_count = user_vectors.shape[1]
        layers = list(zip(self.weights, self.biases, strict=True))
        predictions = np.empty_like(user_vectors)
        with parallel.limit_blas_to_one_thread():
            for start in range(0, len(user_vectors), _PREDICTION_BATCH_SIZE):
                rows = slice(start, start + _PREDICTION_BATCH_SIZE)
                inputs = _build_inputs(
                    user_vectors[rows],
                    previous_vectors[rows, :factor_count],
                    previous_vectors[rows, factor_count:],
                )
                predictions[rows] = compute_mlp_outputs(inputs, layers)
        # An empty history gives the zero vector.
        return predictions * previous_vectors.any(axis=1, keepdims=True)


def _build_inputs(*blocks: np.ndarray) -> np.ndarray:
    """Concatenate the columns of `blocks`, with each block's rows scaled to a mean square of 1."""
    return np.hstack([normalize_rows(block) * block.shape[1] ** 0.5 for block in blocks])


def compute_prefix_vectors(
    data: Data, baskets: Baskets, basket_indices: np.ndarray, title_vectors: np.ndarray
) -> np.ndarray:
    """Return R[u] · `title_vectors` for each of the sorted `basket_indices`, over u's titles before that basket."""
    entry_baskets = expand_indptr(baskets.titles.indptr)
    rating_offsets = find_entry_offsets(data.ratings, baskets.users[entry_baskets], baskets.titles.indices)
    first_baskets = np.full(data.ratings.nnz, len(baskets.users))
    np.minimum.at(first_baskets, rating_offsets, entry_baskets)
    example_users = baskets.users[basket_indices]
    # A rating enters the prefix at the first example after its first basket, if that example is of the same user.
    next_examples = np.searchsorted(basket_indices, first_baskets, "right")
    is_in_prefix = np.append(example_users, -1)[next_examples] == expand_indptr(data.ratings.indptr)
    added_ratings = csr_array(
        (data.ratings.data[is_in_prefix], (next_examples[is_in_prefix], data.ratings.indices[is_in_prefix])),
        shape=(len(basket_indices), len(title_vectors)),
    )
    cumulative_sums = np.zeros((len(basket_indices) + 1, title_vectors.shape[1]))
    np.cumsum(added_ratings @ title_vectors, axis=0, dtype=np.float64, out=cumulative_sums[1:])
    return cumulative_sums[1:] - cumulative_sums[np.searchsorted(example_users, example_users)]
