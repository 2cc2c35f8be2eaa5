"""Inference on LightGBM's model text. Each split is applied to a block of rows with SIMD, which LightGBM cannot do."""

import re
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from hiersql.kernels.jit import jit_kernel
from hiersql.models.ensembles import boosting
from hiersql.utils import parallel

_BLOCK_SIZE = 256
# A bin and a node index are one byte each, so that a vector register holds as many rows as possible.
_MAX_THRESHOLDS_PER_COLUMN = 127
_MAX_LEAVES = 128
# The bit flags of a split's `decision_type`.
_CATEGORICAL = 1
_MISSING_GOES_LEFT = 2
_ZERO_IS_MISSING = 4
_NAN_IS_MISSING = 8


class BinnedColumns(NamedTuple):
    """A column's bin is the number of its thresholds below the feature's value. A feature may have several columns."""

    feature_indices: np.ndarray
    nan_values: np.ndarray  # -inf if NaN goes left in all splits on the column, and NaN if it goes right
    threshold_offsets: np.ndarray  # (column_count + 1,)
    thresholds: np.ndarray


class TreeEnsemble(NamedTuple):
    """The splits of all trees, each before its children. A child is a split index in its tree, or the leaf `~child`."""

    columns: BinnedColumns
    tree_offsets: np.ndarray  # (tree_count + 1,), into the split arrays
    column_indices: np.ndarray
    max_left_bins: np.ndarray
    left_children: np.ndarray
    right_children: np.ndarray
    leaf_values: np.ndarray


def predict_raw_scores(model_text: str, feature_columns: np.ndarray) -> np.ndarray:
    """Return the log odds of a binary model's `predict`. `feature_columns` is float32 (feature_count, row_count)."""
    return _sum_trees(model_text, feature_columns) * _get_log_odds_scale(model_text)


@lru_cache(maxsize=4)
def _get_log_odds_scale(model_text: str) -> float:
    """Return the factor that `predict` applies to the sum of the trees: `sigmoid`, and the mean for `boosting=rf`."""
    sigmoid = re.search(r"^objective=.* sigmoid:(\S+)", model_text, re.MULTILINE)
    is_averaged = re.search("^average_output$", model_text, re.MULTILINE)
    tree_count = len(re.findall("^Tree=", model_text, re.MULTILINE))
    return (float(sigmoid[1]) if sigmoid else 1) / (tree_count if is_averaged else 1)


def _sum_trees(model_text: str, feature_columns: np.ndarray) -> np.ndarray:
    if (trees := _parse_trees(model_text)) is None:
        return boosting.predict_booster(model_text, feature_columns.T, raw_score=True)
    sums = np.zeros(feature_columns.shape[1])
    add_range = partial(_add_leaf_values, trees, np.ascontiguousarray(feature_columns), sums)
    parallel.parallel_for(add_range, len(sums), 8 * _BLOCK_SIZE)
    return sums


@lru_cache(maxsize=4)
def _parse_trees(model_text: str) -> TreeEnsemble | None:
    """Return None for what the kernel does not support.

    That is `linear_tree`, `zero_as_missing`, categorical splits and more than `_MAX_LEAVES` leaves.
    """

    def parse_field(name: str, dtype: type) -> np.ndarray:
        return np.array(" ".join(re.findall(f"^{name}=(.*)", model_text, re.MULTILINE)).split(), dtype)

    decision_types = parse_field("decision_type", np.int32)
    if parse_field("is_linear", int).any() or (decision_types & (_CATEGORICAL | _ZERO_IS_MISSING)).any():
        return None
    leaf_counts = parse_field("num_leaves", int)
    if leaf_counts.max(initial=0) > _MAX_LEAVES:
        return None
    thresholds = parse_field("threshold", float)
    with np.errstate(over="ignore"):
        rounded = thresholds.astype(np.float32)
    columns, column_indices, max_left_bins = _bin_splits(
        parse_field("split_feature", np.int64),
        # For a feature that was never missing in training, LightGBM treats NaN as 0.
        np.where(decision_types & _NAN_IS_MISSING, decision_types & _MISSING_GOES_LEFT > 0, thresholds >= 0),
        # Rounding down preserves `value <= threshold` for every float32 value.
        np.where(rounded > thresholds, np.nextafter(rounded, np.float32(-np.inf)), rounded),
    )
    return TreeEnsemble(
        columns=columns,
        tree_offsets=np.concatenate([[0], np.cumsum(leaf_counts - 1)]),
        column_indices=column_indices,
        max_left_bins=max_left_bins,
        left_children=parse_field("left_child", np.int8),
        right_children=parse_field("right_child", np.int8),
        leaf_values=parse_field("leaf_value", float),
    )


