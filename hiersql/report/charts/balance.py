"""Calibration: each user's recommended share of segments against the share in their history."""

from collections.abc import Iterator

import altair as alt

from hiersql.report import theme
from hiersql.report.figure import AltairChart, Figure, Panel, iter_groups
from hiersql.report.queries import ReportQueries


def iter_balance_panels(queries: ReportQueries) -> Iterator[Panel]:
    users = queries.fetch_frame("report_runs/read_balance")
    for first_row, rows in iter_groups(users, "run_id"):
        if not users.filter(target=first_row["target"])["calibrated"].any():
            first_row["split_label"] += ". To see calibration, evaluate again with --set balance=kind"
        stage = "after calibration" if first_row["calibrated"] else "before calibration"
        metric_labels = [f"share_mse {first_row['share_mse']:.4f}", f"recall {first_row['recall']:.3f}"]
        panel_rows = rows.select("history", "watched_share", "recommended_share")
        yield Panel.from_model_row(
            first_row, panel_rows, _draw_shares, stage, subtitle_parts=metric_labels, height=300
        )


BALANCE = Figure(
    "balance",
    "Watched against recommended share of segments",
    "Each point is a test user, of at most 1,000. On the diagonal, a user's lists have the same share of "
    "segments as their history; calibration moves the points toward it.",
    "hiersql evaluate W --target MIXED_HIERARCHY --model item_knn --set balance=kind --set balance_strength=0,1",
    iter_balance_panels,
)


def _draw_shares(base: alt.Chart) -> AltairChart:
    unit_scale = alt.Scale(domain=[0, 1], padding=6, nice=False)
    users = base.mark_circle(size=22, opacity=0.35).encode(
        x=alt.X("watched_share:Q", title="watched share", scale=unit_scale).axis(format="%"),
        y=alt.Y("recommended_share:Q", title="recommended share", scale=unit_scale).axis(format="%"),
        tooltip=theme.make_tooltips(history=",", watched_share=".0%", recommended_share=".0%"),
    )
    single_row = base.transform_aggregate(users="count()")
    diagonal = single_row.mark_rule(color=theme.ORANGE).encode(
        x=alt.datum(0), y=alt.datum(0), x2=alt.datum(1), y2=alt.datum(1)
    )
    return users + diagonal
