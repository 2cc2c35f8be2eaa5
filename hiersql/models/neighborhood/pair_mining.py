"""Counting the pairs of titles in baskets, and selecting each title's best. `Association` defines the weights."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from hiersql.kernels.jit import int64, jit_inline, jit_no_refcount, prefetch
from hiersql.kernels.sparse import NO_LIMIT, CSRView, filter_indptr, get_row_range, to_csr_view
from hiersql.kernels.top_k import allocate_sort_keys, pack_sort_key, sort_top_keys, unpack_index, unpack_value
from hiersql.models.neighborhood.similarity import MAX_NEIGHBORS
from hiersql.utils import parallel
from hiersql.utils.errors import InvalidArgumentError

# Chosen on a validation period of the Complete Journey.
_COUNT_SHRINKAGE = 20
_SOURCE_EXPONENT = 0.75
_TITLE_EXPONENT = 0.25
_LIFT_SHRINKAGE = 5
_MAX_LIFT = 8
_PREFETCH_DISTANCE = 4  # in baskets


class MinedPairs(NamedTuple):
    weights: csr_array  # (title_count, title_count), each row best first
    pair_counts: np.ndarray  # by entry of `weights`
    basket_counts: np.ndarray  # by title


class _Statistics(NamedTuple):
    """A title's mass is the number of other titles in its baskets, divided by the root of that sum over all titles.

    The product of two masses is the expected number of pairs.
    """

    masses: np.ndarray
    source_scales: np.ndarray
    title_scales: np.ndarray
    segments: np.ndarray  # each title's segment index
    segment_masses: np.ndarray
    segment_weight: float
    min_baskets: int


class _Workspace(NamedTuple):
    """One thread's buffers. Counts are relative to a base that grows with each row, so they are never cleared."""

    title_counts: np.ndarray
    segment_counts: np.ndarray
    candidates: np.ndarray
    keys: np.ndarray


class _Output(NamedTuple):
    """The title j has the offsets from `starts[j]` to `starts[j + 1]`. Unused ones keep the weight 0."""

    starts: np.ndarray
    indices: np.ndarray
    weights: np.ndarray
    pair_counts: np.ndarray


def mine_pairs(
    baskets: csr_array,
    k: int,
    min_baskets: int,
    segments: np.ndarray | None,
    segment_weight: float,
    total_partner_counts: np.ndarray | None = None,
) -> MinedPairs:
    """Return each title's `k` best partners in the binary `baskets`. `segments` has each title's segment index.

    If `baskets` has only the titles of some segments, `total_partner_counts` is `count_partners` of the whole baskets.
    """
    title_count = baskets.shape[1]
    if segments is None:
        segments, segment_weight = np.arange(title_count), 0
    baskets_by_title = baskets.T.tocsr()
    basket_counts = np.diff(baskets_by_title.indptr).astype(np.int32)
    partner_counts = count_partners(baskets)
    if total_partner_counts is None:
        total_partner_counts = partner_counts
    masses = total_partner_counts / np.sqrt(max(total_partner_counts.sum(), 1))
    statistics = _Statistics(
        masses,
        (basket_counts + float(_COUNT_SHRINKAGE)) ** -_SOURCE_EXPONENT,
        (basket_counts + float(_COUNT_SHRINKAGE)) ** -_TITLE_EXPONENT,
        segments.astype(np.uint32),
        np.bincount(segments, masses),
        float(segment_weight),
        min_baskets,
    )
    max_lengths = np.minimum(partner_counts // min_baskets, min(k, title_count)) * (
        basket_counts >= min_baskets
    )
    output = _allocate_output(max_lengths.astype(np.int64))
    titles_by_segment = csr_array((np.ones(title_count, np.float32), (segments, np.arange(title_count))))
    views = [to_csr_view(matrix) for matrix in (titles_by_segment, baskets_by_title, baskets)]

    def mine_range(start: int, stop: int) -> None:
        workspace = _Workspace(
            np.zeros(title_count, np.int32),
            np.zeros(titles_by_segment.shape[0], np.int64),
            np.empty(title_count + 1, np.uint32),
            allocate_sort_keys(title_count),
        )
        _mine_segments(*views, start, stop, statistics, workspace, output)

    parallel.parallel_for(mine_range, titles_by_segment.shape[0], min_chunk_size=1)
    is_used = output.weights > 0
    indptr = filter_indptr(output.starts, is_used).astype(np.int32)
    weights = csr_array(
        (output.weights[is_used], output.indices[is_used], indptr), (title_count, title_count)
    )
    return MinedPairs(weights, output.pair_counts[is_used], basket_counts)


def count_partners(baskets: csr_array) -> np.ndarray:
    """Return, for each title, the number of other titles in its baskets."""
    return baskets.T @ (np.diff(baskets.indptr) - 1.0)


def _allocate_output(max_lengths: np.ndarray) -> _Output:
    starts = np.concatenate([[0], np.cumsum(max_lengths)])
    if (size := starts[-1]) > MAX_NEIGHBORS:
        raise InvalidArgumentError(
            f"Up to {size:,} rules exceed the limit of {MAX_NEIGHBORS:,}. Set a smaller k or a larger min_baskets."
        )
    return _Output(starts, np.zeros(size, np.int32), np.zeros(size, np.float32), np.zeros(size, np.int32))


