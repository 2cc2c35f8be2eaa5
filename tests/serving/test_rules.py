"""Rules, caps and balance on a warehouse: in SQL, in Python, in stored lists and in evaluation."""

from collections import Counter
from datetime import datetime
from functools import cache

import numpy as np
import polars as pl
import pytest
from fixtures.marks import mark_costly
from fixtures.streaming import (
    USERS,
    append_interactions,
    assert_lists_equal,
    get_lists_with_parity_check,
    get_streaming_tables,
    get_titles,
    make_streaming_warehouse,
    run_sql,
)

from hiersql.datasets import constraints, load_dataset, rule_arrays
from hiersql.datasets.source import DataSource
from hiersql.models.neighborhood.item_knn import ItemKNN
from hiersql.utils.errors import HiersqlError

LANGUAGE_RULE = "SELECT item_id, language AS user_language FROM items"
PER_USER_LANGUAGE_RULE = "SELECT user_id, item_id FROM users JOIN items USING (language)"


@pytest.fixture
def warehouse(tmp_path):
    return make_streaming_warehouse(tmp_path)


@cache
def list_items():
    """Return a dict per item, with its title in the target `shows`."""
    rows = get_streaming_tables().items.with_columns(pl.col("item_id").cast(pl.String)).to_dicts()
    return [
        row | {"title": ("segment", row["series"]) if row["series"] else ("item", row["item_id"])}
        for row in rows
    ]


def get_genres_by_title():
    genres_by_title = {}
    for item in list_items():
        genres_by_title.setdefault(item["title"], set()).update(item["genres"].split("|"))
    return genres_by_title


def recommend_all_titles(warehouse):
    lists = warehouse.recommend("shows", USERS, 1000)
    return {user: get_titles(lists.filter(user_id=user)) for user in USERS}


@cache
def get_language(user):
    return dict(get_streaming_tables().users.select("user_id", "language").rows()).get(user)


ODD_ITEMS_RULE = "SELECT item_id FROM items WHERE item_id::INT % 2 = 1"
RULES = {
    "denied items": ({"deny": ODD_ITEMS_RULE}, lambda user, item: int(item["item_id"]) % 2 == 0),
    "one item passes both": (
        {"allow": [ODD_ITEMS_RULE, "SELECT item_id FROM items WHERE item_id::INT % 7 < 2; -- and a comment"]},
        lambda user, item: int(item["item_id"]) % 14 in (1, 7),
    ),
    "nothing allowed": ({"allow": "FROM items WHERE false"}, lambda user, item: False),
    "a genre": ({"deny": "SELECT 'drama' AS segment_id"}, lambda user, item: "drama" not in item["genres"]),
    "a group": ({"allow": LANGUAGE_RULE}, lambda user, item: item["language"] == get_language(user)),
    "each user": (
        {"allow": PER_USER_LANGUAGE_RULE},
        lambda user, item: item["language"] == get_language(user),
    ),
    "a group and a user": (
        {
            "allow": LANGUAGE_RULE,
            "deny": "SELECT 'u7' AS user_id, item_id FROM items WHERE item_id::INT % 20 > 0",
        },
        lambda user, item: (
            item["language"] == get_language(user) and (user != "u7" or int(item["item_id"]) % 20 == 0)
        ),
    ),
    "expiry": (
        {"deny": "SELECT item_id, 'as_of' FROM items WHERE as_of > '2026-01-01' AND episode IS NULL"},
        lambda user, item: item["episode"] is not None,
    ),
}


@pytest.fixture(scope="module")
def unconstrained_lists(tmp_path_factory):
    return recommend_all_titles(make_streaming_warehouse(tmp_path_factory.mktemp("unconstrained")))


@pytest.mark.parametrize("case", mark_costly(RULES, quick_count=2))
def test_rules_filter_before_top_n_without_changing_scores(warehouse, unconstrained_lists, case):
    rules, is_available = RULES[case]
    warehouse.rules("shows", **rules)
    lists = get_lists_with_parity_check(warehouse, "shows")
    for user in USERS:
        available = {item["title"] for item in list_items() if is_available(user, item)}
        assert (
            get_titles(lists.filter(user_id=user))
            == [title for title in unconstrained_lists[user] if title in available][:10]
        )
    warehouse.recommend("shows")
    stored = run_sql(
        warehouse,
        "SELECT * EXCLUDE (recommender, stale) FROM recommendations WHERE user_id = 'u7' ORDER BY rank",
    )
    assert_lists_equal(stored, lists.filter(user_id="u7"))


