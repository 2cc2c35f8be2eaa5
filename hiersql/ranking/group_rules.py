"""The effect of rules on titles, for a group of users with equal attributes and for single users.

Rules match pairs of a title and one of its items. A title's multiplier is the largest among its pairs, so it is
eligible if one item passes every rule. sql/templates/parts/rules.sql.j2 defines the same in SQL.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

NO_PIN = np.iinfo(np.int32).max

# By rule, the user's value of its column: '' for a rule for all users, and None if the value is missing.
type GroupValues = tuple[str | None, ...]


class Matches(NamedTuple):
    pair_indices: np.ndarray
    values: np.ndarray  # the boost or rank of each pair


NO_MATCHES = Matches(np.empty(0, np.int32), np.empty(0))


class UserEffects(NamedTuple):
    """What the rules on user_id do to pairs, sorted by user and pair."""

    user_indices: np.ndarray
    pair_indices: np.ndarray
    multipliers: np.ndarray
    pin_ranks: np.ndarray  # 0 for no pin

    def take(self, selection: np.ndarray | slice) -> UserEffects:
        return UserEffects(*(column[selection] for column in self))


@dataclass(frozen=True)
class GroupRule:
    """A rule that does not select single users."""

    action: str
    matches_by_value: Mapping[str, Matches]
    group_count: int  # the distinct values in the rule's rows and in its column of the users table

    def get_matches(self, value: str | None) -> Matches:
        return self._matches_without_value if value is None else self.matches_by_value.get(value, NO_MATCHES)

    @cached_property
    def _matches_without_value(self) -> Matches:
        """An `allow` matches what it allows to every group, and a `deny` what it denies to any."""
        if self.action not in ("allow", "deny") or not self.matches_by_value:
            return NO_MATCHES
        counts = np.bincount(np.concatenate([entry.pair_indices for entry in self.matches_by_value.values()]))
        pair_indices = np.flatnonzero(counts >= (self.group_count if self.action == "allow" else 1))
        return Matches(pair_indices, np.ones(len(pair_indices)))


@dataclass(frozen=True)
class GroupRules:
    rules: Sequence[GroupRule]
    pair_titles: np.ndarray  # the title index of each pair, ascending
    title_count: int
    has_user_allow: bool  # whether a pair needs an entry in `UserEffects` to be eligible

    def compute_pair_multipliers(self, values: GroupValues) -> np.ndarray:
        multipliers = np.ones(len(self.pair_titles))
        for rule, value in zip(self.rules, values, strict=True):
            pair_indices, boosts = rule.get_matches(value)
            if rule.action == "allow":
                is_allowed = np.zeros(len(multipliers), bool)
                is_allowed[pair_indices] = True
                multipliers *= is_allowed
            elif rule.action != "pin":
                multipliers[pair_indices] *= boosts if rule.action == "boost" else 0
        return multipliers

    def to_title_multipliers(self, pair_multipliers: np.ndarray) -> np.ndarray:
        """Return the multipliers of a user whom no rule on user_id names."""
        multipliers = np.zeros(self.title_count, np.float32)
        if not self.has_user_allow:
            np.maximum.at(multipliers, self.pair_titles, pair_multipliers.astype(np.float32))
        return multipliers

    def compute_pin_ranks(self, values: GroupValues) -> np.ndarray:
        """Return each title's best pinned rank, or NO_PIN."""
        ranks = np.full(self.title_count, NO_PIN, np.int32)
        for rule, value in zip(self.rules, values, strict=True):
            if rule.action == "pin":
                pair_indices, pair_ranks = rule.get_matches(value)
                np.minimum.at(ranks, self.pair_titles[pair_indices], pair_ranks.astype(np.int32))
        return ranks

    def compute_overrides(
        self, pair_multipliers: np.ndarray, effects: UserEffects
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return user index, title index, multiplier and pinned rank for each title that `effects` has for a user.

        `effects` is not empty, and its users are in the group that has `pair_multipliers`.
        """
        titles = self.pair_titles[effects.pair_indices]
        is_first = np.ones(len(titles), bool)
        is_first[1:] = (titles[1:] != titles[:-1]) | (effects.user_indices[1:] != effects.user_indices[:-1])
        first_entries = np.flatnonzero(is_first)
        matched_titles = titles[first_entries]
        matched_values = pair_multipliers[effects.pair_indices] * effects.multipliers
        multipliers = np.maximum.reduceat(matched_values, first_entries)
        if not self.has_user_allow:
            # The title's other pairs keep the group's multipliers.
            starts = self._title_starts[matched_titles]
            lengths = self._title_starts[matched_titles + 1] - starts
            offsets = np.cumsum(lengths) - lengths
            all_values = pair_multipliers[np.repeat(starts - offsets, lengths) + np.arange(lengths.sum())]
            all_values[(offsets - starts)[np.cumsum(is_first) - 1] + effects.pair_indices] = matched_values
            multipliers = np.maximum.reduceat(all_values, offsets)
        ranks = np.minimum.reduceat(np.where(effects.pin_ranks > 0, effects.pin_ranks, NO_PIN), first_entries)
        return effects.user_indices[first_entries], matched_titles, multipliers.astype(np.float32), ranks

    @cached_property
    def _title_starts(self) -> np.ndarray:
        return np.searchsorted(self.pair_titles, np.arange(self.title_count + 1))
