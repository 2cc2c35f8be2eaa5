"""The effect of k, beta and c on recall, coverage and the share of segments."""

from collections.abc import Iterator
from functools import partial

import altair as alt
import polars as pl

from hiersql.report import theme
from hiersql.report.figure import AltairChart, Figure, Panel, iter_groups
from hiersql.report.queries import ReportQueries

# The size of a point's label, as fractions of the plot's width and height.
_LABEL_WIDTH, _LABEL_HEIGHT = 0.07, 0.055
_VARY_C_HINT = "hiersql evaluate W --target HIERARCHY --model user_knn --set c=0.05,0.2,1 --set beta=0,0.5"


def _make_beta_encoding() -> alt.Color:
    return alt.Color("beta:O", scale=theme.ORDERED).legend(columns=6, symbolLimit=12)


def _make_c_encoding(rows: pl.DataFrame) -> alt.X:
    return (
        alt.X("c:Q")
        .scale(type="log", nice=False, padding=10)
        .axis(format="~g", values=sorted(set(rows["c"])))
    )


def iter_recall_coverage_panels(queries: ReportQueries) -> Iterator[Panel]:
    results = queries.fetch_frame("report_runs/read_recall_coverage")
    for first_row, rows in iter_groups(results, "board", "model"):
        panel_rows = rows.drop("board", "target", "split_label", "model").with_columns(
            has_label=_select_labels(rows)
        )
        yield Panel.from_model_row(first_row, panel_rows, _draw_recall_coverage, height=290)


RECALL_COVERAGE = Figure(
    "recall_coverage",
    "Recall against coverage",
    "Up is more accurate, and right shows more of the catalog. Each curve is one beta, with its points "
    "labelled by k; rings mark the Pareto front, which no other configuration beats on both, and grey dots "
    "differ in other parameters.",
    "hiersql evaluate W --model item_knn,user_knn --set k=5,20,100 --set beta=0,0.25,0.5",
    iter_recall_coverage_panels,
)


def _select_labels(rows: pl.DataFrame) -> pl.Series:
    """Return which points get a label: greedily in row order, skipping those that would overlap."""
    axes = pl.col("coverage", "recall")
    positions = rows.select(((axes - axes.min()) / (axes.max() - axes.min())).fill_nan(0), "on_curve")
    label_positions: list[tuple[float, float]] = []
    has_labels = []
    for x, y, on_curve in positions.iter_rows():
        has_label = on_curve and all(
            abs(x - other_x) > _LABEL_WIDTH or abs(y - other_y) > _LABEL_HEIGHT
            for other_x, other_y in label_positions
        )
        has_labels.append(has_label)
        if has_label:
            label_positions.append((x, y))
    return pl.Series(has_labels)


def _draw_recall_coverage(base: alt.Chart) -> AltairChart:
    points = base.encode(
        x=alt.X("coverage:Q").scale(zero=False, nice=False, padding=18).axis(format="~%"),
        y=alt.Y("recall:Q").scale(zero=False, nice=False, padding=20),
    )
    tooltip = theme.make_tooltips("config_label", "run_id", recall=".4f", coverage=".1%")
    curves, front = points.transform_filter("datum.on_curve"), points.transform_filter("datum.on_front")
    labels = points.transform_calculate(label="datum.has_label && datum.k || ''")
    return alt.layer(
        points.mark_circle(color=theme.GREY, size=24).encode(tooltip=tooltip),
        curves.mark_line(strokeWidth=1.5).encode(color=_make_beta_encoding(), order="k:Q"),
        front.mark_point(color=theme.INK, size=130, strokeWidth=1.2, opacity=1).encode(tooltip=tooltip),
        curves.mark_circle(size=40, opacity=1).encode(color=_make_beta_encoding(), tooltip=tooltip),
        labels.mark_text(dy=-13, fontSize=10).encode(text="label:N"),
    )


def iter_aggregation_panels(queries: ReportQueries) -> Iterator[Panel]:
    results = queries.fetch_frame("report_runs/read_aggregation_curves")
    for first_row, rows in iter_groups(results, "board", "model", "aggregation"):
        fixed_params = [
            f"{name} {float(first_row[name]):g}" for name in ("k", "beta") if first_row[name] is not None
        ]
        for metric in ("recall", "coverage"):
            panel_rows = rows.select("c", "titles", metric)
            yield Panel.from_model_row(
                first_row,
                panel_rows,
                partial(_draw_metric_by_c, panel_rows, metric),
                first_row["aggregation"],
                metric,
                subtitle_parts=fixed_params,
                height=200,
            )


AGGREGATION = Figure(
    "aggregation",
    "Recall and coverage against c",
    "c scales a segment's rating against an item's. Where the lines for items and segments diverge, one kind "
    "gains at the cost of the other.",
    _VARY_C_HINT,
    iter_aggregation_panels,
)


def _draw_metric_by_c(rows: pl.DataFrame, metric: str, base: alt.Chart) -> AltairChart:
    color = theme.make_color_encoding("titles", overall=theme.INK, items=theme.BLUE, segments=theme.ORANGE)
    return base.mark_line(point=True).encode(
        x=_make_c_encoding(rows),
        y=alt.Y(f"{metric}:Q").axis(format="~%" if metric == "coverage" else "~f"),
        color=color.legend(title=None),
        tooltip=theme.make_tooltips("titles", c="~g", **{metric: ".4f"}),
    )


def iter_segment_share_panels(queries: ReportQueries) -> Iterator[Panel]:
    results = queries.fetch_frame("report_runs/read_segment_shares")
    for first_row, rows in iter_groups(results, "board", "model", "aggregation"):
        panel_rows = rows.select("c", "beta", "k", "segment_share", "watched_share")
        yield Panel.from_model_row(
            first_row, panel_rows, partial(_draw_segment_share, panel_rows), first_row["aggregation"]
        )


SEGMENT_SHARE = Figure(
    "segment_share",
    "Share of segments against c",
    "The share of segments in the lists, with a color for each beta and a stroke for each k. The grey line "
    "is the share that users watched.",
    _VARY_C_HINT,
    iter_segment_share_panels,
)


def _draw_segment_share(rows: pl.DataFrame, base: alt.Chart) -> AltairChart:
    points = base.encode(
        x=_make_c_encoding(rows),
        y=alt.Y("segment_share:Q", title="share of segments").axis(format="~%"),
        color=_make_beta_encoding(),
    )
    dash = alt.StrokeDash("k:O").legend(orient="bottom", symbolStrokeColor=theme.INK, symbolType="stroke")
    return alt.layer(
        base.mark_rule(color=theme.GREY, strokeWidth=2).encode(y="mean(watched_share):Q"),
        points.mark_line(strokeWidth=1.5).encode(strokeDash=dash if rows["k"].count() else alt.Undefined),
        points.mark_circle(opacity=1).encode(
            tooltip=theme.make_tooltips("beta", "k", c="~g", segment_share=".1%")
        ),
    )
