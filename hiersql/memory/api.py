"""The public `open_recommender`, and the `MemoryRecommender` that it returns."""

import os
import weakref
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Self

from hiersql.db import Store
from hiersql.memory.engines import ForkedEngine, LocalEngine
from hiersql.memory.loaded_recommender import Row, UserRequest
from hiersql.serving.macro_calls import MacroCall
from hiersql.serving.request_arguments import to_id, to_ids, to_user_attributes, validate_top_n
from hiersql.utils import forks, parallel
from hiersql.utils.errors import HiersqlError


class MemoryRecommender:
    """A recommender of a published copy, in memory. Create it with `open_recommender`.

    Threads can share it, and forked workers can inherit it. It loads each newly published copy in the background,
    and serves the previous one meanwhile. The methods are those of `Warehouse` without the recommender's name.
    They return a list of rows, each a dict with the columns of the SQL macro.
    """

    def __init__(self, path: str | os.PathLike[str], name: str) -> None:
        self.path = Store(path).path
        self.name = name
        self._engine: LocalEngine | ForkedEngine | None
        if forks.has_inherited_hazard():
            self._engine = ForkedEngine(self.path, name, None)
            self._engine.refresh()
        else:
            self._engine = forks.guard_against_fork(LocalEngine)(self.path, name)
        _open_recommenders.add(self)

    def __repr__(self) -> str:
        return f"MemoryRecommender({str(self.path)!r}, {self.name!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def published_at(self) -> datetime:
        """The UTC time at which the copy that is being served was published."""
        return self._get_engine().get_publication_time()

    def recommend(
        self,
        user: Any,
        top_n: int = 10,
        *,
        within: Any = None,
        exclude: Any = (),
        recent: Any = (),
        user_attributes: Mapping[str, Any] | None = None,
    ) -> list[Row]:
        """Return the user's top `top_n` titles: user_id, rank, kind, id, label, score and source.

        Args:
            user: A user id, or None for no user.
            within: One segment or several. Only titles in any of them are recommended.
            exclude: The ids of titles not to recommend.
            recent: The ids of the items that the user has had since the copy was published, oldest first.
            user_attributes: For rules, values that replace those of the user's row in the users table.
        """
        request = UserRequest(
            to_id(user, "user"),
            validate_top_n(top_n),
            to_ids(within, "within"),
            to_ids(exclude, "exclude"),
            to_ids(recent, "recent"),
            to_user_attributes(user_attributes),
        )
        return self._get_engine().recommend(request)

    def recommend_for(
        self,
        item_ids: Any,
        top_n: int = 10,
        *,
        within: Any = None,
        exclude: Any = (),
        user_id: Any = None,
        user_attributes: Mapping[str, Any] | None = None,
    ) -> list[Row]:
        """Return the live model's top titles for the history `item_ids`, oldest first, under the rules of `user_id`."""
        return self._call_macro(
            "recommend_for",
            recommender=self.name,
            item_ids=item_ids,
            top_n=top_n,
            within=within,
            exclude=exclude,
            user_id=user_id,
            user_attributes=user_attributes,
        )

    def similar_to(
        self,
        id: Any,
        top_n: int = 10,
        *,
        kind: str | None = None,
        target: str | None = None,
        within: Any = None,
        exclude: Any = (),
        user_id: Any = None,
        user_attributes: Mapping[str, Any] | None = None,
    ) -> list[Row]:
        """Return the titles nearest to the item or segment `id`, or those of `target`, under the rules of `user_id`."""
        return self._call_macro(
            "similar_to",
            recommender=self.name,
            id=id,
            top_n=top_n,
            kind=kind,
            target=target,
            within=within,
            exclude=exclude,
            user_id=user_id,
            user_attributes=user_attributes,
        )

    def because(self, user: Any, id: Any, *, kind: str | None = None, recent: Any = ()) -> list[Row]:
        """Return the titles of the user's history, with their contributions to the score of the title `id`."""
        return self._call_macro("because", recommender=self.name, user=user, id=id, kind=kind, recent=recent)

    def next_items(
        self,
        user: Any,
        id: Any,
        top_n: int | None = None,
        *,
        kind: str | None = None,
        scored_by: str | None = None,
        recent: Any = (),
        user_attributes: Mapping[str, Any] | None = None,
    ) -> list[Row]:
        """Return the items to play or buy within the segment `id`, under this recommender's rules."""
        return self._call_macro(
            "next_items",
            target=self.name,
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
        user: Any,
        top_n: int = 10,
        *,
        recent: Any = (),
        user_attributes: Mapping[str, Any] | None = None,
    ) -> list[Row]:
        """Return the titles that the user has started, each with the item to play, under this recommender's rules."""
        return self._call_macro(
            "continue_watching",
            target=self.name,
            user=user,
            top_n=top_n,
            recent=recent,
            user_attributes=user_attributes,
        )

    def home_page(
        self,
        row_recommender: str,
        user: Any,
        rows: int = 3,
        top_n: int = 5,
        *,
        because_rows: int = 0,
        continue_watching: bool = False,
        recent: Any = (),
        user_attributes: Mapping[str, Any] | None = None,
    ) -> list[Row]:
        """Return a page of this recommender's titles. `row_recommender` selects the `rows` segments."""
        return self._call_macro(
            "home_page",
            row_recommender=row_recommender,
            title_recommender=self.name,
            user=user,
            rows=rows,
            top_n=top_n,
            because_rows=because_rows,
            continue_watching=continue_watching,
            recent=recent,
            user_attributes=user_attributes,
        )

    def audience(self, id: Any, top_n: int = 500, *, kind: str | None = None) -> list[Row]:
        """Return the users who are most likely to buy the item or segment `id` next."""
        return self._call_macro("audience", recommender=self.name, id=id, top_n=top_n, kind=kind)

    def refresh(self) -> None:
        """Return once the copy that is now at `path` is being served, or raise if it cannot be loaded."""
        self._get_engine().refresh()

    def close(self) -> None:
        """Stop following the copy. Its memory and its file are released when the running requests have finished."""
        engine, self._engine = self._engine, None
        if engine:
            engine.close()

    def _call_macro(self, macro: str, /, **arguments: Any) -> list[Row]:
        return self._get_engine().call_macro(MacroCall.from_arguments(macro, **arguments))

    def _get_engine(self) -> LocalEngine | ForkedEngine:
        if (engine := self._engine) is None:
            raise HiersqlError(f"The recommender {self.name!r} is closed. Call open_recommender() again.")
        return engine


def open_recommender(
    path: str | os.PathLike[str], name: str, threads: int | None = None
) -> MemoryRecommender:
    """Load the recommender `name` from the published copy at `path`, with the histories of all users.

    Args:
        threads: The maximum size of every thread pool of this process, as in `connect`.
    """
    if threads is not None:
        parallel.set_thread_limit(threads)
    return MemoryRecommender(path, name)


_open_recommenders: weakref.WeakSet[MemoryRecommender] = weakref.WeakSet()


def _replace_engines_after_fork() -> None:
    for recommender in _open_recommenders:
        if engine := recommender._engine:
            recommender._engine = ForkedEngine(recommender.path, recommender.name, engine.get_snapshot())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_engines_after_fork)
