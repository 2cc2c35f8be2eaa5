"""Computing and storing a recommender's top-N lists, for selected users or for all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from hiersql.datasets import load_dataset
from hiersql.datasets.constraints import find_ruled_users, load_constraints
from hiersql.datasets.exclusions import exclude_abandoned
from hiersql.datasets.source import DataSource
from hiersql.db import Session
from hiersql.ingest.erasures import check_no_erasure_since
from hiersql.kernels.sparse import NO_LIMIT
from hiersql.ranking.constraints import RankingConstraints
from hiersql.recommender import UNKNOWN_USER_KEY
from hiersql.serving.derived_state import refresh_outdated_users, refresh_serving_macros
from hiersql.serving.recent import RecentSource, resolve_recent
from hiersql.serving.recommender_cache import RecommenderCache
from hiersql.serving.repository import get_recommender_row, load_recommender
from hiersql.serving.request_arguments import to_ids, to_user_attributes, validate_top_n
from hiersql.serving.scorer_storage import add_rows, delete_rows, has_imported_classes, uses_stored_state
from hiersql.serving.training_cache import TrainingCache
from hiersql.utils.errors import HiersqlError, InvalidArgumentError
from hiersql.utils.interface import format_option
from hiersql.utils.logging import format_count, logger


@dataclass(frozen=True)
class ListRequest:
    recommender: str
    top_n: int
    user_ids: Sequence[str] | None = None  # None for all current users
    within: Sequence[str] = ()
    exclude: Sequence[str] = ()
    recent: Sequence[str] = ()
    user_attributes: dict[str, str] | None = None

    def __post_init__(self) -> None:
        validate_top_n(self.top_n)

    @staticmethod
    def from_arguments(
        recommender: str,
        top_n: int,
        user_ids: Sequence[str] | None,
        within: Any,
        exclude: Any,
        recent: Any,
        user_attributes: Any,
    ) -> ListRequest:
        recent_ids = to_ids(recent, "recent")
        if recent_ids and (user_ids is None or len(user_ids) != 1):
            raise InvalidArgumentError(
                f"{format_option('recent')} continues the history of one user. Pass one id as {format_option('user')}."
            )
        return ListRequest(
            recommender,
            top_n,
            user_ids,
            to_ids(within, "within"),
            to_ids(exclude, "exclude"),
            recent_ids,
            to_user_attributes(user_attributes),
        )


class Recommendations(NamedTuple):
    by_id: pl.DataFrame  # user_id, rank, kind, id, label, score, source; in the order of the requested users
    by_key: pl.DataFrame  # as `Recommender.recommend` returns them
    recommender_row: dict[str, Any]  # as it was when the lists were computed


def compute_recommendations(
    source: DataSource,
    request: ListRequest,
    cache: TrainingCache | None = None,
    recommender_cache: RecommenderCache | None = None,
) -> Recommendations:
    """Score the users' current histories. `cache` may hold the scorer and the ratings of all users."""
    with source.read() as db:
        row = get_recommender_row(db, request.recommender)
        users = resolve_users(source, db, request.user_ids)
        history_source = source
        if request.recent and users.height and (items := resolve_recent(db, request.recent)):
            reference_time = db.fetch_value("loads/get_reference_time")
            history_source = RecentSource(source, users["user_key"].item(), items, reference_time)
            users = users.with_columns(user_key=pl.lit(history_source.user_key, pl.Int32))
        user_keys = users["user_key"].unique(maintain_order=True).to_numpy()
        # Stored state does not follow `recent`.
        state_keys = user_keys if history_source is source else user_keys[:0]
        scorer = cache.get_scorer(row) if cache else None
        load = partial(load_recommender, db, request.recommender, state_keys, source.read, scorer)
        recommender = recommender_cache.get_or_load(db, row, load) if recommender_cache else load()
        warn_about_outdated_users(db, row)
        model = recommender.trained.model
        target = row["target"]
        title_keys = recommender.title_keys
        titles = db.fetch_frame(
            "recommenders/list_titles", key=row["recommender_key"], exclude=list(request.exclude)
        )
        data = cache.get_dataset(db, target, model, user_keys, title_keys) if cache else None
        if data is None:
            data = load_dataset(history_source, target, model, user_keys=user_keys, title_keys=title_keys)
        data = exclude_abandoned(history_source, target, model, data)
        # Unknown users share one row of `data`, so each whom a rule names needs a request of their own.
        unknown_users = users.filter(pl.col("user_key") <= UNKNOWN_USER_KEY)
        unknown_ids = unknown_users["user_id"]
        ruled_ids = find_ruled_users(db, model, unknown_ids) if len(unknown_ids) > 1 else []
        constraints = load_constraints(
            source,
            target,
            model,
            data,
            None,
            unknown_user_ids=dict(unknown_users["user_key", "user_id"].rows())
            if len(unknown_ids) == 1
            else None,
            user_attributes=request.user_attributes,
        )
        constraints = constraints.restrict_to(np.isin(title_keys, titles["title_key"].to_numpy()))
        if request.within:
            constraints = restrict_to_segments(
                constraints, read_segment_titles(db, target, request.within, title_keys)
            )
    by_key = recommender.recommend(data, constraints, request.top_n)
    by_id = (
        users.join(by_key, on="user_key", maintain_order="left_right")
        .join(titles, on="title_key", maintain_order="left")
        .with_columns(source=pl.col("tier").replace_strict(recommender.source_names, return_dtype=pl.String))
        .select("user_id", "rank", "kind", "id", "label", "score", "source")
    )
    if ruled_ids:
        lists = [by_id.filter(~pl.col("user_id").is_in(ruled_ids))]
        lists += [compute_recommendations(source, replace(request, user_ids=[id])).by_id for id in ruled_ids]
        by_id = users[["user_id"]].join(pl.concat(lists), on="user_id", maintain_order="left_right")
    return Recommendations(by_id, by_key, row)


