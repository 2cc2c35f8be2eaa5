import hashlib
import math
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from fixtures.contents import copy_warehouse
from fixtures.marks import mark_costly
from fixtures.paths import STREAMING_SMALL
from scipy.stats import binomtest

import hiersql
from hiersql import HiersqlError
from hiersql.campaigns import assignment

START = datetime(2024, 5, 1)
RATES = {"control": 0.1, "knn": 0.15, "als": 0.2}


def to_time(day_offset):
    return START + timedelta(days=day_offset)


def make_sends(*rows):
    schema = ["campaign", "user", "arm", "item", "time"]
    return pl.DataFrame([(*row[:-1], to_time(row[-1])) for row in rows], schema, orient="row")


def make_clicks(*rows):
    return pl.DataFrame(
        [(*row[:-1], to_time(row[-1])) for row in rows], ["user", "item", "time"], orient="row"
    )


def get_clicks_by_arm(warehouse):
    return {(row["campaign"], row["arm"]): row["clicks"] for row in warehouse.campaign_rates().to_dicts()}


@pytest.fixture(scope="module")
def base_warehouse(tmp_path_factory):
    warehouse = hiersql.connect(tmp_path_factory.mktemp("original") / "w.duckdb")
    warehouse.load(pl.DataFrame({"user": ["a"], "item": ["x"]}))
    return warehouse


@pytest.fixture
def loaded_warehouse(base_warehouse, tmp_path):
    return copy_warehouse(base_warehouse, tmp_path)


@pytest.fixture(scope="module")
def trained_warehouse(tmp_path_factory):
    warehouse = hiersql.connect(tmp_path_factory.mktemp("campaigns") / "w.duckdb")
    warehouse.load(STREAMING_SMALL / "interactions.csv", STREAMING_SMALL / "items.csv")
    warehouse.hierarchy("shows", path="series,season", mixed=True)
    warehouse.train("popular", "popular", "shows")
    warehouse.train("knn", "item_knn", "shows")
    return warehouse


@pytest.mark.costly
def test_link_rates_correlated_clicks_intervals_cover_true_values(loaded_warehouse):
    """15% of the users make all clicks, so an interval that treated links as independent would be too narrow."""
    random = np.random.default_rng(0)
    campaign_count, user_count = 100, 400
    users = pl.DataFrame({"campaign": range(campaign_count)}).join(
        pl.DataFrame({"arm": list(RATES)}), how="cross"
    )
    users = users.join(pl.DataFrame({"number": range(user_count)}), how="cross").with_row_index("user")
    users = users.with_columns(propensity=(random.random(users.height) < 0.15) / 0.15)
    messages = users.join(pl.DataFrame({"time": [to_time(0), to_time(10)]}), how="cross")
    links = messages.join(pl.DataFrame({"item": ["x", "y"]}), how="cross")
    click_probability = pl.col("arm").replace_strict(RATES) / 2 * pl.col("propensity")
    valid_clicks = links.filter(click_probability > pl.Series(random.random(links.height))).select(
        "user", "item", "time"
    )
    repeated_clicks = valid_clicks.with_columns(pl.col("time") + timedelta(hours=5))
    unsent_clicks = valid_clicks.with_columns(item=pl.lit("z"))
    late_clicks = links.head(5000).select("user", "item", pl.col("time") + timedelta(days=8))
    loaded_warehouse.campaign_load(
        links.select("campaign", "user", "arm", "item", "time"),
        pl.concat([valid_clicks, valid_clicks, repeated_clicks, unsent_clicks, late_clicks]),
    )

    rates = loaded_warehouse.campaign_rates().with_columns(true_rate=pl.col("arm").replace_strict(RATES))
    assert rates["clicks"].sum() == valid_clicks.height
    assert set(rates["messages"]) == {2 * user_count}
    assert 0.92 <= rates.select(pl.col("true_rate").is_between("low", "high").mean()).item() <= 0.98
    true_lift = pl.col("true_rate") / RATES["control"] - 1
    assert 0.91 <= rates.select(true_lift.is_between("lift_low", "lift_high").mean()).item() <= 0.99


