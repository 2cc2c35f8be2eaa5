"""Statistics of the interactions, ratings and segments."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import altair as alt
import polars as pl

from hiersql.report import theme
from hiersql.report.figure import AltairChart, Figure, Panel, iter_groups
from hiersql.report.queries import ReportQueries

_LOAD_HINT = "hiersql load W --interactions FILE --items FILE"


def summarize_targets(queries: ReportQueries) -> list[dict[str, Any]]:
    """Return each target that has ratings, with its defaults and rating statistics."""
    if queries.fetch_frame("report_data/summarize_interactions")["is_external"].item():
        return []
    summaries = []
    for target in queries.fetch_frame("report_data/list_targets").to_dicts():
        params = {name: target[name] for name in ("target", "mixed", "min_portion")}
        summaries.append(
            target | queries.fetch_frame("report_data/summarize_ratings", **params).row(0, named=True)
        )
    return [summary for summary in summaries if summary["ratings"]]


def iter_funnel_panels(queries: ReportQueries) -> Iterator[Panel]:
    if not (targets := summarize_targets(queries)):
        return
    for first_row, same_filter in iter_groups(pl.DataFrame(targets).drop("tail"), "min_portion"):
        row_counts = queries.fetch_frame(
            "report_data/count_rows_by_stage", min_portion=first_row["min_portion"]
        ).row(0, named=True)
        steps = [(step, count, "interactions") for step, count in row_counts.items()]
        steps += [
            (f"→ {name}", count, "ratings") for name, count in same_filter["target", "ratings"].iter_rows()
        ]
        rows = pl.DataFrame(steps, ["step", "rows", "stage"], orient="row")
        rows = rows.with_columns(of_loaded=pl.col("rows") / row_counts["loaded"])
        yield Panel("Rows", f"min_portion {first_row['min_portion']:g}", rows, _draw_funnel).with_row_height(
            max(rows.height, 10)
        )


FUNNEL = Figure(
    "funnel",
    "From rows to ratings",
    "Each bar is what remains after a step: the filter drops interactions below min_portion, deduplication "
    "keeps one row per user and item, and each target then gives one rating per user and title.",
    _LOAD_HINT,
    iter_funnel_panels,
)


def _draw_funnel(base: alt.Chart) -> AltairChart:
    color = theme.make_color_encoding("stage", interactions=theme.GREY, ratings=theme.BLUE)
    return theme.make_bar_chart(
        base, "step", "rows", ",", theme.make_tooltips("step", rows=",", of_loaded=".1%"), color
    )


def iter_long_tail_panels(queries: ReportQueries) -> Iterator[Panel]:
    origin = {"share_of_titles": 0.0, "share_of_ratings": 0.0}
    points = [
        {"target": summary["target"], **point}
        for summary in summarize_targets(queries)
        for point in (origin, *summary["tail"])
    ]
    if points:
        yield Panel("Share of ratings", "by target", pl.DataFrame(points), _draw_long_tail)


LONG_TAIL = Figure(
    "long_tail",
    "The long tail",
    "Titles run from the most popular to the least, and a curve gives their share of all ratings: the "
    "nearer it is to the top left corner, the more a few hits dominate.",
    _LOAD_HINT,
    iter_long_tail_panels,
)


def _draw_long_tail(base: alt.Chart) -> AltairChart:
    curves = base.encode(
        x=alt.X("share_of_titles:Q", title="most popular titles").axis(format="%"),
        y=alt.Y("share_of_ratings:Q", title="share of ratings").axis(format="%"),
        color=alt.Color("target:N", sort=None, title=None).legend(symbolType="stroke"),
    )
    tooltip = theme.make_tooltips(
        "target", "title", rank=",", users=",", share_of_titles=".1%", share_of_ratings=".1%"
    )
    hover = curves.transform_filter("datum.rank").mark_circle(opacity=0, size=90)
    return curves.mark_line() + hover.encode(tooltip=tooltip)


def iter_segment_sizes_panels(queries: ReportQueries) -> Iterator[Panel]:
    for target in queries.fetch_frame("report_data/list_targets")["target"]:
        if target == "items":
            continue
        rows = queries.fetch_frame("report_data/count_segments_by_size", target=target)
        if rows.height:
            subtitle = f"{rows['segments'].sum():,} segments"
            yield Panel(target, subtitle, rows, partial(_draw_segment_sizes, rows), target, height=150)


SEGMENT_SIZES = Figure(
    "segment_sizes",
    "Segment sizes",
    "The number of segments with a given number of items, on an axis that doubles with each bar. Where sizes "
    "spread widely, the choice of aggregation matters.",
    "hiersql hierarchy W NAME --path TOP,BOTTOM",
    iter_segment_sizes_panels,
)


def _draw_segment_sizes(rows: pl.DataFrame, base: alt.Chart) -> AltairChart:
    ticks = [2**power for power in range((rows["largest"][-1] + 1).bit_length())]
    return (
        base.transform_calculate(end="datum.largest + 1")
        .mark_bar(stroke="white", orient="vertical")
        .encode(
            x=alt.X("smallest:Q", title="items in the segment")
            .scale(type="log", base=2, nice=False)
            .axis(format=",d", grid=False, values=ticks),
            x2="end",
            y=alt.Y("segments:Q").axis(tickCount=min(rows["segments"].sort()[-1], 5), format=",d"),
            y2=alt.datum(0),
            tooltip=theme.make_tooltips(smallest=",", largest=",", segments=","),
        )
    )