def resolve_users(source: DataSource, db: Session, user_ids: Sequence[str] | None) -> pl.DataFrame:
    """Return user_id and user_key for the distinct `user_ids`, in their order, or for all current users."""
    if user_ids is None:
        return source.read_current_users(db)
    requested = pl.DataFrame({"user_id": list(dict.fromkeys(user_ids))}, {"user_id": pl.String})
    users = db.fetch_frame("recommenders/find_users", requested_users=requested.with_row_index("row_index"))
    if len(unknown_ids := users.filter(user_key=UNKNOWN_USER_KEY)["user_id"]):
        logger.info(
            f"Unknown users get popular titles: {len(unknown_ids):,} of the ids, such as {unknown_ids[0]!r}."
        )
    return users


def clear_stored_recommendations(db: Session, row: dict[str, Any]) -> None:
    """Delete a recommender's stored lists. Raise if its row has changed since `row` was read.

    A load in between is no error: it only makes the new lists stale.
    """
    check_no_erasure_since(db, row["erasure_count"])
    if get_recommender_row(db, row["recommender"]) | {"data_fingerprint": row["data_fingerprint"]} != row:
        raise HiersqlError(
            f"{row['recommender']!r} or the catalogue changed while this was running. Run it again."
        )
    for table in ("recommendations", "outside_lists"):
        delete_rows(db, row["recommender_key"], table)


def save_recommendations(db: Session, recommendations: Recommendations) -> None:
    """Replace the stored lists, and score the outdated users if this process can."""
    row = recommendations.recommender_row
    clear_stored_recommendations(db, row)
    is_stale = get_recommender_row(db, row["recommender"]) != row
    rows = recommendations.by_key.sort("user_key", "rank").with_columns(is_stale=is_stale)
    add_rows(db, row["recommender_key"], "recommendations", rows)
    if row["has_user_state"] and has_imported_classes(row):
        with refresh_serving_macros(db):
            refresh_outdated_users(db, row["recommender"])


def warn_about_outdated_users(db: Session, row: dict[str, Any]) -> None:
    """Warn if this process cannot run the model, and some users therefore get the live model."""
    if not uses_stored_state(row):
        return
    if user_count := db.fetch_value("user_state/count_unservable_users", key=row["recommender_key"]):
        hint = (
            row["scoring_error"] or f"Import the custom classes of the model {row['model']!r} to score them."
        )
        logger.warning(
            f"{row['recommender']!r} serves {format_count(user_count, 'user')} from its live model, since their "
            f"stored state is out of date. {hint}"
        )


class SegmentTitles(NamedTuple):
    """The resolved argument `within`."""

    mask: np.ndarray  # by title, whether it has an available item in any of the segments
    segment_keys: np.ndarray


def read_segment_titles(
    db: Session, target: str, within: Sequence[str], title_keys: np.ndarray
) -> SegmentTitles:
    rows = db.fetch_frame("recommenders/list_segment_titles", target=target, segment=list(within))
    return SegmentTitles(
        np.isin(title_keys, rows["title_key"].to_numpy()), np.unique(rows["segment_key"].to_numpy())
    )


def restrict_to_segments(constraints: RankingConstraints, segments: SegmentTitles) -> RankingConstraints:
    """Restrict the constraints to the titles of `segments`, and lift those segments' own caps."""
    constraints = constraints.restrict_to(segments.mask)
    if (caps := constraints.caps) is None:
        return constraints
    limits = np.where(np.isin(caps.segment_keys, segments.segment_keys), NO_LIMIT, caps.limits)
    return replace(constraints, caps=replace(caps, limits=limits))
