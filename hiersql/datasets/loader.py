"""Loading of a target's ratings as `Data`. Events and side data load lazily."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from hiersql.data.dataset import Baskets, Data, Events
from hiersql.data.event_builder import EventColumns, build_events
from hiersql.data.key_index import KeyIndex, get_indices
from hiersql.datasets.baskets import build_baskets
from hiersql.datasets.source import DataSource
from hiersql.datasets.user_sample import UserSample
from hiersql.db import Session
from hiersql.kernels.csr_builder import coo_to_csr
from hiersql.kernels.sparse import filter_entries
from hiersql.models.base import Model, RatingParameters
from hiersql.utils import parallel
from hiersql.utils.errors import HiersqlError, InvalidArgumentError, make_unknown_name_error
from hiersql.utils.interface import format_option

_EPOCH = datetime(1970, 1, 1)


def to_microseconds(time: datetime) -> int:
    return (time - _EPOCH) // timedelta(microseconds=1)


def to_datetime(time: int) -> datetime:
    return _EPOCH + timedelta(microseconds=int(time))


def get_target_state(db: Session, target: str) -> dict[str, Any]:
    """Return the target's hierarchy, default rating parameters and data fingerprints."""
    targets = {row["target"]: row for row in db.fetch_rows("datasets/list_targets")}
    if target not in targets:
        raise make_unknown_name_error("target", target, targets)
    return targets[target]


def get_model_inputs(model: Model, state: dict[str, Any]) -> list[str]:
    """Return the fingerprints of the optional data that `model` reads, from `get_target_state`."""
    return [entry for entry in state["inputs"] if entry.startswith(tuple(model.get_optional_inputs()))]


def check_unchanged(db: Session, target: str, fingerprint: str, inputs: list[str]) -> None:
    state = get_target_state(db, target)
    if state["fingerprint"] != fingerprint or not set(inputs) <= set(state["inputs"]):
        raise HiersqlError("The warehouse's data changed while this was running. Run it again.")


def apply_target_defaults[M: Model](model: M, defaults: dict[str, Any]) -> M:
    """Return `model` with its unset rating parameters taken from `defaults`, a result of `get_target_state`."""
    unset = [name for name, value in model.get_params(RatingParameters).items() if value is None]
    model = model.with_params(**{name: defaults[name] for name in unset})
    if model.aggregation == "spend":
        check_has_prices(defaults, "aggregation=spend")
    return model


def check_has_prices(state: dict[str, Any], setting: str) -> None:
    """Raise unless the log has prices. `state` is a result of `get_target_state`, and `setting` is what needs them."""
    if "price" not in state["order_roles"]:
        raise InvalidArgumentError(
            f"{setting} needs prices, and the interactions have none. Load them with "
            f"{format_option('columns', {'price': 'NAME'})} for a unit price, "
            f"or {format_option('columns', {'revenue': 'NAME'})} for a line total."
        )


def load_dataset(
    source: DataSource,
    target: str,
    model: Model,
    *,
    before: datetime | None = None,
    requests: pl.DataFrame | None = None,
    now: datetime | None = None,
    user_keys: np.ndarray | None = None,
    title_keys: np.ndarray | None = None,
) -> Data:
    """Load the ratings of `target` with the rating parameters of the resolved `model`.

    By default the rows are all known users, including those without a rating. The columns are the titles that
    have a rating or a guest's purchase, or are in the catalog (the items table and the hierarchies), so interactions
    at or after `before` cannot change even the column count. Explicit `user_keys` and `title_keys` keep their order.

    `requests` has user_key and request_time, and ends each of those users' history strictly before that time.
    `now` sets `Data.now`, which is otherwise `before` or the time of the latest interaction.
    """
    with source.read() as db:
        state = get_target_state(db, target)
        loader = WarehouseLoader(
            source,
            state["fingerprint"],
            get_model_inputs(model, state),
            model.get_params(RatingParameters) | {"target": target, "mixed": state["mixed"]},
            source.read_user_keys(db) if user_keys is None else user_keys,
            np.empty(0, np.int32),
            db.fetch_frame("catalog/list_unavailable").to_series().to_numpy(),
            state["has_dismissals"],
            has_event_kinds=state["has_event_kinds"],
            order_roles=state["order_roles"],
            before=before,
            requests=requests,
            reference_time=now,
        )
        rating_frames, dismissal_frames = loader.read_ratings(db)
        if title_keys is None:
            titles = db.fetch_frame("datasets/list_titles", target=target)
            title_keys = titles["title_key"].to_numpy()
            is_column = titles["is_in_catalog"].to_numpy(writable=True)
            title_index = KeyIndex(title_keys)
            frames = rating_frames + loader.read_guest_lines(db)
            parallel.run_parallel(
                *(partial(_mark_keys, is_column, title_index, frame["title_key"]) for frame in frames)
            )
            title_keys = title_keys[is_column]
    return replace(loader, title_keys=title_keys).build_dataset(rating_frames, dismissal_frames)


