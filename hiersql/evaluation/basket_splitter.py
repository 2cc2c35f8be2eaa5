"""The protocol `basket`: completing a part of a basket, as `recommend_for` would for a cart."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
import polars as pl

from hiersql.data.dataset import Data
from hiersql.datasets import load_dataset
from hiersql.datasets.loader import get_target_state
from hiersql.datasets.source import DataSource
from hiersql.db import Session, Sql
from hiersql.evaluation.folds import Evaluator, Fold, HoldoutFold, MetricResults
from hiersql.evaluation.splitters import TimeSplitter
from hiersql.models.base import Model
from hiersql.recommender import RankingVariant, Recommender
from hiersql.utils.logging import logger


@dataclass(frozen=True, eq=False, kw_only=True)
class BasketFold(HoldoutFold):
    """`all_users` has the carts under the negated user keys, so that no rule for a user or an attribute applies."""

    def evaluate(
        self, evaluator: Evaluator, recommender: Recommender, variants: Sequence[RankingVariant]
    ) -> MetricResults:
        visitor_recommender = recommender.for_visitors()
        if recommender.live_model is not None:
            live_config = recommender.live_model.config
            logger.info(
                f"A cart gets the live model of {recommender.trained.model.name}, so {live_config.name} is scored."
            )
            variants = [
                RankingVariant(config_ids, None, ranker.with_betas([live_config.beta] * len(config_ids)))
                for config_ids, _, ranker in variants
            ]
        return super().evaluate(evaluator, visitor_recommender, variants)

    def score_lists(
        self, evaluator: Evaluator, config_ids: Sequence[int], lists: pl.DataFrame
    ) -> MetricResults:
        return super().score_lists(evaluator, config_ids, lists.with_columns(pl.col("user_key").abs()))


@dataclass(frozen=True, eq=False, kw_only=True)
class BasketSplitter(TimeSplitter):
    """Trains before the cutoff. Of one basket per user in the window, `share` of the items are held out."""

    protocol = "basket"

    seed: int
    share: float
    basket_items: list[pl.DataFrame] = field(default_factory=list)  # by window, from `prepare_folds`

    def describe(self, model: Model) -> dict[str, Any]:
        return super().describe(model) | {"seed": self.seed, "share": self.share}

    def check_fold(self, model: Model, train_rating_count: int, test_user_count: int) -> None:
        if not test_user_count:
            self._check_test_user_count(0, "a basket of several titles in the test window")
        super().check_fold(model, train_rating_count, test_user_count)

    def prepare_folds(self, source: DataSource, model: Model) -> Self:
        with source.read() as db:
            kinds = [row["event"] for row in db.fetch_rows("baskets/list_non_purchase_kinds")]
        params = {"seed": str(self.seed), "share": self.share, "non_purchase_kinds": kinds}
        basket_items = [
            self._read_by_user(
                source, "baskets/draw_carts", model, None, since=cutoff, before=until, **params
            )
            for cutoff, until in self.windows
        ]
        return replace(self, basket_items=basket_items)

    def create_fold(
        self, source: DataSource, model: Model, number: int, title_keys: np.ndarray | None = None
    ) -> Fold:
        train = self._load_training_data(source, model, number, title_keys)
        with source.read() as db:
            ground_truth = db.fetch_frame(
                "baskets/read_ground_truth",
                cart_items=self._select_items(number, train),
                target=self.target,
                mixed=get_target_state(db, self.target)["mixed"],
                min_portion=model.min_portion,
            )
        fold = self._build_fold(source, model, train, ground_truth, number, as_of=self.windows[number - 1][0])
        values = {fold_field.name: getattr(fold, fold_field.name) for fold_field in fields(fold)}
        values["all_users"] = replace(fold.test, user_keys=-fold.test.user_keys)
        return BasketFold(**values)

    def _load_histories(
        self, source: DataSource, model: Model, number: int, test: Data
    ) -> tuple[Data, np.ndarray]:
        now = self.training_ends[number - 1]
        # `recommend_for` takes each item as complete, and orders the items by one microsecond.
        carts = self._select_items(number, test).filter(~pl.col("is_held_out"))
        interactions = carts.select(
            "user_key",
            "item_key",
            portion=1.0,
            time=pl.lit(now) + pl.duration(microseconds="position"),
            event=pl.lit(None, pl.String),
        )
        histories = load_dataset(
            _CartSource(source, interactions),
            self.target,
            model,
            now=now,
            user_keys=test.user_keys,
            title_keys=test.title_keys,
        )
        return histories, np.zeros(len(test), bool)

    def _select_items(self, number: int, users: Data) -> pl.DataFrame:
        items = self.basket_items[number - 1]
        return items.filter(np.isin(items["user_key"].to_numpy(), users.user_keys))


class _CartSource(DataSource):
    """The warehouse of `source`, with other interactions."""

    def __init__(self, source: DataSource, interactions: pl.DataFrame) -> None:
        super().__init__(source.store)
        self._interactions = interactions

    def get_interactions_params(self) -> dict[str, Any]:
        frames = {"interactions": Sql("cart_interactions"), "cart_interactions": self._interactions}
        return super().get_interactions_params() | frames

    def _get_mean_history_length(self, db: Session) -> float:
        return 0
