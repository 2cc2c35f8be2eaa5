"""A recommender's rules, pins, caps and calibration, as arrays for the ranker."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.key_index import get_indices
from hiersql.ranking.group_rules import NO_PIN


@dataclass(frozen=True)
class UserMultipliers:
    """Per-user score multipliers. A multiplier of 0 excludes the title."""

    user_keys: np.ndarray
    group_multipliers: np.ndarray  # (group_count, title_count); the rules treat a group's users identically
    group_indices: np.ndarray  # each user's row of `group_multipliers`
    overrides: csr_array  # (user_count, title_count); a stored value, even 0, replaces the group's


@dataclass(frozen=True)
class Pins:
    """The ranks of pinned titles. A title takes the smaller of its group's and its user's rank."""

    group_ranks: csr_array  # (group_count, title_count)
    user_keys: np.ndarray | None = None  # None if the one group has all users
    group_indices: np.ndarray | None = None  # by user
    user_ranks: csr_array | None = None  # (user_count, title_count)

    @staticmethod
    def to_row(ranks: np.ndarray) -> csr_array:
        return csr_array(np.where(ranks < NO_PIN, ranks, 0)[None])

    @staticmethod
    def from_ranks(ranks: np.ndarray) -> Pins | None:
        """Return the pins of all users from a rank or NO_PIN by title, or None if there is none."""
        return Pins(Pins.to_row(ranks)) if (ranks < NO_PIN).any() else None

    def get_ranks(self, user_keys: np.ndarray) -> np.ndarray:
        """Return the rank or NO_PIN for each of `user_keys` and each title."""
        if self.user_keys is None or self.group_indices is None or self.user_ranks is None:
            matrices = [self.group_ranks]
        else:
            user_indices = get_indices(self.user_keys, user_keys)
            matrices = [self.group_ranks[self.group_indices[user_indices]], self.user_ranks[user_indices]]
        ranks = np.full((len(user_keys), self.group_ranks.shape[1]), NO_PIN, np.int32)
        for matrix in matrices:
            dense_ranks = matrix.toarray()
            np.minimum(ranks, dense_ranks, out=ranks, where=dense_ranks > 0)
        return ranks


@dataclass(frozen=True)
class SegmentCaps:
    """A list contains at most `limits[s]` titles of the segment s."""

    members: csr_array  # (title_count, segment_count)
    limits: np.ndarray
    segment_keys: np.ndarray


@dataclass(frozen=True)
class Calibration:
    group_weights: csr_array  # (title_count, group_count); FIXED_POINT_SCALE split evenly within each row
    target_shares: np.ndarray | None  # by group; None to use the shares of each user's history
    strength: float
    # Whether the groups are a user's other titles and their repeats. `group_weights` then has these two rows.
    is_by_repeat: bool = False


@dataclass(frozen=True)
class RankingConstraints:
    """All constraints on a list. The default has none."""

    multipliers: np.ndarray | None = None  # by title, for all users; 0 excludes the title
    user_multipliers: UserMultipliers | None = None
    caps: SegmentCaps | None = None
    calibration: Calibration | None = None
    pins: Pins | None = None
    new_share: float = 0.0

    @property
    def is_balanced_by_repeat(self) -> bool:
        return self.calibration is not None and self.calibration.is_by_repeat

    @property
    def differs_by_user(self) -> bool:
        """Whether the constraints look a row up by its user key."""
        return bool(self.user_multipliers or self.pins)

    @property
    def spans_tiers(self) -> bool:
        """Whether a title of the fallback may precede one of the model."""
        return bool(self.pins or self.new_share or self.is_balanced_by_repeat)

    @property
    def needs_reranking(self) -> bool:
        return bool(self.caps or self.calibration or self.spans_tiers)

    def is_only_mask(self, mask: np.ndarray | None) -> bool:
        """Return whether the constraints do nothing but exclude titles that are False in `mask`."""
        if self.user_multipliers or self.needs_reranking:
            return False
        if self.multipliers is None:
            return True
        return bool(((self.multipliers if mask is None else self.multipliers[mask]) == 1).all())

    def restrict_to(self, mask: np.ndarray | None) -> RankingConstraints:
        """Return constraints that also exclude the titles that are False in `mask`. None excludes nothing."""
        if mask is None:
            return self
        return replace(self, multipliers=mask * (1.0 if self.multipliers is None else self.multipliers))
