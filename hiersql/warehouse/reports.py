"""The methods of `Warehouse` that write reports and charts."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from hiersql.utils.atomic_write import write_atomically
from hiersql.utils.forks import guard_methods_against_fork
from hiersql.utils.logging import logger, show_progress
from hiersql.warehouse.base import BaseWarehouse

if TYPE_CHECKING:
    import altair as alt


@guard_methods_against_fork
class ReportMethods(BaseWarehouse):
    def report(
        self,
        output: str | os.PathLike[str] | None = None,
        *,
        title: str | None = None,
        user_ids: bool = False,
    ) -> Path:
        """Write an HTML report of the stored data, runs and recommenders, and return its path.

        It trains and evaluates nothing.

        Args:
            output: The file to write. Default: reports/NAME.html, after the warehouse's name.
            title: The report's heading. Default: the warehouse's name.
            user_ids: Show the ids of the example users.
        """
        from hiersql.report.page import render_page

        path = Path(output or Path("reports") / f"{self.path.stem}.html").expanduser()
        with show_progress("Writing the report", None):
            page = render_page(self.store, title, user_ids)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(page, encoding="utf-8")
        logger.info(f"The report is in {path}.")
        return path

    def chart(
        self,
        name: str,
        output: str | os.PathLike[str] | None = None,
        *,
        target: str | None = None,
        model: str | None = None,
    ) -> alt.ConcatChart:
        """Return the report's chart `name`, optionally with only the panels of one `target` or `model`.

        With `output`, also save it to that .svg, .png or .pdf file.
        """
        from hiersql.report import notebook

        with self.store.read() as db:
            chart = notebook.build_chart(db, name, target, model)
        if output is not None:
            notebook.save_chart(chart, output)
        return chart
