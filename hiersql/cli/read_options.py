"""Options that control how source files are read. Each group returns keywords of a `Warehouse` method."""

from typing import Annotated, Any, Literal

import typer

from hiersql.cli.option_groups import OptionGroup
from hiersql.cli.options import make_repeated_option, parse_pairs


def _collect_id_read_options(
    column: Annotated[
        list[str] | None,
        make_repeated_option("ROLE=NAME", "The column of a role such as user or item, by name or position."),
    ] = None,
    encoding: Annotated[str | None, typer.Option(help="The encoding of text files, such as cp1250.")] = None,
    delimiter: Annotated[str | None, typer.Option(help="The field delimiter, such as ';' or tab.")] = None,
    header: Annotated[
        bool | None, typer.Option(help="Whether files have a header row. Default: detected.")
    ] = None,
    sheet: Annotated[str | None, typer.Option(help="The sheet to read from an Excel workbook.")] = None,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="Skip invalid rows instead of failing.")
    ] = False,
    keep_apostrophes: Annotated[
        bool,
        typer.Option(
            "--keep-apostrophes",
            help="Keep the apostrophe of '=x in CSV, for files written with --exact-text.",
        ),
    ] = False,
) -> dict[str, Any]:
    keywords = dict(locals())
    return {"columns": parse_pairs("--column", keywords.pop("column")), **keywords}


IdReadKeywords = Annotated[dict[str, Any], OptionGroup(_collect_id_read_options)]


def _collect_read_options(
    id_options: IdReadKeywords,
    date_order: Annotated[
        Literal["day-first", "month-first", "year-first"] | None,
        typer.Option(help="The field order of a date such as 01/02/2024."),
    ] = None,
    time_format: Annotated[
        str | None,
        typer.Option(
            help="The format of times: seconds, milliseconds, days, excel, or a pattern such as %d.%m.%Y."
        ),
    ] = None,
    portion_scale: Annotated[
        float | None, typer.Option(help="The portion value of a complete view, such as 1 or 100.")
    ] = None,
    min_rating: Annotated[
        float | None,
        typer.Option(help="The lowest rating that is no dislike. Default: the midpoint of the scale."),
    ] = None,
    rating_scale: Annotated[
        str | None,
        typer.Option(metavar="LOW..HIGH", help="The range of ratings. Under 1..5, a 0 means no rating."),
    ] = None,
    anonymous_users: Annotated[
        str | None,
        typer.Option(metavar="ID,...", help="User ids that mean no user. If empty, even NULL is a user."),
    ] = None,
) -> dict[str, Any]:
    keywords = dict(locals())
    return keywords.pop("id_options") | keywords


ReadKeywords = Annotated[dict[str, Any], OptionGroup(_collect_read_options)]
