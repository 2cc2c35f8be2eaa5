"""Audiences and campaign effects on the Complete Journey.

    python benchmarks/shops.py [--titles 100] [--placebos 400]

The audiences are backtested on the last four weeks. A placebo campaign assigns the households and mails nothing.
"""

import argparse
import tempfile
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

import hiersql
from hiersql.demo import retail
from hiersql.warehouse import Warehouse

TITLE_QUERIES = {
    "products": "SELECT item_id AS id, 'item' AS kind, user_id FROM interactions",
    "categories": "SELECT id, kind, user_id FROM ratings('products.category')",
}
MIN_BUYER_COUNT = 20
PLANTED_SHARE, PLANTED_PRICE = 0.5, 40.0


def measure_audiences(warehouse: Warehouse, title_count: int) -> None:
    warehouse.train("new", "popular", "items")
    for name, query in TITLE_QUERIES.items():
        titles = warehouse.sql(
            f"SELECT id, kind FROM ({query}) GROUP BY id, kind HAVING count(DISTINCT user_id) >= {MIN_BUYER_COUNT} "
            f"ORDER BY md5(id) LIMIT {title_count}"
        )
        for top_n in (100, 500):
            backtests = [
                warehouse.audience_backtest("new", id, top_n, kind=kind) for id, kind in titles.rows()
            ]
            results = pl.concat(backtests)
            audience, frequent = (results.filter(method=method) for method in ("audience", "frequent_buyers"))
            samples = np.random.default_rng(0).integers(audience.height, size=(2000, audience.height))
            ratios = audience["buyers"].to_numpy()[samples].sum(1) / frequent["buyers"].to_numpy()[
                samples
            ].sum(1)
            rates = [rows["buyers"].sum() / rows["users"].sum() for rows in (audience, frequent)]
            low, high = np.quantile(ratios, [0.025, 0.975])
            print(
                f"{audience.height} {name}, top {top_n}: conversion {rates[0]:.2%} against {rates[1]:.2%}, "
                f"{rates[0] / rates[1]:.2f} times ({low:.2f} to {high:.2f})",
                flush=True,
            )


def assign_campaigns(user_ids: pl.Series, campaign_count: int) -> pl.DataFrame:
    """Return sends with a 10% holdout, drawn anew for each campaign, in the 50 weeks from the second on."""
    random = np.random.default_rng(0)
    return pl.concat(
        pl.DataFrame({"user": user_ids, "is_held_out": random.random(len(user_ids)) < 0.1}).select(
            "user",
            campaign=pl.lit(f"placebo-{index}"),
            arm=pl.when("is_held_out").then(pl.lit("holdout")).otherwise(pl.lit("mailed")),
            item=pl.when(~pl.col("is_held_out")).then(pl.lit("offer")),
            time=datetime(2017, 1, 9) + timedelta(weeks=index % 50),
        )
        for index in range(campaign_count)
    )


def print_coverage(label: str, effects: pl.DataFrame, true_effects: dict[str, float]) -> None:
    for metric, true_effect in true_effects.items():
        rows = effects.filter(metric=metric)
        coverage = ((rows["low"] <= true_effect) & (rows["high"] >= true_effect)).mean()
        print(
            f"{rows.height} {label}, {metric}: true effect {true_effect:g}, mean estimate {rows['effect'].mean():.2f}, "
            f"covered {coverage:.1%}, significant gain {(rows['low'] > 0).mean():.1%}"
        )


def measure_effects(warehouse: Warehouse, campaign_count: int) -> None:
    user_ids = warehouse.sql("SELECT DISTINCT user_id FROM interactions ORDER BY ALL")["user_id"]
    sends = assign_campaigns(user_ids, campaign_count)
    warehouse.campaign_load(sends)
    print_coverage("placebos", warehouse.campaign_effects(), {"purchases": 0, "revenue": 0})
    # The first 50 campaigns have a week each, so their planted purchases do not overlap.
    names = [f"placebo-{index}" for index in range(50)]
    mailed = sends.filter(pl.col("campaign").is_in(names), arm="mailed")
    buyers = mailed.filter(np.random.default_rng(1).random(mailed.height) < PLANTED_SHARE)
    planted = buyers.select(
        user_id="user",
        item_id="item",
        time=pl.col("time") + timedelta(days=1),
        basket_id=pl.concat_str("campaign", "user"),
        quantity=1,
        price=PLANTED_PRICE,
    )
    warehouse.load(planted, append=True)
    effects = warehouse.campaign_effects().filter(pl.col("campaign").is_in(names))
    print_coverage("planted", effects, {"purchases": PLANTED_SHARE, "revenue": PLANTED_SHARE * PLANTED_PRICE})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--titles", type=int, default=100)
    parser.add_argument("--placebos", type=int, default=400)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        warehouse = hiersql.connect(Path(directory) / "journey.duckdb")
        warehouse.load(*retail.load_complete_journey(include_orders=True))
        warehouse.hierarchy("products", path=retail.CATEGORY_COLUMNS)
        if arguments.titles:
            measure_audiences(warehouse, arguments.titles)
        if arguments.placebos:
            measure_effects(warehouse, arguments.placebos)


if __name__ == "__main__":
    main()