@jit_no_refcount
def _mine_segments(
    titles_by_segment: CSRView,
    baskets_by_title: CSRView,
    baskets: CSRView,
    start: int,
    stop: int,
    statistics: _Statistics,
    workspace: _Workspace,
    output: _Output,
) -> None:
    """Write the rows of the titles of the segments from `start` to `stop`."""
    title_base = np.int32(0)
    next_segment_base = int64(0)
    for segment in range(start, stop):
        first_member, last_member = get_row_range(titles_by_segment, segment, NO_LIMIT)
        segment_base = next_segment_base
        if statistics.segment_weight:
            for member in range(first_member, last_member):
                next_segment_base += _count_segment_pairs(
                    titles_by_segment.indices[member],
                    baskets_by_title,
                    baskets,
                    statistics,
                    workspace,
                    segment_base,
                )
        for member in range(first_member, last_member):
            title = titles_by_segment.indices[member]
            if output.starts[title] < output.starts[title + 1]:
                candidate_count = _count_title_pairs(
                    title, baskets_by_title, baskets, statistics.min_baskets, workspace, title_base
                )
                _write_best_pairs(
                    title, candidate_count, statistics, workspace, title_base, segment_base, output
                )
                title_base = workspace.title_counts[title]


@jit_inline
def _get_basket_range(
    baskets_by_title: CSRView, entry: np.uint64, baskets: CSRView
) -> tuple[np.uint64, np.uint64]:
    """Return the range of the titles of the basket at `entry`, and prefetch those of the following baskets."""
    last_entry = len(baskets_by_title.indices) - 1
    prefetch(
        baskets.indptr,
        baskets_by_title.indices[np.uint64(min(int64(entry) + 3 * _PREFETCH_DISTANCE, last_entry))],
    )
    next_start = baskets.indptr[
        baskets_by_title.indices[np.uint64(min(int64(entry) + _PREFETCH_DISTANCE, last_entry))]
    ]
    prefetch(baskets.indices, int64(next_start))
    prefetch(baskets.indices, int64(next_start) + 16)
    return get_row_range(baskets, baskets_by_title.indices[entry], NO_LIMIT)


@jit_inline
def _count_segment_pairs(
    title: int,
    baskets_by_title: CSRView,
    baskets: CSRView,
    statistics: _Statistics,
    workspace: _Workspace,
    base: int,
) -> int:
    """Count the other titles in the baskets of `title` by segment. Return an upper bound of any count's increase."""
    counts, segments = workspace.segment_counts, statistics.segments
    first_entry, last_entry = get_row_range(baskets_by_title, title, NO_LIMIT)
    line_count = int64(0)
    for entry in range(first_entry, last_entry):
        start, stop = _get_basket_range(baskets_by_title, entry, baskets)
        line_count += int64(stop - start)
        for offset in range(start, stop):
            segment = segments[baskets.indices[offset]]
            counts[segment] = max(counts[segment], base) + 1
    counts[segments[title]] -= int64(last_entry - first_entry)
    return line_count


@jit_inline
def _count_title_pairs(
    title: int,
    baskets_by_title: CSRView,
    baskets: CSRView,
    min_baskets: int,
    workspace: _Workspace,
    base: np.int32,
) -> int:
    """Count the titles in the baskets of `title`. Return the number of candidates, which reached `min_baskets`."""
    counts, candidates = workspace.title_counts, workspace.candidates
    first_entry, last_entry = get_row_range(baskets_by_title, title, NO_LIMIT)
    candidate_count = int64(0)
    for entry in range(first_entry, last_entry):
        start, stop = _get_basket_range(baskets_by_title, entry, baskets)
        for offset in range(start, stop):
            other = baskets.indices[offset]
            count = max(counts[other], base) + 1
            counts[other] = count
            candidates[np.uint64(candidate_count)] = other
            candidate_count += count - base == min_baskets
    return candidate_count


@jit_inline
def _write_best_pairs(
    title: int,
    candidate_count: int,
    statistics: _Statistics,
    workspace: _Workspace,
    title_base: np.int32,
    segment_base: int,
    output: _Output,
) -> None:
    segment_mass = statistics.segment_masses[statistics.segments[title]]
    key_count = int64(0)
    for other in workspace.candidates[:candidate_count]:
        excess = (
            workspace.title_counts[other] - title_base - statistics.masses[title] * statistics.masses[other]
        )
        if excess <= 0 or other == title:
            continue
        weight = excess * statistics.source_scales[title] * statistics.title_scales[other]
        if statistics.segment_weight:
            segment = statistics.segments[other]
            lift = (workspace.segment_counts[segment] - segment_base + _LIFT_SHRINKAGE) / (
                segment_mass * statistics.segment_masses[segment] + _LIFT_SHRINKAGE
            )
            weight *= min(lift, _MAX_LIFT) ** statistics.segment_weight
        workspace.keys[key_count] = pack_sort_key(np.float32(weight), other)
        key_count += 1
    start = output.starts[title]
    for rank in range(sort_top_keys(workspace.keys, key_count, output.starts[title + 1] - start)):
        other = unpack_index(workspace.keys[rank])
        output.indices[start + rank] = other
        output.weights[start + rank] = unpack_value(workspace.keys[rank])
        output.pair_counts[start + rank] = workspace.title_counts[other] - title_base
