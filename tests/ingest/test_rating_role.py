"""The role `rating`: its scale, its dislikes, and their meaning across appends and test sets."""

import logging
from datetime import datetime

import duckdb
import polars as pl
import pytest
from data.format_1.fixture import extract_file

import hiersql
from hiersql import HiersqlError, InvalidArgumentError
from hiersql.ingest import ReadOptions, read_table

STAR_RATINGS = pl.DataFrame(
    {
        "user_id": list("abcacd"),
        "item_id": ["hated"] * 3 + ["loved"] * 2 + ["other"],
        "rating": [1, 1, 1, 5, 5, 5],
    }
)


def make_ratings(ratings, user="u", name="rating"):
    return pl.DataFrame({"user": user, "item": [str(index) for index in range(len(ratings))], name: ratings})


def find_dislikes(ratings, **options):
    rows = read_table(make_ratings(ratings), optional=("rating",), options=ReadOptions(**options))
    return [rating for rating, event in zip(ratings, rows["event"], strict=True) if event]


def list_liked_items(warehouse, user="u", window=""):
    query = f"SELECT id FROM ratings('items'{window}) WHERE user_id = '{user}' ORDER BY id"
    return warehouse.sql(query)["id"].to_list()


def test_load_low_rating_is_seen_and_has_no_weight(warehouse, caplog):
    with caplog.at_level(logging.INFO, "hiersql"):
        warehouse.load(STAR_RATINGS)
    assert "ratings run from 1 to 5 (0 is no rating), and those below 3 are dislikes" in caplog.text
    assert warehouse.sql("FROM event_kinds").rows() == [("low_rating", 0, True, 3)]
    assert [list_liked_items(warehouse, user) for user in "ab"] == [["loved"], []]


@pytest.mark.costly
def test_recommend_omits_disliked_item(warehouse):
    warehouse.load(STAR_RATINGS.vstack(pl.DataFrame({"user_id": ["d"], "item_id": ["hated"], "rating": [4]})))
    warehouse.train("top", "popular")
    assert warehouse.sql("SELECT id FROM recommend('top', 'b')")["id"].to_list() == ["loved", "other"]
    assert warehouse.recommend("top", user="b")["id"].to_list() == ["loved", "other"]


@pytest.mark.parametrize(
    ("ratings", "options", "expected"),
    [
        ([0.5, 2.5, 3.0, 5.0, None], {}, [0.5, 2.5]),
        ([0, 1, 4, 5, 8, 10], {}, [0, 1, 4]),
        ([0, 0, 0, 5, 6, 10], {"rating_scale": "1..10"}, [5]),
        *(
            pytest.param(*parameters, marks=pytest.mark.costly)
            for parameters in [
                ([1, 5, 6, 10], {}, [1, 5]),
                ([2, 3, 4], {}, [2]),
                ([1, 1], {}, []),
                ([0, 1, 1], {}, [0]),
                ([-1, 0, 1], {}, [-1]),
                ([-9.95, -0.1, 0.3, 9.4], {}, [-9.95, -0.1]),
                ([20, 49, 50, 90], {}, [20, 49]),
                (["Thumbs Up", "thumbs down", "n/a"], {}, ["thumbs down"]),
                (["★★☆☆☆", "★★★½", "4,5", "1 star"], {}, ["★★☆☆☆", "1 star"]),
                ([1, 3, 4, 5], {"min_rating": 4}, [1, 3]),
                ([1, 3, 4, 7], {"min_rating": 4}, [1, 3]),
                ([-1, 3, 9], {"rating_scale": (1, 10)}, [3]),
                ([0, 0, 2, 5], {"rating_scale": "0..5"}, [0, 0, 2]),
                ([0, 0, 2, 5], {"min_rating": 1}, [0, 0]),
            ]
        ),
    ],
)
def test_read_ratings_below_threshold_are_dislikes(ratings, options, expected):
    assert find_dislikes(ratings, **options) == expected


@pytest.mark.parametrize(
    ("ratings", "options", "message"),
    [
        ([1, 4, 7], {}, "ambiguous.*min_rating"),
        ([0, 0, 0, 5, 8, 10], {}, r"no rating.*rating_scale='1\.\.10'.*rating_scale='0\.\.10'"),
        *(
            pytest.param(*parameters, marks=pytest.mark.costly)
            for parameters in [
                ([1, 2, 3], {}, "ambiguous"),
                ([4.3, 3.9], {}, "ambiguous"),
                ([1, 3, 5] * 5 + [99], {}, "ambiguous"),
                ([0, 3, 5], {"min_rating": 4}, "no rating"),
                ([-1, 7, 10], {}, "no rating"),
                ([1, 5, 99], {"rating_scale": "1..5"}, "row 3: the rating 99.0 is outside the scale 1 to 5"),
                (["PG-13", "R"], {}, r"(?s)unreadable rating 'PG-13'.*columns={'rating': ''}"),
            ]
        ),
    ],
)
def test_read_ambiguous_or_invalid_ratings_raise(ratings, options, message):
    with pytest.raises(HiersqlError, match=message):
        find_dislikes(ratings, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"rating_scale": "5"},
        {"rating_scale": "5..1"},
        {"rating_scale": 5},
        {"min_rating": "high"},
        {"min_rating": 6, "rating_scale": "1..5"},
    ],
)
def test_read_options_invalid_rating_option_raises(options):
    with pytest.raises(InvalidArgumentError, match=next(iter(options))):
        ReadOptions(**options)


