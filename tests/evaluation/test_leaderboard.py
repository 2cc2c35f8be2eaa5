"""The leaderboard in a terminal."""

import polars as pl

from hiersql.evaluation.leaderboard import compact_leaderboard


def test_compact_leaderboard_shows_parameter_that_only_one_run_stores(warehouse):
    rows = [("ann", "a", "2024-01-01"), ("bob", "b", "2024-01-02"), ("ann", "b", "2024-02-02")]
    warehouse.load(pl.DataFrame(rows, ["user", "item", "time"], orient="row"))
    for params in ({}, {"live_model": "rp3beta"}):
        warehouse.evaluate("popular", cutoff="2024-02-01", set=params)
    settings = compact_leaderboard(warehouse.leaderboard()).sort("run_id")["setting"]
    assert settings[0] is None and settings[1].startswith('live_model={"model":"rp3beta"')
