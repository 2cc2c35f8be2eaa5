"""Commands that inspect and maintain the file."""

from typing import Annotated

import typer

from hiersql.cli.option_groups import register_command
from hiersql.cli.options import LocalWarehouse, RowsOnlyWarehouse, make_repeated_option
from hiersql.cli.output import Output, format_table
from hiersql.cli.read_options import IdReadKeywords

app = typer.Typer()


@register_command(app)
def info(warehouse: RowsOnlyWarehouse, output: Output) -> None:
    """Show the warehouse's contents, and which are stale. A run or recommender is stale if its data has changed."""
    if not output.is_table or output.file:
        output.write_rows(warehouse.info())
        return
    # Avoid importing polars, which takes longer than the query.
    from hiersql.maintenance.info import INFO_COLUMNS, get_info_rows

    print(format_table(list(INFO_COLUMNS), get_info_rows(warehouse.store)))


@register_command(app)
def drop(
    warehouse: LocalWarehouse,
    *,
    run: Annotated[list[int] | None, make_repeated_option("ID", "Delete a run, with its metrics.")] = None,
    recommender: Annotated[
        list[str] | None,
        make_repeated_option("NAME", "Delete a recommender, with its stored recommendations."),
    ] = None,
    hierarchy: Annotated[
        list[str] | None, make_repeated_option("NAME", "Delete a hierarchy, with its targets.")
    ] = None,
    campaign: Annotated[
        list[str] | None, make_repeated_option("NAME", "Delete a campaign, with its sends and responses.")
    ] = None,
    stale_runs: Annotated[
        bool, typer.Option("--stale-runs", help="Delete all runs whose data has changed.")
    ] = False,
    output: Output,
) -> None:
    """Delete runs, recommenders, hierarchies or campaigns. If one deletion fails, nothing is deleted."""
    dropped = warehouse.drop(
        run=run or (),
        recommender=recommender or (),
        hierarchy=hierarchy or (),
        campaign=campaign or (),
        stale_runs=stale_runs,
    )
    output.write_rows(dropped)


@register_command(app)
def compact(warehouse: LocalWarehouse, output: Output) -> None:
    """Shrink the file, and sort appended interactions by user."""
    output.write_rows(warehouse.compact())


@register_command(app)
def erase(
    warehouse: LocalWarehouse,
    *,
    user: Annotated[list[str] | None, make_repeated_option("ID", "The id of a user to erase.")] = None,
    users: Annotated[str | None, typer.Option(metavar="F", help="A file or SELECT of user ids.")] = None,
    lift: Annotated[
        bool, typer.Option("--lift", help="Allow later loads to store these erased ids again.")
    ] = False,
    read_options: IdReadKeywords,
    output: Output,
) -> None:
    """Erase users from every table, model and byte of the file. Later loads skip their rows."""
    output.write_rows(warehouse.erase(user or (), users=users, lift=lift, **read_options))