def _mark_keys(mask: np.ndarray, key_index: KeyIndex, keys: pl.Series) -> None:
    mask[key_index(keys.to_numpy())] = True


@dataclass(frozen=True, eq=False)
class WarehouseLoader:
    """Reads the data of one dataset on demand, and raises if the warehouse has changed since its creation."""

    source: DataSource
    fingerprint: str
    inputs: list[str]
    rating_params: dict[str, Any]
    user_keys: np.ndarray
    title_keys: np.ndarray
    unavailable_keys: np.ndarray
    has_dismissals: bool
    has_event_kinds: bool = True
    order_roles: Sequence[str] = ()
    since: datetime | None = None
    before: datetime | None = None
    requests: pl.DataFrame | None = None
    reference_time: datetime | None = None
    _window_cache: dict[tuple[int | None, int | None], Data] = field(default_factory=dict, init=False)
    # The events, once they are read. Like `_window_cache`, it starts empty in a copy by `replace`.
    event_cache: list[Events] = field(default_factory=list, init=False)

    def read_by_user(self, db: Session, statement: str, **params: Any) -> list[pl.DataFrame]:
        """Run a per-user `statement` in the time window. All rows of one user are in the same frame."""
        window = {"since": self.since, "before": self.before, "requests": self.requests}
        return self.source.read_by_user(
            db, statement, self.user_keys, **self.rating_params, **window, **params
        )

    def read_ratings(self, db: Session) -> tuple[list[pl.DataFrame], list[pl.DataFrame]]:
        """Return the ratings, and the user-title pairs that are seen through an event of weight 0."""
        is_weighted = self.order_roles and self.rating_params["aggregation"] in ("log", "spend")
        statement = "datasets/read_weighted_ratings" if is_weighted else "datasets/read_ratings"
        rating_frames = self.read_by_user(db, statement, has_event_kinds=self.has_event_kinds)
        dismissal_frames = self.read_by_user(db, "datasets/read_dismissed") if self.has_dismissals else []
        return rating_frames, dismissal_frames

    def read_guest_lines(self, db: Session) -> list[pl.DataFrame]:
        """Return the rows of `baskets/read_guest_lines` in the time window. A basket is within one frame."""
        if "basket" not in self.order_roles:
            return []
        before = self.before
        if before is None and self.requests is not None and self.reference_time is not None:
            before = self.reference_time
        return self.source.read_guests(
            db, "baskets/read_guest_lines", **self.rating_params, since=self.since, before=before
        )

    def select_users(self, rows: np.ndarray) -> WarehouseLoader:
        user_keys = self.user_keys[rows]
        return replace(self, source=UserSample(self.source, user_keys), user_keys=user_keys)

    def build_dataset(self, rating_frames: list[pl.DataFrame], dismissal_frames: list[pl.DataFrame]) -> Data:
        """Build `Data` from the frames of `read_ratings`."""
        indexed_frames = parallel.run_parallel(
            *(partial(self._index_frame, frame) for frame in rating_frames)
        )

        def build_matrix(column: str) -> csr_array:
            triplets = [(rows, columns, frame[column].to_numpy()) for frame, rows, columns in indexed_frames]
            return coo_to_csr(triplets, (len(self.user_keys), len(self.title_keys)))

        seen = ratings = build_matrix("rating")
        if not all(frame["seen"].all() for frame in rating_frames):
            seen = filter_entries(ratings, build_matrix("seen").data > 0)
        if dismissal_frames:
            _, rows, columns = self._index_frame(pl.concat(dismissal_frames))
            seen = seen + coo_to_csr([(rows, columns, np.ones(len(rows), np.float32))], ratings.shape)
        is_available = ~np.isin(self.title_keys, self.unavailable_keys)
        return Data(
            ratings,
            seen,
            self.user_keys,
            self.title_keys,
            self,
            np.arange(len(self.user_keys)),
            is_available=None if is_available.all() else is_available,
        )

    def load_window(self, since: int | None, before: int | None) -> Data:
        if (since, before) not in self._window_cache:
            starts = [self.since, None if since is None else to_datetime(since)]
            ends = [self.before, None if before is None else to_datetime(before)]
            window_loader = replace(
                self,
                since=max(filter(None, starts), default=None),
                before=min(filter(None, ends), default=None),
                reference_time=self.reference_time if before is None else None,
            )
            with self._read_unchanged() as db:
                self._window_cache[since, before] = window_loader.build_dataset(
                    *window_loader.read_ratings(db)
                )
        return self._window_cache[since, before]

    def load_histories(self, rows: np.ndarray, end_times: np.ndarray) -> Data:
        user_keys = self.user_keys[rows]
        requests = pl.DataFrame({"user_key": user_keys, "request_time": end_times.astype("datetime64[us]")})
        history_loader = replace(self, user_keys=user_keys, requests=requests)
        with self._read_unchanged() as db:
            return history_loader.build_dataset(*history_loader.read_ratings(db))

    @cached_property
    def _time_span(self) -> dict[str, Any]:
        with self._read_unchanged() as db:
            span = db.fetch_rows("datasets/get_time_span")[0]
            return span | {"latest": db.fetch_value("loads/get_reference_time")}

    @property
    def now(self) -> int | None:
        latest = self._time_span["latest"]
        if self._time_span["untimed"] or latest is None:
            return None
        return to_microseconds(self.reference_time or self.before or latest)

    @property
    def earliest_time(self) -> int:
        return to_microseconds(self._time_span["earliest"])

    @property
    def events(self) -> Events:
        if not self.event_cache:
            self.event_cache[:] = [self._read_events()]
        return self.event_cache[0]

    def _read_events(self) -> Events:
        with self._read_unchanged() as db:
            frames = self.read_by_user(db, "datasets/read_events")
        parts: deque[EventColumns] = deque()
        while frames:
            frame, rows, titles = self._index_frame(frames.pop())
            parts.append((rows, titles, frame["time"].to_numpy(), frame["portion"].to_numpy()))
        return build_events(parts, len(self.user_keys))

    @cached_property
    def baskets(self) -> Baskets:
        with self._read_unchanged() as db:
            kinds = [row["event"] for row in db.fetch_rows("baskets/list_non_purchase_kinds")]
            frames = self.read_by_user(db, "baskets/read_lines", non_purchase_kinds=kinds)
            frames += self.read_guest_lines(db)
        return build_baskets(frames, *self._key_indexes, len(self.title_keys))

    @cached_property
    def user_columns(self) -> pl.DataFrame:
        with self._read_unchanged() as db:
            users = pl.DataFrame({"user_key": self.user_keys}).with_row_index("row_index")
            return db.fetch_frame("datasets/read_user_columns", chosen_users=users).drop("user_id")

    @cached_property
    def groups(self) -> dict[str, csr_array]:
        return {level: matrix for level, (matrix, _) in self._levels.items()}

    @cached_property
    def group_keys(self) -> dict[str, np.ndarray]:
        return {level: keys for level, (_, keys) in self._levels.items()}

    @cached_property
    def _levels(self) -> dict[str, tuple[csr_array, np.ndarray]]:
        with self._read_unchanged() as db:
            target = self.rating_params["target"]
            levels = [row["target"] for row in db.fetch_rows("datasets/list_other_levels", target=target)]
            return {level: read_groups(db, target, level, self.title_keys) for level in levels}

    def _index_frame(self, frame: pl.DataFrame) -> tuple[pl.DataFrame, np.ndarray, np.ndarray]:
        """Return the rows of `frame` whose title is in `title_keys`, with their row and column indices."""
        user_index, title_index = self._key_indexes
        columns = title_index(frame["title_key"].to_numpy())
        if not (is_known := columns >= 0).all():
            frame, columns = frame.filter(is_known), columns[is_known]
        return frame, user_index(frame["user_key"].to_numpy()), columns

    @cached_property
    def _key_indexes(self) -> tuple[KeyIndex, KeyIndex]:
        return KeyIndex(self.user_keys), KeyIndex(self.title_keys)

    @contextmanager
    def _read_unchanged(self) -> Iterator[Session]:
        with self.source.read() as db:
            if not self.source.is_immutable:
                check_unchanged(db, self.rating_params["target"], self.fingerprint, self.inputs)
            yield db


def read_groups(
    db: Session, target: str, grouping: str, title_keys: np.ndarray
) -> tuple[csr_array, np.ndarray]:
    """Return a (title_count, segment_count) membership matrix, and its segment keys in id order.

    An entry is 1 if that segment of the target `grouping` contains any item of the title.
    """
    get_target_state(db, grouping)
    pairs = db.fetch_frame("datasets/read_groups", target=target, grouping=grouping)
    segment_keys = pairs["segment_key"].unique(maintain_order=True).to_numpy()
    rows = get_indices(title_keys, pairs["title_key"].to_numpy())
    columns = get_indices(segment_keys, pairs["segment_key"].to_numpy())[rows >= 0]
    ones = np.ones(len(columns), np.float32)
    shape = (len(title_keys), len(segment_keys))
    return csr_array((ones, (rows[rows >= 0], columns)), shape=shape), segment_keys
