"""Evaluating compiled rules into arrays: for a batch of users, or as an index of all users."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import csr_array, vstack

from hiersql.data.key_index import get_indices
from hiersql.datasets.rules import ALL_USERS, SINGLE_USER, Rule, read_attribute_columns, union_user_rules
from hiersql.db import Session, Sql, quote_identifier
from hiersql.ranking.constraint_index import AttributeSelector, ConstraintIndex, UserAttributes
from hiersql.ranking.constraints import Pins, RankingConstraints, UserMultipliers
from hiersql.ranking.group_rules import NO_PIN, GroupRule, GroupRules, GroupValues, Matches, UserEffects
from hiersql.utils.errors import InvalidArgumentError

MAX_MULTIPLIERS = 200_000_000
_MAX_BATCH_ROWS = 2_000_000
_MIN_BATCH_USERS = 100


class RuleReader:
    """Reads `rules`, of which there is at least one, for the titles `title_keys` of `target`."""

    def __init__(self, db: Session, target: str, rules: list[Rule], title_keys: np.ndarray) -> None:
        self._db = db
        self._rules = rules
        self._title_count = len(title_keys)
        self._shared_rules = [rule for rule in rules if rule.user_column != SINGLE_USER]
        self._user_rules = [rule for rule in rules if rule.user_column == SINGLE_USER]
        self._allow_count = sum(rule.action == "allow" for rule in self._user_rules)
        self._has_multipliers = any(rule.action != "pin" for rule in rules)
        self._selector = AttributeSelector(
            [rule.user_column.lower() for rule in self._shared_rules], list(read_attribute_columns(db))
        )
        pairs = db.fetch_frame("constraints/list_pairs", target=target)
        pairs = pairs.with_columns(title_index=get_indices(title_keys, pairs["title_key"].to_numpy()))
        pairs = pairs.filter(pl.col("title_index") >= 0).sort("title_index", "item_key")
        self._pair_titles = pairs["title_index"].to_numpy()
        self._parameters: dict[str, Any] = {
            "target": target,
            "hiersql_pairs": pairs.with_columns(pair_index=pl.int_range(pl.len(), dtype=pl.Int32)),
        }

    def read_constraints(
        self,
        base: RankingConstraints,
        user_keys: np.ndarray,
        unknown_user_ids: Mapping[int, str],
        user_attributes: UserAttributes | None,
    ) -> RankingConstraints:
        """Return `base` with the rules for the distinct `user_keys`."""
        users = self._db.fetch_frame(
            "constraints/list_user_ids",
            selected_users=pl.DataFrame({"user_key": user_keys}),
            unknown_users=pl.DataFrame(
                list(unknown_user_ids.items()), {"user_key": pl.Int32, "user_id": pl.String}, orient="row"
            ),
        )
        stored_values, stored_indices = self._read_groups(users["user_id"])
        indices_by_values: dict[GroupValues, int] = {}
        group_indices = np.array(
            [
                indices_by_values.setdefault(
                    self._selector.apply(values, user_attributes), len(indices_by_values)
                )
                for values in stored_values
            ]
        )[stored_indices]
        groups = list(indices_by_values)
        _check_multiplier_count(len(groups) * self._title_count)
        rules = self._read_group_rules(groups)
        overrides, user_pins = self._read_overrides(rules, groups, group_indices, users["user_id"])
        ordered_keys = users["user_key"].to_numpy()
        if any(rule.action == "pin" for rule in self._rules):
            group_pins = [Pins.to_row(rules.compute_pin_ranks(values)) for values in groups]
            base = replace(base, pins=Pins(vstack(group_pins, "csr"), ordered_keys, group_indices, user_pins))
        if not self._has_multipliers:
            return base
        multipliers = np.empty((len(groups), self._title_count), np.float32)
        for group_index, values in enumerate(groups):
            multipliers[group_index] = rules.to_title_multipliers(rules.compute_pair_multipliers(values))
        if len(groups) == 1 and not overrides.nnz:
            return replace(base, multipliers=multipliers[0].astype(np.float64))
        return replace(
            base, user_multipliers=UserMultipliers(ordered_keys, multipliers, group_indices, overrides)
        )

    def read_index(self, base: RankingConstraints) -> ConstraintIndex:
        index = ConstraintIndex(
            base,
            self._selector,
            self._read_group_rules(None),
            self._has_multipliers,
            is_time_dependent=any(map(self._is_time_dependent, self._rules)),
        )
        if any(self._selector.rule_columns):
            user_ids = self._db.fetch_frame("constraints/list_attribute_users")["user_id"]
            groups, group_indices = self._read_groups(user_ids)
            values = map(groups.__getitem__, group_indices.tolist())
            index = replace(index, values_by_user=dict(zip(user_ids, values, strict=True)))
        if not self._user_rules:
            return index
        rows = union_user_rules(self._user_rules)
        user_ids = self._db.fetch_frame("constraints/list_ruled_users", rows=rows)["user_id"]
        if not (batches := list(self._iter_effects(user_ids, is_retained=True))):
            return index
        effects = UserEffects(*map(np.concatenate, zip(*batches, strict=True)))
        starts = np.searchsorted(effects.user_indices, np.arange(len(user_ids) + 1)).tolist()
        ranges = {
            user_id: slice(start, stop)
            for user_id, start, stop in zip(user_ids, starts, starts[1:], strict=False)
            if stop > start
        }
        return replace(index, effects=effects, effect_ranges=ranges)

    def _read_groups(self, user_ids: pl.Series) -> tuple[list[GroupValues], np.ndarray]:
        """Return the distinct stored values of the users, and each user's index among them."""
        if not any(self._selector.rule_columns):
            return [self._selector.missing_values], np.zeros(len(user_ids), np.int64)
        expressions = [
            f"_hiersql.to_attribute_text(hiersql_attributes.{quote_identifier(column)})" if column else "''"
            for column in self._selector.rule_columns
        ]
        rows = self._db.fetch_frame(
            "constraints/read_user_attributes",
            hiersql_users=user_ids.to_frame("user_id").with_row_index("user_index"),
            attribute_values=Sql(f"[{', '.join(expressions)}]"),
        )
        indices: dict[GroupValues, int] = {}
        user_groups = [
            indices.setdefault(tuple(values), len(indices)) for values in rows.to_series().to_list()
        ]
        return list(indices), np.array(user_groups, np.int64)

    def _read_group_rules(self, groups: Sequence[GroupValues] | None) -> GroupRules:
        """Read only the rows that `groups` need, or all rows if that is None."""
        group_rules = []
        for rule_index, rule in enumerate(self._shared_rules):
            values = None if groups is None else {group[rule_index] for group in groups}
            user_values = None if values is None or None in values else list(values)
            parameters = self._parameters | {"rows": rule.rows, "user_values": user_values}
            group_count = 1
            if rule.user_column != ALL_USERS:
                _check_multiplier_count(
                    self._db.fetch_value(
                        "constraints/count_group_rows", limit=MAX_MULTIPLIERS + 1, **parameters
                    )
                )
                if user_values is None and rule.action == "allow":
                    column = quote_identifier(rule.user_column)
                    group_count = self._db.fetch_value(
                        "constraints/count_groups", column=column, **parameters
                    )
            rows = self._db.fetch_frame("constraints/read_group_rule", **parameters)
            matches = {
                value: Matches(pair_indices.to_numpy(), pair_values.to_numpy())
                for value, pair_indices, pair_values in zip(*rows.get_columns(), strict=True)
            }
            group_rules.append(GroupRule(rule.action, matches, group_count))
        return GroupRules(group_rules, self._pair_titles, self._title_count, self._allow_count > 0)

    def _read_overrides(
        self, rules: GroupRules, groups: list[GroupValues], group_indices: np.ndarray, user_ids: pl.Series
    ) -> tuple[csr_array, csr_array]:
        """Return the multipliers and the pinned ranks that the rules on user_id give, by user and title."""
        parts = [
            (np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, np.float32), np.empty(0, np.int32))
        ]
        entry_count = 0
        for effects in self._iter_effects(user_ids, is_retained=False):
            entry_groups = group_indices[effects.user_indices]
            order = np.argsort(entry_groups, kind="stable")
            for entries in np.split(order, np.flatnonzero(np.diff(entry_groups[order])) + 1):
                pair_multipliers = rules.compute_pair_multipliers(groups[entry_groups[entries[0]]])
                parts.append(rules.compute_overrides(pair_multipliers, effects.take(entries)))
                entry_count += len(parts[-1][0])
            read_user_count = max(_MIN_BATCH_USERS, int(effects.user_indices[-1]) + 1)
            _check_multiplier_count(max(entry_count, entry_count // read_user_count * len(user_ids)))
        users, titles, multipliers, ranks = map(np.concatenate, zip(*parts, strict=True))
        shape, is_pinned = (len(user_ids), self._title_count), ranks < NO_PIN
        return (
            csr_array((multipliers, (users, titles)), shape),
            csr_array((ranks[is_pinned], (users[is_pinned], titles[is_pinned])), shape),
        )

    def _iter_effects(self, user_ids: pl.Series, is_retained: bool) -> Iterator[UserEffects]:
        """Yield the non-empty effects on the sorted `user_ids` in growing batches, so that a huge rule fails early."""
        users = user_ids.to_frame("user_id").with_columns(user_index=pl.int_range(pl.len(), dtype=pl.Int32))
        users = users.drop_nulls()
        user_count = row_count = 0
        batch_size = _MIN_BATCH_USERS
        while self._user_rules and user_count < len(users):
            batch = users.slice(user_count, batch_size)
            rows = self._db.fetch_frame(
                "constraints/read_user_effects",
                rows=union_user_rules(self._user_rules),
                hiersql_users=batch,
                first_id=batch["user_id"].min(),
                last_id=batch["user_id"].max(),
                allow_count=self._allow_count,
                **self._parameters,
            )
            user_count += len(batch)
            row_count += len(rows)
            rows_per_user = max(1, row_count // user_count)
            if is_retained:
                _check_multiplier_count(rows_per_user * len(users))
            batch_size = max(_MIN_BATCH_USERS, min(10 * user_count, _MAX_BATCH_ROWS // rows_per_user))
            if len(rows):
                yield UserEffects(*(column.to_numpy() for column in rows.get_columns()))

    def _is_time_dependent(self, rule: Rule) -> bool:
        return self._db.fetch_value("rules/calls_volatile_function", query=str(rule.rows))


def _check_multiplier_count(multiplier_count: int) -> None:
    if multiplier_count > MAX_MULTIPLIERS:
        raise InvalidArgumentError(
            f"The rules name about {multiplier_count:,} pairs of user and title, and the limit is "
            f"{MAX_MULTIPLIERS:,}. Name groups of users, as in `SELECT item_id, language AS user_language FROM items`."
        )
