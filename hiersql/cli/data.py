"""The `load` command."""

import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from hiersql.cli.option_groups import register_command
from hiersql.cli.options import EngineWarehouse, make_repeated_option, parse_pairs
from hiersql.cli.output import Output
from hiersql.cli.read_options import ReadKeywords
from hiersql.utils.errors import InvalidArgumentError

app = typer.Typer()

_BOOLEAN_BY_TEXT = {"true": True, "yes": True, "false": False, "no": False}


@register_command(app)
def load(
    warehouse: EngineWarehouse,
    *,
    interactions: Annotated[
        list[str] | None,
        make_repeated_option(
            "[KIND=]F", "A file, glob or SELECT of interactions. KIND= sets their event kind."
        ),
    ] = None,
    items: Annotated[
        list[str] | None, make_repeated_option("F", "A file, glob or SELECT of items and their attributes.")
    ] = None,
    users: Annotated[
        list[str] | None, make_repeated_option("F", "A file, glob or SELECT of users and their attributes.")
    ] = None,
    append: Annotated[bool, typer.Option("--append", help="Add the rows that are not stored yet.")] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace each stored table for which a source is passed.")
    ] = False,
    event: Annotated[
        str | None, typer.Option(metavar="KIND", help="The event kind of rows that have none.")
    ] = None,
    event_weight: Annotated[
        list[str] | None, make_repeated_option("KIND=W", "The weight of an event kind in the ratings.")
    ] = None,
    event_seen: Annotated[
        list[str] | None, make_repeated_option("KIND=yes|no", "Whether an event kind marks a title as seen.")
    ] = None,
    unlisted_items: Annotated[
        Literal["exclude", "offer"] | None,
        typer.Option(
            help="Whether to recommend ids that were never in the items table. The choice is stored. Default: exclude."
        ),
    ] = None,
    read_options: ReadKeywords,
    output: Output,
) -> None:
    """Load interactions, items and users. Creates the warehouse if needed, and prints row counts by status."""
    try:
        weights = {kind: float(text) for kind, text in parse_pairs("--event-weight", event_weight).items()}
        is_seen_by_kind = {
            kind: _BOOLEAN_BY_TEXT[text.lower()]
            for kind, text in parse_pairs("--event-seen", event_seen).items()
        }
    except (ValueError, KeyError) as error:
        raise InvalidArgumentError(
            "--event-weight takes KIND=NUMBER, and --event-seen KIND=yes or KIND=no."
        ) from error
    summary = warehouse.load(
        _group_sources_by_event(interactions, event) if interactions else None,
        items or None,
        users or None,
        append=append,
        replace=replace,
        event_weights=weights,
        event_seen=is_seen_by_kind,
        unlisted_items=unlisted_items,
        **read_options,
    )
    if summary.height or not output.is_table:
        output.write_rows(summary)


def _group_sources_by_event(sources: list[str], event: str | None) -> dict[str | None, list[str]]:
    """Group `sources` by their KIND= prefix, or else under `event`. A path such as day=1/log.csv has no prefix."""
    sources_by_event: dict[str | None, list[str]] = {}
    for source in sources:
        match = re.fullmatch(r"([\w-]+)=(.+)", source, re.DOTALL)
        # An existing path takes precedence over a prefix.
        if match and not any(Path().glob(source.split("/")[0][:200])):
            sources_by_event.setdefault(match[1], []).append(match[2])
        else:
            sources_by_event.setdefault(event, []).append(source)
    return sources_by_event