def test_boost_multiplies_positive_and_divides_negative_scores(warehouse):
    warehouse.train("svd", "svd", "shows", set={"factors": 4})
    unconstrained = warehouse.recommend("svd", ["u1"], 1000).filter(source="svd")
    films = "SELECT item_id, 4 AS boost FROM items WHERE series IS NULL"
    warehouse.rules("svd", boost=[films, "SELECT 'u1' AS user_id, item_id, 0.5 AS boost FROM items"])
    multiplier = pl.when(kind="item").then(2).otherwise(0.5)
    expected = unconstrained.with_columns(score=pl.col("score") * multiplier ** pl.col("score").sign())
    boosted = get_lists_with_parity_check(warehouse, "svd", n=1000).filter(user_id="u1", source="svd")
    assert unconstrained["score"].min() < 0
    assert_lists_equal(
        boosted.drop("rank"), expected.sort("score", descending=True, maintain_order=True).drop("rank")
    )


def test_rules_apply_to_recommend_for_similar_to_and_next_items(warehouse):
    series = run_sql(warehouse, "SELECT mode(series) FROM items").item()
    queries = ["recommend_for('shows', ['3', '4'])", "similar_to('shows', '3', n := 3)"]
    first = [
        run_sql(warehouse, f"FROM {query}")
        for query in [*queries, f"next_items('shows', 'new', '{series}', n := 2)"]
    ]
    warehouse.sql(
        "CREATE TABLE blocked AS FROM blocked_titles",
        write=True,
        blocked_titles=pl.concat(rows[:1, "kind":"id"] for rows in first),
    )
    warehouse.train("other", "popular", "shows", set={"deny": "FROM blocked"})
    warehouse.rules("shows", deny="FROM blocked")
    blocked = set(get_titles(run_sql(warehouse, "FROM blocked")))
    for query, before in zip(queries, first, strict=False):
        # A caller's CTE `blocked` must not shadow the rule's.
        after = run_sql(warehouse, f"WITH blocked AS (SELECT 'item' AS kind, '' AS id) FROM {query}")
        assert len(after) == len(before) and not blocked & set(get_titles(after))
    for name in ("shows", "other"):
        assert (
            run_sql(warehouse, "SELECT id FROM next_items(?, 'new', ?)", name, series).item()
            == first[2]["id"][1]
        )


def test_next_items_for_target_applies_rules_of_its_recommenders(warehouse):
    best = run_sql(warehouse, "SELECT id FROM next_items('genres', 'u1', 'drama', n := 2)")["id"]
    warehouse.train("g", "popular", "genres", set={"deny": f"SELECT 'u1' AS user_id, {best[0]} AS item_id"})
    assert run_sql(warehouse, "SELECT id FROM next_items('genres', 'u1', 'drama', n := 1)").item() == best[1]


def test_rule_with_segment_of_target_matches_only_that_title(warehouse):
    warehouse.train(
        "g", "popular", "genres", set={"allow": "SELECT 'drama' AS segment_id", "recommend_seen": True}
    )
    assert get_lists_with_parity_check(warehouse, "g", ["u1"])["id"].to_list() == ["drama"]


def test_fallback_includes_title_without_ratings(warehouse):
    warehouse.load(items=pl.DataFrame({"item_id": ["premiere"]}), append=True)
    warehouse.train("shows", "item_knn", "shows", set={"allow": "SELECT 'premiere' AS item_id"})
    assert get_lists_with_parity_check(warehouse, "shows", ["u1"]).select("id", "source").rows() == [
        ("premiere", "new")
    ]


