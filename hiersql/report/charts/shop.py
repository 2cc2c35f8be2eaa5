"""Repeated against new purchases, and revenue."""

from collections.abc import Iterator
from functools import partial

import altair as alt
import polars as pl

from hiersql.report import theme
from hiersql.report.charts.comparison import draw_model_bars
from hiersql.report.figure import AltairChart, Figure, Panel, iter_groups
from hiersql.report.queries import ReportQueries


def iter_purchase_panels(queries: ReportQueries) -> Iterator[Panel]:
    if not queries.fetch_frame("report_shop/has_shop_data").item():
        return
    rows = queries.fetch_frame("report_shop/sum_purchases_by_period")
    for column in ("purchases", "revenue"):
        if total := float(rows[column].sum()):
            repeat_total = float(rows.filter(purchase="repeat")[column].sum())
            subtitle = f"{total:,.0f} in all, {repeat_total / total:.0%} from repeats"
            yield Panel(column.capitalize(), subtitle, rows, partial(_draw_purchases, column))


PURCHASES = Figure(
    "purchases",
    "Repeat against new, over time",
    "A purchase is new if it is the user's first of that item in the log, so the first weeks have few repeats. "
    "Returns are deducted.",
    "hiersql load W --interactions FILE --column basket=NAME --column price=NAME",
    iter_purchase_panels,
)


def _draw_purchases(column: str, base: alt.Chart) -> AltairChart:
    color = theme.make_color_encoding("purchase", new=theme.BLUE, repeat=theme.GREY)
    # Bars, since an area gives the last period no width and bridges the periods without purchases.
    return (
        base.transform_stack(
            stack=column,
            groupby=["period"],
            as_=["bottom", "top"],
            sort=[alt.SortField("purchase", "descending")],
        )
        .mark_bar(orient="vertical")
        .encode(
            x=alt.X("period:T", title=None)
            .scale(type="utc")
            .axis(format="%Y-%m-%d", tickCount=4, grid=False),
            x2="period_end:T",
            y=alt.Y("top:Q", title=None),
            y2="bottom:Q",
            color=color.legend(title=None),
            tooltip=[
                alt.Tooltip("period:T", title="from", timeUnit="utcyearmonthdate"),
                *theme.make_tooltips("purchase", **{column: ",.0f"}),
            ],
        )
    )


def _iter_metric_panels(is_revenue: bool, queries: ReportQueries) -> Iterator[Panel]:
    results = queries.fetch_frame("report_shop/compare_models_by_subset")
    results = results.filter((pl.col("metric") == "revenue") == is_revenue)
    for first_row, rows in iter_groups(results, "board_index", "subset"):
        title = f"{first_row['target']} · {theme.format_metric_name(first_row['metric'])}"
        yield Panel(
            title if is_revenue else f"{title} · {first_row['subset']}",
            first_row["split_label"],
            rows.drop("split_label"),
            partial(draw_model_bars, number_format=",.2f" if is_revenue else ".3f"),
            first_row["target"],
        ).with_row_height()


REPEAT_NEW = Figure(
    "repeat_new",
    "Repeat against new, by model",
    "The same lists, scored on the titles that the user had before and on the others. The parameter balance=repeat "
    "trades one for the other.",
    "hiersql evaluate W --model repeat,item_knn --protocol time --set recommend_seen=true",
    partial(_iter_metric_panels, False),
)

REVENUE = Figure(
    "revenue",
    "Revenue of the listed titles",
    "What a test user then spent on the titles of their list, with its 95% interval. They did not see the list, "
    "so this is not the revenue that it would add.",
    "hiersql evaluate W --model popular,item_knn --protocol time",
    partial(_iter_metric_panels, True),
)
