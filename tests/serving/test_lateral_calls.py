"""A serving macro whose arguments are columns returns the rows of one call per request, in every supported client.

DuckDB 1.4 and 1.5 decorrelate some subqueries incorrectly, so that one request reads the rows of another.
"""

import sys
from string import Formatter
from typing import NamedTuple

import polars as pl
import pytest
from examples.test_cookbook import assert_results_equal, run_old_client, run_python_client  # noqa: F401
from fixtures.contents import copy_warehouse
from fixtures.streaming import get_streaming_tables

import hiersql

pytestmark = pytest.mark.costly

SERIES = "The Borrowed Island"
ARGUMENT_TYPES = {
    "user": "VARCHAR",
    "attributes": "MAP(VARCHAR, VARCHAR)",
    "n": "INTEGER",
    "within": "VARCHAR[]",
    "exclude": "VARCHAR[]",
    "recent": "VARCHAR[]",
    "id": "VARCHAR",
    "segment": "VARCHAR",
}
# u1 has the max_age 7, u7 has 18, and u23 has NULL.
REQUESTS = [
    ("u1", None, 6, ["drama"], ["2", "premiere"], ["5", "6"], "1", "drama"),
    ("u7", None, 30, ["comedy", "horror"], None, None, "premiere", SERIES),
    ("u23", None, 9, None, ["5", SERIES], ["premiere", "80"], SERIES, "comedy"),
    ("nobody", {"max_age": "12"}, 12, ["crime"], [], [], "15", "horror"),
    (None, None, 4, None, None, ["unknown"], "unrelated", SERIES),
    ("u7", {"max_age": "7"}, 8, ["drama"], ["1"], ["10", SERIES, "1"], "10", "10"),
]
FILTERS = "within := {within}, exclude := {exclude}, user_attributes := {attributes}"
CONTEXT = "recent := {recent}, user_attributes := {attributes}"
LIST_CALLS = [
    "recommend('home', {user}, n := {n})",
    f"recommend('home', {{user}}, n := {{n}}, recent := {{recent}}, {FILTERS})",
    "recommend_for('home', {recent}, n := {n})",
    f"recommend_for('home', {{recent}}, n := {{n}}, user_id := {{user}}, {FILTERS})",
]
SIMILARITY_CALLS = [
    "similar_to('home', {id}, n := {n})",
    f"similar_to('home', {{id}}, n := {{n}}, user_id := {{user}}, {FILTERS})",
]
MODEL_CALLS = [*LIST_CALLS[:3], SIMILARITY_CALLS[0], "because('home', {user}, {id}, recent := {recent})"]
ITEM_CALLS = [
    "next_items('home', {user}, {segment}, n := {n})",
    f"next_items('shows', {{user}}, {{segment}}, n := {{n}}, {CONTEXT})",
    "continue_watching('home', {user}, n := {n})",
    f"continue_watching('shows', {{user}}, n := {{n}}, {CONTEXT})",
]
PAGE_CALLS = [
    "home_page('genres', 'home', {user}, rows := 2, n := {n})",
    f"home_page('genres', 'home', {{user}}, rows := 1, because_rows := 1, continue_watching := true, {CONTEXT})",
]
RULE_CALLS = [
    *LIST_CALLS[:2],
    LIST_CALLS[3],
    SIMILARITY_CALLS[1],
    f"similar_to('home', {{id}}, n := {{n}}, target := 'items', user_id := {{user}}, {FILTERS})",
    *ITEM_CALLS,
]

AGES = "(VALUES (7), (12), (18)) AS ages (max_age)"
ALLOW_BY_AGE = f"SELECT item_id, max_age AS user_max_age FROM items, {AGES} WHERE min_age <= max_age"
DENY_BY_AGE = f"SELECT item_id AS id, max_age AS user_max_age FROM items, {AGES} WHERE min_age > max_age"
ALLOW_BY_USER = (
    "SELECT user_id, item_id FROM items, (VALUES ('u1'), ('u7'), ('nobody')) AS ids (user_id) "
    "WHERE (length(title) + length(user_id) + ascii(user_id[-1])) % 4 > 0"
)
DENY_BY_USER = "FROM (VALUES ('u1', 'horror'), ('u7', 'family')) AS rows (user_id, segment_id)"
BOOST_BY_AGE = "FROM (VALUES (7, 'family', 9), (18, 'crime', 90)) AS rows (user_max_age, segment_id, boost)"
PIN_BY_USER = (
    "FROM (VALUES ('u1', '15', 2), ('u7', '20', 3), ('u23', 'unrelated', 1)) AS rows (user_id, item_id, rank)"
)


class Case(NamedTuple):
    model: str
    params: dict
    calls: list[str]
    warehouse_rules: dict | None = None
    has_new_titles: bool = True
    has_item_recommender: bool = False


