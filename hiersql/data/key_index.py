"""Lookup from the warehouse's integer keys to array indices."""

import numpy as np


class KeyIndex:
    """A callable that returns the index of each key in `known_keys`, or -1 for an unknown key."""

    def __init__(self, known_keys: np.ndarray) -> None:
        # The table has a -1 at both ends, to which keys outside its range are clipped.
        self._base_key = int(known_keys.min(initial=0)) - 1
        self._table = np.full(int(known_keys.max(initial=0)) + 2 - self._base_key, -1, np.int32)
        self._table[self._to_offsets(known_keys)] = np.arange(len(known_keys))

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        return self._table.take(self._to_offsets(keys), mode="clip")

    def _to_offsets(self, keys: np.ndarray) -> np.ndarray:
        return np.subtract(keys, self._base_key, dtype=np.intp)


def get_indices(known_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return KeyIndex(known_keys)(keys)
