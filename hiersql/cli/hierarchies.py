"""Commands that define hierarchies and targets."""

from typing import Annotated

import typer

from hiersql.cli.option_groups import register_command
from hiersql.cli.options import LocalWarehouse, ParameterValues
from hiersql.cli.output import Output
from hiersql.cli.read_options import ReadKeywords

app = typer.Typer()


@register_command(app)
def hierarchy(
    warehouse: LocalWarehouse,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The hierarchy's name.")],
    *,
    path: Annotated[
        str | None, typer.Option(metavar="TOP,...,BOTTOM", help="One column per level, top level first.")
    ] = None,
    attribute: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="A column of one or more segment labels per item. With --edges, of segment ids.",
        ),
    ] = None,
    edges: Annotated[
        str | None,
        typer.Option(
            metavar="F",
            help="A file or SELECT with the columns child and parent, and optionally child_kind, level and label.",
        ),
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="F",
            help="Read the columns from this file or SELECT instead of the items table.",
        ),
    ] = None,
    mixed: Annotated[
        bool, typer.Option("--mixed", help="Recommend an item that is in no segment as a title of its own.")
    ] = False,
    order: Annotated[
        str | None, typer.Option(metavar="COL,...", help="The columns that order the items within a segment.")
    ] = None,
    separator: Annotated[
        str | None,
        typer.Option(
            help="The separator of an attribute's values, or of the levels of a path in one column."
        ),
    ] = None,
    list_separator: Annotated[
        str | None, typer.Option(help="The separator of several paths in one cell, such as ','.")
    ] = None,
    field: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The field that names a segment in a cell's records. For a map, keys or values.",
        ),
    ] = None,
    verbatim: Annotated[
        bool,
        typer.Option("--verbatim", help="Read cells as plain names, split only at the separators passed."),
    ] = False,
    read_options: ReadKeywords,
    output: Output,
) -> None:
    """Group items into series, genres or categories. Pass --path, --attribute or --edges."""
    summary = warehouse.hierarchy(
        name,
        path=path,
        attribute=attribute,
        edges=edges,
        source=source,
        mixed=mixed,
        order=order,
        separator=separator,
        list_separator=list_separator,
        field=field,
        verbatim=verbatim,
        **read_options,
    )
    output.write_rows(summary)


@register_command(app)
def target(
    warehouse: LocalWarehouse,
    name: Annotated[str, typer.Argument(metavar="NAME", help="items, HIERARCHY or HIERARCHY.LEVEL.")],
    params: ParameterValues,
    output: Output,
) -> None:
    """Show or set a target's default parameters. They are aggregation, c, max_val and min_portion."""
    output.write_rows(warehouse.target(name, set=params))
