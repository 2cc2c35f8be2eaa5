"""Commands that call a serving macro, and the options of a request."""

from typing import Annotated, Literal

import typer

from hiersql.cli.option_groups import OptionGroup, register_command
from hiersql.cli.options import LocalWarehouse, RecommenderName, make_repeated_option, parse_pairs
from hiersql.cli.output import Output

app = typer.Typer()


def _parse_user_attributes(
    user_attribute: Annotated[
        list[str] | None, make_repeated_option("NAME=V", "For rules, a value of a column of the users table.")
    ] = None,
) -> dict[str, str]:
    return parse_pairs("--user-attribute", user_attribute)


UserAttributes = Annotated[dict[str, str], OptionGroup(_parse_user_attributes)]
Within = Annotated[
    list[str] | None, make_repeated_option("SEGMENT", "Return only titles in any of these segments.")
]
Exclude = Annotated[list[str] | None, make_repeated_option("ID", "The id of a title to leave out.")]
Recent = Annotated[
    list[str] | None,
    make_repeated_option("ID", "An item that the user has had since the last load, oldest first."),
]
_User = Annotated[str, typer.Option(metavar="ID", help="The user's id.")]
_RuleUser = Annotated[str | None, typer.Option(metavar="ID", help="The user whose rules apply.")]
_TitleId = Annotated[str, typer.Argument(metavar="ID", help="The id of an item or a segment.")]
_Kind = Annotated[Literal["item", "segment"] | None, typer.Option(help="The kind of ID, where ids overlap.")]
_TopN = Annotated[int, typer.Option(min=1, help="The maximum number of titles.")]
_TargetName = Annotated[
    str, typer.Argument(metavar="TARGET", help="A target, or a recommender whose rules apply.")
]


@register_command(app)
def recommend_for(
    warehouse: LocalWarehouse,
    name: RecommenderName,
    item_ids: Annotated[list[str], typer.Argument(metavar="ITEM...", help="The history, oldest first.")],
    *,
    top_n: _TopN = 10,
    within: Within = None,
    exclude: Exclude = None,
    user_id: _RuleUser = None,
    user_attributes: UserAttributes,
    output: Output,
) -> None:
    """Recommend for a history of items, from the live model."""
    output.write_rows(
        warehouse.recommend_for(
            name,
            item_ids,
            top_n,
            within=within,
            exclude=exclude,
            user_id=user_id,
            user_attributes=user_attributes,
        )
    )


@register_command(app)
def similar_to(
    warehouse: LocalWarehouse,
    name: RecommenderName,
    id: _TitleId,
    *,
    top_n: _TopN = 10,
    kind: _Kind = None,
    target: Annotated[str | None, typer.Option(help="Return the titles of this target.")] = None,
    within: Within = None,
    exclude: Exclude = None,
    user_id: _RuleUser = None,
    user_attributes: UserAttributes,
    output: Output,
) -> None:
    """List the titles nearest to an item or a segment."""
    titles = warehouse.similar_to(
        name,
        id,
        top_n,
        kind=kind,
        target=target,
        within=within,
        exclude=exclude,
        user_id=user_id,
        user_attributes=user_attributes,
    )
    output.write_rows(titles)


@register_command(app)
def because(
    warehouse: LocalWarehouse,
    name: RecommenderName,
    id: _TitleId,
    *,
    user: _User,
    kind: _Kind = None,
    recent: Recent = None,
    output: Output,
) -> None:
    """Explain a title's score by the titles of a user's history."""
    output.write_rows(warehouse.because(name, user, id, kind=kind, recent=recent))


@register_command(app)
def next_items(
    warehouse: LocalWarehouse,
    target: _TargetName,
    id: _TitleId,
    *,
    user: _User,
    top_n: Annotated[
        int | None, typer.Option(min=1, help="The maximum number of items. Default: 1 if ordered, else 10.")
    ] = None,
    kind: _Kind = None,
    scored_by: Annotated[
        str | None, typer.Option(metavar="RECOMMENDER", help="The recommender that ranks unordered items.")
    ] = None,
    recent: Recent = None,
    user_attributes: UserAttributes,
    output: Output,
) -> None:
    """List the items to play or buy within a segment."""
    output.write_rows(
        warehouse.next_items(
            target,
            user,
            id,
            top_n,
            kind=kind,
            scored_by=scored_by,
            recent=recent,
            user_attributes=user_attributes,
        )
    )


@register_command(app)
def continue_watching(
    warehouse: LocalWarehouse,
    target: _TargetName,
    *,
    user: _User,
    top_n: _TopN = 10,
    recent: Recent = None,
    user_attributes: UserAttributes,
    output: Output,
) -> None:
    """List the titles that a user has started, each with the item to play."""
    output.write_rows(
        warehouse.continue_watching(target, user, top_n, recent=recent, user_attributes=user_attributes)
    )


@register_command(app)
def home_page(
    warehouse: LocalWarehouse,
    row_recommender: Annotated[
        str, typer.Argument(metavar="ROW_RECOMMENDER", help="It selects the segments.")
    ],
    title_recommender: Annotated[str, typer.Argument(metavar="TITLE_RECOMMENDER", help="It fills the rows.")],
    *,
    user: _User,
    rows: Annotated[int, typer.Option(min=0, help="The number of segment rows.")] = 3,
    top_n: Annotated[int, typer.Option(min=1, help="The maximum number of titles in a row.")] = 5,
    because_rows: Annotated[
        int, typer.Option(min=0, help="The number of rows of titles like a recent one.")
    ] = 0,
    continue_watching: Annotated[
        bool, typer.Option("--continue-watching", help="Start with a row of the user's started titles.")
    ] = False,
    recent: Recent = None,
    user_attributes: UserAttributes,
    output: Output,
) -> None:
    """Build a user's page of rows, with no title twice."""
    page = warehouse.home_page(
        row_recommender,
        title_recommender,
        user,
        rows,
        top_n,
        because_rows=because_rows,
        continue_watching=continue_watching,
        recent=recent,
        user_attributes=user_attributes,
    )
    output.write_rows(page)
