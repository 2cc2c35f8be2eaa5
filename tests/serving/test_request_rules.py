"""Warehouse rules, and rules that a request's user and attributes select: in SQL, in Python and in the index."""

from functools import cache

import duckdb
import numpy as np
import polars as pl
import pytest
from data.format_1.fixture import extract_file
from examples.test_cookbook import run_old_client  # noqa: F401
from fixtures.streaming import (
    get_lists_with_parity_check,
    get_streaming_tables,
    get_titles,
    make_streaming_warehouse,
    run_sql,
)

import hiersql
from hiersql.datasets import load_dataset
from hiersql.datasets.constraints import load_constraint_index, load_constraints
from hiersql.datasets.source import DataSource
from hiersql.serving.repository import load_recommender
from hiersql.utils.errors import HiersqlError

MAX_AGES = {"u1": 7, "u7": 18, "u23": None}
AGES = "(VALUES (7), (12), (18)) AS ages (max_age)"
AGE_RULES = {
    "allow": f"SELECT item_id, max_age AS user_max_age FROM items, {AGES} WHERE min_age <= max_age",
    "deny": f"SELECT 'item' AS kind, item_id AS id, max_age AS user_max_age FROM items, {AGES} WHERE min_age > max_age",
}
ADULT_RULE = "SELECT item_id FROM items WHERE min_age = 18"
# The user, the attributes, and the largest min_age that they may see.
REQUESTS = [
    ("u1", None, 7),
    ("u7", None, 18),
    ("u23", None, 7),
    ("nobody", None, 7),
    (None, None, 7),
    ("nobody", {"max_age": "12"}, 12),
    (None, {"MAX_AGE": "18"}, 18),
    ("u7", {"max_age": "7"}, 7),
    ("u7", {"max_age": None, "language": "en"}, 18),
]


@cache
def get_items():
    """The episodes of a series have the same min_age, except that each second one is for adults in some series."""
    number = pl.coalesce(pl.col("series").rank("dense"), pl.col("item_id").cast(pl.Int64)) % 5
    min_age = number.replace_strict([0, 1, 2, 3, 4], [0, 7, 12, 18, 0])
    return get_streaming_tables().items.with_columns(
        pl.col("item_id").cast(pl.String),
        min_age=pl.when(number == 4, pl.col("episode") % 2 == 0).then(18).otherwise(min_age),
    )


def get_allowed_titles(max_age):
    rows = get_items().filter(pl.col("min_age") <= max_age).select("series", "item_id").rows()
    return {("segment", series) if series else ("item", item_id) for series, item_id in rows}


def get_allowed_items(max_age):
    return set(get_items().filter(pl.col("min_age") <= max_age)["item_id"])


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    warehouse = make_streaming_warehouse(tmp_path_factory.mktemp("ages"))
    max_age = pl.col("user_id").replace_strict(MAX_AGES, default=12)
    warehouse.load(
        items=get_items(), users=get_streaming_tables().users.with_columns(max_age=max_age), append=True
    )
    warehouse.train("shows", "item_knn", "shows", set={"k": 80, "recommend_seen": True})
    return warehouse


@pytest.fixture
def warehouse(template, tmp_path):
    return hiersql.connect(template.path.copy_into(tmp_path))


def to_map(attributes):
    entries = ", ".join(
        f"'{name}': {'NULL' if value is None else repr(value)}" for name, value in attributes.items()
    )
    return f"MAP {{{entries}}}"


def format_context(user_id, attributes):
    arguments = [f"user_id := '{user_id}'"] if user_id else []
    return "".join(
        f", {text}"
        for text in arguments + ([f"user_attributes := {to_map(attributes)}"] if attributes else [])
    )


