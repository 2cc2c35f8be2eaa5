from datetime import datetime
from math import log2

import numpy as np
import polars as pl
import pytest
from fixtures.paths import STREAMING_SMALL
from fixtures.retail import load_training_data

import hiersql
from hiersql import HiersqlError
from hiersql.datasets.loader import get_target_state
from hiersql.datasets.source import DataSource
from hiersql.demo.streaming import generate_tables
from hiersql.models.neighborhood.item_knn import ItemKNN

EXPECTED_RATINGS = pl.read_csv(STREAMING_SMALL / "expected_ratings.csv", infer_schema=False).partition_by(
    "target", "aggregation", "c", "max_val", as_dict=True
)


@pytest.fixture(scope="module")
def small_warehouse(tmp_path_factory):
    warehouse = hiersql.connect(tmp_path_factory.mktemp("example") / "w.duckdb")
    warehouse.load(interactions=STREAMING_SMALL / "interactions.csv", items=STREAMING_SMALL / "items.csv")
    warehouse.hierarchy("shows", path="series,season", mixed=True)
    warehouse.hierarchy("genres", attribute="genres")
    return warehouse


@pytest.fixture(scope="module")
def single_user_warehouse(tmp_path_factory):
    """One user, a film, and a series of four episodes of which e4 is unwatched."""
    warehouse = hiersql.connect(tmp_path_factory.mktemp("timed") / "w.duckdb")
    views = [("e1", 0.6, 1), ("e1", 0.9, 3), ("e2", 0.5, 2), ("e3", 0.49, 2), ("film", 0.7, 4)]
    warehouse.load(
        interactions=pl.DataFrame(
            [("u", item, portion, datetime(2024, 1, day)) for item, portion, day in views],
            schema=["user_id", "item_id", "portion", "time"],
            orient="row",
        ),
        items=pl.DataFrame({"item_id": ["e1", "e2", "e3", "e4"], "series": ["s"] * 4}),
    )
    warehouse.hierarchy("shows", path="series", mixed=True)
    return warehouse


@pytest.mark.parametrize("params", EXPECTED_RATINGS, ids="-".join)
def test_ratings_macro_matches_expected_file(small_warehouse, params):
    expected = {row[4:7]: float(row[7]) for row in EXPECTED_RATINGS[params].rows()}
    actual = small_warehouse.sql(
        "FROM ratings($target, aggregation := $aggregation, c := $c, max_val := $max_val) "
        "WHERE user_id < 'u0012'",
        **dict(zip(("target", "aggregation", "c", "max_val"), params, strict=True)),
    )
    assert actual.height == len(expected)
    assert {row[:3]: row[3] for row in actual.rows()} == pytest.approx(expected, abs=1e-6)


@pytest.fixture(scope="module")
def weighted_warehouse(tmp_path_factory):
    """The small example with a second kind of event, which has a weight and does not mark titles as seen."""
    warehouse = hiersql.connect(tmp_path_factory.mktemp("weighted") / "w.duckdb")
    interactions = pl.read_csv(STREAMING_SMALL / "interactions.csv", schema_overrides={"itemid": pl.String})
    event = pl.when(pl.int_range(pl.len()) % 3 == 0).then(pl.lit("preview")).otherwise(pl.lit("view"))
    warehouse.load(
        interactions.with_columns(event=event),
        STREAMING_SMALL / "items.csv",
        event_weights={"view": 1, "preview": 0.3},
        event_seen={"preview": False},
    )
    warehouse.hierarchy("shows", path="series,season", mixed=True)
    warehouse.hierarchy("genres", attribute="genres")
    return warehouse


@pytest.mark.parametrize("aggregation", ["constant", "sum", "mean", "log"])
@pytest.mark.parametrize("target", ["items", "shows", "shows.season", "genres"])
def test_read_ratings_matches_compute_ratings_macro(weighted_warehouse, target, aggregation):
    query = """
        SELECT user_key, title_key, rating::FLOAT AS rating, seen
        FROM _hiersql.compute_ratings(
            '_hiersql.interactions', $target, $mixed, $aggregation, $c, $max_val, $min_portion
        )"""
    source = DataSource(weighted_warehouse.store)
    params = {"target": target, "aggregation": aggregation, "c": 0.7, "max_val": 2.0, "min_portion": 0.4}
    with source.read() as db:
        params["mixed"] = get_target_state(db, target)["mixed"]
        frames = source.read_by_user(
            db,
            "datasets/read_ratings",
            source.read_user_keys(db),
            since=None,
            before=None,
            has_event_kinds=True,
            **params,
        )
        expected = db.run_user_query(query, **params)
    assert set(expected["seen"]) == {False, True}
    assert sorted(pl.concat(frames).rows()) == sorted(expected.rows())


