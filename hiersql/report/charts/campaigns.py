"""Campaign results by arm."""

from collections.abc import Iterator

import altair as alt
import polars as pl

from hiersql.report import theme
from hiersql.report.figure import AltairChart, Figure, Panel, iter_groups
from hiersql.report.queries import ReportQueries


def iter_link_rate_panels(queries: ReportQueries) -> Iterator[Panel]:
    rates = queries.fetch_frame("report_data/list_link_rates")
    for first_row, rows in iter_groups(rates.filter(pl.col("clicks").sum().over("campaign") > 0), "campaign"):
        yield Panel(
            first_row["campaign"], f"{rows['messages'].sum():,} messages", rows, _draw_link_rate
        ).with_row_height()


LINK_RATE = Figure(
    "link_rate",
    "Link rate",
    "Clicked links per message for each arm, with its 95% interval. The control is grey.",
    "hiersql campaign load W --responses FILE",
    iter_link_rate_panels,
)


def _draw_link_rate(base: alt.Chart) -> AltairChart:
    tooltip = theme.make_tooltips("arm", messages=",", clicks=",", link_rate=".4f", low=".4f", high=".4f")
    color = theme.make_color_encoding("role", control=theme.GREY, tested=theme.BLUE)
    return theme.make_bar_chart(base, "arm", "link_rate", ".3f", tooltip, color, ("low", "high"))


def iter_campaign_lift_panels(queries: ReportQueries) -> Iterator[Panel]:
    treatment_arms = queries.fetch_frame("report_data/list_link_rates").filter(
        pl.col("lift").is_not_null(), role="tested"
    )
    for first_row, rows in iter_groups(treatment_arms, "campaign"):
        yield Panel(
            first_row["campaign"], f"against {first_row['control']}", rows, _draw_lift
        ).with_row_height()


CAMPAIGN_LIFT = Figure(
    "campaign_lift",
    "Lift over the control",
    "How much more each arm was clicked than the control. A gain is significant where the 95% interval "
    "stays above zero.",
    "hiersql campaign set W NAME --control ARM",
    iter_campaign_lift_panels,
)


def _draw_lift(base: alt.Chart) -> AltairChart:
    tooltip = theme.make_tooltips("arm", lift="+.1%", lift_low="+.1%", lift_high="+.1%")
    zero = base.mark_rule(color=theme.MUTED).encode(x=alt.datum(0))
    return (
        theme.make_bar_chart(base, "arm", "lift", "+.0%", tooltip, interval=("lift_low", "lift_high")) + zero
    )


def iter_effect_panels(queries: ReportQueries) -> Iterator[Panel]:
    if not queries.fetch_frame("report_shop/has_measurable_holdout").item():
        return
    effects = queries.fetch_frame("report_shop/list_campaign_effects").drop_nulls("low")
    for first_row, rows in iter_groups(effects, "campaign", "metric"):
        subtitle = (
            f"against {first_row['holdout_per_user']:,.2f} for {first_row['holdout_users']:,} unmailed users"
        )
        yield Panel(
            f"{first_row['campaign']} · {first_row['metric']} per user",
            subtitle if rows["is_complete"].all() else f"{subtitle}; the window has not ended",
            rows,
            _draw_effect,
        ).with_row_height()


CAMPAIGN_EFFECT = Figure(
    "campaign_effect",
    "Effect against the holdout",
    "What each arm's users bought beyond those who got no message. An effect is significant where the 95% interval "
    "excludes zero.",
    "hiersql campaign send W NAME --arm RECOMMENDER --holdout 0.1",
    iter_effect_panels,
)


def _draw_effect(base: alt.Chart) -> AltairChart:
    tooltip = theme.make_tooltips(
        "arm", users=",", per_user=",.3f", effect="+,.3f", low="+,.3f", high="+,.3f"
    )
    zero = base.mark_rule(color=theme.MUTED).encode(x=alt.datum(0))
    return theme.make_bar_chart(base, "arm", "effect", "+,.2f", tooltip, interval=("low", "high")) + zero
