"""Scoring concurrent `recommend` requests together. Most of one call's time does not depend on its number of users."""

import asyncio
from typing import NamedTuple

from hiersql.memory.loaded_recommender import LoadedRecommender, Row, UserRequest
from hiersql.recommender import RankingVariant

_MAX_BATCH_SIZE = 64


class _Batch(NamedTuple):
    recommender: LoadedRecommender
    variant: RankingVariant
    top_n: int
    user_ids: list[str | None]
    futures: list[asyncio.Future[list[Row]]]


class RequestBatcher:
    """A batch has the requests that arrive in one iteration of the event loop, so none waits for a later one.

    It is scored on the loop's thread, since a switch to another would take longer than a small batch.
    """

    def __init__(self) -> None:
        self._open_batches: dict[tuple[int, int], _Batch] = {}

    def recommend(self, recommender: LoadedRecommender, request: UserRequest) -> asyncio.Future[list[Row]]:
        """`request` must need no SQL."""
        loop = asyncio.get_running_loop()
        variant = recommender.get_variant(request)
        key = (id(variant), request.top_n)
        batch = self._open_batches.get(key)
        if batch is None or len(batch.user_ids) == _MAX_BATCH_SIZE:
            batch = self._open_batches[key] = _Batch(recommender, variant, request.top_n, [], [])
            loop.call_soon(self._score_batch, key, batch)
        batch.user_ids.append(request.user)
        batch.futures.append(loop.create_future())
        return batch.futures[-1]

    def _score_batch(self, key: tuple[int, int], batch: _Batch) -> None:
        if self._open_batches.get(key) is batch:
            del self._open_batches[key]
        try:
            lists = batch.recommender.recommend_batch(batch.user_ids, batch.variant, batch.top_n)
        except Exception as error:
            for future in batch.futures:
                if not future.cancelled():
                    future.set_exception(error)
            return
        for future, rows in zip(batch.futures, lists, strict=True):
            if not future.cancelled():
                future.set_result(rows)
