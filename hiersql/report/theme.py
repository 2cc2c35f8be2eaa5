"""The colors, Vega-Lite configuration and marks that the charts share."""

from itertools import cycle
from typing import Any

import altair as alt
import polars as pl

INK, MUTED, RULE, GREY = "#1c2430", "#5b6675", "#e6e9ee", "#a9b2bf"
BLUE, ORANGE, GREEN = "#1f6fb2", "#d9730d", "#1a9173"
CATEGORIES = [
    BLUE,
    ORANGE,
    GREEN,
    "#b8559b",
    "#6cb4e4",
    "#c9a400",
    "#7a5cc7",
    "#c6413a",
    "#7d8a2e",
    "#8c6249",
]
# The scale for ordinal values such as beta, without its lightest yellows.
ORDERED = alt.Scale(scheme=alt.SchemeParams("plasma", extent=[0, 0.88]))
_CATEGORY_MODELS = (
    "item_knn",
    "user_knn",
    "als",
    "ease",
    "svd",
    "word2vec",
    "selector",
    "blend",
    "rp3beta",
    "next_item",
)
_MODEL_COLORS = {
    **dict(zip(_CATEGORY_MODELS, CATEGORIES, strict=True)),
    "funk_svd": "#7fd0b5",
    "popular": GREY,
    "demographic": "#6b7684",
    "repeat": INK,
}

CONFIG: dict[str, Any] = {
    "font": "system-ui, 'Segoe UI', Helvetica, Arial, sans-serif",
    "background": "white",
    "padding": {"left": 2, "top": 4, "right": 10, "bottom": 4},
    "view": {"stroke": None},
    "mark": {"color": BLUE},
    "text": {"color": INK, "fontSize": 11},
    "range": {"category": CATEGORIES},
    "title": {"anchor": "start", "color": INK, "subtitleColor": MUTED, "fontSize": 14, "offset": 10},
    "axis": {
        "domain": False,
        "ticks": False,
        "gridColor": RULE,
        "labelColor": MUTED,
        "labelFontSize": 11,
        "labelPadding": 6,
        "titleColor": MUTED,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "titlePadding": 8,
    },
    "axisQuantitative": {"tickCount": 5},
    "axisX": {"labelAngle": 0, "labelOverlap": "greedy", "labelSeparation": 6},
    "axisYBand": {"labelColor": INK, "labelFontSize": 12, "labelLimit": 130},
    "legend": {
        "orient": "top",
        "columns": 4,
        "labelColor": INK,
        "labelFontSize": 11,
        "labelLimit": 110,
        "titleColor": MUTED,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "titleOrient": "left",
        "offset": 10,
    },
}


def make_tooltips(*text_columns: str, **formats: str) -> list[alt.Tooltip]:
    """Return tooltips for `text_columns`, then for the numeric columns in `formats`."""
    return [
        *(alt.Tooltip(f"{name}:N", title=name.replace("_", " ")) for name in text_columns),
        *(
            alt.Tooltip(f"{name}:Q", title=name.replace("_", " "), format=number_format)
            for name, number_format in formats.items()
        ),
    ]


def make_color_encoding(column: str, **color_by_value: str) -> alt.Color:
    return alt.Color(
        f"{column}:N", scale=alt.Scale(domain=list(color_by_value), range=list(color_by_value.values()))
    ).legend(None)


def make_bar_chart(
    base: alt.Chart,
    label: str,
    value: str,
    format: str,
    tooltip: list[alt.Tooltip],
    color: alt.Color | None = None,
    interval: tuple[str, str] | None = None,
) -> alt.LayerChart:
    """Return one bar per row, in row order, with a value label and optionally an `interval` of two columns."""
    end = f"max(datum.{value}, datum.{interval[1]}, 0)" if interval else f"max(datum.{value}, 0)"
    rows = base.encode(y=alt.Y(f"{label}:N", sort=None, title=None), tooltip=tooltip)
    x = alt.X(f"{value}:Q", axis=None).scale(nice=False)
    layers = [rows.mark_bar(size=16, cornerRadiusEnd=2).encode(x=x, color=color or alt.Undefined)]
    if interval:
        layers.append(rows.mark_rule(color=INK, strokeWidth=1.5).encode(x=f"{interval[0]}:Q", x2=interval[1]))
    value_labels = rows.transform_calculate(end=end).mark_text(align="left", dx=5)
    layers.append(value_labels.encode(x="end:Q", text=alt.Text(f"{value}:Q", format=format)))
    return alt.LayerChart(layer=layers)


def make_model_color_encoding(column: pl.Series) -> alt.Color:
    """Return colors by model. Built-in models have fixed colors; other names take the unused ones."""
    names = column.unique(maintain_order=True).to_list()
    fixed_colors = {name: _MODEL_COLORS[name] for name in names if name in _MODEL_COLORS}
    unused_colors = cycle([color for color in CATEGORIES if color not in fixed_colors.values()] or CATEGORIES)
    scale = alt.Scale(domain=names, range=[fixed_colors.get(name) or next(unused_colors) for name in names])
    return alt.Color(f"{column.name}:N", title=None, scale=scale)


def format_metric_name(metric: str) -> str:
    return metric.upper() if metric in ("ndcg", "map", "mrr") else metric