def get_eligible_titles_in_python(warehouse, user_id, attributes):
    """Assert that the index and `load_constraints` agree, and return the titles with a multiplier above 0."""
    with warehouse.store.read() as db:
        recommender = load_recommender(db, "shows")
        model, title_keys = recommender.trained.model, recommender.title_keys
        index = load_constraint_index(db, "shows", model, title_keys)
        source = DataSource(warehouse.store)
        data = load_dataset(source, "shows", model, user_keys=np.zeros(1, np.int32), title_keys=title_keys)
        batch = load_constraints(
            source, "shows", model, data, None, unknown_user_ids={0: user_id}, user_attributes=attributes
        )
        titles = db.run_user_query("FROM _hiersql.titles")
    multipliers = index.get_constraints(user_id, attributes).multipliers
    if (by_user := batch.user_multipliers) is None:
        assert np.array_equal(batch.multipliers, multipliers)
    else:
        expected = by_user.group_multipliers[0].copy()
        expected[by_user.overrides.indices] = by_user.overrides.data
        assert np.array_equal(expected, multipliers)
    return set(get_titles(titles.filter(pl.col("title_key").is_in(title_keys[multipliers > 0].tolist()))))


@pytest.mark.parametrize(
    ("action", "name"), [("allow", None), pytest.param("deny", "shows", marks=pytest.mark.costly)]
)
def test_attribute_rule_selects_group_of_request_or_safe_default(warehouse, action, name):
    warehouse.rules(name, **{action: AGE_RULES[action]})
    assert len(get_allowed_titles(7)) < len(get_allowed_titles(12)) < len(get_allowed_titles(18))
    with duckdb.connect(warehouse.path, read_only=True, config={"threads": 1}) as client:
        for user_id, attributes, max_age in REQUESTS:
            query = f"FROM recommend_for('shows', ['3'], n := 999{format_context(user_id, attributes)})"
            assert set(get_titles(client.sql(query).pl())) == get_allowed_titles(max_age)
    get_lists_with_parity_check(warehouse, "shows")


@pytest.mark.costly
@pytest.mark.parametrize("action", AGE_RULES)
def test_attribute_rule_in_python_selects_group_of_request_or_safe_default(warehouse, action):
    warehouse.rules("shows", **{action: AGE_RULES[action]})
    for user_id, attributes, max_age in REQUESTS:
        assert get_eligible_titles_in_python(warehouse, user_id, attributes) == get_allowed_titles(max_age)


@pytest.mark.costly
def test_group_that_allow_rule_does_not_name_gets_nothing(warehouse, caplog):
    warehouse.rules(allow="SELECT item_id, 18 AS user_max_age FROM items")
    assert "neither does a request without a max_age" in caplog.text
    for user_id, attributes, is_served in [("u7", None, True), ("u1", None, False), (None, None, False)]:
        query = f"FROM recommend_for('shows', ['3']{format_context(user_id, attributes)})"
        assert len(run_sql(warehouse, query)) == 10 * is_served
        assert bool(get_eligible_titles_in_python(warehouse, user_id, attributes)) == is_served


@pytest.mark.costly
def test_unknown_attribute_raises_and_lists_columns(warehouse):
    warehouse.rules(allow=AGE_RULES["allow"])
    attributes = to_map({"maxage": "7"})
    with pytest.raises(duckdb.Error, match=r"Unknown attribute 'maxage'.*max_age"):
        run_sql(warehouse, f"FROM recommend('shows', 'u7', user_attributes := {attributes})")
    with pytest.raises(HiersqlError, match=r"Unknown attribute 'maxage'.*max_age"):
        get_eligible_titles_in_python(warehouse, "u7", {"maxage": "7"})