def _bin_splits(
    feature_indices: np.ndarray, nan_goes_left: np.ndarray, thresholds: np.ndarray
) -> tuple[BinnedColumns, np.ndarray, np.ndarray]:
    """Return the columns, and for each split its column and the largest bin that goes left."""
    conditions, condition_indices = np.unique(
        np.column_stack([2 * feature_indices + nan_goes_left, thresholds]), axis=0, return_inverse=True
    )
    keys = conditions[:, 0].astype(np.int64)
    bins = (np.arange(len(keys)) - np.searchsorted(keys, keys)) % _MAX_THRESHOLDS_PER_COLUMN
    column_starts = np.flatnonzero(bins == 0)
    columns = BinnedColumns(
        feature_indices=keys[column_starts] // 2,
        nan_values=np.where(keys[column_starts] % 2, -np.inf, np.nan).astype(np.float32),
        threshold_offsets=np.append(column_starts, len(keys)),
        thresholds=conditions[:, 1].astype(np.float32),
    )
    column_indices = (np.cumsum(bins == 0) - 1).astype(np.uint32)
    return columns, column_indices[condition_indices], bins.astype(np.int8)[condition_indices]


@jit_kernel
def _add_leaf_values(
    trees: TreeEnsemble, feature_columns: np.ndarray, out: np.ndarray, start: int, stop: int
) -> None:
    columns = trees.columns
    values = np.zeros(_BLOCK_SIZE, np.float32)
    counts = np.empty(_BLOCK_SIZE, np.int32)
    bins = np.empty((len(columns.feature_indices), _BLOCK_SIZE), np.int8)
    current_nodes = np.empty(_BLOCK_SIZE, np.int8)
    for block_start in range(start, stop, _BLOCK_SIZE):
        sums = out[block_start : min(block_start + _BLOCK_SIZE, stop)]
        for column in range(len(bins)):
            feature = feature_columns[columns.feature_indices[column], block_start:]
            nan_value = columns.nan_values[column]
            for row in range(len(sums)):
                values[row] = feature[row] if feature[row] == feature[row] else nan_value
            for row in range(_BLOCK_SIZE):
                counts[row] = 0
            for offset in range(columns.threshold_offsets[column], columns.threshold_offsets[column + 1]):
                threshold = columns.thresholds[offset]
                for row in range(_BLOCK_SIZE):
                    counts[row] += not values[row] <= threshold
            for row in range(_BLOCK_SIZE):
                bins[column, row] = counts[row]
        for tree in range(len(trees.tree_offsets) - 1):
            root, end = trees.tree_offsets[tree], trees.tree_offsets[tree + 1]
            # A tree without splits has only leaf 0.
            for row in range(_BLOCK_SIZE):
                current_nodes[row] = 0 if root < end else ~0
            for split in range(root, end):
                split_column, max_left_bin = trees.column_indices[split], trees.max_left_bins[split]
                node, left, right = (
                    np.int8(split - root),
                    trees.left_children[split],
                    trees.right_children[split],
                )
                for row in range(_BLOCK_SIZE):
                    child = left if bins[split_column, row] <= max_left_bin else right
                    # An arithmetic select: AVX2 has no conditional store of bytes, which LLVM would emulate.
                    current_nodes[row] ^= (child ^ node) & -np.int8(current_nodes[row] == node)
            # Each tree has one more leaf than splits, so its leaves start at root + tree.
            for row in range(len(sums)):
                sums[row] += trees.leaf_values[np.uint64(root + tree + ~current_nodes[row])]
