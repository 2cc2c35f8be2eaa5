"""Estimates of the cluster's work, with which `tune` reserves time for its test and its refit."""

import math
from functools import cached_property

from hiersql.backends.spark import estimators
from hiersql.backends.spark.driver import BYTES_PER_ROW
from hiersql.backends.spark.partitions import PartitionedInteractions
from hiersql.evaluation.backend_costs import BackendCapacity, BackendFit
from hiersql.models.base import Model
from hiersql.models.factorization.als import ALS
from hiersql.utils import memory, parallel, timeout
from hiersql.utils.errors import HiersqlError

# The CPU time of a distributed fit or ranking, relative to the local one.
_CPU_RATIO = 2
# The fixed cost of a fit, in jobs that only read the partitions.
_JOBS_PER_FIT = 16
_JOBS_PER_SWEEP = 3
# A search holds the interactions and several folds.
_SEARCH_BYTES_PER_ROW = 4 * BYTES_PER_ROW


class ClusterCosts:
    def __init__(self, interactions: PartitionedInteractions) -> None:
        self._interactions = interactions

    def get_capacity(self) -> BackendCapacity:
        return BackendCapacity(
            rank_scale=self._time_scale,
            stores_candidates=not self._interactions.is_external,
            max_search_interactions=memory.get_available_memory() / _SEARCH_BYTES_PER_ROW,
        )

    def estimate_fit(self, model: Model) -> BackendFit:
        """The number of interactions bounds that of the ratings."""
        job_count = _JOBS_PER_FIT + (_JOBS_PER_SWEEP * model.sweeps if isinstance(model, ALS) else 0)
        overhead_seconds = job_count * self._job_seconds
        if estimators.has_distributed_fit(model):
            return BackendFit(self._time_scale, overhead_seconds)
        try:
            estimators.check_driver_fit(model, self._interactions.row_count)
        except HiersqlError as error:
            return BackendFit(overhead_seconds=math.inf, refusal=str(error))
        return BackendFit(overhead_seconds=overhead_seconds)

    @property
    def _time_scale(self) -> float:
        cluster = self._interactions.cluster
        core_count = min(cluster.context.defaultParallelism, self._interactions.partition_count)
        return _CPU_RATIO * parallel.get_thread_count() / core_count

    @cached_property
    def _job_seconds(self) -> float:
        """The fixed cost of a job: that of one wave of tasks, whose partitions are persisted by now."""
        start_time = timeout.get_time()
        self._interactions.cluster.collect_first(self._interactions.map_partitions(lambda partition: None))
        return timeout.get_time() - start_time
