"""Pins, the share of new titles and the balance of repeats, against a brute-force reranking of the plain lists."""

from collections import Counter
from math import floor

import polars as pl
import pytest
from fixtures.streaming import (
    USERS,
    assert_lists_equal,
    get_lists_with_parity_check,
    get_titles,
    make_streaming_warehouse,
    run_sql,
)

import hiersql
from hiersql import recommender
from hiersql.utils.errors import HiersqlError

NEW_IDS = [f"new{number}" for number in range(6)]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    warehouse = make_streaming_warehouse(tmp_path_factory.mktemp("new_titles"))
    genres = ["drama", "comedy", "crime"] * 2
    warehouse.load(items=pl.DataFrame({"item_id": NEW_IDS, "genres": genres}), append=True)
    return warehouse


@pytest.fixture
def warehouse(template, tmp_path):
    return hiersql.connect(template.path.copy_into(tmp_path))


def to_pin_rule(ranks, user_id=None):
    rows = ", ".join(f"('{kind}', '{id}', {rank})" for (kind, id), rank in ranks.items())
    return f"SELECT *{f", '{user_id}' AS user_id" if user_id else ''} FROM (VALUES {rows}) AS pins (kind, id, rank)"


def get_plain_titles(warehouse, name="shows", **filters):
    lists = warehouse.recommend(name, USERS, 1000, **filters)
    return {user: get_titles(lists.filter(user_id=user)) for user in USERS}


def rerank_brute_force(titles, length, ranks=None, new_share=0.0, genres=None, cap=1000, new_titles=()):
    """Return the expected list from `titles`, the whole plain list."""
    ranks, genres = ranks or {}, genres or {}
    pins = sorted((title for title in titles if title in ranks), key=ranks.get)
    counts = Counter(genre for title in pins for genre in genres.get(title, ()))
    selected = []
    for rank in range(1, length + 1):
        remaining = [
            title
            for title in titles
            if title not in ranks
            and title not in selected
            and all(counts[genre] < cap for genre in genres.get(title, ()))
        ]
        if sum(title in new_titles for title in selected) < floor(new_share * rank + 1e-9):
            remaining = [title for title in remaining if title in new_titles] or remaining
        if pins and (ranks[pins[0]] <= rank or not remaining):
            selected.append(pins.pop(0))
        elif remaining:
            selected.append(remaining[0])
            counts.update(genres.get(remaining[0], ()))
    return selected


def get_genres(warehouse):
    rows = run_sql(
        warehouse,
        """SELECT if(series IS NULL, 'item', 'segment'), coalesce(series, item_id), flatten(list(split(genres, '|')))
        FROM items GROUP BY ALL""",
    )
    return {(kind, id): set(genres) for kind, id, genres in rows.rows()}


def get_new_titles(warehouse):
    rated = set(get_titles(run_sql(warehouse, "SELECT DISTINCT kind, id FROM ratings('shows')")))
    return get_genres(warehouse).keys() - rated


def test_pin_takes_its_rank_unless_seen_or_denied(warehouse):
    plain = get_plain_titles(warehouse)
    seen = next(title for title in plain["nobody"] if title not in plain["u1"])
    last, denied = plain["u1"][-8], plain["u1"][-9]
    ranks = {("item", "new0"): 1, last: 4, plain["u1"][5]: 4, plain["u1"][0]: 50, seen: 2, denied: 3}
    warehouse.rules(
        "shows", pin=to_pin_rule(ranks), deny=f"SELECT '{denied[0]}' AS kind, '{denied[1]}' AS id"
    )
    lists = get_lists_with_parity_check(warehouse, "shows")
    first = lists.filter(user_id="u1")
    assert get_titles(first)[:6] == [
        ("item", "new0"),
        *plain["u1"][1:3],
        plain["u1"][5],
        last,
        plain["u1"][3],
    ]
    assert first.filter(source="pin")["rank"].to_list() == [1, 4, 5]
    for user in USERS:
        allowed = [title for title in plain[user] if title != denied]
        assert get_titles(lists.filter(user_id=user)) == rerank_brute_force(allowed, 10, ranks)


