"""Building a model's `RankingConstraints` from the warehouse rules and its own rules, caps and balance."""

from collections.abc import Mapping
from datetime import datetime

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.data.key_index import get_indices
from hiersql.datasets.loader import get_target_state
from hiersql.datasets.rule_arrays import RuleReader
from hiersql.datasets.rules import compile_applicable_rules, union_user_rules
from hiersql.datasets.source import DataSource
from hiersql.datasets.training_views import TrainingBounds, open_training_views
from hiersql.db import Session
from hiersql.ranking.calibration import FIXED_POINT_SCALE
from hiersql.ranking.constraint_index import ConstraintIndex, UserAttributes
from hiersql.ranking.constraints import Calibration, RankingConstraints, SegmentCaps
from hiersql.ranking.parameters import (
    BALANCE_BY_KIND,
    BALANCE_BY_REPEAT,
    ConstraintParameters,
    RankingParameters,
)
from hiersql.utils.errors import InvalidArgumentError, make_unknown_name_error


def load_constraints(
    source: DataSource,
    target: str,
    model: ConstraintParameters,
    data: Data,
    as_of: datetime | None,
    requests: pl.DataFrame | None = None,
    *,
    hidden_titles: pl.DataFrame | None = None,
    unknown_user_ids: Mapping[int, str] | None = None,
    user_attributes: UserAttributes | None = None,
) -> RankingConstraints:
    """Return the constraints for the users and titles of `data`. `as_of` is the cutoff, or None for now.

    Rules read only the training data that `as_of`, `requests` and `hidden_titles` leave; see `TrainingBounds`.
    `unknown_user_ids` has the ids of keys that no user has. `user_attributes` replaces stored values, for all rows.
    """
    bounds = TrainingBounds(as_of, requests, hidden_titles)
    with source.read() as db, open_training_views(db, target, bounds) as views:
        constraints = build_base_constraints(db, target, model, data.title_keys)
        if (rules := compile_applicable_rules(db, model, as_of, views)) and len(data):
            reader = RuleReader(db, target, rules, data.title_keys)
            constraints = reader.read_constraints(
                constraints, np.unique(data.user_keys), unknown_user_ids or {}, user_attributes
            )
    return constraints.restrict_to(data.is_available)


def load_constraint_index(
    db: Session, target: str, config: ConstraintParameters, title_keys: np.ndarray
) -> ConstraintIndex:
    """Return the constraints of every possible request, as they are now."""
    base = build_base_constraints(db, target, config, title_keys)
    rules = compile_applicable_rules(db, config, None)
    return RuleReader(db, target, rules, title_keys).read_index(base) if rules else ConstraintIndex(base)


def find_ruled_users(db: Session, config: ConstraintParameters, user_ids: pl.Series) -> list[str]:
    """Return those of `user_ids` that a rule on user_id names."""
    rows = union_user_rules(compile_applicable_rules(db, config, None))
    named_users = db.fetch_frame(
        "constraints/find_ruled_users",
        rows=rows,
        hiersql_users=user_ids.to_frame("user_id"),
        first_id=user_ids.min(),
        last_id=user_ids.max(),
    )
    return named_users["user_id"].to_list()


def validate_constraints(
    db: Session, target: str, config: ConstraintParameters, title_keys: np.ndarray
) -> None:
    """Raise if the constraints cannot be built for one sample user."""
    base = build_base_constraints(db, target, config, title_keys)
    if (
        config.is_balanced_by_repeat
        and config.shares is None
        and db.fetch_value("constraints/has_untimed_rows")
    ):
        raise InvalidArgumentError(
            "Each user's own share of repeats needs a time for every interaction. Set balance_share, as in 0.5."
        )
    if rules := compile_applicable_rules(db, config, None):
        user_keys = np.array([db.fetch_value("constraints/get_first_user")])
        RuleReader(db, target, rules, title_keys).read_constraints(base, user_keys, {}, None)


