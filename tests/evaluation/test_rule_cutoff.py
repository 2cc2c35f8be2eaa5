"""A rule that is evaluated at a cutoff reads nothing that happened later, and no hidden title."""

import polars as pl
import pytest

from hiersql import InvalidArgumentError, Popular
from hiersql.datasets.source import DataSource

LINES = [
    ("a", "returned_early", "2024-01-01", 1, 5),
    ("a", "returned_early", "2024-01-02", -1, 5),
    ("a", "returned_late", "2024-01-01", 2, 5),
    ("a", "disliked_late", "2024-01-01", 1, 5),
    ("b", "z", "2024-01-01", 1, 5),
    ("a", "z", "2024-03-01", 1, 5),
    ("a", "returned_late", "2024-03-02", -2, 5),
    ("a", "disliked_late", "2024-03-02", 1, 1),
]
# It allows the test item only if every view is as it was at the cutoff.
RULE = """
SELECT 'a' AS user_id, 'z' AS item_id
WHERE (SELECT list(item_id || quantity::INTEGER ORDER BY item_id) FROM interactions WHERE portion > 0)
        = ['disliked_late1', 'returned_late2', 'z1']
    AND (SELECT count(*) FROM qualified_interactions) = 3
    AND (SELECT count(*) FROM deduplicated_interactions) = 3
    AND (SELECT list(campaign) FROM campaign_assignments) = ['early']
    AND (SELECT list(id ORDER BY id) FROM ratings('items')) = ['disliked_late', 'returned_late', 'z']
    AND (SELECT count(*) FROM events('items')) = 3
    AND (SELECT list(user_id) FROM segment_ratings WHERE target = 'letters' AND id = 'Z') = ['b']
    AND (SELECT max(time) FROM shop."my views") = '2024-01-02'
    AND (SELECT list(campaign) FROM campaigns) = ['early']
    AND (SELECT list((campaign, clicks)) FROM link_rates) = [('early', 0)]
"""


@pytest.mark.costly
def test_rule_ignores_later_returns_dislikes_and_assignments(warehouse):
    warehouse.load(pl.DataFrame(LINES, ["user", "item", "time", "quantity", "rating"], orient="row"))
    sends = {"campaign": ["early", "late"], "time": ["2024-01-05", "2024-03-05"], "user": "a", "item": "z"}
    warehouse.campaign_load(pl.DataFrame(sends | {"arm": "mail"}))
    warehouse.campaign_set("early", window="40d")
    warehouse.campaign_load(responses=pl.DataFrame({"user": ["a"], "item": "z", "time": "2024-02-02"}))
    warehouse.hierarchy("letters", edges=pl.DataFrame({"child": ["z"], "parent": "Z"}))
    warehouse.sql('CREATE SCHEMA shop; CREATE VIEW shop."my views" AS FROM main.interactions', write=True)
    for protocol in ("time", "replay"):
        warehouse.evaluate("popular", "items", protocol=protocol, cutoff="2024-02-01", set={"allow": RULE})
    assert warehouse.sql("SELECT recall FROM leaderboard")["recall"].to_list() == [1, 1]


@pytest.fixture
def loaded_warehouse(warehouse):
    """Ten users with the same five items, of which the user 0 alone has a sixth."""
    rows = [(user, item) for user in range(10) for item in "abcde"] + [(0, "rare")]
    warehouse.load(pl.DataFrame(rows, ["user", "item"], orient="row"))
    return warehouse


def get_recall(metrics):
    return metrics.filter(subset="all", metric="recall")["value"].item()


@pytest.mark.costly
def test_rule_under_holdout_does_not_see_hidden_titles(loaded_warehouse):
    options = {"protocol": "holdout", "top_n": 6}
    denied_history = {"deny": "SELECT user_id, item_id FROM interactions"}
    assert get_recall(loaded_warehouse.evaluate("popular", set=denied_history, **options)) == 1
    allowed_history = {"allow": "SELECT user_id, item_id FROM interactions"}
    assert get_recall(loaded_warehouse.evaluate("popular", set=allowed_history, **options)) == 0


@pytest.mark.costly
def test_rule_under_leave_one_out_does_not_see_test_users(loaded_warehouse):
    rule = "SELECT item_id FROM items WHERE 'rare' NOT IN (SELECT item_id FROM interactions)"
    metrics = loaded_warehouse.evaluate("popular", set={"allow": rule}, test_users=["0"])
    assert get_recall(metrics) == pytest.approx(5 / 6)
    metrics = loaded_warehouse.evaluate(
        "popular", set={"allow": "SELECT user_id, item_id FROM users, items"}, test_users=["0"]
    )
    assert get_recall(metrics) == pytest.approx(5 / 6)
    with pytest.raises(InvalidArgumentError, match="would see the hidden title"):
        loaded_warehouse.evaluate("popular", set={"deny": "SELECT user_id, item_id FROM interactions"})


@pytest.mark.spark
def test_spark_holdout_refuses_rule_that_reads_the_log(loaded_warehouse):
    from hiersql.backends.spark.holdout import check_holdout_rules

    source = DataSource(loaded_warehouse.store)
    check_holdout_rules(source, [Popular(deny="FROM items WHERE item_id = 'a'")])
    with pytest.raises(InvalidArgumentError, match="reads the logs"):
        check_holdout_rules(source, [Popular(deny="SELECT id FROM ratings('items')")])