def test_rule_with_cutoff_reads_only_earlier_interactions(warehouse):
    append_interactions(warehouse, "u1", ["1"], time="2026-01-01")
    append_interactions(warehouse, "u1", ["2"], time="2026-03-01")
    rule = "SELECT item_id FROM interactions WHERE time > as_of - INTERVAL 40 DAY"
    model = ItemKNN(deny=rule, aggregation="sum", c=1, max_val=1, min_portion=0.5)
    data = load_dataset(DataSource(warehouse.store), "items", model)
    boost = constraints.load_constraints(
        DataSource(warehouse.store), "items", model, data, datetime(2026, 2, 1)
    ).multipliers
    key = run_sql(warehouse, "SELECT item_key FROM _hiersql.item_keys WHERE item_id = '1'").item()
    assert data.title_keys[boost == 0].tolist() == [key]


@pytest.mark.costly
def test_cap_skips_titles_of_full_segment_including_fallback(warehouse):
    unconstrained_lists = recommend_all_titles(warehouse)
    genres_by_title = get_genres_by_title()
    warehouse.rules("shows", set={"cap": "genres:2"})
    lists = get_lists_with_parity_check(warehouse, "shows", n=12)
    for user in USERS:
        counts = Counter()
        expected = []
        for title in unconstrained_lists[user]:
            if len(expected) < 12 and all(counts[genre] < 2 for genre in genres_by_title[title]):
                counts.update(genres_by_title[title])
                expected.append(title)
        assert get_titles(lists.filter(user_id=user)) == expected
    assert len(get_lists_with_parity_check(warehouse, "shows", ["nobody"], 4, within="drama")) == 4


def test_balance_with_fixed_share_holds_for_every_prefix(warehouse):
    warehouse.train("r", "svd", "shows", set={"factors": 4, "balance": "kind", "balance_share": 0.3})
    segments = (
        (get_lists_with_parity_check(warehouse, "r")["kind"] == "segment")
        .to_numpy()
        .reshape(len(USERS), 10)
        .cumsum(axis=1)
    )
    assert np.abs(segments - 0.3 * np.arange(1, 11)).max() <= 0.5 + 1e-9


def test_balance_without_share_matches_each_history(warehouse):
    warehouse.train("r", "svd", "shows", set={"factors": 4, "balance": "kind"})
    warehouse.recommend("r")
    share_errors = run_sql(
        warehouse,
        """WITH watched AS (SELECT user_id, avg((kind = 'segment')::INT) AS share FROM ratings('shows') GROUP BY 1)
        SELECT abs(avg((kind = 'segment')::INT) - share) FROM recommendations JOIN watched USING (user_id)
        GROUP BY user_id, share""",
    ).to_series()
    assert len(share_errors) > 70 and share_errors.max() <= 0.05 + 1e-9


@pytest.mark.parametrize(
    "params",
    mark_costly(
        [
            {"balance": "kind", "balance_strength": 0.4},
            {"balance": "genres", "cap": "genres:3+shows.season:1"},
            {"balance": "genres", "balance_share": "drama:0.5+comedy:0.25", "balance_strength": 0.8},
        ],
        quick_count=1,
    ),
)
def test_calibration_in_sql_matches_python(warehouse, params):
    unconstrained = warehouse.recommend("shows", USERS)
    warehouse.rules("shows", set=params, deny="SELECT 'u1' AS user_id, 'crime' AS segment_id")
    lists = get_lists_with_parity_check(warehouse, "shows")
    assert get_titles(lists.filter(user_id="u7")) != get_titles(unconstrained.filter(user_id="u7"))
    joined = run_sql(
        warehouse,
        "SELECT r.* FROM (SELECT unnest(?) AS requested_id), recommend('shows', requested_id) AS r",
        USERS,
    )
    assert_lists_equal(joined.sort("user_id", "rank"), lists.sort("user_id", "rank"))


