"""Campaigns and audiences on streaming logs, on exports that spell out NULL, and on external interactions."""

import polars as pl
import pytest

from hiersql import HiersqlError

pytestmark = pytest.mark.costly

VIEWS = pl.DataFrame(
    [
        ("a", "film", "view", "2024-01-02"),
        ("b", "other", "view", "2024-01-02"),
        ("b", "other", "like", "2024-01-03"),
    ],
    ["user", "item", "event", "time"],
    orient="row",
)
SENDS = pl.DataFrame(
    [("a", "mail", "film"), ("b", "holdout", "NULL"), ("NULL", "mail", "film")],
    ["user", "arm", "item"],
    orient="row",
).with_columns(campaign=pl.lit("may"), kind=pl.lit("NULL"), time=pl.lit("2024-01-01"))


def test_views_beside_likes_count_for_audiences_and_effects(warehouse):
    warehouse.load(VIEWS)
    warehouse.train("popular", "popular", "items")
    warehouse.campaign_load(SENDS)
    assert warehouse.audience("popular", "film")["user_id"].to_list() == ["b"]
    assert warehouse.campaign_effects("may")["per_user"].to_list() == [1]


def test_campaign_load_reads_null_markers_as_missing(warehouse):
    warehouse.load(VIEWS)
    responses = SENDS.drop("arm").filter(item="film").with_columns(campaign=pl.lit("NULL"))
    warehouse.campaign_load(SENDS, responses)
    assignments = warehouse.sql("SELECT user_id, arm FROM campaign_assignments ORDER BY ALL")
    assert assignments.rows() == [("a", "mail"), ("b", "holdout")]
    assert warehouse.sql("SELECT arm, clicks FROM link_rates").rows() == [("mail", 1)]


def test_campaign_load_keeps_anonymous_users_of_interactions(warehouse):
    warehouse.load(VIEWS, anonymous_users="")
    warehouse.campaign_load(SENDS)
    assert set(warehouse.sql("FROM campaign_sends")["user_id"]) == {"a", "NULL"}


def test_external_interactions_fail_audiences_and_effects_but_not_info_and_report(warehouse, tmp_path):
    warehouse.load(VIEWS.with_columns(price=2))
    warehouse.train("popular", "popular", "items")
    warehouse.campaign_load(SENDS)
    # The tables of a load on Spark, without a JVM.
    with warehouse.store.write() as db:
        db.execute("external/register_interactions")
        db.execute("external/record_source", location="file:///log", source="{}")
    warehouse.sql(
        """INSERT INTO _hiersql.user_counts VALUES (1, 1), (2, 2);
        INSERT INTO _hiersql.item_counts VALUES (1, 1), (2, 2);
        INSERT INTO _hiersql.log_span VALUES ('2023-01-01', '2024-01-03', 0)""",
        write=True,
    )
    for query in ("audience('popular', 'film')", "audience_backtest('popular', 'film')", "campaign_effects"):
        with pytest.raises(HiersqlError, match="not in the warehouse but at file:///log"):
            warehouse.sql(f"FROM {query}")
    assert "may" in warehouse.info()["name"]
    warehouse.report(tmp_path / "report.html")
    assert "Effect against the holdout" not in (tmp_path / "report.html").read_text()