def build_base_constraints(
    db: Session, target: str, config: ConstraintParameters, title_keys: np.ndarray
) -> RankingConstraints:
    """Return the constraints that need no rule: caps, calibration and the share of new titles."""
    return RankingConstraints(
        caps=_build_caps(db, target, config.caps, title_keys) if config.cap else None,
        calibration=_build_calibration(db, target, config, title_keys) if config.is_balanced else None,
        new_share=config.new_share,
    )


def _build_caps(db: Session, target: str, limits: dict[str, int], title_keys: np.ndarray) -> SegmentCaps:
    for grouping in limits:
        _check_has_segments(db, "cap", grouping)
    rows = db.fetch_frame(
        "constraints/read_caps", target=target, groupings=list(limits), limits=list(limits.values())
    )
    rows, title_indices = _index_titles(rows, title_keys)
    segment_keys, first_rows, segment_indices = np.unique(
        rows["segment_key"].to_numpy(), return_index=True, return_inverse=True
    )
    membership = csr_array(
        (np.ones(len(rows), np.float32), (title_indices, segment_indices)),
        (len(title_keys), len(segment_keys)),
    )
    return SegmentCaps(membership, rows["max_count"].to_numpy()[first_rows], segment_keys)


def _build_calibration(
    db: Session, target: str, config: ConstraintParameters, title_keys: np.ndarray
) -> Calibration:
    shares = config.shares
    if config.is_balanced_by_repeat:
        if isinstance(config, RankingParameters) and not config.recommend_seen:
            raise InvalidArgumentError("balance=repeat needs recommend_seen=true. Train with both.")
        return Calibration(
            csr_array(FIXED_POINT_SCALE * np.eye(2, dtype=np.float32)),
            None if shares is None else np.array([shares[""], shares.get(BALANCE_BY_REPEAT, 0.0)]),
            config.balance_strength,
            is_by_repeat=True,
        )
    _validate_balance(db, target, config)
    rows = db.fetch_frame(
        "constraints/read_group_weights",
        selected_titles=pl.DataFrame({"title_key": title_keys}),
        target=target,
        grouping=config.balance,
        group_ids=None if shares is None else list(shares),
    )
    rows, title_indices = _index_titles(rows, title_keys)
    group_ids = sorted({*rows["group_id"].unique(), *(shares or ())})
    group_indices = rows["group_id"].replace_strict(group_ids, range(len(group_ids)), return_dtype=pl.Int32)
    group_weights = csr_array(
        (rows["weight"].to_numpy().astype(np.float32), (title_indices, group_indices.to_numpy())),
        (len(title_keys), len(group_ids)),
    )
    target_shares = (
        None if shares is None else np.array([shares[group_id] for group_id in group_ids], np.float64)
    )
    return Calibration(group_weights, target_shares, config.balance_strength)


def _validate_balance(db: Session, target: str, config: ConstraintParameters) -> None:
    grouping = str(config.balance)
    if grouping == BALANCE_BY_KIND:
        state = get_target_state(db, target)
        if not state["mixed"] or state["hierarchy"] is None:
            raise InvalidArgumentError(
                f"The titles of {target!r} are all of one kind. Balance over a hierarchy, or use a mixed target."
            )
        return
    _check_has_segments(db, "balance", grouping)
    segment_ids = db.fetch_frame("constraints/list_segment_ids", target=grouping)["segment_id"].to_list()
    if unknown_ids := (config.shares or {}).keys() - {*segment_ids, ""}:
        raise make_unknown_name_error(
            "segment", min(unknown_ids), segment_ids, "Write balance_share as in drama:0.5+comedy:0.2."
        )


def _check_has_segments(db: Session, parameter: str, grouping: str) -> None:
    if get_target_state(db, grouping)["hierarchy"] is None:
        raise InvalidArgumentError(f"{parameter} needs a hierarchy or one of its levels, not {grouping!r}.")


def _index_titles(rows: pl.DataFrame, title_keys: np.ndarray) -> tuple[pl.DataFrame, np.ndarray]:
    """Return the `rows` whose title_key is in `title_keys`, and the index of each in `title_keys`."""
    title_indices = get_indices(title_keys, rows["title_key"].to_numpy())
    is_known = title_indices >= 0
    return rows.filter(is_known), title_indices[is_known]
