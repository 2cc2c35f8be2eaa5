"""The report as one self-contained HTML page."""

import shlex
from collections.abc import Sequence
from importlib.metadata import version
from itertools import islice, pairwise
from typing import Any

import jinja2
from altair.utils.schemapi import debug_mode

from hiersql.db import Store
from hiersql.report import examples, summary, theme
from hiersql.report.charts.data import summarize_targets
from hiersql.report.figure import MAX_PANELS, Figure
from hiersql.report.queries import ReportQueries
from hiersql.report.sections import SECTIONS
from hiersql.utils import disk_cache
from hiersql.version import VERSION


def render_page(store: Store, title: str | None, user_ids: bool) -> str:
    with store.read() as db:
        queries = ReportQueries(db)
        context: dict[str, Any] = {
            "interactions": queries.fetch_frame("report_data/summarize_interactions").row(0, named=True),
            "targets": summarize_targets(queries),
            "targets_sql": queries.pop_sql(),
            "best_runs": summary.build_summaries(queries),
            "best_runs_sql": queries.pop_sql(),
            "examples": examples.build_examples(queries, user_ids),
            "sections": {
                name: entries
                for name, figures in SECTIONS.items()
                if (entries := _build_section(figures, queries))
            },
        }
    visible_panels = [
        panel for figures in context["sections"].values() for entry in figures for panel in entry["panels"]
    ]
    # Validating each chart against Vega-Lite's schema would take most of the time.
    with debug_mode(False):
        specs = [
            panel.build_chart("rows").to_dict(validate=False) | {"datasets": {"rows": panel.get_values()}}
            for panel in visible_panels
        ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hiersql.report", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    environment.filters["format_number"] = lambda value, format_spec: (
        "" if value is None else format(value, format_spec)
    )
    return environment.get_template("page.html").render(
        context,
        title=title or store.path.stem,
        connect=f"hiersql.connect({store.path.name!r})",
        quoted_file_name=shlex.quote(store.path.name),
        version=VERSION,
        charts={"config": theme.CONFIG, "specs": specs},
        bundle=_get_chart_library(),
    )


def _get_chart_library() -> str:
    """Return Vega-Lite as one script. Bundling it takes two seconds, so it is cached."""
    key = disk_cache.compute_key("vega-bundle", [version("vl-convert-python")])
    if (script := disk_cache.read_entry(key)) is None:
        import vl_convert

        script = vl_convert.javascript_bundle().encode()  # type: ignore[call-arg]
        disk_cache.write_entry(key, script)
    return script.decode()


def _build_section(figures: Sequence[Figure], queries: ReportQueries) -> list[dict[str, Any]]:
    """Return the figures that have panels. Two adjacent single-panel figures share a row; the others are wide."""
    entries = [entry for figure in figures if (entry := _build_figure(figure, queries))["panels"]]
    for left, right in pairwise(entries):
        if left["is_wide"] and len(left["panels"]) == len(right["panels"]) == 1:
            left["is_wide"] = right["is_wide"] = False
    return entries


def _build_figure(figure: Figure, queries: ReportQueries) -> dict[str, Any]:
    panels = figure.iter_panels(queries)
    visible_panels = list(islice(panels, MAX_PANELS))
    return {
        "figure": figure,
        "panels": visible_panels,
        "is_wide": True,
        "is_truncated": next(panels, None) is not None,
        "sql": queries.pop_sql(),
    }