@pytest.mark.parametrize("click_count", [0, 7, 40])
def test_link_rates_one_link_per_user_matches_wilson_interval(loaded_warehouse, click_count):
    loaded_warehouse.campaign_load(
        make_sends(*[("may", f"u{index}", "knn", "x", 0) for index in range(40)]),
        make_clicks(("u0", "other", 1), *[(f"u{index}", "x", 1) for index in range(click_count)]),
    )
    expected = binomtest(click_count, 40).proportion_ci(method="wilson")
    assert loaded_warehouse.campaign_rates().select("link_rate", "low", "high").row(0) == pytest.approx(
        (click_count / 40, *expected)
    )


def test_link_rates_lift_over_control_matches_katz_interval(loaded_warehouse):
    loaded_warehouse.campaign_load(
        make_sends(*[("may", f"u{index}", "old" if index < 50 else "new", "x", 0) for index in range(100)]),
        make_clicks(*[(f"u{index}", "x", 1) for index in range(40, 70)]),
    )
    assert loaded_warehouse.campaign_rates()["lift"].null_count() == 2
    loaded_warehouse.campaign_set("may", control="old")
    interval_factor = math.exp(1.959964 * math.sqrt(1 / 20 - 1 / 50 + 1 / 10 - 1 / 50))
    new, old = loaded_warehouse.campaign_rates().select("lift", "lift_low", "lift_high").rows()
    assert new == pytest.approx((1, 2 / interval_factor - 1, 2 * interval_factor - 1), abs=1e-5)
    assert old == (0, None, None)


def test_attribution_overlapping_campaigns_credits_latest_link_once(loaded_warehouse):
    loaded_warehouse.campaign_load(
        make_sends(
            *[("first", user, "A", "x", 0) for user in "abcd"],
            *[("second", user, "B", "x", 3) for user in "abc"],
        ),
        make_clicks(("a", "x", 1), ("b", "x", 4), ("c", "x", -1), ("d", "x", 4)),
    )
    assert get_clicks_by_arm(loaded_warehouse) == {("first", "A"): 2, ("second", "B"): 1}
    loaded_warehouse.campaign_load(responses=make_clicks(("c", "x", 4)), campaign="first")
    assert get_clicks_by_arm(loaded_warehouse) == {("first", "A"): 3, ("second", "B"): 1}
    loaded_warehouse.campaign_set("first", window="2d")
    assert get_clicks_by_arm(loaded_warehouse) == {("first", "A"): 1, ("second", "B"): 1}
    loaded_warehouse.campaign_drop("first")
    assert get_clicks_by_arm(loaded_warehouse) == {("second", "B"): 1}


def test_attribution_same_id_of_other_kind_does_not_count(loaded_warehouse):
    segment, item = pl.lit("segment"), pl.lit("item")
    loaded_warehouse.campaign_load(
        make_sends(("may", "a", "A", "12", 0)).with_columns(kind=segment),
        make_clicks(("a", "12", 1)).with_columns(kind=item),
    )
    assert get_clicks_by_arm(loaded_warehouse) == {("may", "A"): 0}


