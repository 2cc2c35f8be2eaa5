"""The base classes of all models, built-in and custom.

A model consists of two classes:

- A `Model` subclass declares the hyperparameters and implements `fit`.
- A `Fitted` subclass, the scorer, holds what `fit` learned and implements `scores`. `WeightMatrix` and `Factors`
  are scorers that SQL can evaluate too.

A model only scores titles. Exclusions, business rules, top-N selection and the popularity fallback are applied
afterwards, in the same way for every model. `hiersql.register` makes a custom model available by name.

In formulas, R is `data.ratings`, of shape (user_count, title_count).
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, field_serializer, field_validator
from scipy.sparse import csr_array

from hiersql.data.dataset import Data, LeaveOneOutBatch
from hiersql.kernels.sparse import iter_batch_ranges
from hiersql.kernels.top_n import TopNResult
from hiersql.models import BUILT_IN_MODELS
from hiersql.models.sql_export import STORED_LISTS, SqlExport
from hiersql.ranking.constraints import RankingConstraints
from hiersql.ranking.parameters import RankingParameters
from hiersql.ranking.ranker import Ranker
from hiersql.ranking.scores import Scores
from hiersql.utils.logging import show_progress
from hiersql.utils.parameters import Parameters

if TYPE_CHECKING:
    import polars as pl

# Rows for tables of the schema `_hiersql`, by table name.
type Diagnostics = dict[str, pl.DataFrame]
# The values that `tune` tries for each parameter, in ascending order.
type SearchSpace = dict[str, tuple[Any, ...]]

# A scoring batch is limited by an estimate of the array elements that its rows need.
_MAX_BATCH_ELEMENTS = 16_000_000
_FIXED_ELEMENTS_PER_ROW = 400
_MAX_MODEL_ELEMENTS_PER_ROW = 10_000

# The `metadata` of a scorer's dataclass fields that `erase` clears: the user keys, and each field with a row per key.
USER_KEYS = {"per_user": "keys"}
USER_ROWS = {"per_user": "rows"}


class RatingParameters(Parameters):
    """The parameters that aggregate interactions into R. None selects the target's stored default."""

    aggregation: Literal["constant", "sum", "mean", "log", "spend"] | None = Field(
        None, description="The function that aggregates the portions of a segment's items into its rating."
    )
    c: float | None = Field(None, gt=0, description="The multiplier of a segment's summed portions.")
    max_val: float | None = Field(
        None, gt=0, allow_inf_nan=True, description="The upper bound of a `sum` rating."
    )
    min_portion: float | None = Field(
        None, ge=0, le=1, description="The minimum portion (completion ratio) that counts towards a rating."
    )


