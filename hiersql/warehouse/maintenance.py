"""The methods of `Warehouse` that summarize, delete and compact contents."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from hiersql.db import compaction
from hiersql.maintenance import drop
from hiersql.maintenance.info import INFO_COLUMNS, get_info_rows
from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.forks import guard_methods_against_fork
from hiersql.utils.logging import show_progress
from hiersql.warehouse.arguments import format_options, to_distinct_list
from hiersql.warehouse.base import BaseWarehouse, create_frame

if TYPE_CHECKING:
    import polars as pl

    from hiersql.ingest.options import Columns, Source


@guard_methods_against_fork
class MaintenanceMethods(BaseWarehouse):
    def info(self) -> pl.DataFrame:
        """Return a summary of the data, hierarchies, targets, runs, recommenders and campaigns.

        The column `stale` marks the runs and recommenders whose data has changed since they were created.
        """
        return create_frame(get_info_rows(self.store), INFO_COLUMNS)

    def drop(
        self,
        *,
        run: int | Iterable[int] = (),
        recommender: str | Iterable[str] = (),
        hierarchy: str | Iterable[str] = (),
        campaign: str | Iterable[str] = (),
        stale_runs: bool = False,
    ) -> pl.DataFrame:
        """Delete runs by id, and recommenders, hierarchies and campaigns by name, in one transaction.

        `stale_runs` also deletes all runs whose data has changed. Return one row per deleted object.
        """
        deletions = [
            (kind, name, drop_object)
            for kind, names, drop_object in (
                ("recommender", recommender, drop.drop_recommender),
                ("hierarchy", hierarchy, drop.drop_hierarchy),
                ("campaign", campaign, drop.drop_campaign),
            )
            for name in to_distinct_list(names)
        ]
        run_ids = to_distinct_list(run)
        if not (deletions or run_ids or stale_runs):
            raise InvalidArgumentError(
                f"There is nothing to drop. Pass {format_options('run', 'recommender', 'hierarchy', 'campaign')}."
            )
        with self.store.write() as db:
            for _, name, drop_object in deletions:
                drop_object(db, name)
            runs = [("run", str(run_id)) for run_id in drop.drop_runs(db, run_ids, stale_runs)]
        return create_frame(
            [(kind, name) for kind, name, _ in deletions] + runs, {"dropped": str, "name": str}
        )

    def compact(self) -> pl.DataFrame:
        """Rewrite the file without unused space and with interactions sorted by user. Return its old and new size."""
        self.store.check_format()
        old_size = self.path.stat().st_size
        with show_progress("Compacting", None):
            compaction.rewrite_in_place(self.store)
        return create_frame([(old_size, self.path.stat().st_size)], {"bytes_before": int, "bytes_after": int})

    def erase(
        self,
        user: Any = (),
        *,
        users: Source | None = None,
        lift: bool = False,
        columns: Columns | None = None,
        **read_options: Any,
    ) -> pl.DataFrame:
        """Erase users from every table, stored model and byte of the file, and return the row counts by table.

        Later loads skip the rows of these users.

        Args:
            user: A user id, or a list of them.
            users: A source of user ids.
            lift: Instead of erasing, allow later loads to store these erased ids again.
        """
        from hiersql.ingest import read_ids
        from hiersql.maintenance.erase import erase_users, lift_erasures

        user_ids = read_ids(to_distinct_list(user)) + (
            self._read_user_ids(users, columns, read_options) or []
        )
        if not user_ids:
            raise InvalidArgumentError(f"There is no user to erase. Pass {format_options('user', 'users')}.")
        if lift:
            with self.store.write() as db:
                return create_frame([(lift_erasures(db, user_ids),)], {"lifted_erasures": int})
        deleted_counts: Counter[str] = Counter()
        with show_progress("Erasing", None):
            compaction.rewrite_in_place(
                self.store, lambda db: deleted_counts.update(erase_users(db, to_distinct_list(user_ids)))
            )
        return create_frame(sorted(deleted_counts.items()), {"table": str, "erased_rows": int})
