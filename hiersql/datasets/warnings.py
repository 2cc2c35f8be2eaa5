"""Warnings about a model configuration that does not suit the data."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from logging import LogRecord

import numpy as np
import polars as pl

from hiersql.data import long_rows
from hiersql.data.dataset import Data
from hiersql.datasets.source import DataSource
from hiersql.db import Session
from hiersql.ingest.fingerprints import get_fingerprint
from hiersql.models.base import Model
from hiersql.utils.logging import logger

_MAX_REPEAT_SHARE = 0.5
_MAX_HELD_OUT_REPEAT_SHARE = 0.3
_MAX_SAMPLED_INTERACTIONS = 200_000
_MAX_SAMPLED_USERS = 50_000
_NO_INTERACTIONS = pl.DataFrame(
    schema={"user_key": pl.Int32, "item_key": pl.Int32, "portion": pl.Float64, "event": pl.String}
)


@dataclass(frozen=True, eq=False)
class HeldOutInteractions:
    """The interactions of `user_keys` in [since, until). None is no restriction."""

    user_keys: np.ndarray | None = None
    since: datetime | None = None
    until: datetime | None = None
    is_last_only: bool = False  # whether only each user's latest interactions are held out
    # Interactions outside the warehouse, which get the time `since`.
    test_interactions: pl.DataFrame = field(default_factory=_NO_INTERACTIONS.clone)


def warn_about_config(source: DataSource, target: str, model: Model, data: Data) -> None:
    """Warn if the resolved `model` clips most ratings at `max_val`, or if a history is capped."""
    ratings = data.ratings
    if long_count := long_rows.count_long_rows(ratings):
        logger.warning(
            f"Users with more than {long_rows.MAX_ROW_LENGTH:,} titles of {target}, such as crawlers: {long_count:,}. "
            "Similarities and leave-one-out use a sample of each such history."
        )
    is_segment = data.title_keys < 0
    if (
        model.aggregation == "sum"
        and model.max_val is not None
        and not model.completes_carts
        and is_segment.any()
    ):
        is_clipped = ratings.data >= np.float32(model.max_val)
        clipped_count = np.count_nonzero(is_segment.take(ratings.indices) & is_clipped)
        if 2 * clipped_count > ratings.nnz:
            logger.warning(
                f"{clipped_count / ratings.nnz:.0%} of the ratings of {target} reach "
                f"max_val={model.max_val:g}, so they do not distinguish light from heavy use. "
                "Set aggregation=log, a smaller c or a larger max_val."
            )


def warn_about_repeats(
    source: DataSource, target: str, model: Model, held_out: HeldOutInteractions | None = None
) -> float | None:
    """Warn if many of the `held_out` interactions, or else of all, repeat a title that `model` excludes by default.

    Return the share of repeats if there was a warning.
    """
    if model.recommend_seen or "recommend_seen" in model.model_fields_set:
        return None
    share = _compute_repeat_share(source, target, model, held_out or HeldOutInteractions())
    if share <= (_MAX_HELD_OUT_REPEAT_SHARE if held_out else _MAX_REPEAT_SHARE):
        return None
    logger.warning(
        f"{share:.0%} of the {'held-out ' if held_out else ''}interactions repeat a title of {target} that the user "
        "had before, and seen titles are excluded from the lists. If users return to them, set recommend_seen=true."
    )
    return share


def may_have_many_repeats(db: Session, target: str, rating_count: int) -> bool:
    """Return False if `warn_about_repeats` has no cause for all interactions. It does not read them.

    Each of the `rating_count` ratings of the target `items` has one interaction that is no repeat.
    """
    row_count = get_fingerprint(db, "interactions").row_count
    return target != "items" or row_count - rating_count > _MAX_REPEAT_SHARE * row_count


def _compute_repeat_share(
    source: DataSource, target: str, model: Model, held_out: HeldOutInteractions
) -> float:
    """Return the share for all users, or on large data for every n-th user."""
    with source.read() as db:
        user_keys = source.read_user_keys(db) if held_out.user_keys is None else held_out.user_keys
        interaction_count = len(user_keys) * db.fetch_value("datasets/get_mean_history_length")
        stride = 1 + int(
            max(interaction_count / _MAX_SAMPLED_INTERACTIONS, len(user_keys) / _MAX_SAMPLED_USERS)
        )
        frames = source.read_by_user(
            db,
            "repeats/count_repeats",
            user_keys[::stride],
            target=target,
            min_portion=model.min_portion,
            since=held_out.since,
            until=held_out.until,
            is_last_only=held_out.is_last_only,
            test_interactions=held_out.test_interactions,
        )
    counts = pl.concat(frames)
    return int(counts["repeat_count"].sum()) / max(1, int(counts["interaction_count"].sum()))


@contextmanager
def suppress_config_warnings() -> Iterator[None]:
    """Drop this module's warnings, for configurations that the tuner generates."""

    def is_from_other_module(record: LogRecord) -> bool:
        return record.pathname != __file__

    logger.addFilter(is_from_other_module)
    try:
        yield
    finally:
        logger.removeFilter(is_from_other_module)
