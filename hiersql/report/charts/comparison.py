"""Model comparison and tuning trials."""

from collections.abc import Iterator
from functools import partial

import altair as alt
import polars as pl

from hiersql.report import theme
from hiersql.report.figure import AltairChart, Figure, Panel, iter_groups
from hiersql.report.queries import ReportQueries

_EVALUATE_HINT = "hiersql evaluate W --model popular,item_knn,als --protocol replay"
_VALUE_FORMATS = {"value": ".4f", "low": ".4f", "high": ".4f"}


def _format_title(row: dict) -> str:
    return f"{row['target']} · {theme.format_metric_name(row['metric'])}"


def iter_ladder_panels(queries: ReportQueries) -> Iterator[Panel]:
    results = queries.fetch_frame("report_runs/compare_models")
    for first_row, rows in iter_groups(results, "board_index", "metric"):
        yield Panel(
            _format_title(first_row),
            first_row["split_label"],
            rows.drop("split_label"),
            draw_model_bars,
            first_row["target"],
        ).with_row_height()


LADDER = Figure(
    "ladder",
    "The best configuration of each model",
    "Longer is better, and the thin line is the 95% confidence interval. A useful model exceeds the grey "
    "baselines.",
    _EVALUATE_HINT,
    iter_ladder_panels,
)


def draw_model_bars(base: alt.Chart, number_format: str = ".3f") -> AltairChart:
    color = theme.make_color_encoding("role", baseline=theme.GREY, model=theme.BLUE)
    tooltip = theme.make_tooltips("model", "config_label", **_VALUE_FORMATS)
    return theme.make_bar_chart(base, "model", "value", number_format, tooltip, color, ("low", "high"))


def iter_folds_panels(queries: ReportQueries) -> Iterator[Panel]:
    results = queries.fetch_frame("report_runs/compare_models_by_fold")
    for first_row, rows in iter_groups(results, "board_index"):
        x = alt.X("cutoff:N", title="window from", sort=alt.EncodingSortField("fold", op="min"))
        yield _build_grouped_panel(first_row, rows, x)


FOLDS = Figure(
    "folds",
    "By fold",
    "Each model in each test window, with 95% intervals. A ranking that holds in every window is robust.",
    f"{_EVALUATE_HINT} --folds 3 --horizon 14d",
    iter_folds_panels,
)


def iter_history_panels(queries: ReportQueries) -> Iterator[Panel]:
    results = queries.fetch_frame("report_runs/compare_models_by_history")
    for first_row, rows in iter_groups(results, "board_index"):
        x = alt.X(
            "history:N",
            title="titles in the history",
            sort=alt.EncodingSortField("min_history_length", op="min"),
        )
        yield _build_grouped_panel(first_row, rows, x)


HISTORY = Figure(
    "history",
    "By length of history",
    "Users are grouped by the number of titles in their training history; 0 is the cold start. Groups of "
    "fewer than ten users are omitted.",
    _EVALUATE_HINT,
    iter_history_panels,
)


def _build_grouped_panel(first_row: dict, rows: pl.DataFrame, x: alt.X) -> Panel:
    def draw(base: alt.Chart) -> AltairChart:
        color = theme.make_model_color_encoding(rows["model"])
        offset = alt.XOffset("model:N", sort=None)
        models = base.encode(x=x.scale(paddingInner=0.45), xOffset=offset, color=color)
        tooltip = theme.make_tooltips("model", **_VALUE_FORMATS, users=",")
        y = alt.Y("value:Q", title=theme.format_metric_name(first_row["metric"]))
        intervals = models.mark_rule(strokeWidth=1.5).encode(y="low:Q", y2="high")
        return models.mark_circle(size=50, opacity=1).encode(y=y, tooltip=tooltip) + intervals

    return Panel(
        _format_title(first_row),
        first_row["split_label"],
        rows.drop("split_label", "target"),
        draw,
        first_row["target"],
    )


def iter_trials_panels(queries: ReportQueries) -> Iterator[Panel]:
    for first_row, rows in iter_groups(queries.fetch_frame("report_runs/list_trials"), "tuning_id"):
        subtitle = (
            f"the search for {first_row['recommender']}, top {first_row['top_n']}, {rows.height:,} trials"
        )
        panel_rows = rows.drop("tuning_id", "recommender", "target", "metric", "top_n")
        draw = partial(
            _draw_trials,
            theme.format_metric_name(first_row["metric"]),
            theme.make_model_color_encoding(rows["model"]),
        )
        yield Panel(_format_title(first_row), subtitle, panel_rows, draw, first_row["target"])


TRIALS = Figure(
    "trials",
    "Tuning trials",
    "Each dot is a configuration evaluated on validation data, pale if it is below the minimum coverage or "
    "too slow for the budget. The line is the best value so far, and the ring is the selected trial. If the "
    "line still rises at the end, increase the budget.",
    "hiersql tune W NAME --budget 5m",
    iter_trials_panels,
)


def _draw_trials(metric: str, color: alt.Color, base: alt.Chart) -> AltairChart:
    by_trial = base.encode(x=alt.X("trial:Q").scale(nice=False, padding=10).axis(format="d", tickMinStep=1))
    points = by_trial.encode(
        y=alt.Y("value:Q", title=metric).scale(zero=False, padding=10),
        tooltip=theme.make_tooltips("model", "trial", value=".4f", coverage=".1%"),
    )
    opacity = alt.when("datum.feasible").then(alt.value(0.9)).otherwise(alt.value(0.25))
    return alt.layer(
        by_trial.mark_line(interpolate="step-after", color=theme.GREY).encode(y="best_so_far:Q"),
        points.mark_circle(size=36).encode(color=color, opacity=opacity),
        points.transform_filter("datum.chosen").mark_point(color=theme.INK, size=150, opacity=1),
    )