def test_stage_views_match_source_files(small_warehouse):
    qualified = pl.read_csv(
        STREAMING_SMALL / "interactions.csv", schema_overrides={"itemid": pl.String}
    ).filter(pl.col("portion") >= 0.5)
    largest = qualified.group_by("userid", "itemid").max()
    actual = small_warehouse.sql("SELECT user_id, item_id, portion FROM qualified_interactions")
    assert sorted(actual.rows()) == sorted(qualified.rows())
    assert sorted(small_warehouse.sql("FROM deduplicated_interactions").rows()) == sorted(largest.rows())
    for target in ("shows", "shows.season", "genres"):
        view = small_warehouse.sql(
            "SELECT * EXCLUDE target FROM segment_ratings WHERE target = $target", target=target
        )
        assert (
            sorted(view.rows())
            == sorted(small_warehouse.sql("FROM ratings($target)", target=target).rows())
            != []
        )


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ("", {"s": 1, "film": 0.7}),
        (", aggregation := 'constant', c := 3", {"s": 1, "film": 1}),
        (", c := 0.5", {"s": 0.7, "film": 0.7}),
        (", max_val := 'inf', min_portion := 0", {"s": 1.89, "film": 0.7}),
        (", aggregation := 'mean', c := 2", {"s": 2 * 1.4 / 4, "film": 0.7}),
        (", aggregation := 'log', c := 2", {"s": 2 * log2(2.4), "film": 0.7}),
        (", max_val := 9, before := '2024-01-03'", {"s": 1.1}),
        (", max_val := 9, since := DATE '2024-01-03'", {"s": 0.9, "film": 0.7}),
        (", since := '2024-01-02', before := '2024-01-03 02:00:00+02:00'", {"s": 0.5}),
    ],
)
def test_ratings_macro_matches_manual_calculation(single_user_warehouse, arguments, expected):
    actual = single_user_warehouse.sql(f"SELECT id, rating FROM ratings('shows'{arguments})")
    assert dict(actual.rows()) == pytest.approx(expected)


def test_events_macro_keeps_repeats_within_window(single_user_warehouse):
    query = "SELECT kind, id, portion, day(time) FROM events('shows'{}) ORDER BY time, portion"
    assert single_user_warehouse.sql(query.format("")).rows() == [
        ("segment", "s", 0.6, 1),
        ("segment", "s", 0.5, 2),
        ("segment", "s", 0.9, 3),
        ("item", "film", 0.7, 4),
    ]
    window = ", min_portion := 0.1, since := '2024-01-02', before := '2024-01-03'"
    assert single_user_warehouse.sql(query.format(window)).rows() == [
        ("segment", "s", 0.49, 2),
        ("segment", "s", 0.5, 2),
    ]


@pytest.mark.parametrize(
    "call, message",
    [
        ("ratings('show')", "Unknown target"),
        ("events('show')", "Unknown target"),
        ("ratings('shows', aggregation := 'max')", "Unknown aggregation"),
    ],
)
def test_rating_macros_unknown_name_raises(single_user_warehouse, call, message):
    with pytest.raises(HiersqlError, match=message):
        single_user_warehouse.sql(f"FROM {call}")


def test_load_dataset_parallel_user_ranges_match_ratings_macro(small_warehouse, monkeypatch):
    monkeypatch.setattr("hiersql.datasets.source._MAX_ROWS_PER_QUERY", 500)
    monkeypatch.setattr("hiersql.utils.parallel._thread_limit", 3)
    with small_warehouse.store.read() as db:
        data = load_training_data(small_warehouse, ItemKNN(), "shows")
        assert db.run_user_query("SELECT current_setting('threads')").item() == 3
    sums = small_warehouse.sql(
        "SELECT sum(rating) AS total, count(*) AS titles FROM ratings('shows') GROUP BY user_id ORDER BY user_id"
    )
    assert data.drop_empty_rows().ratings.sum(axis=1) == pytest.approx(sums["total"].to_numpy(), rel=1e-5)
    assert data.drop_empty_rows().history_lengths.tolist() == sums["titles"].to_list()


def test_dataset_events_are_sorted_by_user_and_time(warehouse, monkeypatch):
    monkeypatch.setattr("hiersql.datasets.source._MAX_ROWS_PER_QUERY", 300)
    interactions = generate_tables(users=120, films=30, series=5, views=3000).interactions.with_columns(
        portion=1.0
    )
    # Later users get keys that are out of the order of their ids.
    is_late_user = pl.col("user_id").str.ends_with("3")
    warehouse.load(interactions.filter(~is_late_user), append=True)
    warehouse.load(interactions.filter(is_late_user), append=True)
    data = load_training_data(warehouse, ItemKNN())
    ids = warehouse.sql("SELECT user_key, user_id FROM _hiersql.user_keys")
    for subset in (
        data,
        data.sample_users(500, np.random.default_rng(0)),
        data.take_rows(np.array([5, 2, 5])),
    ):
        for row, key in enumerate(subset.user_keys):
            user_interactions = interactions.filter(user_id=ids.filter(user_key=key)["user_id"].item())
            times = subset.events.times[subset.events.starts[row] : subset.events.starts[row + 1]]
            assert times.tolist() == user_interactions["time"].dt.epoch("us").sort().to_list()
        assert (subset.ratings.indices[subset.event_entries] == subset.events.titles).all()


@pytest.mark.parametrize("user_keys", [[4, 2, 3], [2, 4]])
def test_read_by_user_reads_only_chosen_users(weighted_warehouse, monkeypatch, user_keys):
    monkeypatch.setattr("hiersql.datasets.source._MAX_ROWS_PER_QUERY", 20)
    source = DataSource(weighted_warehouse.store)
    params = {"target": "items", "mixed": True, "min_portion": 0}
    with source.read() as db:
        frames = source.read_by_user(db, "datasets/read_events", np.array(user_keys, np.int32), **params)
    assert set(pl.concat(frames)["user_key"]) == set(user_keys)