def test_load_repeated_logs_adds_nothing_and_counts_all_rows(loaded_warehouse):
    logs = (
        make_sends(("may", "007", "A", "x", 0)),
        make_clicks(("007", "x", 1), ("007", "x", 1), ("unknown", "x", 1)),
    )
    assert loaded_warehouse.campaign_load(*logs).rows() == [("sends", 1, 1, 0, 0), ("responses", 3, 1, 1, 1)]
    assert loaded_warehouse.campaign_load(*logs).rows() == [("sends", 1, 0, 1, 0), ("responses", 3, 0, 2, 1)]
    assert loaded_warehouse.sql("SELECT user_id, clicked_at FROM campaign_clicks").rows() == [
        ("007", to_time(1))
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sends": make_sends(("may", "a", "A", "x", 0), ("may", "a", "B", "y", 0))}, "is in two arms"),
        ({"sends": make_sends(("may", "a", "A", "x", 0)).drop("campaign")}, "name no campaign"),
        ({"sends": make_sends(("may", "a", "knn", "x", 0)), "control": "kmn"}, "Did you mean 'knn'"),
        ({"sends": make_sends(("may", "a", "A", "x", 0)), "window": "1m"}, "months or minutes"),
        ({"responses": make_clicks(("a", "x", 0)), "campaign": "may"}, "Unknown campaign"),
        ({}, "Pass sends, responses"),
    ],
)
def test_load_invalid_log_raises_and_stores_nothing(trained_warehouse, arguments, message):
    with pytest.raises(HiersqlError, match=message):
        trained_warehouse.campaign_load(**arguments)
    assert trained_warehouse.sql("FROM campaigns WHERE campaign = 'may'").is_empty()


def test_send_assigns_arms_by_hash_and_returns_their_lists(trained_warehouse):
    mailing = trained_warehouse.campaign_send("hash", {"knn": 3, "popular": 1}, top_n=3, time=START)
    for user, arm in mailing.select("user_id", "arm").unique().iter_rows():
        hash_bucket = int.from_bytes(hashlib.md5(f"hash:{user}".encode()).digest()[8:], "little") % 10**9
        assert arm == ("knn" if hash_bucket < 0.75e9 else "popular")
    columns = ["user_id", "rank", "kind", "id", "label"]
    for arm in ("knn", "popular"):
        sent = mailing.filter(arm=arm).select(columns)
        assert sent.height
        assert sent.equals(trained_warehouse.recommend(arm, sent["user_id"].to_list(), 3).select(columns))


SEND_ARGUMENTS = {"arms": ["knn", "popular"], "users": ["1", "2", "newcomer"], "top_n": 2, "time": START}


@pytest.mark.parametrize(
    ("changes", "message"),
    mark_costly(
        [
            ({"time": to_time(7)}, r"time 2024-05-01 00:00:00 \(now 2024-05-08 00:00:00\)"),
            ({"time": None}, r"time .*\(now omitted\)"),
            ({"top_n": 1}, r"top_n 2 \(now 1\)"),
            ({"top_n": 3}, r"top_n 2 \(now 3\)"),
            ({"users": ["1"]}, "other users"),
            ({"users": None}, "other users"),
            ({"arms": "knn"}, "other arms or weights"),
            ({"arms": {"knn": 2, "popular": 1}}, "other arms or weights"),
            ({"control": "knn"}, "control omitted"),
            ({"window": "2d"}, "window omitted"),
        ],
        quick_count=2,
    ),
)
def test_send_used_name_with_other_argument_raises(trained_warehouse, changes, message):
    trained_warehouse.campaign_send("weekly", **SEND_ARGUMENTS)
    stored = trained_warehouse.sql("FROM campaigns WHERE campaign = 'weekly'")
    with pytest.raises(HiersqlError, match=f"{message}.*choose another name"):
        trained_warehouse.campaign_send("weekly", **SEND_ARGUMENTS | changes)
    assert trained_warehouse.sql("FROM campaigns WHERE campaign = 'weekly'").equals(stored)


def test_send_equivalent_arguments_returns_stored_mailing_and_keeps_settings(trained_warehouse, caplog):
    mailing = trained_warehouse.campaign_send("retry", **SEND_ARGUMENTS, window="2d")
    assert "was sent before" not in caplog.text
    trained_warehouse.campaign_set("retry", window="3d")
    retried = trained_warehouse.campaign_send(
        "retry",
        {"popular": 5, "knn": 5},
        users=pl.DataFrame({"user": ["newcomer", "2", "1"]}),
        top_n=np.int64(2),
        time="2024-05-01T02:00+02:00",
        window="48h",
    )
    assert retried.equals(mailing)
    assert "was sent before, on 2024-05-01 00:00:00: the mailing repeats 3 stored messages" in caplog.text
    assert (
        trained_warehouse.sql("SELECT response_window FROM campaigns WHERE campaign = 'retry'").item()
        == "3 days"
    )


