"""New titles, rules, the request context and returns in one request: SQL, Python and memory give the same list."""

from datetime import datetime, timedelta

import polars as pl
import pytest
from fixtures.contents import copy_warehouse
from fixtures.orders import make_orders
from fixtures.streaming import assert_lists_equal, get_streaming_tables, make_streaming_warehouse

import hiersql

pytestmark = pytest.mark.costly

NEW_ITEMS = pl.DataFrame(
    {
        "item_id": ["premiere", "sequel", "0", "unrelated", "pilot", "finale"],
        "genres": ["drama|crime", "drama|comedy", "horror", None, "drama", "drama"],
        "series": [None, None, None, None, "New Series", "New Series"],
        "season": [None, None, None, None, "S1", "S1"],
        "episode": [None, None, None, None, 1, 2],
        "language": ["en", "en", "fr", "en", "en", "en"],
    }
)
RULES = {
    "pin": "FROM (VALUES ('premiere', 2), ('15', 3)) AS pins (item_id, rank)",
    "allow": "SELECT item_id, user_language FROM items, (SELECT DISTINCT language AS user_language FROM users) "
    "WHERE language IN (user_language, 'en')",
    "boost": "SELECT 'u7' AS user_id, 'unrelated' AS item_id, 500 AS boost",
    "set": {"new_share": 0.25},
}
REQUESTS = [
    ("u1", {}),
    ("u7", {"recent": ["sequel", "3"]}),
    ("u7", {"within": ["drama"], "exclude": ["premiere"]}),
    ("u23", {"recent": ["premiere", "pilot"], "within": ["drama", "horror"]}),
    ("nobody", {}),
    ("nobody", {"recent": ["unrelated"]}),
    ("nobody", {"recent": ["1", "unseen"], "user_attributes": {"language": "fr"}}),
]


def recommend_in_sql(warehouse, user_id, top_n, **context):
    arguments = "".join(
        f", {name} := {'MAP ' * isinstance(value, dict)}{value!r}" for name, value in context.items()
    )
    return warehouse.sql(f"FROM recommend('home', '{user_id}', n := {top_n}{arguments})")


def assert_interfaces_agree(warehouse, requests, top_n, directory):
    with hiersql.open_recommender(warehouse.publish(directory / "copy.duckdb"), "home") as recommender:
        for user_id, context in requests:
            expected = recommend_in_sql(warehouse, user_id, top_n, **context)
            assert len(expected) > 3
            assert_lists_equal(warehouse.recommend("home", [user_id], top_n, **context), expected)
            rows = pl.DataFrame(recommender.recommend(user_id, top_n=top_n, **context))
            assert_lists_equal(rows.select(expected.columns[1:]), expected.drop("user_id"))


@pytest.fixture(scope="module", params=["item_knn", "markov"])
def streaming(request, tmp_path_factory):
    """The recommender `home` under `RULES`, with titles that were new at training and that were added later."""
    warehouse = make_streaming_warehouse(tmp_path_factory.mktemp(request.param))
    warehouse.drop(recommender="shows")
    unseen = get_streaming_tables().items.head(1).with_columns(item_id=pl.lit("unseen"))
    warehouse.load(items=unseen, append=True)
    warehouse.train("genres", "item_knn", "genres", set={"recommend_seen": True})
    warehouse.train("home", request.param, "shows", set={"beta": 0.25})
    warehouse.load(items=NEW_ITEMS, append=True)
    warehouse.rules("home", **RULES)
    return warehouse


@pytest.mark.parametrize("constraints", [{}, {"cap": "genres:4", "balance": "kind"}], ids=["pins", "balance"])
def test_lists_with_new_titles_and_rules_agree(streaming, tmp_path, constraints):
    warehouse = copy_warehouse(streaming, tmp_path)
    warehouse.rules("home", set=constraints)
    assert_interfaces_agree(warehouse, REQUESTS, 16, tmp_path)


def test_pin_and_new_share_skip_recent_new_title(streaming):
    new_ids = {*NEW_ITEMS["item_id"], "New Series", "unseen"}
    ids = recommend_in_sql(streaming, "u1", 8)["id"].to_list()
    assert ids[1] == "premiere"
    assert len(new_ids.intersection(ids)) >= 2
    ids = recommend_in_sql(streaming, "u1", 8, recent=["premiere"])["id"].to_list()
    assert "premiere" not in ids
    assert len(new_ids.intersection(ids)) >= 2


