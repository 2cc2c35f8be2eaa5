"""The selector's per-user choices, and its gain over the best member."""

from collections.abc import Iterator
from functools import partial

import altair as alt

from hiersql.report import theme
from hiersql.report.figure import AltairChart, Figure, Panel, iter_groups
from hiersql.report.queries import ReportQueries

_EVALUATE_HINT = "hiersql evaluate W --model popular,als,item_knn,selector --protocol time"


def iter_selector_gain_panels(queries: ReportQueries) -> Iterator[Panel]:
    for first_row, rows in iter_groups(queries.fetch_frame("report_runs/read_selector_bounds"), "selector"):
        gains = dict(rows["role", "over_best_member"].drop_nulls().iter_rows())
        subtitle_parts = [f"{first_row['selector']}, {first_row['period']} period, top {first_row['top_n']}"]
        if "selector" in gains:
            subtitle_parts.append(
                f"{gains['selector']:+.1%} over the best member, of at most {gains['hindsight']:+.1%}"
            )
        if not first_row["chooses"]:
            subtitle_parts.append("no significant gain, so it uses one member")
        yield Panel(
            f"{first_row['target']} · NDCG",
            "; ".join(subtitle_parts),
            rows,
            _draw_gain,
            first_row["target"],
            "selector",
        ).with_row_height()


SELECTOR_GAIN = Figure(
    "selector_gain",
    "Selector gain",
    "The selector helps if its bar exceeds the best member's. The upper bound is an oracle that gives each "
    "user their best member, which no selector can reach.",
    _EVALUATE_HINT,
    iter_selector_gain_panels,
)


def _draw_gain(base: alt.Chart) -> AltairChart:
    color = theme.make_color_encoding("role", member=theme.GREY, selector=theme.BLUE, hindsight="#cfe1f2")
    tooltip = theme.make_tooltips("candidate", ndcg=".4f", over_best_member="+.1%")
    return theme.make_bar_chart(base, "candidate", "ndcg", ".3f", tooltip, color)


def iter_selector_choices_panels(queries: ReportQueries) -> Iterator[Panel]:
    for first_row, rows in iter_groups(queries.fetch_frame("report_runs/count_selector_choices"), "selector"):
        subtitle = f"{first_row['selector']}, {rows['users'].sum():,} users"
        draw = partial(_draw_choices, theme.make_model_color_encoding(rows["member"]))
        yield Panel(
            first_row["target"], subtitle, rows, draw, first_row["target"], "selector"
        ).with_row_height(5)


SELECTOR_CHOICES = Figure(
    "selector_choices",
    "Member by user activity",
    "Each bar is a quintile of the users, from the least active to the most, divided by the member whose list "
    "they get.",
    _EVALUATE_HINT,
    iter_selector_choices_panels,
)


def _draw_choices(color: alt.Color, base: alt.Chart) -> AltairChart:
    return base.mark_bar(size=18).encode(
        x=alt.X("sum(users):Q", stack="normalize", title="share of users").axis(format="%"),
        y=alt.Y("interactions:N", sort=None),
        color=color,
        tooltip=[*theme.make_tooltips("member", "interactions"), alt.Tooltip("sum(users):Q", title="users")],
    )
