"""User-defined models of each scorer type, written against the public interface of format 1.

`Projection` and `Counts` have the class names of built-in scorers of that release, on purpose.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

import hiersql


class CustomWeights(hiersql.Model):
    name = "custom_weights"

    def fit(self, data, seed):
        weights = (data.ratings.T @ data.ratings).tocsr()
        weights.setdiag(0)
        return hiersql.WeightMatrix(weights.multiply(weights >= np.quantile(weights.data, 0.9)).tocsr())


@dataclass(frozen=True)
class Projection(hiersql.Factors):
    exponent: float

    def fold_in(self, data):
        return (data.ratings.power(self.exponent) @ self.title_vectors).astype(np.float32)


class CustomFactors(hiersql.Model):
    name = "custom_factors"

    def fit(self, data, seed):
        title_vectors = np.random.default_rng(seed).normal(size=(len(data.title_keys), 4)).astype(np.float32)
        return Projection(title_vectors, exponent=3.0).with_users(data)


@dataclass(frozen=True)
class Counts(hiersql.Fitted):
    """Its per-user fields follow the naming convention that `erase` used in format 1."""

    ratings: csr_array
    user_keys: np.ndarray
    user_weights: np.ndarray
    users: np.ndarray

    def scores(self, data):
        def compute(start, stop):
            overlaps = (data.ratings[start:stop] @ self.ratings.T).toarray()
            return (overlaps * self.user_weights) @ self.ratings / (self.users + 1)

        return hiersql.Dense(compute)


class CustomDense(hiersql.Model):
    name = "custom_dense"

    def fit(self, data, seed):
        user_weights = 1 / data.ratings.sum(axis=1, dtype=np.float64)
        return Counts(data.ratings, data.user_keys, user_weights, data.ratings.sign().sum(axis=0))


CUSTOM_MODELS = (CustomWeights, CustomFactors, CustomDense)
