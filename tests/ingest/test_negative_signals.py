"""Columns and event kinds whose names alone would give them the wrong meaning."""

import numpy as np
import polars as pl
import pytest

from hiersql import HiersqlError

pytestmark = pytest.mark.costly


@pytest.mark.parametrize(("name", "item_count"), [("rating", 30), ("stars", 30), ("rating", 100_000)])
def test_load_item_average_is_not_taken_for_a_rating(warehouse, name, item_count):
    items = np.random.default_rng(0).integers(item_count, size=5000)
    rows = pl.DataFrame({"user": np.arange(5000), "item": items, name: 1 + items % 9 / 2})
    with pytest.raises(HiersqlError, match="to load without it"):
        warehouse.load(rows)
    warehouse.load(rows, columns={"rating": ""})
    assert warehouse.sql("SELECT count(*) FROM ratings('items')").item() == 5000


def test_load_repeats_of_one_users_rating_stay_ratings(warehouse):
    indices = np.arange(300) % 30
    warehouse.load(pl.DataFrame({"user": indices, "item": indices, "rating": 1 + indices % 5}))
    assert warehouse.sql("SELECT count(*) FROM ratings('items')").item() == 18


def test_load_negative_event_kinds_give_no_rating(warehouse):
    events = ["view", "Dislike", "remove_from_cart", "thumbs_down"]
    warehouse.load(
        pl.DataFrame({"user": "a", "item": events, "event": events}), event_weights={"thumbs_down": 0.5}
    )
    warehouse.load(pl.DataFrame({"user": "b", "item": events, "event": "view"}), append=True)
    ratings = warehouse.sql("SELECT id, rating FROM ratings('items') WHERE user_id = 'a' ORDER BY id")
    assert ratings.rows() == [("thumbs_down", 0.5), ("view", 1)]
    warehouse.train("top", "popular")
    assert warehouse.recommend("top", user="a")["id"].to_list() == ["remove_from_cart"]
