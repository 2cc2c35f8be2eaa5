"""A view of a `Data` with the histories of anonymous visitors."""

from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from hiersql.data.dataset import Data, DatasetLoader, Events


def anonymize_histories(data: Data) -> Data:
    """Return the histories of `data` as `recommend_for` receives them: without a user key, and ordered but of age 0."""
    loader = cast("DatasetLoader", _AgelessLoader(data))
    return replace(data, user_keys=np.zeros_like(data.user_keys), loader=loader)


class _AgelessLoader:
    """The loader of `data`, with each history ending at `data.now`, and its distinct times 1 microsecond apart."""

    def __init__(self, data: Data) -> None:
        self._data = data

    def __getattr__(self, name: str) -> Any:
        return getattr(self._data.loader, name)

    @cached_property
    def events(self) -> Events:
        events = self._data.loader.events
        steps = np.cumsum(np.diff(events.times, prepend=events.times[:1]) != 0)
        last_events = np.repeat(events.starts[1:] - 1, np.diff(events.starts))
        return replace(events, times=self._data.now - (steps[last_events] - steps))