def test_send_same_users_file_with_new_ids_adds_their_messages(trained_warehouse, tmp_path):
    users_file = tmp_path / "users.csv"
    users_file.write_text("user\n1\n")
    first = trained_warehouse.campaign_send("welcome", "knn", users=users_file, top_n=2)
    users_file.write_text("user\n1\n2\n")
    second = trained_warehouse.campaign_send("welcome", "knn", users=users_file, top_n=2)
    assert second["user_id"].to_list() == ["1", "1", "2", "2"]
    assert second.head(2).equals(first)


def test_send_campaign_without_recorded_arguments_is_compared_with_its_sends(trained_warehouse):
    arguments = SEND_ARGUMENTS | {"window": "48h"}
    mailing = trained_warehouse.campaign_send("migrated", **arguments)
    trained_warehouse.sql(
        "UPDATE _hiersql.campaigns SET send_arguments = NULL WHERE campaign = 'migrated'", write=True
    )
    assert trained_warehouse.campaign_send("migrated", **arguments).equals(mailing)
    for name, value in {"time": to_time(7), "top_n": 1, "window": "3d"}.items():
        with pytest.raises(HiersqlError, match=f"exists with {name} "):
            trained_warehouse.campaign_send("migrated", **arguments | {name: value})


def test_send_name_taken_while_lists_are_computed_raises(trained_warehouse, monkeypatch):
    compute_lists = assignment.compute_recommendations

    def send_competing_mailing(*arguments):
        monkeypatch.undo()
        trained_warehouse.campaign_send("contested", **SEND_ARGUMENTS)
        return compute_lists(*arguments)

    monkeypatch.setattr(assignment, "compute_recommendations", send_competing_mailing)
    with pytest.raises(HiersqlError, match="exists with time"):
        trained_warehouse.campaign_send("contested", **SEND_ARGUMENTS | {"time": to_time(7)})


@pytest.mark.parametrize(
    ("arms", "message"), [({"knn": 0}, "above 0"), (["knn", "knn"], "once"), ("kmn", "Did you mean 'knn'")]
)
def test_send_invalid_arms_raise(trained_warehouse, arms, message):
    with pytest.raises(HiersqlError, match=message):
        trained_warehouse.campaign_send("bad", arms)


def test_cli_campaign(trained_warehouse, cli, tmp_path):
    name = "it's; =1"
    mailing, responses = tmp_path / "mailing.csv", tmp_path / "responses.csv"
    arms = ["--arm", "knn", "--arm", "popular=1"]
    cli(
        "campaign",
        "send",
        trained_warehouse.path,
        name,
        *arms,
        "--top-n",
        2,
        "--time",
        "2024-05-01",
        "--output",
        mailing,
    )
    clicked = pl.read_csv(mailing, infer_schema=False).filter(rank="1")
    clicked.select("user_id", "kind", "id", time=pl.lit("2024-05-02")).write_csv(responses)
    cli("campaign", "load", trained_warehouse.path, "--responses", responses, "--campaign", name)
    rates = pl.read_json(
        cli("campaign", "rates", trained_warehouse.path, name, "--format", "json").out.encode()
    )
    assert rates.select("arm", "link_rate", "control").rows() == [
        ("knn", 1, "popular"),
        ("popular", 1, "popular"),
    ]
    assert (
        "--top-n 2 (now 3)"
        in cli("campaign", "send", trained_warehouse.path, name, *arms, "--top-n", 3, status=1).err
    )
    cli("campaign", "drop", trained_warehouse.path, name)
    assert (
        "Unknown campaign"
        in cli("campaign", "set", trained_warehouse.path, name, "--window", "1d", status=1).err
    )
