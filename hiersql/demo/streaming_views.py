"""The users of the synthetic streaming dataset, the titles that they select, and their views."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from hiersql.demo.streaming_catalog import (
    DAYS,
    GENRES,
    LANGUAGE_SHARES,
    LANGUAGES,
    START,
    Catalog,
    FloatArray,
    IntArray,
)

# The reason for selecting a title: the user's niche, genre, actor or language, popularity, or a new release.
_REASON_PROBABILITIES = (0.36, 0.24, 0.1, 0.08, 0.12, 0.1)
_NEW_RELEASE_REASON = len(_REASON_PROBABILITIES) - 1
_NEW_RELEASE_DAYS = 30
_FOLLOW_UP_SHARE = 0.2
_REWATCH_SHARE = 0.05
_ABANDONED_SHARE = 0.17
_SKIPPED_SHARE = 0.03
_VIEWS_PER_SELECTION = 1.9


@dataclass(frozen=True)
class SimulatedUsers:
    """Arrays by user. Each user has three favorite genres, niches and actors, in descending order of preference."""

    activity: FloatArray
    series_share: FloatArray
    joined: FloatArray
    genres: IntArray
    niches: IntArray
    actors: IntArray
    language: IntArray
    users: pl.DataFrame


def generate_users(user_count: int, catalog: Catalog, rng: np.random.Generator) -> SimulatedUsers:
    age = np.clip(16 + rng.gamma(3, 8, user_count), 16, 85).astype(np.int64)
    is_female = rng.random(user_count) < 0.5
    language = rng.choice(len(LANGUAGES), user_count, p=LANGUAGE_SHARES)
    peak_age = rng.permutation(np.linspace(15, 70, len(GENRES)))
    sex_effect = rng.permutation(np.linspace(-1, 1, len(GENRES)))
    genre_affinity = np.where(is_female, 1, -1)[:, None] * sex_effect - np.abs(age[:, None] - peak_age) / 10
    genres = np.argsort(-(genre_affinity + rng.gumbel(size=genre_affinity.shape)), axis=1)[:, :3].copy()
    # One sampled title per favorite genre determines a favorite niche and actor.
    genre_index = _SamplingIndex(catalog, catalog.genres[:, :1], by_kind=False)
    favorite_titles = genre_index.sample_titles(genres.ravel(), 0, -np.inf, DAYS, rng).reshape(genres.shape)
    return SimulatedUsers(
        activity=np.minimum(rng.lognormal(0, 0.9, user_count), 30),
        series_share=rng.beta(1.2, 2.8, user_count),
        joined=np.where(rng.random(user_count) < 0.8, 0, rng.uniform(0, DAYS - 1, user_count)),
        genres=genres,
        niches=catalog.niche[favorite_titles],
        actors=catalog.cast[favorite_titles, 0],
        language=language,
        users=pl.DataFrame(
            {"age": age, "sex": np.where(is_female, "F", "M"), "language": np.array(LANGUAGES)[language]}
        ).select(pl.format("u{}", pl.int_range(pl.len()) + 1).alias("user_id"), pl.all()),
    )


class _SamplingIndex:
    """Titles sorted by group, kind and release day, so that sampling by appeal is a search in a cumulative sum."""

    _GROUP_KEY_SPAN = 10_000  # more than the days between any two releases

    def __init__(self, catalog: Catalog, groups: IntArray, by_kind: bool = True) -> None:
        title = np.repeat(np.arange(len(groups)), groups.shape[1])
        kind = (catalog.is_series[title] & by_kind).astype(np.int64)
        sort_keys = self._compute_sort_key(groups.ravel(), kind, catalog.released[title])
        order = np.argsort(sort_keys, kind="stable")
        self.sort_keys = sort_keys[order]
        self.title_indices = title[order]
        self.cumulative_appeal = np.concatenate([[0], np.cumsum(catalog.appeal[self.title_indices])])

    def _compute_sort_key(self, group: IntArray, kind: IntArray | int, day: FloatArray | float) -> FloatArray:
        return (2 * group + kind) * self._GROUP_KEY_SPAN + np.maximum(day, 1 - self._GROUP_KEY_SPAN / 2)

    def sample_titles(
        self,
        group: IntArray,
        kind: IntArray | int,
        since: FloatArray | float,
        until: FloatArray | float,
        rng: np.random.Generator,
    ) -> IntArray:
        """Sample a title of each `group` and `kind` released from `since` to `until`, or -1 if there is none."""
        start = np.searchsorted(self.sort_keys, self._compute_sort_key(group, kind, since))
        stop = np.searchsorted(self.sort_keys, self._compute_sort_key(group, kind, until), side="right")
        low, high = self.cumulative_appeal[start], self.cumulative_appeal[stop]
        draws = low + rng.random(len(group)) * (high - low)
        position = np.minimum(np.searchsorted(self.cumulative_appeal, draws, side="right"), stop) - 1
        return np.where(stop > start, self.title_indices[position], -1)


def simulate_views(
    catalog: Catalog,
    simulated_users: SimulatedUsers,
    user_indices: IntArray,
    view_count: int,
    rng: np.random.Generator,
) -> pl.DataFrame:
    """Return exactly `view_count` views by the users `user_indices`, sorted by user and time."""
    selection_count = view_count / _VIEWS_PER_SELECTION
    while True:
        weight = simulated_users.activity[user_indices] / simulated_users.activity[user_indices].sum()
        user = np.repeat(user_indices, 1 + rng.multinomial(int(selection_count), weight))
        joined = simulated_users.joined[user]
        day = joined + rng.random(len(user)) * (DAYS - joined)
        day = day[np.argsort(user * (DAYS + 1.0) + day)]
        title = _select_titles(catalog, simulated_users, user, day, rng)
        views = _generate_views(catalog, user, title, day, rng)
        if views.height >= view_count:
            break
        selection_count *= 1.3
    # Drop random selections until `view_count` views remain, but keep each user's first view.
    random_order = pl.Series(rng.random(len(user))).gather(views["selection"])
    is_first_view = pl.col("user").is_first_distinct()
    sampled_views = views.sort(~is_first_view, random_order, maintain_order=True).head(view_count)
    return sampled_views.sort("user", "day", maintain_order=True).select(
        user_id=pl.format("u{}", pl.col("user") + 1),
        item_id=(pl.col("item") + 1).cast(pl.String),
        portion="portion",
        time=pl.lit(START) + pl.duration(seconds=(pl.col("day") * 86_400).cast(pl.Int64)),
    )


def _select_titles(
    catalog: Catalog,
    simulated_users: SimulatedUsers,
    user: IntArray,
    day: FloatArray,
    rng: np.random.Generator,
) -> IntArray:
    """Return the title that each `user` starts on each `day`."""
    count = len(user)
    kind = (rng.random(count) < simulated_users.series_share[user]).astype(np.int64)
    reason = rng.choice(len(_REASON_PROBABILITIES), count, p=_REASON_PROBABILITIES)
    favorite = rng.choice(3, count, p=(0.5, 0.3, 0.2))
    # One group that contains all titles.
    title_groups = np.zeros((len(catalog.niche), 1), np.int64)
    user_groups = np.zeros(count, np.int64)
    groups_by_reason = (
        (catalog.niche[:, None], simulated_users.niches[user, favorite]),
        (catalog.genres, simulated_users.genres[user, favorite]),
        (catalog.cast, simulated_users.actors[user, favorite]),
        (catalog.language[:, None], simulated_users.language[user]),
        (title_groups, user_groups),
        (title_groups, user_groups),
    )
    title = np.empty(count, np.int64)
    for reason_index, (groups, requested_groups) in enumerate(groups_by_reason):
        mask = reason == reason_index
        since = day[mask] - _NEW_RELEASE_DAYS if reason_index == _NEW_RELEASE_REASON else -np.inf
        title[mask] = _SamplingIndex(catalog, groups).sample_titles(
            requested_groups[mask], kind[mask], since, day[mask], rng
        )
    mask = title < 0
    title[mask] = _SamplingIndex(catalog, title_groups).sample_titles(
        user_groups[mask], kind[mask], -np.inf, day[mask], rng
    )

    is_pending = (rng.random(count) < _FOLLOW_UP_SHARE) & (np.diff(user, prepend=-1) == 0)
    while len(ready := np.flatnonzero(is_pending & ~np.roll(is_pending, 1))):
        follow_up = catalog.follow_up[title[ready - 1]]
        title[ready] = np.where(catalog.released[follow_up] <= day[ready], follow_up, title[ready])
        is_pending[ready] = False
    return title


def _generate_views(
    catalog: Catalog, user: IntArray, title: IntArray, day: FloatArray, rng: np.random.Generator
) -> pl.DataFrame:
    """Return the views of each selection: a film, or consecutive episodes from the user's next episode on."""
    run_length = np.minimum(
        np.ceil(rng.lognormal(1.0, 1.0, len(user))).astype(np.int64), catalog.item_count[title]
    )
    runs = pl.DataFrame({"user": user, "title": title, "run": run_length})
    earlier_episode_count = pl.col("run").cum_sum().over("user", "title") - pl.col("run")
    first_episode = runs.select(earlier_episode_count).to_series().to_numpy()
    days_between_views = np.where(rng.random(len(user)) < 0.4, 0.035, rng.uniform(0.3, 2, len(user)))

    selection = np.repeat(np.arange(len(user)), run_length)
    step = np.arange(len(selection)) - (np.cumsum(run_length) - run_length)[selection]
    item = (
        catalog.first_item[title[selection]]
        + (first_episode[selection] + step) % catalog.item_count[title[selection]]
    )
    view_day = (
        day[selection]
        + (step + 0.5 * rng.random(len(selection)) * (step > 0)) * days_between_views[selection]
    )
    views = pl.DataFrame({"selection": selection, "user": user[selection], "item": item, "day": view_day})
    views = views.filter((step == 0) | (rng.random(len(selection)) >= _SKIPPED_SHARE))

    rewatches = views.filter(rng.random(views.height) < _REWATCH_SHARE)
    rewatches = rewatches.with_columns(pl.col("day") + rng.exponential(10, rewatches.height))
    views = pl.concat([views, rewatches]).filter(pl.col("day") < DAYS)
    is_abandoned = rng.random(views.height) < _ABANDONED_SHARE
    portion = np.where(
        is_abandoned, 0.6 * rng.random(views.height) ** 1.5, 1.03 - rng.exponential(0.08, views.height)
    )
    return views.with_columns(portion=np.clip(portion, 0.01, 1).round(3))
