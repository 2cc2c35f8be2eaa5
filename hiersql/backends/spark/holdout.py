"""The protocol `holdout` in partitions, with the split of the local engine."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from hiersql.backends.spark.partitions import PartitionedInteractions, PartitionSource
from hiersql.data.dataset import Data
from hiersql.data.key_index import get_indices
from hiersql.datasets import load_dataset
from hiersql.datasets.rules import read_warehouse_rules
from hiersql.datasets.source import DataSource
from hiersql.datasets.training_views import may_read_logs
from hiersql.evaluation.splitters import RandomSplitter
from hiersql.models.base import Model
from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.interface import format_option


@dataclass(frozen=True, eq=False, kw_only=True)
class PartitionedRandomSplitter(RandomSplitter):
    """Gives any subset of the users the draws that `Data.split_randomly` gives them among all users.

    That is one stream, with a draw for each entry of R and then one for each row. `shares` has one element.
    """

    user_keys: np.ndarray  # the rows of R
    indptr: np.ndarray

    @classmethod
    def from_splitter(
        cls, splitter: RandomSplitter, interactions: PartitionedInteractions, model: Model
    ) -> Self:
        def read_history_lengths(partition: PartitionSource) -> tuple[np.ndarray, np.ndarray]:
            data = load_dataset(partition, splitter.target, model)
            return data.user_keys, data.history_lengths

        source = DataSource(interactions.snapshot)
        with source.read() as db:
            user_keys = source.read_user_keys(db)
        keys, lengths = map(
            np.concatenate, zip(*interactions.collect_partitions(read_history_lengths), strict=True)
        )
        indptr = np.concatenate([[0], np.cumsum(lengths[get_indices(keys, user_keys)], dtype=np.int64)])
        return cls(**vars(splitter), user_keys=user_keys, indptr=indptr)

    def _split_share(self, data: Data, share: float, seed: int) -> tuple[Data, csr_array]:
        rows = get_indices(self.user_keys, data.user_keys)
        entry_draws = _draw_ranges(seed, self.indptr[rows], data.history_lengths)
        row_draws = _draw_ranges(seed, self.indptr[-1] + rows, np.ones(len(rows), int))
        return data.split_by_draws(share, entry_draws, row_draws)


def check_holdout_rules(source: DataSource, configs: Iterable[Model]) -> None:
    """Raise if a rule reads the logs, since a partition cannot hide the held-out titles of the others from it."""
    with source.read() as db:
        queries = {query for config in (read_warehouse_rules(db), *configs) for _, query in config.rules}
        if any(may_read_logs(db, query) for query in queries):
            raise InvalidArgumentError(
                f"On Spark, a rule that reads the logs would see what {format_option('protocol', 'holdout')} "
                f"hides. Choose another protocol, or evaluate without {format_option('engine', 'spark')}."
            )


def _draw_ranges(seed: int, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the ascending, disjoint ranges of `default_rng(seed).random()`, without generating the rest."""
    bit_generator = np.random.PCG64(seed)
    random = np.random.Generator(bit_generator)
    ranges, offset = [np.empty(0)], 0
    for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
        bit_generator.advance(start - offset)
        ranges.append(random.random(length))
        offset = start + length
    return np.concatenate(ranges)