def test_home_page_with_recent_new_titles_matches_single_calls(streaming):
    recent = ["pilot", "sequel"]
    page = streaming.home_page(
        "genres", "home", "u7", rows=3, top_n=4, because_rows=2, continue_watching=True, recent=recent
    )
    assert page.row(0, named=True)["item_id"] == "finale"
    assert page.filter(row_kind="because", rank=1)["row_id"].to_list() == ["sequel", "New Series"]
    assert page["row"].max() == 6
    unseen_ids = set(recommend_in_sql(streaming, "u7", 1000, recent=recent)["id"])
    shown_ids = page.filter(row=1)["id"].to_list()
    for row in page.filter(pl.col("row") > 1).partition_by("row"):
        if row["row_kind"][0] == "because":
            similar = streaming.similar_to("home", row["row_id"][0], 1000, exclude=shown_ids, user_id="u7")
            expected = similar.filter(pl.col("id").is_in(unseen_ids)).head(4)
        else:
            expected = streaming.recommend(
                "home", ["u7"], 4, within=row["row_id"][0], exclude=shown_ids, recent=recent
            )
        assert_lists_equal(row["id", "score", "source"], expected["id", "score", "source"])
        shown_ids += row["id"].to_list()


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """`buyer` returned all of their sauce, and one of three packs of chips."""
    day = datetime(2024, 2, 1)
    purchases = [("sauce", 2), ("chips", 3), ("milk", 1)]
    rows = [("p", "buyer", item, day, quantity, 2.0) for item, quantity in purchases]
    rows += [
        ("r", "buyer", item, day + timedelta(days=1), quantity, 2.0)
        for item, quantity in [("sauce", -2), ("chips", -1)]
    ]
    orders = make_orders()
    warehouse = hiersql.connect(tmp_path_factory.mktemp("shop") / "shop.duckdb")
    warehouse.load(pl.concat([orders, pl.DataFrame(rows, orders.schema, orient="row")]))
    return warehouse


@pytest.mark.parametrize(
    ("model", "params"),
    [
        ("item_knn", {"aggregation": "spend", "half_life": 30}),
        ("association", {"aggregation": "log"}),
        ("markov", {}),
        ("repeat", {"recommend_seen": True, "balance": "repeat"}),
    ],
)
def test_recent_after_returns_matches_append(shop, tmp_path, model, params):
    warehouse = copy_warehouse(shop, tmp_path)
    warehouse.train("home", model, set=params)
    recent = ["sauce", "chips", "coffee"]
    requests = [("buyer", {}), ("buyer", {"recent": recent}), ("nobody", {"recent": recent})]
    assert_interfaces_agree(warehouse, requests, 40, tmp_path)
    lists = recommend_in_sql(warehouse, "buyer", 40, recent=recent)
    end = warehouse.sql("SELECT max(time) FROM interactions").item()
    times = [end + timedelta(microseconds=position) for position in (1, 2, 3)]
    warehouse.load(pl.DataFrame({"user": "buyer", "item": recent, "date": times}), append=True)
    assert_lists_equal(lists, recommend_in_sql(warehouse, "buyer", 40))


def test_continue_watching_ignores_returned_episode(tmp_path):
    warehouse = hiersql.connect(tmp_path / "rentals.duckdb")
    rentals = [("e1", 1.0, 1), ("e2", 1.0, 1), ("film", 0.5, 1), ("e2", 1.0, -1), ("film", 1.0, -1)]
    interactions = pl.DataFrame(rentals, ["item_id", "portion", "quantity"], orient="row").with_columns(
        user_id=pl.lit("u"), time=pl.Series([datetime(2024, 1, day) for day in range(1, 6)])
    )
    items = pl.DataFrame(
        {"item_id": ["e1", "e2", "e3", "film"], "series": ["s", "s", "s", None], "episode": [1, 2, 3, None]}
    )
    warehouse.load(interactions, items)
    warehouse.hierarchy("shows", path="series", mixed=True, order="episode")
    assert warehouse.continue_watching("shows", "u")["item_id", "reason"].rows() == [("e2", "next")]
    assert warehouse.continue_watching("shows", "u", recent=["e2"])["item_id"].to_list() == ["e3"]
    assert warehouse.next_items("shows", "u", "s", 5)["id"].to_list() == ["e2", "e3"]


@pytest.mark.parametrize("action", ["allow", "deny"])
def test_age_rule_holds_for_float_attribute(tmp_path, action):
    warehouse = hiersql.connect(tmp_path / "ages.duckdb")
    min_ages = {"a": 0, "b": 0, "c": 7, "d": 7, "adult": 18}
    warehouse.load(
        pl.DataFrame({"user_id": "parent", "item_id": list(min_ages)}),
        pl.DataFrame({"item_id": list(min_ages), "min_age": list(min_ages.values())}),
        pl.DataFrame({"user_id": ["child", "parent", "other"], "max_age": [7.0, 18.0, None]}),
    )
    warehouse.train("home", "popular")
    rule = (
        "SELECT item_id, max_age AS user_max_age FROM items, (VALUES (7), (18)) AS ages (max_age) "
        f"WHERE min_age {'<=' if action == 'allow' else '>'} max_age"
    )
    warehouse.rules(**{action: rule})
    requests = [("child", {}), ("other", {}), ("nobody", {"user_attributes": {"max_age": 7.0}})]
    for user_id, context in requests:
        assert set(recommend_in_sql(warehouse, user_id, 9, **context)["id"]) == {"a", "b", "c", "d"}
    assert_interfaces_agree(warehouse, requests, 9, tmp_path)
