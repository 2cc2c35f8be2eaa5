"""The `sql` command."""

from typing import Annotated

import typer

from hiersql.cli.option_groups import register_command
from hiersql.cli.options import LocalWarehouse
from hiersql.cli.output import Output

app = typer.Typer()


@register_command(app)
def sql(
    warehouse: LocalWarehouse,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="One or more SQL statements.")],
    *,
    write: Annotated[
        bool, typer.Option("--write", help="Allow statements that change the file, such as CREATE VIEW.")
    ] = False,
    output: Output,
) -> None:
    """Run SQL on the warehouse. It is read-only unless --write is passed."""
    output.write_rows(warehouse.sql(query, write=write))
