"""A snapshot of a recommender's constraints for all users, which resolves those of one request without SQL."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from hiersql.ranking.constraints import Pins, RankingConstraints
from hiersql.ranking.group_rules import NO_PIN, GroupRules, GroupValues, UserEffects
from hiersql.utils.errors import InvalidArgumentError

if TYPE_CHECKING:
    from collections.abc import Callable

# The cached groups hold at most about this many multipliers.
_MAX_CACHED_ELEMENTS = 16_000_000
_INTEGRAL_DECIMAL = re.compile(r"(-?[0-9]+)\.0+")

type UserAttributes = Mapping[str, Any]


@dataclass(frozen=True)
class AttributeSelector:
    """How the attributes of a request replace a user's stored values."""

    rule_columns: Sequence[str]  # by group rule, its lowercase column of the users table, or '' for all users
    table_columns: Collection[str]  # the lowercase columns of the users table

    @cached_property
    def missing_values(self) -> GroupValues:
        return tuple(None if column else "" for column in self.rule_columns)

    def apply(self, values: GroupValues, user_attributes: UserAttributes | None) -> GroupValues:
        if not user_attributes or not any(self.rule_columns):
            return values
        overrides: dict[str, str] = {}
        for name, value in user_attributes.items():
            if name.lower() not in self.table_columns:
                raise InvalidArgumentError(
                    f"Unknown attribute {name!r} in user_attributes. Choose from: {', '.join(self.table_columns)}."
                )
            if value is not None:
                overrides.setdefault(name.lower(), _to_attribute_text(value))
        return tuple(
            overrides.get(column, value) for column, value in zip(self.rule_columns, values, strict=True)
        )


@dataclass(frozen=True, eq=False)
class ConstraintIndex:
    """It is immutable, so threads can share it. The default has no rules."""

    base: RankingConstraints  # caps, calibration and new_share
    selector: AttributeSelector | None = None
    group_rules: GroupRules | None = None
    has_multipliers: bool = False  # whether any rule is not a pin
    values_by_user: Mapping[str | None, GroupValues] | None = None
    effects: UserEffects | None = None
    effect_ranges: Mapping[str | None, slice] | None = None  # by user id, its entries of `effects`
    is_time_dependent: bool = False  # whether a rule's result may change while the data does not

    def get_constraints(
        self, user_id: str | None = None, user_attributes: UserAttributes | None = None
    ) -> RankingConstraints:
        """Return the constraints of one user, which hold for any user key. A group's users get the same object."""
        if self.group_rules is None or self.selector is None:
            return self.base
        stored_values = (self.values_by_user or {}).get(user_id, self.selector.missing_values)
        constraints, pair_multipliers, pin_ranks = self._get_group(
            self.selector.apply(stored_values, user_attributes)
        )
        if self.effects is None or (entries := (self.effect_ranges or {}).get(user_id)) is None:
            return constraints
        _, titles, multipliers, ranks = self.group_rules.compute_overrides(
            pair_multipliers, self.effects.take(entries)
        )
        if constraints.multipliers is not None:
            user_multipliers = constraints.multipliers.copy()
            user_multipliers[titles] = multipliers
            constraints = replace(constraints, multipliers=user_multipliers)
        if (ranks < NO_PIN).any():
            user_ranks = pin_ranks.copy()
            user_ranks[titles] = np.minimum(pin_ranks[titles], ranks)
            constraints = replace(constraints, pins=Pins.from_ranks(user_ranks))
        return constraints

    @cached_property
    def _get_group(self) -> Callable[[GroupValues], tuple[RankingConstraints, np.ndarray, np.ndarray]]:
        rules = self.group_rules
        assert rules is not None

        @lru_cache(
            maxsize=max(4, _MAX_CACHED_ELEMENTS // (len(rules.pair_titles) + 2 * rules.title_count + 1))
        )
        def compute_group(values: GroupValues) -> tuple[RankingConstraints, np.ndarray, np.ndarray]:
            pair_multipliers, pin_ranks = (
                rules.compute_pair_multipliers(values),
                rules.compute_pin_ranks(values),
            )
            multipliers = rules.to_title_multipliers(pair_multipliers).astype(np.float64)
            constraints = replace(
                self.base,
                multipliers=multipliers if self.has_multipliers else None,
                pins=Pins.from_ranks(pin_ranks),
            )
            return constraints, pair_multipliers, pin_ranks

        return compute_group


def _to_attribute_text(value: Any) -> str:
    """The same as `_hiersql.to_attribute_text`."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return match[1] if (match := _INTEGRAL_DECIMAL.fullmatch(text)) else text
