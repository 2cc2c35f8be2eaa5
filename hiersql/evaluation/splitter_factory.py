"""Construction of the splitter for a protocol, and of a validation splitter nested in it."""

from dataclasses import replace
from datetime import datetime
from hashlib import sha256
from typing import Any

import numpy as np
import polars as pl

from hiersql.datasets.loader import get_target_state
from hiersql.datasets.source import DataSource
from hiersql.db import Session
from hiersql.evaluation.basket_splitter import BasketSplitter
from hiersql.evaluation.protocols import (
    Basket,
    Given,
    Holdout,
    LeaveLastOut,
    LeaveOneOut,
    Protocol,
    Replay,
    Time,
    WindowProtocol,
)
from hiersql.evaluation.request_splitters import LeaveLastOutSplitter, ReplaySplitter
from hiersql.evaluation.splitters import (
    TIME_RESOLUTION,
    GivenSplitter,
    LeaveOneOutSplitter,
    RandomSplitter,
    Splitter,
    TestUsers,
    TimeSplitter,
    Window,
)
from hiersql.ingest import ReadOptions, read_ids
from hiersql.ingest.erasures import drop_erased_rows
from hiersql.ingest.held_out import read_test_set
from hiersql.ingest.options import Columns
from hiersql.utils.errors import InvalidArgumentError, NotFoundError
from hiersql.utils.interface import format_option
from hiersql.utils.logging import logger

MAX_DEFAULT_TEST_USERS = 5000
_MAX_VALIDATION_USERS = 20_000
_DEFAULT_TRAIN_SHARE = 0.9


def create_splitter(
    source: DataSource, target: str, protocol: Protocol, seed: int, columns: Columns, options: ReadOptions
) -> Splitter:
    with source.read() as db:
        get_target_state(db, target)
        if db.fetch_rows("datasets/get_time_span")[0] == {"earliest": None, "latest": None, "untimed": 0}:
            raise NotFoundError(
                f"There are no interactions to evaluate on. Load some with {format_option('interactions')}."
            )
        test_users = None
        if protocol.test_users is not None or isinstance(protocol, LeaveOneOut):
            test_users = _select_test_users(db, protocol.test_users, seed, columns, options)
        splitter_args: dict[str, Any] = {"target": target, "test_users": test_users}
        match protocol:
            case LeaveOneOut():
                if protocol.hide is not None:
                    get_target_state(db, protocol.hide)
                return LeaveOneOutSplitter(**splitter_args, hide=protocol.hide)
            case Time():
                return TimeSplitter(**splitter_args, **_resolve_windows(source, db, protocol))
            case Replay():
                return ReplaySplitter(**splitter_args, **_resolve_windows(source, db, protocol), seed=seed)
            case Basket():
                windows = _resolve_windows(source, db, protocol)
                return BasketSplitter(**splitter_args, **windows, seed=seed, share=protocol.share)
            case LeaveLastOut():
                _check_has_times(db, protocol)
                return LeaveLastOutSplitter(**splitter_args)
            case Given():
                return GivenSplitter(
                    **splitter_args,
                    test_interactions=_read_test_interactions(db, protocol.test, columns, options),
                )
            case Holdout():
                return RandomSplitter(**splitter_args, shares=(protocol.share,), seed=seed)
    raise TypeError(f"not a protocol: {protocol!r}")


def supports_time_split(source: DataSource, db: Session) -> bool:
    """Return whether every interaction has a time, and the times vary enough for a temporal split."""
    span = db.fetch_rows("datasets/get_time_span")[0]
    if span["untimed"] or span["earliest"] is None:
        return False
    return source.compute_time_quantile(db, 0.7) > span["earliest"]


def create_validation_splitter(
    source: DataSource, splitter: Splitter, seed: int, user_keys: np.ndarray | None = None
) -> Splitter:
    """Return a splitter of the same type that reads only the training data of `splitter`.

    `user_keys` are the possible validation users in a random order, by default all.
    """
    with source.read() as db:
        if user_keys is None:
            users = db.fetch_frame("splitters/shuffle_users", seed=f"validation {seed}")
            user_keys = users.to_series().to_numpy()
        if isinstance(splitter, LeaveOneOutSplitter):
            user_keys = user_keys[~np.isin(user_keys, splitter.test_users.keys)]
            return replace(
                splitter,
                test_users=take_test_users(user_keys, None, seed),
                excluded_user_keys=splitter.test_users.keys,
            )
        test_users = None
        if len(user_keys) > _MAX_VALIDATION_USERS:
            test_users = take_test_users(user_keys, _MAX_VALIDATION_USERS, seed)
        splitter_args: dict[str, Any] = {"target": splitter.target, "test_users": test_users}
        if isinstance(splitter, RandomSplitter):
            return replace(splitter, test_users=test_users, shares=(*splitter.shares, splitter.shares[0] / 2))
        if isinstance(splitter, LeaveLastOutSplitter):
            return replace(splitter, test_users=test_users, position=splitter.position + 1)
        if isinstance(splitter, TimeSplitter):
            cutoff, until = splitter.windows[0]
            end = until or db.fetch_rows("datasets/get_time_span")[0]["latest"] + TIME_RESOLUTION
            window_length = end - cutoff
            # Match the test window's length, but validate on 2% to 25% of the training interactions.
            earliest, latest = (
                source.compute_time_quantile(db, quantile, cutoff) for quantile in (0.75, 0.98)
            )
            validation_cutoff = min(max(cutoff - window_length, earliest), latest)
            window_args = _get_window_args(source, db, [(validation_cutoff, cutoff)])
            return replace(splitter, test_users=test_users, **window_args)
        if supports_time_split(source, db):
            return TimeSplitter(**splitter_args, **_resolve_windows(source, db, Time()))
        return RandomSplitter(**splitter_args, shares=(0.1,), seed=seed)


