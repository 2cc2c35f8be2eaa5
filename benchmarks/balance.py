"""Per-user balance against the best `c`, by leave-one-out on the generated streaming data.

    python benchmarks/warehouses.py reference reference.duckdb
    python benchmarks/balance.py reference.duckdb [--model item_knn] [--users 1000]

The test users have five titles or more. `c` is chosen on them too, which biases the comparison in its favour.
"""

import argparse
from pathlib import Path

import polars as pl

import hiersql

SCALES = [0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 1, 2]
STRENGTHS = [0.25, 0.5, 1]
TEST_USERS_SQL = """
SELECT user_id FROM ratings('shows') GROUP BY user_id HAVING count(*) >= 5 ORDER BY md5(user_id) LIMIT $users
"""


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare balance with the best c.")
    parser.add_argument("warehouse", type=Path)
    parser.add_argument("--model", default="item_knn")
    parser.add_argument("--users", type=int, default=1000)
    arguments = parser.parse_args()
    warehouse = hiersql.connect(arguments.warehouse)
    users = warehouse.sql(TEST_USERS_SQL, users=arguments.users)

    def evaluate_grid(**values: object) -> pl.DataFrame:
        rows = warehouse.evaluate(arguments.model, "shows", set=values, test_users=users).filter(subset="all")
        settings = [pl.col("params").str.json_path_match(f"$.{name}").alias(name) for name in values]
        wide = rows.with_columns(settings).pivot("metric", index=list(values), values="value")
        return wide.select(*values, "recall", "share_mse")

    unbalanced = evaluate_grid(c=SCALES)
    best = unbalanced.sort("share_mse").row(0, named=True)
    balanced = evaluate_grid(c=sorted({float(best["c"]), 1.0}), balance="kind", balance_strength=STRENGTHS)
    with pl.Config(tbl_formatting="MARKDOWN", tbl_hide_column_data_types=True, float_precision=4):
        print(unbalanced)
        print(
            balanced.with_columns(
                (pl.col(metric) / best[metric]).alias(f"{metric} / best c's")
                for metric in ("recall", "share_mse")
            )
        )


if __name__ == "__main__":
    main()
