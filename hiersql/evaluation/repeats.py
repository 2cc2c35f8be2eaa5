"""The share of a split's held-out interactions that repeat earlier titles."""

from datetime import datetime

from hiersql.datasets.source import DataSource
from hiersql.datasets.warnings import HeldOutInteractions, warn_about_repeats
from hiersql.evaluation.request_splitters import LeaveLastOutSplitter
from hiersql.evaluation.splitters import GivenSplitter, Splitter, TimeSplitter
from hiersql.models.base import Model

_AFTER_ALL_INTERACTIONS = datetime(9999, 1, 1)


class RepeatCheck:
    """Runs `warn_about_repeats` once for all configurations with the same ground truth."""

    def __init__(self, source: DataSource, splitter: Splitter) -> None:
        self._source = source
        self._target = splitter.target
        self._is_cart = splitter.protocol == "basket"  # its history has no earlier purchases
        self._held_out = _get_held_out_interactions(splitter)
        self._shares: dict[tuple[float | None, bool, bool], float | None] = {}

    def check(self, model: Model) -> float | None:
        """Return the share of repeats among the held-out interactions if it caused a warning."""
        if self._is_cart:
            return None
        key = (model.min_portion, model.recommend_seen, "recommend_seen" in model.model_fields_set)
        if key not in self._shares:
            self._shares[key] = warn_about_repeats(self._source, self._target, model, self._held_out)
        return self._shares[key] if self._held_out else None


def _get_held_out_interactions(splitter: Splitter) -> HeldOutInteractions | None:
    """Return None for a protocol that holds out titles with all their interactions."""
    user_keys = splitter.test_users.keys if splitter.test_users else None
    match splitter:
        case TimeSplitter():
            return HeldOutInteractions(user_keys, since=splitter.windows[0][0], until=splitter.windows[-1][1])
        case LeaveLastOutSplitter():
            return HeldOutInteractions(user_keys, is_last_only=True)
        case GivenSplitter():
            return HeldOutInteractions(
                user_keys, since=_AFTER_ALL_INTERACTIONS, test_interactions=splitter.test_interactions
            )
    return None
