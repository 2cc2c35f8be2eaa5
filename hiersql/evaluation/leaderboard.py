"""A compact form of the leaderboard for a terminal."""

import json
from collections import Counter, defaultdict
from typing import Any

import polars as pl

_MAX_VALUE_LENGTH = 40


def compact_leaderboard(leaderboard: pl.DataFrame) -> pl.DataFrame:
    """Return `leaderboard` without empty columns, and with only the parameters that differ within a board."""
    if not leaderboard.height:
        return leaderboard.select("run_id", "model")
    boards = leaderboard.partition_by("board", maintain_order=True)
    param_labels = [text for board in boards for text in _format_distinguishing_params(board)]
    table = pl.concat(boards).with_columns(
        setting=pl.Series(param_labels, dtype=pl.String).replace("", None),
        lift=pl.format("{}% over {}", (100 * pl.col("lift")).round().cast(pl.Int64), "baseline"),
        flag=pl.when("stale")
        .then(pl.lit("data changed since"))
        .when(pl.col("protocol") != "loo", pl.col("split").str.json_path_match("$.lists").is_null())
        .then(pl.lit("scored without fallback; evaluate again"))
        .when(~pl.col("beats_baseline"))
        .then(pl.lit("does not beat the baseline")),
    )
    table = table.with_columns(lift=pl.when(pl.col("beats_baseline").is_not_null()).then("lift"))
    context_columns = [name for name in ("target", "protocol", "top_n") if table[name].n_unique() > 1]
    if len(boards) > table.n_unique(["target", "protocol", "top_n"]):
        context_columns.insert(0, "board")
    if table["metric"].n_unique() > 1:
        primary_columns = ["metric", "value", "low", "high"]
    else:
        primary_columns = [table["metric"][0], "low", "high", "map", "recall"]
    metric_columns = [*dict.fromkeys(primary_columns), "revenue", "coverage", "share_mse", "lift", "flag"]
    columns = [*context_columns, "run_id", "model", "setting", *metric_columns]
    return table.select(name for name in columns if table[name].null_count() < table.height)


def format_params(params: dict[str, Any]) -> str:
    """Return `params` as `name=value` pairs, with long values truncated."""
    return " ".join(f"{name}={_format_value(value)}" for name, value in params.items())


def _format_value(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    return text if len(text) <= _MAX_VALUE_LENGTH else text[: _MAX_VALUE_LENGTH - 1] + "…"


def _format_distinguishing_params(board: pl.DataFrame) -> list[str]:
    """Return each run's parameters that vary within its model or differ from the most common value."""
    runs = [(model, json.loads(params)) for model, params in board.select("model", "params").rows()]
    value_counts: dict[str, Counter[str]] = defaultdict(Counter)
    counts_by_model: Counter[tuple[str, str, str]] = Counter()
    run_counts = Counter(model for model, _ in runs)
    for model, params in runs:
        for name, value in params.items():
            value_counts[name][repr(value)] += 1
            counts_by_model[model, name, repr(value)] += 1

    def is_distinguishing(model: str, name: str, value: Any) -> bool:
        most_common, count = value_counts[name].most_common(1)[0]
        # This includes a parameter that another run leaves unset, and therefore does not store.
        varies_within_model = counts_by_model[model, name, repr(value)] < run_counts[model]
        return varies_within_model or (repr(value) != most_common and count > 1)

    return [
        format_params(
            {name: value for name, value in params.items() if is_distinguishing(model, name, value)}
        )
        for model, params in runs
    ]
