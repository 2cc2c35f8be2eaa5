"""The `audience` and `campaign` commands, for mailings."""

from typing import Annotated, Literal

import typer

from hiersql.cli.option_groups import register_command
from hiersql.cli.options import LocalWarehouse, make_repeated_option, parse_pairs
from hiersql.cli.output import Output
from hiersql.cli.read_options import IdReadKeywords, ReadKeywords

app = typer.Typer()
campaign_app = typer.Typer(help="Run A/B tests of recommenders in mailings.", no_args_is_help=True)
app.add_typer(campaign_app, name="campaign")

CampaignName = Annotated[str, typer.Argument(metavar="NAME", help="The campaign's name.")]
OptionalCampaignName = Annotated[
    str | None, typer.Argument(metavar="[NAME]", help="The campaign's name. Default: all campaigns.")
]
Control = Annotated[
    str | None,
    typer.Option(metavar="ARM", help="The baseline arm. Default: the arm named control or popular."),
]
Window = Annotated[
    str | None,
    typer.Option(
        help="Attribution window: how long after a send a click or a purchase counts, such as 48h. Default: 7d."
    ),
]


@register_command(app, "audience")
def show_audience(
    warehouse: LocalWarehouse,
    recommender: Annotated[
        str, typer.Argument(metavar="NAME", help="The recommender whose rules and recommend_seen apply.")
    ],
    title_id: Annotated[str, typer.Argument(metavar="ID", help="Any item or segment.")],
    *,
    top_n: Annotated[int, typer.Option(min=1, help="The number of users.")] = 500,
    kind: Annotated[
        Literal["item", "segment"] | None, typer.Option(help="The kind of the title, if ID names both.")
    ] = None,
    backtest: Annotated[
        bool,
        typer.Option(
            "--backtest", help="Instead, compare past conversion with that of the most frequent buyers."
        ),
    ] = False,
    window: Annotated[str, typer.Option(help="The latest period, which --backtest tests on.")] = "28d",
    output: Output,
) -> None:
    """List the users who are most likely to buy a product, or from a category."""
    if backtest:
        output.write_rows(warehouse.audience_backtest(recommender, title_id, top_n, kind=kind, window=window))
    else:
        output.write_rows(warehouse.audience(recommender, title_id, top_n, kind=kind))


@register_command(campaign_app)
def send(
    warehouse: LocalWarehouse,
    name: CampaignName,
    *,
    arm: Annotated[
        list[str],
        make_repeated_option(
            "RECOMMENDER[=WEIGHT]", "An arm: a trained recommender, with its relative share of the users."
        ),
    ],
    users: Annotated[
        str | None,
        typer.Option(metavar="F", help="A file or SELECT of the recipients' ids. Default: all users."),
    ] = None,
    top_n: Annotated[int, typer.Option(min=1, help="The number of recommendations per message.")] = 10,
    time: Annotated[str | None, typer.Option(help="The send time to record. Default: now.")] = None,
    control: Control = None,
    window: Window = None,
    holdout: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="The share of users who get no message, such as 0.1. Default: that of the previous campaign, or 0.",
        ),
    ] = None,
    holdout_salt: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Another value selects other users for the holdout, from now on."),
    ] = None,
    read_options: IdReadKeywords,
    output: Output,
) -> None:
    """Assign users to arms, and print their messages. They are recorded as sent; hiersql sends no mail."""
    arms = parse_pairs("--arm", [value if "=" in value else f"{value}=1" for value in arm])
    mailing = warehouse.campaign_send(
        name,
        arms,
        users=users,
        top_n=top_n,
        time=time,
        control=control,
        window=window,
        holdout=holdout,
        holdout_salt=holdout_salt,
        **read_options,
    )
    output.write_rows(mailing)


@register_command(campaign_app)
def load(
    warehouse: LocalWarehouse,
    *,
    sends: Annotated[
        str | None,
        typer.Option(
            metavar="F", help="A file or SELECT with the columns campaign, user, arm, item and time."
        ),
    ] = None,
    responses: Annotated[
        str | None,
        typer.Option(metavar="F", help="A file or SELECT of clicks, with the columns user, item and time."),
    ] = None,
    campaign: Annotated[
        str | None, typer.Option(metavar="NAME", help="The campaign of rows that have none.")
    ] = None,
    control: Control = None,
    window: Window = None,
    read_options: ReadKeywords,
    output: Output,
) -> None:
    """Load the sends of another system, responses, or both. Rows that are already stored are skipped."""
    output.write_rows(
        warehouse.campaign_load(
            sends, responses, campaign=campaign, control=control, window=window, **read_options
        )
    )


@register_command(campaign_app, "set")
def configure_campaign(
    warehouse: LocalWarehouse, name: CampaignName, control: Control = None, window: Window = None
) -> None:
    """Change a campaign's control arm or attribution window."""
    warehouse.campaign_set(name, control=control, window=window)


@register_command(campaign_app)
def rates(warehouse: LocalWarehouse, name: OptionalCampaignName = None, *, output: Output) -> None:
    """Show each arm's link rate, and its lift over the control."""
    output.write_rows(warehouse.campaign_rates(name))


@register_command(campaign_app, "effects")
def show_effects(warehouse: LocalWarehouse, name: OptionalCampaignName = None, *, output: Output) -> None:
    """Show each arm's purchases and revenue per user, against the holdout."""
    output.write_rows(warehouse.campaign_effects(name))


@register_command(campaign_app)
def drop(warehouse: LocalWarehouse, name: CampaignName) -> None:
    """Delete a campaign, with its sends and responses."""
    warehouse.campaign_drop(name)
