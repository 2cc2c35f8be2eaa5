"""Commands that write the report and its charts."""

from pathlib import Path
from typing import Annotated

import typer

from hiersql.cli.option_groups import register_command
from hiersql.cli.options import LocalWarehouse

app = typer.Typer()


@register_command(app)
def report(
    warehouse: LocalWarehouse,
    output: Annotated[
        Path | None, typer.Option(help="The HTML file to write. Default: reports/NAME.html.")
    ] = None,
    title: Annotated[
        str | None, typer.Option(help="The report's heading. Default: the warehouse's name.")
    ] = None,
    user_ids: Annotated[bool, typer.Option("--user-ids", help="Show the ids of the example users.")] = False,
) -> None:
    """Write an HTML report of the data, runs and recommenders."""
    warehouse.report(output, title=title, user_ids=user_ids)


@register_command(app)
def chart(
    warehouse: LocalWarehouse,
    name: Annotated[
        str, typer.Argument(metavar="CHART", help="The chart's name in the report, such as ladder.")
    ],
    output: Annotated[Path, typer.Option(help="The file to write: .svg, .png or .pdf.")],
    target: Annotated[str | None, typer.Option(help="Draw only the panels of this target.")] = None,
    model: Annotated[str | None, typer.Option(help="Draw only the panels of this model.")] = None,
) -> None:
    """Save one chart of the report as an image."""
    warehouse.chart(name, output, target=target, model=model)
