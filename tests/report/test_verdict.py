"""What the terminal and the report's summary say about unfinished models, repeats and boards."""

import html
import re
from datetime import datetime, timedelta

import polars as pl
import pytest

from hiersql.report.queries import ReportQueries
from hiersql.report.summary import build_summaries

CUTOFF = datetime(2024, 1, 4)
# A user's items on five days. Both of their last two repeat an earlier one, or neither does.
HISTORIES = ["abcab"] * 6 + ["abcde"] * 4


@pytest.fixture
def shop(warehouse):
    rows = [
        (f"u{user}", item, CUTOFF + timedelta(days=day - 3))
        for user, items in enumerate(HISTORIES)
        for day, item in enumerate(items)
    ]
    warehouse.load(pl.DataFrame(rows, ["user_id", "item_id", "time"], orient="row"))
    return warehouse


def read_summaries(warehouse):
    with warehouse.store.read() as db:
        return build_summaries(ReportQueries(db))


@pytest.mark.costly
@pytest.mark.parametrize(
    ("options", "expected_share"),
    [
        ({"cutoff": CUTOFF}, 0.6),
        ({"cutoff": CUTOFF - timedelta(days=1), "protocol": "replay"}, 0.4),
        ({"protocol": "last"}, 0.6),
        ({"test": pl.DataFrame({"user": ["u0", "u0", "u9", "u9"], "item": list("adab")})}, 0.75),
        ({"cutoff": CUTOFF, "test_users": ["u0", "u6", "u7", "u8"]}, None),
        ({"cutoff": CUTOFF, "set": {"recommend_seen": False}}, None),
        ({"cutoff": CUTOFF, "set": {"recommend_seen": True}}, None),
    ],
)
def test_evaluate_many_held_out_repeats_are_logged_and_stored(shop, caplog, options, expected_share):
    shop.evaluate("popular", **options)
    logged_shares = re.findall(r"(\d+%) of the held-out interactions repeat", caplog.text)
    assert logged_shares == ([f"{expected_share:.0%}"] if expected_share else [])
    with shop.store.read() as db:
        assert db.run_user_query("SELECT repeat_share FROM _hiersql.runs").item() == expected_share


@pytest.mark.costly
def test_report_after_short_tune_lists_unfinished_models_and_repeats(shop, cli, tmp_path):
    def read_card():
        card = re.search(r"<article.*?</article>", shop.report(tmp_path / "r.html").read_text(), re.S)[0]
        return " ".join(html.unescape(re.sub("<.*?>", "", card)).split())

    output = cli(
        "tune", shop.path, "home", "--cutoff", CUTOFF, "--model", "item_knn,svd,blend", "--budget", "0.001s"
    )
    assert output.err.count("60% of the held-out interactions repeat") == 1
    assert "set recommend_seen=true" in output.err
    card = read_card()
    assert "This is the baseline. The search did not compare it with every model" in card
    assert "blend, svd: not tried" in card
    assert "60% of the held-out interactions repeat" in card
    assert "Trained as home" in card

    shop.evaluate("svd", cutoff=CUTOFF, top_n=20)
    assert "better: blend: not tried" in read_card()


@pytest.mark.costly
def test_summary_prefers_replay_and_current_metric_definition(shop):
    shop.evaluate("popular,item_knn", protocol="replay", cutoff=CUTOFF)
    shop.sql("UPDATE _hiersql.runs SET split = json_merge_patch(split, '{\"lists\": null}')", write=True)
    for options in ({"protocol": "last"}, {"protocol": "replay", "cutoff": CUTOFF}, {"cutoff": CUTOFF}):
        shop.evaluate("popular,item_knn", rerun=True, **options)
    assert [summary["split_label"] for summary in read_summaries(shop)] == [
        "requests replayed from 2024-01-04, top 10",
        "tested from 2024-01-04, top 10",
        "last interaction held out, top 10",
        "requests replayed from 2024-01-04, top 10, scored without the fallback",
    ]