def _select_test_users(
    db: Session, requested: Any, seed: int, columns: Columns, options: ReadOptions
) -> TestUsers:
    """Return the test users for a count, a fraction, None (the default count) or a source of ids."""
    if isinstance(requested, int | float | None):
        users = db.fetch_frame("splitters/shuffle_users", seed=str(seed)).to_series().to_numpy()
        return take_test_users(users, requested, seed)
    ids = read_ids(requested, columns=columns, options=options, db=db)
    listed_users = pl.DataFrame({"user_id": ids}, {"user_id": pl.String})
    keys = db.fetch_frame("splitters/find_listed_users", listed_users=listed_users).to_series().to_numpy()
    digest = sha256("\0".join(sorted(ids)).encode()).hexdigest()[:16]
    return TestUsers(keys, {"test_users": len(ids), "listed": digest}, len(ids))


def take_test_users(shuffled_keys: np.ndarray, size: float | None, seed: int) -> TestUsers:
    """Take the first users. `size` is a count, a fraction, or None for a fifth up to `MAX_DEFAULT_TEST_USERS`."""
    if size is None:
        size = min(MAX_DEFAULT_TEST_USERS, max(1, round(len(shuffled_keys) / 5)))
    user_count = size if isinstance(size, int) else max(1, round(len(shuffled_keys) * size))
    keys = shuffled_keys[:user_count]
    return TestUsers(keys, {"test_users": len(keys), "seed": seed})


def _check_has_times(db: Session, protocol: Protocol) -> None:
    if untimed_count := db.fetch_rows("datasets/get_time_span")[0]["untimed"]:
        raise InvalidArgumentError(
            f"The protocol {protocol.name} needs a time for every interaction, and {untimed_count:,} have none. "
            f"Load them with {format_option('columns', {'time': 'NAME'})}, "
            f"or use {format_option('protocol', 'holdout')}."
        )


def _resolve_windows(source: DataSource, db: Session, protocol: WindowProtocol) -> dict[str, Any]:
    """Return `_get_window_args` for the windows of `protocol`."""
    _check_has_times(db, protocol)
    span = db.fetch_rows("datasets/get_time_span")[0]
    windows: list[Window]
    if protocol.horizon is None:
        cutoff = protocol.cutoff or source.compute_time_quantile(db, _DEFAULT_TRAIN_SHARE)
        windows = [(cutoff, None)]
    else:
        first_cutoff = (
            protocol.cutoff
            or db.fetch_value("loads/get_reference_time")
            + TIME_RESOLUTION
            - protocol.folds * protocol.horizon
        )
        starts: list[datetime] = [first_cutoff + fold * protocol.horizon for fold in range(protocol.folds)]
        windows = [(start, start + protocol.horizon) for start in starts]
    for cutoff, _ in windows:
        if not span["earliest"] < cutoff <= span["latest"]:
            raise InvalidArgumentError(
                f"A cutoff at {cutoff:%Y-%m-%d %H:%M:%S} leaves nothing to train or to test on: the interactions "
                f"run from {span['earliest']} to {span['latest']}. "
                f"Change {format_option('cutoff')}, {format_option('folds')} or {format_option('horizon')}."
            )
    return _get_window_args(source, db, windows)


def _get_window_args(source: DataSource, db: Session, windows: list[Window]) -> dict[str, Any]:
    """Return the fields of a `TimeSplitter` that `windows` determine."""
    training_ends = [source.compute_time_quantile(db, 1, cutoff) for cutoff, _ in windows]
    return {"windows": windows, "training_ends": training_ends}


def _read_test_interactions(db: Session, test: Any, columns: Columns, options: ReadOptions) -> pl.DataFrame:
    pairs = drop_erased_rows(db, read_test_set(db, test, columns, options), "user", "the test set")
    interactions = db.fetch_frame("splitters/key_test_interactions", pairs=pairs)
    excludes_unlisted = db.fetch_rows("catalog/get_state")[0]["excludes_unlisted"]
    for role, is_unknown in (
        ("user", interactions["user_key"] < 0),
        ("item", interactions["is_unknown_item"]),
    ):
        if interactions.height and is_unknown.all():
            raise InvalidArgumentError(
                f"No {role} of the test set is in the warehouse, such as {pairs[role][0]!r}. Check its ids, or "
                f"name the column with {format_option('columns', {role: 'NAME'})}."
            )
        if is_unknown.any():
            consequence = (
                "They are outside the catalog."
                if role == "item" and excludes_unlisted
                else "They count in the metrics."
            )
            logger.info(
                f"{is_unknown.sum():,} of the {interactions.height:,} test rows have an unknown {role}. {consequence}"
            )
    return interactions.filter(~pl.col("is_unknown_item")) if excludes_unlisted else interactions