@pytest.mark.costly
def test_ratings_dislike_cancels_only_earlier_interactions(warehouse):
    rows = [
        ("worse", "rate", 5, 1),
        ("worse", "rate", 1, 3),
        ("better", "rate", 1, 1),
        ("better", "rate", 5, 3),
        ("bought", "purchase", None, 1),
        ("bought", "rate", 2, 3),
        ("unrated", "purchase", None, 1),
    ]
    log = pl.DataFrame(rows, ["item", "event", "rating", "day"], orient="row")
    warehouse.load(log.select(pl.exclude("day"), user=pl.lit("u"), time=pl.datetime(2024, 1, "day")))
    assert list_liked_items(warehouse) == ["better", "unrated"]
    assert list_liked_items(warehouse, window=", before := '2024-01-02'") == ["bought", "unrated", "worse"]
    assert warehouse.sql("SELECT id, time FROM events('items') ORDER BY id").rows() == [
        ("better", datetime(2024, 1, 3)),
        ("unrated", datetime(2024, 1, 1)),
    ]
    warehouse.load(event_weights={"low_rating": 1})
    assert list_liked_items(warehouse) == ["better", "bought", "unrated", "worse"]


@pytest.mark.costly
def test_append_uses_stored_scale_and_threshold(cli, warehouse, tmp_path):
    make_ratings([1, 6, 10]).write_csv(path := tmp_path / "ratings.csv")
    cli("load", warehouse.path, "--interactions", path, "--min-rating", "4")
    warehouse.load(make_ratings([3, 4, 0], "v"), append=True)
    assert list_liked_items(warehouse, "v") == ["1", "2"]
    assert warehouse.sql("SELECT rating_scale, min_rating FROM loads").rows() == [([1, 10], 4)] * 2
    for source, options, message in [
        (path, {"min_rating": 7}, "below 7.*below 4.*replace=True"),
        (path, {"columns": {"rating": ""}}, "counts as a view.*replace=True"),
        (make_ratings([1, 5] * 25, "w"), {}, "maximum 5, but earlier ratings ran from 1 to 10"),
        (make_ratings([20, 90], "w"), {}, "maximum 90, but earlier"),
    ]:
        with pytest.raises(HiersqlError, match=message):
            warehouse.load(source, append=True, **options)
    warehouse.load(make_ratings([2, 3], "w"), append=True, rating_scale="1..5")
    assert list_liked_items(warehouse, "w") == ["1"]
    with pytest.raises(HiersqlError, match=r"rating_scale='1\.\.10'"):
        warehouse.load(make_ratings([4], "x"), append=True)


@pytest.mark.costly
def test_append_to_log_without_role_keeps_ratings_as_views(warehouse):
    warehouse.load(make_ratings([1, 5]), columns={"rating": ""})
    warehouse.load(make_ratings([1, 5], "v"), append=True)
    assert list_liked_items(warehouse, "v") == ["0", "1"]
    for name, options in [
        ("stars", {}),
        ("rating", {"columns": {"rating": "rating"}}),
        ("rating", {"min_rating": 3}),
    ]:
        with pytest.raises(HiersqlError, match="replace=True"):
            warehouse.load(make_ratings([1, 5], "w", name), append=True, **options)
    warehouse.load(make_ratings([1, 5]), replace=True)
    assert list_liked_items(warehouse) == ["1"]


@pytest.mark.costly
@pytest.mark.parametrize(
    ("columns", "expected_recall"), [({}, 1), ({"rating": ""}, 0.5)], ids=["stored scale", "views"]
)
def test_evaluate_test_file_reads_ratings_as_log_does(warehouse, columns, expected_recall):
    log = pl.DataFrame({"user": list("aabc"), "item": list("xyxz"), "rating": [10, 9, 8, 7]})
    warehouse.load(log, columns=columns)
    # On a scale of its own, the 4 would be a like.
    test = pl.DataFrame({"user": ["c", "c"], "item": ["x", "y"], "rating": [6, 4]})
    metrics = warehouse.evaluate("popular", test=test, top_n=1)
    assert metrics.filter(metric="recall", subset="all")["value"].item() == expected_recall


@pytest.mark.costly
def test_append_after_migration_reads_header_as_format_1_did(tmp_path):
    path = extract_file("warehouse.duckdb", tmp_path)
    with duckdb.connect(path) as connection:
        connection.execute(
            "UPDATE _hiersql.loads SET header = 'item,rating,user,viewpct', has_portions = false, columns = '{}' "
            "WHERE part = 'interactions'"
        )
    warehouse = hiersql.connect(path)
    item_id = warehouse.sql("SELECT min(item_id) FROM items").item()
    log = pl.DataFrame({"user": ["new"], "item": [item_id], "rating": [2], "view_pct": [0.1]})
    warehouse.load(log, append=True)
    assert warehouse.sql("SELECT portion, event FROM interactions WHERE user_id = 'new'").rows() == [
        (1, None)
    ]
    with pytest.raises(HiersqlError, match=r"every rating counts as a view.*replace=True"):
        warehouse.load(log.drop("view_pct").with_columns(rating=5), append=True)
