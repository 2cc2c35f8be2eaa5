"""The rows of expected.json that a later version changes on purpose. Every other row must stay as it is."""

from collections.abc import Callable
from typing import NamedTuple


class ExpectedChange(NamedTuple):
    """Give `covers_row`, as in `lambda row: row["source"] == "popular"`, or `columns`."""

    changelog: str  # text of the entry in CHANGELOG.md that explains the change
    results: str  # a glob over `python/RECOMMENDER/REQUEST`, `sql/RECOMMENDER/REQUEST` and `view/NAME`
    covers_row: Callable[[dict], bool] = lambda row: False  # whether a missing or a new row is intended
    columns: tuple[str, ...] = ()  # columns whose values may change in every row


EXPECTED_CHANGES = [
    ExpectedChange(
        "A fingerprint covers only what a model reads", "view/recommenders", columns=("fingerprint",)
    ),
    ExpectedChange("A fingerprint covers only what a model reads", "view/runs", columns=("fingerprint",)),
    *(
        ExpectedChange(
            "`recommend_for` is served by the live model", f"sql/{name}/recommend_for", lambda row: True
        )
        for name in (
            *("als", "funk_svd", "word2vec", "next_item", "custom_factors"),
            *("demographic", "selector", "selector_fallback", "blend", "blend_fallback", "custom_dense"),
        )
    ),
    ExpectedChange(
        "The live model continues a short list",
        "*/selector/recommend",
        lambda row: row["source"] != "selector" and row["user_id"] != "unknown-user",
    ),
    *(
        ExpectedChange("gets what every group may see", results, covers_row)
        for results, covers_row in (
            ("*/rules/recommend*", lambda row: row.get("user_id", "unknown-user") == "unknown-user"),
            ("sql/rules/similar_to*", lambda row: True),
        )
    ),
    ExpectedChange("`svd` is served `live`", "view/recommenders", lambda row: row["model"] == "svd"),
]
