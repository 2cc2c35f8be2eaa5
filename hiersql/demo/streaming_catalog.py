"""The catalog of the synthetic streaming dataset: films, series and their items."""

from dataclasses import dataclass
from datetime import datetime

import numpy as np
import polars as pl
from numpy.typing import NDArray

START = datetime(2024, 1, 1)
DAYS = 365
GENRES = (
    "action", "adventure", "animation", "comedy", "crime", "documentary", "drama", "family",
    "fantasy", "history", "horror", "music", "mystery", "romance", "sci-fi", "thriller",
)  # fmt: skip
LANGUAGES = ("en", "es", "de", "fr", "cs")
LANGUAGE_SHARES = (0.5, 0.18, 0.13, 0.11, 0.08)

_TITLES_PER_NICHE = 30
_ACTORS_PER_NICHE = 12
_CAST_SIZE = 3
_ADJECTIVES = """Amber Ashen Bitter Blue Borrowed Brave Bright Broken Burning Cold Copper Crimson Crooked Distant
    Drifting Electric Empty Endless Fading Final Floating Forgotten Frozen Gentle Glass Golden Hidden Hollow Iron
    Lonely Lost Lucky Midnight Narrow Northern Painted Paper Quiet Restless Rusty Scarlet Secret Silent Silver
    Sleeping Stolen Sunken Velvet Wandering Wild"""
_NOUNS = """Anchor Archive Avenue Balcony Bridge Canyon Carnival Circus Comet Compass Crown Desert Echo Empire
    Engine Ferry Forest Frontier Garden Glacier Harbour Harvest Horizon Island Kingdom Lagoon Lantern Letter
    Lighthouse Meadow Mirror Mountain Orbit Orchard Parade Promise Railway River Season Signal Station Storm
    Summer Tide Tower Valley Verdict Village Voyage Winter"""
_PATTERNS = ("The {} {}", "{} {}", "Beyond the {} {}", "Return to the {} {}")

IntArray = NDArray[np.int64]
FloatArray = NDArray[np.float64]


@dataclass(frozen=True)
class Catalog:
    """Arrays by title: films first, then series. A niche is a cluster of titles that share an audience."""

    is_series: NDArray[np.bool_]
    appeal: FloatArray
    released: FloatArray  # days from START; negative for the back catalog
    niche: IntArray
    genres: IntArray  # (title_count, 3), possibly with duplicates
    cast: IntArray
    language: IntArray
    follow_up: IntArray  # the title that its viewers tend to watch next
    item_count: IntArray
    first_item: IntArray
    items: pl.DataFrame


def generate_catalog(film_count: int, series_count: int, rng: np.random.Generator) -> Catalog:
    title_count = film_count + series_count
    is_series = np.arange(title_count) >= film_count
    niche_count = max(len(GENRES), title_count // _TITLES_PER_NICHE)
    niche = rng.permutation(title_count) % niche_count
    main_genre = niche % len(GENRES)
    other_genres = np.column_stack(
        [rng.integers(len(GENRES), size=niche_count)[niche], rng.integers(len(GENRES), size=title_count)]
    )
    genres = np.column_stack(
        [main_genre, np.where(rng.random((title_count, 2)) < (0.7, 0.3), other_genres, main_genre[:, None])]
    )
    # Most actors stay in their niche.
    actor_niches = np.where(
        rng.random((title_count, _CAST_SIZE)) < 0.75,
        niche[:, None],
        rng.integers(niche_count, size=(title_count, _CAST_SIZE)),
    )
    cast = actor_niches + niche_count * (
        _ACTORS_PER_NICHE * rng.random((title_count, _CAST_SIZE)) ** 2
    ).astype(np.int64)
    language = rng.choice(len(LANGUAGES), title_count, p=LANGUAGE_SHARES)
    released = np.where(
        rng.random(title_count) < 0.3,
        rng.integers(DAYS, size=title_count),
        -rng.integers(1, 3650, title_count),
    )
    released[[0, -1]] = -1  # one film and one series are available from the first day

    season_counts = np.minimum(rng.zipf(2.1, title_count), 25)
    is_daily = rng.random(title_count) < 0.02
    episodes_per_season = np.where(
        is_daily, rng.integers(60, 200, title_count), rng.integers(4, 17, title_count)
    )
    item_count = np.where(is_series, season_counts * episodes_per_season, 1)
    first_item = np.cumsum(item_count) - item_count

    titles = pl.DataFrame(
        {
            "name": _generate_names(title_count, rng),
            "is_series": is_series,
            "per_season": episodes_per_season,
            "first_item": first_item,
            "genres": ["|".join(GENRES[genre] for genre in dict.fromkeys(row)) for row in genres],
            "actors": ["|".join(f"Actor {actor + 1}" for actor in dict.fromkeys(row)) for row in cast],
            "language": np.array(LANGUAGES)[language],
            "released": np.datetime64(START.date()) + released,
        }
    )
    return Catalog(
        is_series=is_series,
        appeal=rng.lognormal(0, 1.6, title_count),
        released=released.astype(np.float64),
        niche=niche,
        genres=genres,
        cast=cast,
        language=language,
        follow_up=_find_next_in_group(2 * niche + is_series),
        item_count=item_count,
        first_item=first_item,
        items=_build_item_table(titles[np.repeat(np.arange(title_count), item_count)]),
    )


def _generate_names(title_count: int, rng: np.random.Generator) -> list[str]:
    names = [
        pattern.format(adjective, noun)
        for pattern in _PATTERNS
        for adjective in _ADJECTIVES.split()
        for noun in _NOUNS.split()
    ]
    draws = rng.permutation(max(title_count, len(names)))[:title_count]
    # Once all names are used, they repeat with a sequel number.
    pairs = [divmod(int(draw), len(names)) for draw in draws]
    return [f"{names[index]} {sequel + 1}" if sequel else names[index] for sequel, index in pairs]


def _find_next_in_group(group: IntArray) -> IntArray:
    """Return, for each title, the next title with the same `group`, wrapping around after the last."""
    order = np.argsort(group, kind="stable")
    next_in_order = np.roll(order, -1)
    next_titles = np.empty_like(order)
    next_titles[order] = np.where(
        group[next_in_order] == group[order],
        next_in_order,
        order[np.searchsorted(group[order], group[order])],
    )
    return next_titles


def _build_item_table(title_of_item: pl.DataFrame) -> pl.DataFrame:
    episode_index = pl.int_range(pl.len()) - pl.col("first_item")
    season = episode_index // pl.col("per_season") + 1
    episode = episode_index % pl.col("per_season") + 1
    in_series = pl.when("is_series")
    return title_of_item.select(
        item_id=(pl.int_range(pl.len()) + 1).cast(pl.String),
        title=in_series.then(pl.format("{} S{}E{}", "name", season, episode)).otherwise("name"),
        series=in_series.then("name"),
        season=in_series.then(pl.format("S{}", season)),
        episode=in_series.then(episode),
        genres="genres",
        actors="actors",
        language="language",
        released="released",
    )