class Model(RatingParameters, RankingParameters):
    """An immutable configuration: rating parameters, hyperparameters and ranking parameters.

    A subclass sets `name`, declares each hyperparameter as a pydantic field, and implements `fit`. The other class
    attributes and methods have working defaults.
    """

    # The name by which commands, project files and stored recommenders refer to the model.
    name: ClassVar[str]
    # Whether the model has a parameter `k`, and `Scores.truncate_neighbors` derives the scores of any smaller `k`
    # from one fit. A grid over `k` then costs one fit.
    supports_k_truncation: ClassVar[bool] = False
    # Whether `fit` depends on the ranking parameters. If not, configurations that differ only in those share a fit.
    fit_uses_ranking_params: ClassVar[bool] = False
    # Whether scores depend on the values in R, and not only on its sparsity pattern. If so, `tune` searches the
    # rating parameters.
    uses_rating_values: ClassVar[bool] = True
    # Whether the model can recommend only titles in the user's history.
    requires_seen_titles: ClassVar[bool] = False
    # Whether the model learns from baskets and completes a cart, so that advice about histories does not apply.
    completes_carts: ClassVar[bool] = False
    # Models of one family make similar errors, so `tune` adds only one of them to an ensemble. With None, the model
    # is the only one in its family.
    family: ClassVar[str | None] = None
    # For ensembles. If not empty, `tune` does not search the model: it sets the best models as its members, and
    # tries these increasingly expensive parameters in order.
    size_schedule: ClassVar[tuple[dict[str, int], ...]] = ()

    live_model: Model | None = Field(
        None,
        exclude_if=lambda value: value is None,
        description="The model for visitors and for what SQL cannot compute, as `rp3beta(k=200 beta=0.25)`. "
        "By default the model itself, its best live member, or item_knn.",
    )

    # Both modules that are imported below import this one.
    @field_validator("live_model", mode="before")
    @classmethod
    def _parse_live_model(cls, value: Any) -> Model | None:
        from hiersql.models.live import parse_live_model

        return None if value is None else parse_live_model(value)

    @field_serializer("live_model", when_used="unless-none")
    def _serialize_live_model(self, value: Model) -> dict[str, Any]:
        from hiersql.models.ensembles.members import serialize_member

        return serialize_member(value)

    @abstractmethod
    def fit(self, data: Data, seed: int) -> Fitted:
        """Fit the model to `data` and return its scorer.

        `data` has a row for each training user, and a column for each title of the target. A column may be empty.
        Do not modify its arrays, which other fits share. The result must depend only on the parameters, `data` and
        `seed`, and not on the thread count.
        """

    def train(self, data: Data, seed: int) -> TrainedModel:
        """Call `fit` on the users of `data` who have a rating, and add what ranking needs to the scorer."""
        return TrainedModel(self, self.fit(data.drop_empty_rows(), seed), data.popularity)

    def with_default_members(self, others: Sequence[Model]) -> Self:
        """Return the configuration to use in a grid with `others`. An ensemble may make them its members."""
        return self

    def with_protocol(self, protocol: str) -> Self:
        """Return the configuration to evaluate under `protocol`. A model may match its validation split to it."""
        return self

    def is_reproducible(self) -> bool:
        """Return whether the data and the parameters determine the result, so that a stored run can be reused.

        False for a custom model, whose code may change, and with rules, whose queries may read any table.
        """
        return self._is_built_in() and not self.rules

    def get_search_space(self, data: Data) -> SearchSpace:
        """Return the values that `tune` tries for each parameter, apart from the rating parameters.

        To add a parameter, return `super().get_search_space(data) | {"name": (…)}`.
        """
        return {"beta": (-0.25, -0.1, 0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1)}

    def compute_diagnostics(
        self, scorer: Fitted, data: Data, ground_truth: csr_array | None = None, top_n: int = 0
    ) -> Diagnostics:
        """Return the diagnostics to store about `scorer`, for the users of `data`.

        An evaluation also passes `ground_truth`, the relevant titles of each row of `data`, and its `top_n`.
        """
        return {}

    def get_optional_inputs(self) -> set[str]:
        """Return the optional data that the model may read: "users" (`user_columns`) and "hierarchy" (`groups`)."""
        return set() if self._is_built_in() else {"users", "hierarchy"}

    def get_elements_per_row(self) -> int:
        """Return the array elements that `scores` allocates per row, if a parameter can make that number large.

        Larger values give smaller scoring batches. Results do not depend on it.
        """
        return 0

    def get_params(self, group: type[Parameters]) -> dict[str, Any]:
        """Return the values of the parameters that `group`, such as `RatingParameters`, declares."""
        return {name: getattr(self, name) for name in group.model_fields}

    def _is_built_in(self) -> bool:
        return all(model is None or model.name in BUILT_IN_MODELS for model in (self, self.live_model))


