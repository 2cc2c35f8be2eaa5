"""One figure as an Altair chart, for a notebook or a file."""

import json
import os
from pathlib import Path
from typing import Any

import altair as alt
import vl_convert

from hiersql.db import Session
from hiersql.report import theme
from hiersql.report.figure import MAX_PANELS
from hiersql.report.queries import ReportQueries
from hiersql.report.sections import FIGURES
from hiersql.utils.atomic_write import write_atomically
from hiersql.utils.errors import InvalidArgumentError, NotFoundError, make_unknown_name_error
from hiersql.utils.interface import format_command, format_option

_PANEL_WIDTH_PIXELS = 420
_RENDERERS = {
    ".svg": lambda spec: vl_convert.vegalite_to_svg(spec).encode(),
    ".png": lambda spec: vl_convert.vegalite_to_png(spec, scale=2),
    ".pdf": vl_convert.vegalite_to_pdf,
}


class _ScriptSafeEncoder(json.JSONEncoder):
    def encode(self, value: Any) -> str:
        return super().encode(value).replace("<", "\\u003c")


class Chart(alt.ConcatChart):
    """A chart that escapes `<` in its JSON. Altair embeds JSON in HTML unescaped, so a label could close the script."""

    def _repr_mimebundle_(self, *args: Any, **options: Any) -> Any:
        with alt.renderers.enable(alt.renderers.active, **_with_safe_encoder(alt.renderers.options)):
            return super()._repr_mimebundle_(*args, **options)

    def to_html(self, *args: Any, **options: Any) -> str:
        return super().to_html(*args, **_with_safe_encoder(options))

    def save(self, fp: Any, format: Any = None, **options: Any) -> None:  # type: ignore[override]
        super().save(fp, format, **_with_safe_encoder(options))


def _with_safe_encoder(options: dict[str, Any]) -> dict[str, Any]:
    return options | {"json_kwds": (options.get("json_kwds") or {}) | {"cls": _ScriptSafeEncoder}}


def build_chart(db: Session, name: str, target: str | None, model: str | None) -> Chart:
    if name not in FIGURES:
        raise make_unknown_name_error("chart", name, FIGURES)
    figure = FIGURES[name]
    panels = list(figure.iter_panels(ReportQueries(db)))
    if not panels:
        raise NotFoundError(
            f"The chart {name!r} has no data yet. Run {format_command(figure.required_method)}, "
            f"as in this command line: {figure.hint}"
        )
    for attribute, requested in (("target", target), ("model", model)):
        valid_names = {getattr(panel, attribute) for panel in panels} - {None}
        if requested is not None and valid_names:
            if requested not in valid_names:
                raise make_unknown_name_error(f"{attribute} of this chart:", requested, valid_names)
            panels = [panel for panel in panels if getattr(panel, attribute) == requested]
    panels_by_dataset = {f"{name}_{number}": panel for number, panel in enumerate(panels[:MAX_PANELS], 1)}
    views = [
        panel.build_chart(dataset).properties(
            width=_PANEL_WIDTH_PIXELS,
            title=alt.Title(panel.title, subtitle=panel.subtitle, limit=_PANEL_WIDTH_PIXELS + 60),
        )
        for dataset, panel in panels_by_dataset.items()
    ]
    independent_scales = dict.fromkeys(("color", "size", "strokeDash", "strokeWidth"), "independent")
    datasets = {dataset: panel.get_values() for dataset, panel in panels_by_dataset.items()}
    return Chart(
        concat=views,
        datasets=datasets,
        columns=2,
        spacing=36,
        config=theme.CONFIG,
        resolve={"scale": independent_scales},
    )


def save_chart(chart: Chart, path: str | os.PathLike[str]) -> None:
    suffix = Path(path).suffix.lower()
    if suffix not in _RENDERERS:
        raise InvalidArgumentError(f"{format_option('output')} must end in one of: {', '.join(_RENDERERS)}.")
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(_RENDERERS[suffix](chart.to_dict()))