@pytest.mark.costly
def test_cli_rules_adds_removes_and_persists_rules(warehouse, cli):
    def run_rules_command(*options):
        return cli("rules", warehouse.path, "shows", *options, "--format", "csv").out.splitlines()[1:]

    warehouse.recommend("shows")
    assert run_rules_command(
        "--deny", ODD_ITEMS_RULE, "--deny", "SELECT 2 AS id", "--set", "cap=genres:2"
    ) == [
        f"1,deny,{ODD_ITEMS_RULE}",
        "2,deny,SELECT 2 AS id",
        ",cap,genres:2",
    ]
    assert run_sql(warehouse, "FROM recommendations").is_empty()
    run_rules_command("--remove", 1)
    cli("train", warehouse.path, "shows", "--model", "popular", "--target", "shows", "--set", "cap=genres:1")
    assert run_rules_command() == ["1,deny,SELECT 2 AS id", ",cap,genres:1"]
    cli("train", warehouse.path, "shows", "--model", "popular", "--target", "shows")
    assert run_rules_command() == ["1,deny,SELECT 2 AS id"]
    assert run_rules_command("--clear") == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"deny": "SELECT label FROM items"}, "needs a column item_id"),
        (
            {"deny": "SELECT item_id FROM itemz"},
            "Cannot use the deny rule `SELECT item_id FROM itemz`.*itemz",
        ),
        ({"deny": "DELETE FROM _hiersql.interactions"}, "single SELECT"),
        ({"deny": "SELECT 1 AS id; DROP VIEW items"}, "single SELECT"),
        ({"boost": "SELECT item_id FROM items"}, "needs a column boost"),
        ({"boost": "SELECT item_id, -1 AS boost FROM items"}, "gives the boost -1"),
        ({"boost": "SELECT item_id, 'high' AS boost FROM items"}, "boost 'high'. Make that column a number"),
        ({"allow": "SELECT item_id, 'en' AS user_langage FROM items"}, "Did you mean 'user_language'"),
        ({"set": {"cap": "genres"}}, "as in genres:2"),
        ({"set": {"cap": "genre:2"}}, "Did you mean 'genres'"),
        ({"set": {"cap": "items:2"}}, "needs a hierarchy"),
        ({"set": {"balance": "genres", "balance_share": "dramma:0.5"}}, "Did you mean 'drama'"),
        ({"set": {"balance": "kind", "balance_share": "1.5"}}, "add up to 1 at most"),
        ({"set": {"balance": "kind", "balance_share": "film:0.5"}}, "kinds are item and segment"),
        ({"set": {"beta": 1}}, "Unknown parameter 'beta'"),
        ({"remove": [1]}, "has no rule 1"),
    ],
)
def test_rules_with_invalid_change_raises_and_changes_nothing(warehouse, change, message):
    with pytest.raises(HiersqlError, match=message):
        warehouse.rules("shows", **change)
    assert warehouse.rules("shows").is_empty()


def test_rule_above_max_multipliers_raises_with_hint(warehouse, monkeypatch):
    warehouse.rules("shows", allow=PER_USER_LANGUAGE_RULE)
    monkeypatch.setattr(rule_arrays, "MAX_MULTIPLIERS", 1000)
    with pytest.raises(HiersqlError, match="user_language"):
        warehouse.recommend("shows")


def test_rule_reads_public_interactions_view(warehouse):
    warehouse.train(
        "r", "popular", set={"recommend_seen": True, "allow": "SELECT user_id, item_id FROM interactions"}
    )
    history_ids = run_sql(warehouse, "SELECT DISTINCT item_id FROM interactions WHERE user_id = 'u7'")[
        "item_id"
    ]
    assert set(get_lists_with_parity_check(warehouse, "r", n=1000).filter(user_id="u7")["id"]) == set(
        history_ids
    )


def test_cap_with_removed_hierarchy_raises(warehouse, cli):
    warehouse.rules("shows", set={"cap": "shows.season:1"})
    warehouse.train("capped", "popular", set={"cap": "genres:2"})
    assert "used by 'capped'" in cli("drop", warehouse.path, "--hierarchy", "genres", status=1).err
    warehouse.hierarchy("shows", path="series", mixed=True)
    assert "is gone" in cli("sql", warehouse.path, "FROM recommend('shows', 'u1')", status=1).err


@pytest.mark.costly
def test_evaluate_applies_rules_and_balance(warehouse):
    def evaluate_metric(metric, **params):
        rows = warehouse.evaluate("item_knn", "shows", set=params, test_users=30)
        return rows.filter(subset="all", metric=metric)["value"].to_list()

    assert evaluate_metric("segment_share", deny="SELECT series AS segment_id FROM items") == [0]
    unbalanced_error, balanced_error = evaluate_metric("share_mse", balance="kind", balance_strength="0,1")
    assert balanced_error < unbalanced_error / 2