class Fitted(ABC):
    """A scorer: the result of `Model.fit`.

    A subclass is a frozen dataclass that implements `scores`. It is stored field by field, never as a pickle, so a
    field must hold a numpy array, a CSR matrix, a string, a number, None, a `Model`, a `Fitted`, a `TrainedModel`,
    or a list or dict of those.

    Mark per-user data, so that `erase` can clear it: the field of user keys with `metadata={"per_user": "keys"}`,
    and each array, CSR matrix or list that has a row per key with `metadata={"per_user": "rows"}`.
    """

    # Whether the model itself scores unknown users, so that their recommendations are not marked as fallback.
    scores_unknown_users: bool = False
    # Whether every score combines several models, so that `tune` prefers it to a single model that is about as good.
    combines_models: ClassVar[bool] = False

    @abstractmethod
    def scores(self, data: Data) -> Scores:
        """Return scores of shape (len(data), title_count), for example as `Dense`. Higher scores rank first.

        `data` has the titles of the training data, in the same order. Its users need not be training users, and a
        history may be empty. Users are scored in batches, so a row's scores must not depend on the other rows.
        For the same reason `data.now` stays that of the training data, and `data.events` end no later than it.
        """

    def score_leave_one_out(self, batch: LeaveOneOutBatch) -> Scores:
        """Return a row of scores for each history of `batch`: a user's history without one title.

        The default materialises every history. An override must give the same scores, and exists only for speed.
        """
        return self.scores(batch.materialized)

    @property
    def materializes_histories(self) -> bool:
        """Whether `score_leave_one_out` copies each history, so that long histories need smaller batches."""
        return True

    def compute_title_similarities(self, title_indices: np.ndarray, top_n: int) -> Scores | None:
        """Return the similarities of `similar_to` between the titles at `title_indices`, or None if there are none.

        Entries beyond the `top_n` largest of a row may be omitted.
        """
        return None

    def get_live_member(self) -> TrainedModel | None:
        """Return an ensemble's best member that SQL computes exactly from any history, or None if there is none."""
        return None


@dataclass(frozen=True)
class TrainedModel:
    """A configuration, its scorer, and the column sums of the training ratings, which `beta` refers to."""

    model: Model
    scorer: Fitted
    popularity: np.ndarray

    def create_ranker(self, constraints: RankingConstraints) -> Ranker:
        return Ranker(self.popularity, [self.model.beta], self.model.recommend_seen, constraints)

    def iter_scores(self, data: Data, top_n: int) -> Iterator[tuple[Data, Scores]]:
        """Yield batches of `data` with their scores. There is at least one batch."""
        with show_progress(f"Ranking with {self.model.name}", len(data)) as advance:
            for start, stop in get_history_batches(data.history_lengths, self.model, top_n) or [(0, 0)]:
                batch = data.slice_rows(start, stop)
                yield batch, self.scorer.scores(batch)
                advance(stop - start)

    def rank_titles(
        self, data: Data, top_n: int, constraints: RankingConstraints | None = None
    ) -> TopNResult:
        """Return the best available titles, in arrays of shape (len(data), top_n), without the fallback."""
        ranker = self.create_ranker((constraints or RankingConstraints()).restrict_to(data.is_available))
        results = [ranker.rank(scores, batch, top_n) for batch, scores in self.iter_scores(data, top_n)]
        # Each array has the shape (beta_count, row_count, top_n), and the ranker has one beta.
        return TopNResult(*(np.concatenate(arrays, axis=1)[0] for arrays in zip(*results, strict=True)))


def get_sql_export(scorer: Fitted) -> SqlExport:
    """Return the `sql_export` of the class that defines `scorer.scores`.

    An export reproduces one implementation of `scores`, so a subclass that overrides `scores` does not inherit it.
    """
    scoring_class = next(base for base in type(scorer).__mro__ if "scores" in vars(base))
    return vars(scoring_class).get("sql_export", STORED_LISTS).specialize(scorer)


def get_history_batches(
    history_lengths: np.ndarray, model: Model, result_elements_per_row: int
) -> list[tuple[int, int]]:
    """Return the (start, stop) ranges of rows to score together, so that memory use is bounded."""
    model_elements = min(model.get_elements_per_row(), _MAX_MODEL_ELEMENTS_PER_ROW)
    elements_per_row = _FIXED_ELEMENTS_PER_ROW + model_elements + result_elements_per_row
    return list(iter_batch_ranges(history_lengths + elements_per_row, _MAX_BATCH_ELEMENTS))
