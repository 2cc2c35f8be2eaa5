"""The base class of the ensembles: their shared parameters, member training and choice of validation splits."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Literal, Self

import numpy as np
from pydantic import Field

from hiersql.data.dataset import MICROSECONDS_PER_DAY, Data
from hiersql.models.base import Model, TrainedModel
from hiersql.models.ensembles import splits
from hiersql.models.ensembles.lightgbm_parameters import LightGBMParameters
from hiersql.models.ensembles.members import INHERITED_PARAMETERS, Members, parse_members, serialize_member
from hiersql.utils.errors import HiersqlError
from hiersql.utils.logging import logger, suppress_logging

_MIN_VALIDATION_USERS = 10
# Every other protocol has the `holdout` of its own name.
_RANDOM_PROTOCOLS = ("loo", "holdout")


def is_significant_improvement(model_ndcg: np.ndarray, baseline_ndcg: np.ndarray, margin: float = 0) -> bool:
    """Return whether the mean of the paired per-user differences exceeds its standard error.

    A `margin` lowers the baseline by that share of its mean, which gives a test of non-inferiority.
    """
    differences = model_ndcg - baseline_ndcg
    if len(differences) < _MIN_VALIDATION_USERS:
        return False
    standard_error = differences.std(ddof=1) / np.sqrt(len(differences))
    return bool(differences.mean() + margin * baseline_ndcg.mean() > standard_error)


class Ensemble(Model):
    """A model that is trained on its members' predictions for held-out interactions."""

    fit_uses_ranking_params = True

    members: Members
    holdout: Literal["auto", "time", "replay", "last", "given", "grouped", "random"] = Field(
        "auto", description="The protocol of the validation split. By default the evaluation's, else replay."
    )
    holdout_share: float = Field(0.1, gt=0, le=0.5, description="The share of interactions in a period.")
    period: float | None = Field(
        None, gt=0, le=100_000, description="A period's length in days, instead of `holdout_share`."
    )
    ndcg_at: int = Field(20, ge=1, le=1000, description="The NDCG cutoff at which members are evaluated.")
    lightgbm: LightGBMParameters = Field({}, description="LightGBM parameters, as `name=value+name=value`.")

    def with_protocol(self, protocol: str) -> Self:
        holdout = "random" if protocol in _RANDOM_PROTOCOLS else {"basket": "replay"}.get(protocol, protocol)
        config = self.with_params(holdout=holdout) if self.holdout == "auto" else self
        members = tuple(member.with_protocol(protocol) for member in self.members)
        return config if members == self.members else config.with_params(members=members)

    def is_reproducible(self) -> bool:
        return super().is_reproducible() and all(member.is_reproducible() for member in self.members)

    def get_optional_inputs(self) -> set[str]:
        member_inputs = (config.get_optional_inputs() for config in self.get_member_configs())
        return super().get_optional_inputs().union(*member_inputs)

    def has_default_members(self) -> bool:
        default_members = parse_members(type(self).model_fields["members"].default)
        return list(map(serialize_member, self.members)) == list(map(serialize_member, default_members))

    def get_member_configs(self) -> list[Model]:
        """Return `members` with the parameters that they inherit from the ensemble."""
        inherited_params = {name: getattr(self, name) for name in INHERITED_PARAMETERS - {"live_model"}}
        return [member.with_params(**inherited_params) for member in self.members]

    def train_member(self, config: Model, data: Data, seed: int) -> TrainedModel:
        # A default member's log messages concern parameters that the user did not set.
        with suppress_logging() if self.has_default_members() else nullcontext():
            return config.train(data, seed)

    def train_members(self, configs: list[Model], data: Data, seed: int) -> list[TrainedModel]:
        """Train `configs`, skipping a default member that cannot be trained on `data`."""
        members = []
        for config in configs:
            try:
                members.append(self.train_member(config, data, seed))
            except HiersqlError as error:
                if len(configs) == 1 or not self.has_default_members():
                    raise HiersqlError(f"In {self.name}, the member {config.name} failed: {error}") from error
                logger.info("%s skips its default member %s: %s", self.name, config.name, error)
        return members

    def compute_period_microseconds(self, data: Data) -> int | None:
        """Return the duration of a validation period, or None if `data` has no usable timestamps."""
        requires_times = self.holdout in ("time", "replay", "last") or self.period
        if not data.ratings.nnz or not (requires_times or data.has_times):
            return None
        if self.period is None:
            return splits.estimate_period_microseconds(data, self.holdout_share)
        # Raises if `data` has no timestamps.
        _ = data.events
        return max(1, int(self.period * MICROSECONDS_PER_DAY))

    def splits_by_time(self, period_microseconds: int | None) -> bool:
        return period_microseconds is not None and self.holdout not in ("random", "grouped", "last")

    def splits_by_replay(self, period_microseconds: int | None) -> bool:
        return period_microseconds is not None and self.holdout in ("auto", "replay")

    def iter_validation_splits(self, data: Data, seed: int) -> Iterator[splits.ValidationSplit]:
        """Return the splits of `holdout`, or grouped random ones if it needs times that `data` lacks."""
        is_random = self.holdout == "random"
        ignores_times = is_random or self.holdout == "grouped"
        period_microseconds = None if ignores_times else self.compute_period_microseconds(data)
        if period_microseconds is None:
            return splits.iter_random_splits(
                data, self.holdout_share, seed, is_grouped=not is_random, recommend_seen=self.recommend_seen
            )
        if self.holdout == "last":
            return splits.iter_last_splits(data, recommend_seen=self.recommend_seen)
        if self.splits_by_replay(period_microseconds):
            return splits.iter_replay_splits(
                data, period_microseconds, seed, recommend_seen=self.recommend_seen
            )
        return splits.iter_time_splits(data, period_microseconds, recommend_seen=self.recommend_seen)
