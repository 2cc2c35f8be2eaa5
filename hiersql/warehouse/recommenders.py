"""The methods of `Warehouse` that train recommenders and deliver their lists."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.forks import guard_methods_against_fork
from hiersql.utils.interface import format_option
from hiersql.warehouse.arguments import Queries, format_options, to_distinct_list, validate_seed
from hiersql.warehouse.base import BaseWarehouse

if TYPE_CHECKING:
    import polars as pl

    from hiersql.ingest.options import Columns
    from hiersql.models.base import Model


@guard_methods_against_fork
class RecommenderMethods(BaseWarehouse):
    def train(
        self,
        name: str,
        model: str | Model,
        target: str = "items",
        *,
        set: Mapping[str, Any] | None = None,
        seed: int = 0,
    ) -> pl.DataFrame:
        """Fit `model` on all data, store it as the recommender `name`, and return its row of `recommenders`.

        `target` is what to recommend: "items", "HIERARCHY" or "HIERARCHY.LEVEL". `set` holds parameter values.
        """
        from hiersql.models.configs import create_config

        summaries: list[pl.DataFrame] = []
        self.backend.train(
            name,
            create_config(model, dict(set or {})),
            target,
            validate_seed(seed),
            lambda db: summaries.append(db.fetch_frame("recommenders/describe", recommender=name)),
        )
        return summaries[0]

    def recommend(
        self,
        name: str,
        users: Any = None,
        top_n: int = 10,
        *,
        user: Any = None,
        within: Any = None,
        exclude: Any = (),
        recent: Any = (),
        user_attributes: Mapping[str, Any] | None = None,
        output: str | os.PathLike[str] | None = None,
        exact_text: bool = False,
        output_dir: str | os.PathLike[str] | None = None,
        columns: Columns | None = None,
        **read_options: Any,
    ) -> pl.DataFrame:
        """Return the top `top_n` titles of the recommender `name`, based on the users' current histories.

        The columns are user_id, rank, kind, id, label, score and source. Without users, filters and
        `user_attributes`, the recommendations are for all users and are also stored in the view `recommendations`.

        Args:
            users: A list of user ids, or a source of them.
            user: One user id.
            within: One segment or several. Only titles in any of them are recommended.
            exclude: The ids of titles not to recommend.
            recent: For one user, item ids, oldest first. The list is the one after an append of these items.
            user_attributes: For rules, values that replace those of the users table.
            output: Also write the result to this .csv, .json or .parquet file, or to "DATABASE#TABLE".
            exact_text: As in `export`.
            output_dir: On Spark, write all users' recommendations to this directory as Parquet, and return one row
                with their location.
        """
        from hiersql.databases.output import check_output, write_output
        from hiersql.serving.recommendations import ListRequest, save_recommendations
        from hiersql.utils.table_output import OutputFile

        if output is not None:
            check_output(output)
        if user is not None:
            if users is not None:
                raise InvalidArgumentError(
                    f"Pass {format_option('user')} or {format_option('users')}, not both."
                )
            users = to_distinct_list(user)
        user_ids = self._read_user_ids(users, columns, read_options)
        request = ListRequest.from_arguments(name, top_n, user_ids, within, exclude, recent, user_attributes)
        is_full_batch = request == ListRequest(name, request.top_n)
        if output_dir is not None:
            if not is_full_batch:
                raise InvalidArgumentError(
                    f"{format_option('output_dir')} writes the unfiltered recommendations of all users. "
                    f"Omit it to use {format_options('user', 'users', 'within', 'exclude', 'user_attributes')}."
                )
            rows = self.backend.write_recommendations(request, output_dir)
        else:
            recommendations = self.backend.compute_recommendations(request)
            if is_full_batch:
                with self.store.write() as db:
                    save_recommendations(db, recommendations)
            rows = recommendations.by_id
        if output is not None:
            write_output(rows, OutputFile(output, exact_text=exact_text))
        return rows

    def rules(
        self,
        name: str | None = None,
        *,
        allow: Queries = (),
        deny: Queries = (),
        boost: Queries = (),
        pin: Queries = (),
        set: Mapping[str, Any] | None = None,
        remove: int | Sequence[int] = (),
        clear: bool = False,
    ) -> pl.DataFrame:
        """Apply any changes to the rules, cap and balance of the recommender `name`, and return them.

        They persist when the recommender is trained again. Without a `name`, the rules hold for every recommender.
        A rule is a query with a column item_id or segment_id, and optionally user_id or user_COLUMN.

        Args:
            allow: Rules to add: only the titles that they return are recommended.
            deny: Rules to add: the titles that they return are never recommended.
            boost: Rules to add: scores are multiplied by their column boost.
            pin: Rules to add: the titles that they return are placed at their column rank.
            set: Values of `cap`, `balance`, `balance_share`, `balance_strength` or `new_share`.
            remove: The numbers of the rules to delete.
            clear: First delete every rule, the cap and the balance.
        """
        from hiersql.serving.rules import list_rules, update_rules

        has_changes = bool(allow or deny or boost or pin or set or remove or clear)
        with self.store.write() if has_changes else self.store.read() as db:
            if has_changes:
                update_rules(
                    db,
                    name,
                    {"allow": allow, "deny": deny, "boost": boost, "pin": pin},
                    set or {},
                    to_distinct_list(remove),
                    clear,
                )
            return list_rules(db, name)

    def publish(self, copy: str | os.PathLike[str]) -> Path:
        """Write a compact copy for serving, and return its path. It replaces `copy` without blocking its readers."""
        from hiersql.serving.publish import publish_copy

        return publish_copy(self.store, copy)

    def export(
        self,
        name: str,
        what: str,
        output: str | os.PathLike[str],
        top_n: int = 5,
        *,
        exact_text: bool = False,
    ) -> Path | str:
        """Export data of the recommender `name` to `output`, a file or "DATABASE#TABLE", and return its path or name.

        Args:
            what: "embeddings" or the stored "lists", as Parquet, CSV or JSON; or the similarity "graph", as GEXF.
            top_n: The number of edges per segment in the graph.
            exact_text: Write CSV without the apostrophe that guards text starting with =, +, - or @.
        """
        from hiersql.serving.exports import export_recommender
        from hiersql.utils.table_output import OutputFile

        return export_recommender(self.store, name, what, OutputFile(output, exact_text=exact_text), top_n)
