"""The results of release 0.1.0 that a later release changes on purpose. This is the only place to declare them.

Never edit data/release-0.1.0/expected/. Describe the change in CHANGELOG.md, and add an entry such as:

    IntendedChange(
        changelog="The popularity fallback counts only recent users",
        page="all_models",
        example="FROM recommend('item_knn', 'unknown user'",
        rows=lambda row: row["source"] == "popular",
        columns=("score",),
    )

An entry fails the test if CHANGELOG.md lacks its text, or if none of its rows differs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class IntendedChange(NamedTuple):
    # Text of the changelog entry that explains the change.
    changelog: str
    # The name of a file in expected/, without ".json".
    page: str
    # Part of the code of one example of that page, with single spaces.
    example: str
    # Selects the rows that may differ, among both the expected and the actual ones.
    rows: Callable[[dict[str, Any]], bool]
    # The columns that may differ in those rows. With None, the rows may also appear or disappear.
    columns: tuple[str, ...] | None = None
    # The table's key in the expected file, where the example gives several.
    output: str = "result 1"


ENSEMBLES_REPLAY = "`train` fits `blend` and `selector` under `holdout=replay`"
MEANS = ("value", "low", "high")
BOARD_METRICS = (*MEANS, "ndcg", "map", "recall", "coverage", "share_mse", "lift")
PAIRED_TEST = (*MEANS, "other_value", "difference", "p_value")


def declare_served_lists(page, example, columns, output="result 1", **selected_values) -> IntendedChange:
    """The `columns` change in the rows that have one of `selected_values` in each of those columns."""

    def is_selected(row):
        return all(row[name] in values for name, values in selected_values.items())

    return IntendedChange(
        "Evaluation scores the lists that are served", page, example, is_selected, columns, output
    )


TUNE_REPLAYS = "`tune` without protocol options uses `replay`"
NEW_TITLES = "A title without a training rating is scored through its segments"

INTENDED_CHANGES: list[IntendedChange] = [
    # Each of these users has a portion below 0.1 of a title that is now in their list.
    *(
        IntendedChange(
            "A portion below 0.1 no longer starts a title",
            page,
            example,
            lambda row, user_ids=user_ids: row["user_id"] in user_ids,
            output=output,
        )
        for page, example, output, user_ids in (
            ("campaigns", "hiersql campaign send demo.duckdb may", "mailing.csv", ["u101"]),
            ("projects", "hiersql run nightly.toml", "lists.parquet", ["u101"]),
            ("serving", "home --output lists.parquet", "lists.parquet", ["u101"]),
            ("serving", "factors --output all.csv", "all.csv", ["u101"]),
            ("serving", "factors lists --output lists.csv", "lists.csv", ["u101"]),
            ("rules", '"balance_strength": 0.5', "result 3", ["u18", "u89", "u101"]),
            ("rules", '"balance_strength": 0.5', "stored.csv", ["u18", "u89", "u101"]),
        )
    ),
    IntendedChange(
        "`next_items` follows the latest view",
        "rules",
        "next_items('shows', 'u1', r.id)",
        lambda row: row["source"] == "resume",
    ),
    # With the shortest budget, `popular` is no longer the only trial, so another model wins.
    *(
        IntendedChange("and one other model are always fitted", page, "hiersql tune", lambda row: True)
        for page in ("README", "tuning", "tutorial")
    ),
    IntendedChange(
        "Evaluation reports the subset `cold`",
        "evaluation",
        "w.compare(first, second)",
        lambda row: row["subset"] == "cold",
        output="metrics",
    ),
    # The film 34 has no rating, and is a drama.
    IntendedChange(
        NEW_TITLES, "serving", "--within drama", lambda row: row["id"] == "34", ("score", "source")
    ),
    IntendedChange(NEW_TITLES, "sql", "target := 'genres')", lambda row: row["id"] == "drama", ("score",)),
    IntendedChange(TUNE_REPLAYS, "tuning", "FROM trials", lambda row: True, ("best",)),
    IntendedChange(
        TUNE_REPLAYS, "project_streaming", "hiersql run job/", lambda row: row["protocol"] == "replay"
    ),
    IntendedChange(
        TUNE_REPLAYS,
        "protocols",
        "tuned = w.tune(",
        lambda row: True,
        ("run_id", "protocol", "users", *MEANS),
        "tuned",
    ),
    IntendedChange(
        TUNE_REPLAYS, "protocols", "tuned = w.tune(", lambda row: True, ("kind", "id", "label", "score")
    ),
    declare_served_lists("all_models", "--model popular,demographic,repeat", BOARD_METRICS, model=["repeat"]),
    declare_served_lists("ensembles", "--model popular,item_knn,selector", BOARD_METRICS),
    declare_served_lists("ensembles", "FROM selector_bounds", ("ndcg", "over_best_member"), period=["test"]),
    declare_served_lists("evaluation", "--folds 2 --horizon 2w", BOARD_METRICS),
    declare_served_lists("evaluation", "w.compare(first, second)", PAIRED_TEST),
    declare_served_lists("evaluation", "w.compare(first, second)", MEANS, "metrics"),
    declare_served_lists(
        "project_retail",
        "SELECT target, model, value FROM metrics",
        ("value",),
        model=["als", "funk_svd", "repeat", "rp3beta", "svd"],
    ),
    declare_served_lists(
        "project_streaming", "hiersql run job/project.toml", BOARD_METRICS, protocol=["time"]
    ),
    declare_served_lists("projects", "hiersql run nightly.toml", BOARD_METRICS),
    declare_served_lists("protocols", "--protocol holdout", BOARD_METRICS),
    declare_served_lists("protocols", "--horizon 4w --folds 2", BOARD_METRICS),
    declare_served_lists("protocols", "hiersql compare", PAIRED_TEST),
    declare_served_lists("protocols", "hiersql leaderboard", BOARD_METRICS, run_id=[1, 2, 5]),
    declare_served_lists("protocols", "hiersql.Holdout", MEANS, "result 2"),
    declare_served_lists("protocols", "hiersql.Holdout", MEANS, "result 4"),
    declare_served_lists("protocols", "hiersql.Holdout", BOARD_METRICS, "result 5", protocol=["holdout"]),
    declare_served_lists("protocols", "FROM compare(1, 2", PAIRED_TEST),
    declare_served_lists("python", "metrics = w.evaluate(", MEANS, "metrics"),
    *(
        IntendedChange(
            "`svd` is served `live`", page, example, lambda row: row["model"] == "svd", ("served",)
        )
        for page, example in (
            ("all_models", "hiersql train demo.duckdb svd"),
            ("all_models", "FROM recommenders"),
            ("serving", "hiersql train demo.duckdb factors"),
        )
    ),
    IntendedChange(
        "`recommend_for` is served by the live model",
        "all_models",
        "FROM recommend_for('als'",
        lambda row: True,
    ),
    *(
        IntendedChange(
            ENSEMBLES_REPLAY,
            "all_models",
            "python_lists = pl.concat(",
            lambda row: row["name"] == "blend",
            ("kind", "id", "label", "score"),
            output,
        )
        for output in ("python_lists", "sql_lists")
    ),
    IntendedChange(
        ENSEMBLES_REPLAY,
        "all_models",
        "FROM selector_bounds WHERE",
        lambda row: row["period"] == "validation",
        ("ndcg", "over_best_member", "users"),
    ),
    IntendedChange(
        "An ensemble's validation counts the popularity fallback",
        "ensembles",
        "FROM selector_bounds",
        lambda row: row["period"] == "validation",
        ("ndcg", "over_best_member"),
    ),
]