@pytest.mark.costly
def test_pin_obeys_filters_and_moves_up_in_short_list(warehouse):
    plain = get_plain_titles(warehouse, within="comedy", exclude=["new4"])
    ranks = {("item", "new0"): 1, ("item", "new1"): 900, ("item", "new4"): 2}
    warehouse.rules(pin=to_pin_rule(ranks))
    lists = get_lists_with_parity_check(warehouse, "shows", n=1000, within="comedy", exclude=["new4"])
    for user in USERS:
        others = [title for title in plain[user] if title != ("item", "new1")]
        assert get_titles(lists.filter(user_id=user)) == [*others, ("item", "new1")]
    assert "pin" not in run_sql(warehouse, "FROM similar_to('shows', '3')")["source"]
    assert run_sql(warehouse, "FROM recommend_for('shows', ['3'])")["id"][0] == "new0"
    warehouse.recommend("shows")
    assert run_sql(warehouse, "SELECT DISTINCT id, source FROM recommendations WHERE rank = 1").rows() == [
        ("new0", "pin")
    ]


@pytest.mark.costly
def test_pins_for_user_and_group_take_smallest_rank(warehouse):
    language = run_sql(warehouse, "SELECT language FROM users WHERE user_id = 'u1'").item()
    group_pin = (
        f"SELECT unnest(['new0', 'new1']) AS item_id, unnest([3, 6]) AS rank, '{language}' AS user_language"
    )
    warehouse.rules("shows", pin=[group_pin, to_pin_rule({("item", "new0"): 9, ("item", "new1"): 1}, "u1")])
    pins = get_lists_with_parity_check(warehouse, "shows").filter(source="pin")
    assert pins.filter(user_id="u1").select("rank", "id").rows() == [(1, "new1"), (3, "new0")]
    assert pins.filter(user_id="nobody").is_empty()


@pytest.mark.parametrize(
    "model", ["item_knn", *(pytest.param(name, marks=pytest.mark.costly) for name in ("als", "demographic"))]
)
def test_new_share_with_pins_and_cap_matches_brute_force(warehouse, model):
    if model != "item_knn":
        warehouse.train("shows", model, "shows", set={"beta": 0.25})
    plain, genres, new_titles = get_plain_titles(warehouse), get_genres(warehouse), get_new_titles(warehouse)
    ranks = {("item", "new0"): 2, plain["u7"][20]: 4, plain["u7"][30]: 30}
    warehouse.rules("shows", pin=to_pin_rule(ranks), set={"new_share": 0.25, "cap": "genres:3"})
    lists = get_lists_with_parity_check(warehouse, "shows", n=14)
    for user in USERS:
        expected = rerank_brute_force(plain[user], 14, ranks, 0.25, genres, 3, new_titles)
        assert get_titles(lists.filter(user_id=user)) == expected


@pytest.mark.costly
def test_cap_over_several_chunks_of_candidates_matches_brute_force(warehouse):
    warehouse.train("r", "item_knn", "items")
    plain = get_plain_titles(warehouse, "r")
    rows = run_sql(warehouse, "SELECT item_id, split(genres, '|') FROM items").rows()
    genres = {("item", item_id): set(names) for item_id, names in rows}
    warehouse.rules("r", set={"cap": "genres:40"})
    lists = get_lists_with_parity_check(warehouse, "r", ["u1"], n=1000)
    expected = rerank_brute_force(plain["u1"], len(plain["u1"]), genres=genres, cap=40)
    assert get_titles(lists) == expected and len(plain["u1"]) > 512 > len(expected)


@pytest.mark.costly
def test_new_share_holds_for_every_prefix_until_no_new_title_is_left(warehouse):
    new_titles = get_new_titles(warehouse)
    warehouse.rules("shows", set={"new_share": 0.2})
    titles = get_titles(get_lists_with_parity_check(warehouse, "shows", n=50).filter(user_id="nobody"))
    ranks = [rank for rank, title in enumerate(titles, 1) if title in new_titles]
    assert len(titles) == 50 and ranks == list(range(5, 51, 5))[: len(new_titles)]


