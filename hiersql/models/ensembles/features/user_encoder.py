"""The selector's user features: latent factors, activity, and the columns of the users table."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from hiersql.data.dataset import Data
from hiersql.models.base import Fitted
from hiersql.models.ensembles.features.base import divide_or_zero, sum_rows
from hiersql.models.ensembles.features.user_history import compute_activity_features
from hiersql.models.factorization.svd import compute_singular_vectors
from hiersql.ranking.scores import DotProductScores
from hiersql.utils.parallel import limit_blas_to_one_thread

_MAX_CATEGORIES = 30
# A rarer category carries no signal, and storing it could identify its users.
_MIN_USERS_PER_CATEGORY = 5


@dataclass(frozen=True)
class UserFeatureEncoder(Fitted):
    """It is not refitted on all data, so that the factors keep the basis on which the classifier was trained."""

    title_factors: np.ndarray  # (title_count, factor_count)
    log_popularity: np.ndarray
    period_microseconds: int | None
    numeric_columns: list[str]
    categories_by_column: dict[str, list[str]]

    @staticmethod
    def fit(data: Data, factor_count: int, period_microseconds: int | None, seed: int) -> UserFeatureEncoder:
        max_rank = min(len(data), int(np.count_nonzero(data.popularity)))
        with limit_blas_to_one_thread():
            title_factors = compute_singular_vectors(
                data.ratings, max(1, min(factor_count, max_rank - 1)), seed
            )
        numeric_columns, categories_by_column = [], {}
        for column in _get_string_columns(data).iter_columns():
            # A column is numeric if it has a value and all its values parse.
            if _parse_numbers(column).null_count() == column.null_count() < len(column):
                numeric_columns.append(column.name)
            elif categories := _find_frequent_categories(column):
                categories_by_column[column.name] = categories
        return UserFeatureEncoder(
            title_factors,
            np.log1p(data.popularity),
            period_microseconds,
            numeric_columns,
            categories_by_column,
        )

    def scores(self, data: Data) -> DotProductScores:
        return DotProductScores(data.ratings @ self.title_factors, self.title_factors)

    def compute_features(self, data: Data) -> tuple[np.ndarray, list[str]]:
        """Return the features, of shape (user_count, feature_count), and their names in `selector_importances`."""
        user_vectors = data.ratings @ self.title_factors
        unit_vectors = divide_or_zero(user_vectors, np.linalg.norm(user_vectors, axis=1, keepdims=True))
        features = [(f"factor_{number}", values) for number, values in enumerate(unit_vectors.T, 1)]
        features += compute_activity_features(data, self.period_microseconds).items()
        mean_log_popularity = divide_or_zero(data.ratings @ self.log_popularity, sum_rows(data.ratings))
        features.append(("user_mainstream", mean_log_popularity))
        string_columns = _get_string_columns(data)
        null_column = pl.Series([None] * len(data), dtype=pl.String)
        for name in self.numeric_columns:
            column = string_columns.get_column(name, default=null_column)
            features.append((f"users.{name}", _parse_numbers(column).to_numpy()))
        for name, categories in self.categories_by_column.items():
            column = string_columns.get_column(name, default=null_column)
            features += [
                (f"users.{name}={value}", column.eq_missing(value).to_numpy()) for value in categories
            ]
        names, columns = zip(*features, strict=True)
        return np.stack(columns, axis=1, dtype=np.float32), list(names)


def _get_string_columns(data: Data) -> pl.DataFrame:
    columns = data.user_columns.iter_columns()
    return pl.DataFrame([column.cast(pl.String) for column in columns if _can_cast_to_string(column.dtype)])


def _can_cast_to_string(dtype: pl.DataType) -> bool:
    return not dtype.is_nested() and dtype not in (pl.Binary, pl.Duration)


def _parse_numbers(column: pl.Series) -> pl.Series:
    return column.cast(pl.Float32, strict=False)


def _find_frequent_categories(column: pl.Series) -> list[str]:
    counts = column.drop_nulls().rename("value").value_counts()
    frequent = counts.filter(pl.col("count") >= _MIN_USERS_PER_CATEGORY)
    return frequent.sort("count", "value", descending=[True, False])["value"].head(_MAX_CATEGORIES).to_list()
