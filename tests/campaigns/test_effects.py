from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from fixtures.contents import copy_warehouse
from fixtures.shop import make_shop_tables
from scipy import stats

import hiersql
from hiersql import HiersqlError

SENT_AT = datetime(2017, 11, 6)
ORDERS, ITEMS = make_shop_tables()


@pytest.fixture(scope="module")
def base_shop(tmp_path_factory):
    warehouse = hiersql.connect(tmp_path_factory.mktemp("shop") / "shop.duckdb")
    warehouse.load(ORDERS, ITEMS)
    warehouse.train("popular", "popular", "items")
    return warehouse


@pytest.fixture
def shop(base_shop, tmp_path):
    return copy_warehouse(base_shop, tmp_path)


def get_holdout(warehouse, campaign):
    query = "SELECT user_id FROM campaign_assignments WHERE campaign = $name AND arm = 'holdout'"
    return set(warehouse.sql(query, name=campaign)["user_id"])


def compute_user_totals(orders, user_ids, day_count):
    in_window = orders.filter(pl.col("time").is_between(SENT_AT, SENT_AT + timedelta(days=day_count), "left"))
    totals = in_window.group_by("user_id").agg(
        purchases=pl.len(), revenue=(pl.col("price") * pl.col("quantity")).sum()
    )
    return pl.DataFrame({"user_id": sorted(user_ids)}).join(totals, on="user_id", how="left").fill_null(0)


def test_effects_match_scipy(shop):
    mailing = shop.campaign_send("a", "popular", time=SENT_AT, holdout=0.3, window="21d")
    holdout_ids = get_holdout(shop, "a")
    assert holdout_ids == set(ORDERS["user_id"]) - set(mailing["user_id"])
    assert len(holdout_ids) == pytest.approx(60, abs=20)
    mailed, holdout = (compute_user_totals(ORDERS, ids, 21) for ids in (set(mailing["user_id"]), holdout_ids))
    effects = shop.campaign_effects("a")
    assert effects["metric"].to_list() == ["purchases", "revenue"]
    for row in effects.to_dicts():
        samples = mailed[row["metric"]].to_numpy(), holdout[row["metric"]].to_numpy()
        effect = samples[0].mean() - samples[1].mean()
        error = max(
            effect / stats.ttest_ind(*samples, equal_var=pooled).statistic for pooled in (True, False)
        )
        half_width = error * stats.t.ppf(0.975, holdout.height - 1)
        assert (row["effect"], row["low"], row["high"], row["lift"]) == pytest.approx(
            (effect, effect - half_width, effect + half_width, effect / samples[1].mean()), abs=1e-4
        )
        assert (row["users"], row["holdout_users"], row["is_complete"]) == (
            mailed.height,
            holdout.height,
            True,
        )


@pytest.mark.costly
def test_holdout_lasts_until_changed(shop):
    shop.campaign_send("a", "popular", holdout=0.2)
    mailing = shop.campaign_send("b", "popular")
    assert get_holdout(shop, "a") == get_holdout(shop, "b")
    assert get_holdout(shop, "a").isdisjoint(mailing["user_id"])
    shop.campaign_send("larger", "popular", holdout=0.4)
    assert get_holdout(shop, "a") < get_holdout(shop, "larger")
    shop.campaign_send("salted", "popular", holdout_salt="2018")
    assert len(get_holdout(shop, "salted") ^ get_holdout(shop, "larger")) > 50
    # A retry keeps its own holdout, and does not change that of later campaigns.
    assert shop.campaign_send("b", "popular").equals(mailing)
    shop.campaign_send("later", "popular")
    assert get_holdout(shop, "later") == get_holdout(shop, "salted")
    assert shop.campaign_send("everyone", "popular", holdout=0)["user_id"].n_unique() == 200
    assert shop.campaign_effects("everyone").is_empty()


@pytest.mark.costly
def test_send_invalid_holdout_raises(shop):
    shop.campaign_send("a", "popular", holdout=0.2)
    with pytest.raises(HiersqlError, match=r"holdout 0.2 \(now 0.3\)"):
        shop.campaign_send("a", "popular", holdout=0.3)
    with pytest.raises(HiersqlError, match="holdout"):
        shop.campaign_send("b", "popular", holdout=10)
    with pytest.raises(HiersqlError, match="reserved"):
        shop.campaign_send("b", "holdout")


@pytest.mark.costly
def test_effects_count_assigned_users_without_message(shop):
    shop.rules("popular", allow="SELECT user_id, item_id FROM users, items WHERE user_id LIKE '%0'")
    mailing = shop.campaign_send("a", "popular", time=SENT_AT, holdout=0.3)
    assert mailing["user_id"].n_unique() <= 20
    assert set(shop.campaign_effects()["users"]) == {200 - len(get_holdout(shop, "a"))}


@pytest.mark.costly
def test_erase_and_drop_remove_assignments(shop):
    shop.campaign_send("a", "popular", holdout=0.3)
    count_query = "SELECT count(*) FROM _hiersql.campaign_assignments"
    shop.erase(min(get_holdout(shop, "a")))
    assert shop.sql(count_query).item() == 199
    shop.campaign_drop("a")
    assert shop.sql(count_query).item() == 0


@pytest.mark.costly
def test_effects_cover_zero_for_placebos_and_recover_planted_effect(shop):
    random = np.random.default_rng(0)
    sends = pl.DataFrame(
        [
            (f"c{index}", str(user), *(("holdout", None) if random.random() < 0.25 else ("mailed", "p0")))
            for index in range(400)
            for user in range(1, 201)
        ],
        ["campaign", "user", "arm", "item"],
        orient="row",
    ).with_columns(time=SENT_AT)
    shop.campaign_load(sends, window="28d")
    covers_zero = (pl.col("low") <= 0) & (pl.col("high") >= 0)
    coverage = shop.campaign_effects().group_by("metric").agg(coverage=covers_zero.mean())["coverage"]
    assert coverage.len() == 2 and coverage.is_between(0.93, 0.99).all()

    planted = sends.filter(campaign="c0", arm="mailed").select(
        user_id="user", item_id="item", time=SENT_AT, basket_id="user", quantity=2, price=10.0
    )
    shop.load(planted, append=True)
    revenue = shop.campaign_effects("c0").filter(metric="revenue").row(0, named=True)
    assert 0 < revenue["low"] < 20 < revenue["high"]


@pytest.mark.costly
def test_cli_effects_warn_about_open_window(shop, cli):
    cli("campaign", "send", shop.path, "a", "--arm", "popular", "--holdout", "0.2", "--time", "2017-12-29")
    result = cli("campaign", "effects", shop.path, "a")
    assert "revenue" in result.out and "before the window" in result.err


@pytest.mark.costly
def test_effect_is_null_while_log_ends_before_send(shop):
    shop.campaign_send("a", "popular", holdout=0.3)
    assert shop.campaign_effects().select("per_user", "effect", "is_complete").unique().rows() == [
        (None, None, False)
    ]