@pytest.mark.costly
def test_user_id_rules_hold_for_user_in_no_table(warehouse):
    films = sorted(id for kind, id in get_allowed_titles(18) if kind == "item")[:3]
    warehouse.rules(deny=f"SELECT 'today' AS user_id, '{films[0]}' AS item_id")
    for user_id, expected in [
        ("today", get_allowed_titles(18) - {("item", films[0])}),
        (None, get_allowed_titles(18)),
    ]:
        query = f"FROM recommend_for('shows', ['3'], n := 999{format_context(user_id, None)})"
        assert set(get_titles(run_sql(warehouse, query))) == expected
        assert get_eligible_titles_in_python(warehouse, user_id, None) == expected
    warehouse.rules("shows", allow=f"SELECT 'today' AS user_id, unnest({films}) AS item_id")
    for user_id, expected in [("today", {("item", id) for id in films[1:]}), ("u1", set()), (None, set())]:
        query = f"FROM recommend_for('shows', ['3'], n := 999{format_context(user_id, None)})"
        assert set(get_titles(run_sql(warehouse, query))) == expected
        assert get_eligible_titles_in_python(warehouse, user_id, None) == expected
    lists = get_lists_with_parity_check(warehouse, "shows", ["nobody", "today", "u1"])
    assert lists["user_id"].to_list() == ["today"] * 2


MACRO_CALLS = {
    "recommend": "SELECT kind, id FROM recommend('later', 'u7', n := 999)",
    "recommend_for": "SELECT kind, id FROM recommend_for('later', ['3'], n := 999)",
    "similar_to": "SELECT kind, id FROM similar_to('shows', '3', n := 999)",
    "similar_to items": "SELECT kind, id FROM similar_to('shows', '3', n := 999, target := 'items')",
    "next_items of a genre": "SELECT kind, id FROM next_items('items', 'u7', 'drama', n := 999)",
    "next_items": "SELECT next.kind, next.id "
    "FROM (SELECT DISTINCT series AS name FROM items WHERE series IS NOT NULL), "
    "next_items('shows', 'nobody', name, n := 999) AS next",
    "continue_watching": "SELECT 'item' AS kind, row.item_id AS id "
    "FROM (SELECT user_id AS name FROM users), continue_watching('shows', name, n := 99) AS row",
    "home_page": "SELECT kind, id FROM home_page('genres', 'later', 'u7', n := 99, because_rows := 1)",
}


@pytest.mark.costly
def test_warehouse_rule_holds_for_every_macro_and_later_recommender(warehouse, tmp_path):
    def find_violations(copy):
        allowed = get_allowed_titles(12) | {("item", item_id) for item_id in get_allowed_items(12)}
        results = {name: set(get_titles(run_sql(copy, query))) for name, query in MACRO_CALLS.items()}
        assert all(results.values())
        return {name for name, titles in results.items() if titles - allowed}

    warehouse.rules(deny=ADULT_RULE)
    warehouse.train("later", "svd", "shows", set={"factors": 4})
    warehouse.train("genres", "popular", "genres", set={"recommend_seen": True})
    assert not find_violations(hiersql.connect(warehouse.publish(tmp_path / "copy.duckdb")))
    assert set(get_titles(warehouse.recommend("later", top_n=999))) == get_allowed_titles(12)
    assert warehouse.rules("later").rows() == [(None, "warehouse deny", ADULT_RULE)]
    assert warehouse.rules(remove=1).is_empty()
    assert run_sql(warehouse, "FROM recommendations").is_empty()
    assert find_violations(warehouse) == MACRO_CALLS.keys()


@pytest.mark.costly
def test_lateral_call_in_old_client_keeps_rules_of_users_apart(warehouse, run_old_client):  # noqa: F811
    warehouse.rules(deny="SELECT 'u1' AS user_id, 'crime' AS segment_id", allow=AGE_RULES["allow"])
    warehouse.rules(
        "shows", pin="SELECT '5' AS item_id, 2 AS rank", set={"cap": "genres:3", "balance": "kind"}
    )
    user_ids = ["nobody", "u1", "u7"]
    query = f"SELECT user_id, id FROM (SELECT unnest({user_ids}) AS name), recommend('shows', name) ORDER BY 1, rank"
    expected = warehouse.recommend("shows", user_ids).select("user_id", "id").rows()
    assert run_old_client(warehouse.path, query) == [list(map(list, expected))]


