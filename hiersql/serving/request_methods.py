"""The methods of `Warehouse` that call a serving macro. docs/sql.md defines their results."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hiersql.db import Store
from hiersql.utils.forks import guard_methods_against_fork

if TYPE_CHECKING:
    import polars as pl


@guard_methods_against_fork
class RequestMethods:
    """`top_n` is the macro's `n`. `within`, `exclude`, `recent` and `user_attributes` are as in `recommend`."""

    store: Store

    def recommend_for(
        self,
        name: str,
        item_ids: Any,
        top_n: int = 10,
        *,
        within: Any = None,
        exclude: Any = (),
        user_id: Any = None,
        user_attributes: Mapping[str, Any] | None = None,
    ) -> pl.DataFrame:
        """Return the live model's top titles for the history `item_ids`, oldest first, under the rules of `user_id`."""
        return self._call_macro(
            "recommend_for",
            recommender=name,
            item_ids=item_ids,
            top_n=top_n,
            within=within,
            exclude=exclude,
            user_id=user_id,
            user_attributes=user_attributes,
        )

    def similar_to(
        self,
        name: str,
        id: Any,
        top_n: int = 10,
        *,
        kind: str | None = None,
        target: str | None = None,
        within: Any = None,
        exclude: Any = (),
        user_id: Any = None,
        user_attributes: Mapping[str, Any] | None = None,
    ) -> pl.DataFrame:
        """Return the titles nearest to the item or segment `id`, or those of `target`, under the rules of `user_id`."""
        return self._call_macro(
            "similar_to",
            recommender=name,
            id=id,
            top_n=top_n,
            kind=kind,
            target=target,
            within=within,
            exclude=exclude,
            user_id=user_id,
            user_attributes=user_attributes,
        )

    def because(
        self, name: str, user: Any, id: Any, *, kind: str | None = None, recent: Any = ()
    ) -> pl.DataFrame:
        """Return the titles of the user's history, with their contributions to the score of the title `id`."""
        return self._call_macro("because", recommender=name, user=user, id=id, kind=kind, recent=recent)

    def next_items(
        self,
        target: str,
        user: Any,
        id: Any,
        top_n: int | None = None,
        *,
        kind: str | None = None,
        scored_by: str | None = None,
        recent: Any = (),
        user_attributes: Mapping[str, Any] | None = None,
    ) -> pl.DataFrame:
        """Return the items to play or buy within the segment `id`. `target` may name a recommender."""
        return self._call_macro(
            "next_items",
            target=target,
            user=user,
            id=id,
            top_n=top_n,
            kind=kind,
            scored_by=scored_by,
            recent=recent,
            user_attributes=user_attributes,
        )

    def continue_watching(
        self,
        target: str,
        user: Any,
        top_n: int = 10,
        *,
        recent: Any = (),
        user_attributes: Mapping[str, Any] | None = None,
    ) -> pl.DataFrame:
        """Return the titles that the user has started, each with the item to play. `target` may name a recommender."""
        return self._call_macro(
            "continue_watching",
            target=target,
            user=user,
            top_n=top_n,
            recent=recent,
            user_attributes=user_attributes,
        )

    def home_page(
        self,
        row_recommender: str,
        title_recommender: str,
        user: Any,
        rows: int = 3,
        top_n: int = 5,
        *,
        because_rows: int = 0,
        continue_watching: bool = False,
        recent: Any = (),
        user_attributes: Mapping[str, Any] | None = None,
    ) -> pl.DataFrame:
        """Return a page with no title twice: continue watching, `because_rows` rows, and `rows` rows of segments."""
        return self._call_macro(
            "home_page",
            row_recommender=row_recommender,
            title_recommender=title_recommender,
            user=user,
            rows=rows,
            top_n=top_n,
            because_rows=because_rows,
            continue_watching=continue_watching,
            recent=recent,
            user_attributes=user_attributes,
        )

    def _call_macro(self, macro: str, /, **arguments: Any) -> pl.DataFrame:
        from hiersql.serving.macro_calls import MacroCall

        call = MacroCall.from_arguments(macro, **arguments)
        with self.store.read() as db:
            return db.fetch_small_frame("serving_requests/call_macro", **call.values)