CASES = {
    "no rules": Case(
        "item_knn", {"half_life": 45}, [*RULE_CALLS, "because('home', {user}, {id})"], None, False
    ),
    "home page": Case("item_knn", {"allow": ALLOW_BY_AGE}, PAGE_CALLS),
    "allow by attribute": Case("item_knn", {"allow": ALLOW_BY_AGE}, RULE_CALLS),
    "warehouse rules": Case(
        "item_knn", {"allow": ALLOW_BY_USER}, RULE_CALLS, {"deny": [DENY_BY_AGE, DENY_BY_USER]}, False, True
    ),
    "caps": Case("item_knn", {"cap": "genres:2", "boost": BOOST_BY_AGE}, [*LIST_CALLS, *SIMILARITY_CALLS]),
    "pins": Case("item_knn", {"pin": PIN_BY_USER, "cap": "genres:3", "new_share": 0.25}, LIST_CALLS[:3]),
    "balance of kinds": Case("item_knn", {"balance": "kind", "balance_strength": 0.6}, LIST_CALLS[:3]),
    "balance of genres": Case("item_knn", {"balance": "genres"}, LIST_CALLS[:3], None, False),
    "balance of repeats": Case("repeat", {"balance": "repeat", "recommend_seen": True}, LIST_CALLS[:3]),
    "markov": Case("markov", {}, MODEL_CALLS, {"allow": ALLOW_BY_AGE}),
    "association": Case("association", {"aggregation": "log", "min_baskets": 1}, MODEL_CALLS),
    "user_knn": Case("user_knn", {}, MODEL_CALLS, None, False),
    "svd": Case("svd", {"factors": 4}, MODEL_CALLS),
    "stored vectors": Case("als", {"factors": 4}, LIST_CALLS[:2], {"allow": ALLOW_BY_AGE}, False),
    "stored vectors and new titles": Case("als", {"factors": 4}, LIST_CALLS[:2]),
    "blend": Case("blend", {"members": "item_knn+popular"}, LIST_CALLS[:2], {"deny": DENY_BY_AGE}, False),
    "blend and new titles": Case("blend", {"members": "item_knn+popular"}, LIST_CALLS[:2]),
}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """Generated streaming data with age limits, and a basket for each user and month."""
    interactions, items, users = get_streaming_tables()
    warehouse = hiersql.connect(tmp_path_factory.mktemp("lateral") / "service.duckdb")
    number = pl.col("item_id").cast(pl.Int64) % 5
    warehouse.load(
        interactions.with_columns(
            basket=pl.format("{}-{}", "user_id", pl.col("time").dt.month()),
            quantity=pl.col("time").dt.weekday(),
        ),
        items.with_columns(min_age=number.replace_strict([0, 1, 2, 3, 4], [0, 7, 12, 18, 0])),
        users.with_columns(
            max_age=pl.col("user_id").replace_strict({"u1": 7, "u7": 18, "u23": None}, default=12)
        ),
    )
    warehouse.hierarchy("shows", path="series,season", mixed=True, order="season,episode")
    warehouse.hierarchy("genres", attribute="genres")
    return warehouse


def prepare_warehouse(warehouse, case):
    warehouse.train("home", case.model, "shows", set=case.params)
    if case.calls is PAGE_CALLS:
        warehouse.train("genres", "item_knn", "genres", set={"recommend_seen": True})
    if case.has_item_recommender:
        warehouse.train("items", "item_knn")
    if case.warehouse_rules:
        warehouse.rules(**case.warehouse_rules)
    if case.has_new_titles:
        warehouse.load(
            pl.DataFrame({"user_id": ["u1"], "item_id": "sequel", "portion": 1.0, "time": "2026-01-01"}),
            pl.DataFrame(
                {
                    "item_id": ["premiere", "sequel", "unrelated"],
                    "genres": ["drama|crime", "drama|comedy", None],
                    "min_age": [18, 0, 0],
                }
            ),
            append=True,
        )


def list_requests(case):
    """Return each request's arguments as SQL literals. Without new titles, trained ones take their place."""
    requests = []
    for values in REQUESTS:
        arguments = {}
        for (name, sql_type), value in zip(ARGUMENT_TYPES.items(), values, strict=True):
            literal = "NULL" if value is None else f"{'MAP ' * isinstance(value, dict)}{value!r}"
            if not case.has_new_titles:
                literal = literal.replace("premiere", "20").replace("unrelated", "25")
            arguments[name] = f"{literal}::{sql_type}"
        requests.append(arguments)
    return requests


def build_lateral_query(call, requests):
    names = [name for _, name, _, _ in Formatter().parse(call) if name]
    rows = ", ".join(
        f"({index}, {', '.join(request[name] for name in names)})" for index, request in enumerate(requests)
    )
    columns = {name: f"requests.{name}" for name in names}
    return (
        f"SELECT requests.index, results.* FROM (VALUES {rows}) AS requests (index, {', '.join(names)}), "
        f"{call.format(**columns)} AS results ORDER BY ALL;"
    )


@pytest.fixture(scope="module", params=CASES)
def scenario(request, template, tmp_path_factory):
    """A warehouse's path, a script of lateral calls, and by call the rows of single calls in the current client."""
    case = CASES[request.param]
    warehouse = copy_warehouse(template, tmp_path_factory.mktemp("case"))
    prepare_warehouse(warehouse, case)
    requests = list_requests(case)
    single_script = "".join(
        f"SELECT {index}, * FROM {call.format(**arguments)} ORDER BY ALL;"
        for call in case.calls
        for index, arguments in enumerate(requests)
    )
    results = iter(run_python_client(sys.executable, warehouse.path, single_script)[1])
    expected = [[row for _ in requests for row in next(results)] for _ in case.calls]
    assert all(len({row[0] for row in rows}) > 1 for rows in expected)
    return warehouse.path, "".join(build_lateral_query(call, requests) for call in case.calls), expected


def test_lateral_calls_match_single_calls(scenario):
    path, script, expected = scenario
    assert_results_equal(run_python_client(sys.executable, path, script)[1], expected)


def test_lateral_calls_in_old_client_match_single_calls(scenario, run_old_client):  # noqa: F811
    path, script, expected = scenario
    assert_results_equal(run_old_client(path, script), expected)