@pytest.mark.costly
def test_rule_follows_loads_and_own_tables(warehouse):
    def get_served_titles():
        return set(get_titles(get_lists_with_parity_check(warehouse, "shows", ["u7"], 999)))

    warehouse.sql("CREATE TABLE age_limit AS SELECT 12 AS max_age", write=True)
    warehouse.rules(allow="SELECT item_id FROM items, age_limit WHERE min_age <= max_age")
    assert get_served_titles() == get_allowed_titles(12)
    with duckdb.connect(warehouse.path) as client:
        client.execute("UPDATE age_limit SET max_age = 7")
    assert get_served_titles() == get_allowed_titles(7)
    warehouse.load(items=get_items().with_columns(min_age=0, rating=1), append=True)
    assert get_served_titles() == get_allowed_titles(18)
    warehouse.load(items=pl.DataFrame({"item_id": ["a", "b"], "min_age": [0, 18]}), append=True)
    assert get_served_titles() == get_allowed_titles(18) | {("item", "a")}
    warehouse.rules(clear=True)
    assert run_sql(warehouse, "FROM duckdb_tables() WHERE schema_name = '_hiersql_rules'").is_empty()


@pytest.mark.costly
def test_evaluate_applies_warehouse_rules_on_a_separate_board(warehouse):
    def evaluate_segment_share():
        rows = warehouse.evaluate("item_knn", "shows", test_users=30)
        return rows.filter(subset="all", metric="segment_share")["value"].item()

    share = evaluate_segment_share()
    warehouse.rules(deny="SELECT series AS segment_id FROM items")
    assert evaluate_segment_share() == 0 < share
    assert run_sql(warehouse, "SELECT count(DISTINCT board) FROM leaderboard").item() == 2
    warehouse.rules(clear=True)
    assert evaluate_segment_share() == share


@pytest.mark.costly
def test_cli_and_project_set_warehouse_rules(warehouse, cli, tmp_path):
    pin = "SELECT '3' AS item_id, 1 AS rank"
    assert f"1,deny,{ADULT_RULE}" in cli("rules", warehouse.path, "--deny", ADULT_RULE, "--format", "csv").out
    assert "Name a recommender" in cli("rules", warehouse.path, "--set", "cap=genres:1", status=1).err
    project = tmp_path / "job.toml"
    project.write_text(
        f"warehouse = '{warehouse.path}'\n[[rules]]\npin = \"{pin}\"\n[[evaluate]]\nmodel = 'popular'"
    )
    cli("run", project)
    assert "warehouse_rules" in run_sql(warehouse, "SELECT split FROM runs").item()
    assert warehouse.rules().rows() == [(1, "deny", ADULT_RULE), (2, "pin", pin)]


@pytest.mark.costly
@pytest.mark.parametrize(
    ("condition", "expected"),
    [("true", False), ("released > as_of", True), ("released > current_date", True)],
)
def test_constraint_index_reports_time_dependence(warehouse, condition, expected):
    warehouse.rules(deny=f"SELECT item_id FROM items WHERE {condition}")
    with warehouse.store.read() as db:
        recommender = load_recommender(db, "shows")
        index = load_constraint_index(db, "shows", recommender.trained.model, recommender.title_keys)
    assert index.is_time_dependent is expected


@pytest.mark.costly
def test_upgrade_with_missing_rule_table_raises_until_rule_is_added_again(tmp_path):
    path = extract_file("warehouse.duckdb", tmp_path)
    with duckdb.connect(path) as client:
        client.execute("ALTER TABLE sold_out RENAME TO renamed")
    warehouse = hiersql.connect(path)
    warehouse.sql("CREATE TABLE sold_out AS FROM renamed", write=True)
    with pytest.raises(duckdb.Error, match="Rule 2 failed when the file was upgraded"):
        run_sql(warehouse, "FROM recommend('rules', 'viewer-001')")
    warehouse.rules("rules", deny="FROM sold_out")
    assert len(get_lists_with_parity_check(warehouse, "rules", ["viewer-001"]))
