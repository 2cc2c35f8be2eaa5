"""Assigning users to recommenders, and recording the list that each one is sent."""

import json
import math
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

import polars as pl

from hiersql.campaigns import repository
from hiersql.campaigns.holdout import resolve_holdout
from hiersql.campaigns.retries import SendArguments, check_retry
from hiersql.datasets.source import DataSource
from hiersql.db import Store
from hiersql.ingest.keys import add_users
from hiersql.serving.derived_state import refresh_derived_state
from hiersql.serving.recommendations import ListRequest, compute_recommendations
from hiersql.utils.errors import InvalidArgumentError, make_unknown_name_error
from hiersql.utils.interface import format_option
from hiersql.utils.logging import format_count, logger

Arms = str | Sequence[str] | Mapping[str, float | str]


def send_campaign(
    store: Store,
    name: str,
    arms: Arms,
    users: list[str] | None,
    arguments: SendArguments,
) -> pl.DataFrame:
    """Record and return the mailing. A user who already has a message in this campaign keeps that one."""
    if not name.strip():
        raise InvalidArgumentError("A campaign needs a name.")
    shares = _compute_shares(arms)
    if arguments.control is not None and arguments.control not in shares:
        raise make_unknown_name_error("arm", arguments.control, shares)
    sent_at = arguments.time or datetime.now(UTC).replace(tzinfo=None, microsecond=0)
    audience = {
        "name": name,
        "is_all_users": users is None,
        "requested_users": pl.DataFrame({"user_id": users or []}, {"user_id": pl.String}),
    }
    with store.read() as db:
        check_retry(db, name, shares, arguments)
        holdout = resolve_holdout(db, name, list(shares), arguments)
        assignments = db.fetch_frame(
            "campaigns/assign_arms",
            holdout_share=holdout.share,
            holdout_salt=holdout.salt,
            shares=pl.DataFrame({"arm": list(shares), "share": list(shares.values())}),
            **audience,
        )
    links = pl.concat(
        compute_recommendations(
            DataSource(store),
            ListRequest(arm, arguments.top_n, assignments.filter(arm=arm)["user_id"].to_list()),
        ).by_id.with_columns(arm=pl.lit(arm))
        for arm in shares
    )
    with store.write() as db, refresh_derived_state(db):
        # Another process may have taken the name while the lists were computed.
        is_retry = check_retry(db, name, shares, arguments)
        db.execute("campaigns/create", names=[name], arms=json.dumps(shares))
        add_users(db, assignments.select("user_id"))
        db.execute(
            "campaigns/insert_assignments",
            assignments=assignments.with_columns(campaign=pl.lit(name), time=sent_at),
        )
        db.execute("campaigns/insert_mailing", name=name, links=links, time=sent_at)
        # A retry must not undo a later `campaign set`.
        if not is_retry:
            db.execute("campaigns/save_send_arguments", name=name, arguments=arguments.model_dump_json())
            db.execute("campaigns/save_holdout", name=name, **holdout._asdict())
            repository.configure_campaigns(db, [name], arguments.control, arguments.window)
        mailing = db.fetch_frame("campaigns/get_mailing", **audience)
    _log_summary(name, assignments["arm"].count(), links["user_id"].n_unique(), mailing)
    if holdout.share:
        logger.info(
            f"The {holdout.share * 100:g}% holdout, {format_count(assignments['arm'].null_count(), 'user')}, "
            f"gets no message. Later campaigns keep it until {format_option('holdout', 0)}."
        )
    return mailing


def _compute_shares(arms: Arms) -> dict[str, float]:
    """Return each arm's share of the users, ordered by name."""
    names = [arms] if isinstance(arms, str) else list(arms)
    if not names or len(set(names)) < len(names):
        raise InvalidArgumentError(
            f"{format_option('arms')} must name at least one recommender, and each only once."
        )
    try:
        weights = {arm: float(arms[arm]) if isinstance(arms, Mapping) else 1.0 for arm in sorted(names)}
    except ValueError as error:
        raise _make_weight_error() from error
    if not all(0 < weight < math.inf for weight in weights.values()):
        raise _make_weight_error()
    total_weight = sum(weights.values())
    return {arm: round(weight / total_weight, 9) for arm, weight in weights.items()}


def _make_weight_error() -> InvalidArgumentError:
    example = format_option("arms", {"shows": 9, "popular": 1})
    return InvalidArgumentError(f"The weight of an arm must be a finite number above 0, as in {example}.")


def _log_summary(name: str, assigned_count: int, new_count: int, mailing: pl.DataFrame) -> None:
    logger.info(f"{name}: {format_count(new_count, 'new message')}.")
    if stored_count := mailing["user_id"].n_unique() - new_count:
        logger.warning(
            f"{name!r} was sent before, on {mailing['time'].min()!s}: the mailing repeats "
            f"{format_count(stored_count, 'stored message')}. For a new mailing, choose another name."
        )
    if assigned_count > new_count:
        logger.warning(
            f"{assigned_count - new_count:,} users get no message, since their arm has no recommendation for them."
        )
