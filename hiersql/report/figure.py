"""The report's figures, and the panels that they consist of."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import altair as alt
import polars as pl

from hiersql.report.queries import ReportQueries

AltairChart = alt.Chart | alt.LayerChart | alt.FacetChart
MAX_PANELS = 24
_BAR_HEIGHT_PIXELS = 27


@dataclass(frozen=True)
class Panel:
    """One plot of a figure. `draw` adds marks and encodings to a base chart of `rows`."""

    title: str
    subtitle: str
    rows: pl.DataFrame
    draw: Callable[[alt.Chart], AltairChart]
    target: str | None = None
    model: str | None = None
    height: int = 250

    @classmethod
    def from_model_row(
        cls,
        run: dict,
        rows: pl.DataFrame,
        draw: Callable[[alt.Chart], AltairChart],
        *titles: str,
        subtitle_parts: Sequence[str] = (),
        height: int = 250,
    ) -> Self:
        """Return a panel for `run`, a row of `report_leaderboard`. The subtitle ends with its split."""
        title = " · ".join([run["target"], run["model"], *titles])
        subtitle = ", ".join([*subtitle_parts, run["split_label"]])
        return cls(title, subtitle, rows, draw, run["target"], run["model"], height)

    def with_row_height(self, bar_count: int | None = None) -> Self:
        """Return a copy with the height of `bar_count` bars, by default one per row."""
        return replace(self, height=_BAR_HEIGHT_PIXELS * (bar_count or self.rows.height))

    def build_chart(self, dataset: str) -> AltairChart:
        """Return the chart, which reads `get_values()` from the named `dataset`."""
        return self.draw(alt.Chart(alt.NamedData(dataset))).properties(height=self.height)

    def get_values(self) -> list[dict]:
        # Plain values, so that Altair neither caps the rows nor needs a data transformer.
        numbers = pl.selectors.float().fill_nan(None).cast(pl.Float64).round_sig_figs(9)
        return self.rows.with_columns(numbers).to_dicts()


@dataclass(frozen=True)
class Figure:
    name: str  # the public name, as in `Warehouse.chart`
    title: str
    caption: str
    # The command line that produces its data, with W as a placeholder for the warehouse.
    hint: str
    iter_panels: Callable[[ReportQueries], Iterator[Panel]]

    @property
    def required_method(self) -> str:
        """The `Warehouse` method that corresponds to the command in `hint`."""
        return self.hint.removeprefix("hiersql ").partition(" W ")[0].replace(" ", "_")


def iter_groups(rows: pl.DataFrame, *columns: str) -> Iterator[tuple[dict, pl.DataFrame]]:
    """Group `rows` by `columns` in order, and yield each group's first row and its frame."""
    for group in rows.partition_by(*columns, maintain_order=True):
        yield group.row(0, named=True), group
