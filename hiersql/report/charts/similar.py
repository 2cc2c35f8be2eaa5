"""The nearest-neighbor graph of segments."""

from collections.abc import Iterator

import altair as alt
import networkx as nx
import numpy as np
import polars as pl

from hiersql.report import theme
from hiersql.report.figure import AltairChart, Figure, Panel, iter_groups
from hiersql.report.queries import ReportQueries

_LINE_HEIGHT_PIXELS = 17


def iter_similar_segments_panels(queries: ReportQueries) -> Iterator[Panel]:
    for first_row, edges in iter_groups(queries.fetch_frame("report_data/list_similar_segments"), "target"):
        subtitle = f"by the recommender {first_row['recommender']} ({first_row['model']})"
        rows = _build_graph_rows(edges)
        height = _LINE_HEIGHT_PIXELS * rows["users"].count()
        yield Panel(
            first_row["target"], subtitle, rows, _draw_graph, first_row["target"], first_row["model"], height
        )


SIMILAR_SEGMENTS = Figure(
    "similar_segments",
    "Each segment and its two nearest neighbors",
    "A line joins a segment to each of its two most similar ones, and is wider for a higher similarity. A "
    "larger dot has more users; only the 30 most popular segments are drawn.",
    "hiersql train W NAME --model item_knn --target HIERARCHY",
    iter_similar_segments_panels,
)


def _build_graph_rows(edges: pl.DataFrame) -> pl.DataFrame:
    """Return one row per segment and one per edge, with their coordinates."""
    neighbors = edges.select(key="neighbor_key", segment="neighbor", users="neighbor_users")
    nodes = pl.concat([edges.select(neighbors.columns), neighbors]).unique(maintain_order=True)
    nodes = nodes.join(
        _compute_layout(nx.Graph(edges.select("key", "neighbor_key").rows())), on="key", maintain_order="left"
    )
    lines = edges.join(nodes.select("key", "x", "y"), on="key", maintain_order="left").join(
        nodes.select(neighbor_key="key", x2="x", y2="y"), on="neighbor_key", maintain_order="left"
    )
    lines = lines.select("segment", "neighbor", "similarity", "x", "y", "x2", "y2")
    return pl.concat([nodes.drop("key"), lines], how="diagonal")


def _compute_layout(graph: nx.Graph) -> pl.DataFrame:
    """Return key, x and y, component by component. Each segment has its own y, so labels never overlap."""
    rows: list[tuple[int, float, int]] = []
    for component in sorted(map(sorted, nx.connected_components(graph)), key=len, reverse=True):
        layout = nx.kamada_kawai_layout(graph.subgraph(component), pos=nx.circular_layout(component))
        positions = np.array([layout[key] for key in component])
        major_axis, minor_axis = np.linalg.svd(positions, full_matrices=False)[0].T
        minor_axis = minor_axis / np.abs(minor_axis).max() * min(1, len(component) / 10)
        rows += [
            (component[index], minor_axis[index], line)
            for line, index in enumerate(np.argsort(major_axis), len(rows))
        ]
    return pl.DataFrame(rows, {"key": pl.Int32, "x": pl.Float64, "y": pl.Int32}, orient="row")


def _draw_graph(base: alt.Chart) -> AltairChart:
    positioned = base.encode(
        x=alt.X("x:Q", axis=None).scale(domain=[-1.1, 2.3], nice=False),
        y=alt.Y("y:O", axis=None).scale(type="point"),
    )
    edges = positioned.transform_filter("isValid(datum.similarity)").mark_rule(
        color="#c3d3e3", strokeCap="round"
    )
    nodes = positioned.transform_filter("isValid(datum.users)").encode(
        tooltip=theme.make_tooltips("segment", users=",")
    )
    label_width = alt.expr("width * (2.3 - datum.x) / 3.4 - 12")
    return alt.layer(
        edges.encode(
            x2="x2",
            y2="y2",
            strokeWidth=alt.StrokeWidth("similarity:Q", legend=None).scale(range=[1, 5], zero=False),
            tooltip=theme.make_tooltips("segment", "neighbor", similarity=".3f"),
        ),
        nodes.mark_circle(opacity=1).encode(size=alt.Size("users:Q", legend=None).scale(range=[20, 180])),
        nodes.mark_text(align="left", dx=10, limit=label_width).encode(text="segment:N"),
    )