@pytest.mark.costly
@pytest.mark.parametrize(
    "params",
    [
        {"balance": "kind", "balance_strength": 0.6},
        {"balance": "genres", "cap": "genres:3"},
        {"balance": "repeat", "balance_share": 0.4, "balance_strength": 0.5, "cap": "genres:4"},
        {"balance": "repeat"},
    ],
)
def test_balance_with_pins_and_new_share_in_sql_matches_python(warehouse, params):
    warehouse.train("r", "svd", "shows", set={"factors": 4, "recommend_seen": True})
    pins = to_pin_rule({("item", "new0"): 3, ("item", "5"): 3, ("item", "6"): 40})
    warehouse.rules("r", pin=pins, set=params | {"new_share": 0.2})
    lists = get_lists_with_parity_check(warehouse, "r", n=25)
    get_lists_with_parity_check(warehouse, "r", within="drama")
    query = "SELECT r.* FROM (SELECT unnest(?) AS requested_id), recommend('r', requested_id, n := 25) AS r"
    assert_lists_equal(
        run_sql(warehouse, query, USERS).sort("user_id", "rank"), lists.sort("user_id", "rank")
    )


def get_repeat_counts(warehouse, lists):
    """Return the number of repeats in each prefix of each user's list."""
    history = set(run_sql(warehouse, "SELECT user_id, kind, id FROM ratings('shows')").rows())
    is_repeat = [row in history for row in lists.select("user_id", "kind", "id").rows()]
    return lists.with_columns(is_repeat=pl.Series(is_repeat)).with_columns(
        repeat_count=pl.col("is_repeat").cum_sum().over("user_id")
    )


@pytest.mark.parametrize("model", ["repeat", pytest.param("item_knn", marks=pytest.mark.costly)])
def test_balance_repeat_reaches_share_in_every_prefix(warehouse, model):
    params = {"recommend_seen": True, "balance": "repeat", "balance_share": 0.3}
    warehouse.train("r", model, "shows", set=params)
    lists = get_repeat_counts(warehouse, get_lists_with_parity_check(warehouse, "r"))
    known = lists.filter(pl.col("user_id") != "nobody")
    assert len(lists) == 40 and (known["repeat_count"] - 0.3 * known["rank"]).abs().max() <= 0.5 + 1e-9


@pytest.mark.costly
def test_balance_repeat_without_share_follows_each_history(warehouse):
    warehouse.train("r", "item_knn", "shows", set={"recommend_seen": True, "balance": "repeat"})
    lists = get_repeat_counts(warehouse, get_lists_with_parity_check(warehouse, "r", USERS[:3], n=4))
    query = (
        "SELECT user_id, 1 - count(DISTINCT (kind, id)) / count(*) AS share FROM events('shows') GROUP BY 1"
    )
    lists = lists.join(run_sql(warehouse, query), on="user_id")
    assert lists["share"].n_unique() == 3
    assert (lists["repeat_count"] - lists["share"] * lists["rank"]).abs().max() <= 0.5 + 1e-9


@pytest.mark.costly
def test_balance_repeat_stores_best_other_titles_of_stored_lists(warehouse, monkeypatch):
    monkeypatch.setattr(recommender, "STORED_CANDIDATE_COUNT", 5)
    warehouse.train("r", "demographic", "shows", set={"recommend_seen": True})
    assert get_repeat_counts(warehouse, warehouse.recommend("r", USERS[:3], 5))["is_repeat"].any()
    warehouse.rules("r", set={"balance": "repeat", "balance_share": 0})
    lists = get_repeat_counts(warehouse, get_lists_with_parity_check(warehouse, "r", USERS[:3], 5))
    assert set(lists["source"]) == {"demographic"} and not lists["is_repeat"].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pin": "SELECT '1' AS item_id"}, "needs a column rank"),
        ({"pin": "SELECT '1' AS item_id, 0 AS rank"}, "gives the rank 0"),
        ({"pin": "SELECT '1' AS item_id, 1.5 AS rank"}, "Keep it an integer"),
        ({"set": {"new_share": 2}}, "Bad new_share"),
        ({"set": {"balance": "repeat"}}, "needs recommend_seen=true"),
        ({"set": {"balance": "repeat", "balance_share": "drama:0.5"}}, "share of repeats"),
    ],
)
@pytest.mark.costly
def test_rules_with_invalid_pin_or_share_raises(warehouse, change, message):
    with pytest.raises(HiersqlError, match=message):
        warehouse.rules("shows", **change)
    assert warehouse.rules("shows").is_empty()
