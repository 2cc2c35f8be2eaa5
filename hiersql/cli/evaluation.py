"""Commands that evaluate, tune and compare models."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from hiersql.cli.option_groups import OptionGroup, register_command
from hiersql.cli.options import (
    AnyWarehouse,
    LocalWarehouse,
    ParameterValues,
    RecommenderName,
    Seed,
    Target,
    make_repeated_option,
    parse_pairs,
)
from hiersql.cli.output import Destination, Output
from hiersql.cli.read_options import ReadKeywords
from hiersql.utils.errors import InvalidArgumentError

if TYPE_CHECKING:
    import polars as pl

    from hiersql.warehouse import Warehouse

app = typer.Typer()

Models = Annotated[
    list[str] | None, typer.Option(metavar="M,...", help="Model names, such as popular,item_knn.")
]


def _collect_protocol_options(
    protocol: Annotated[
        str | None,
        typer.Option(
            help="The train/test split: loo (leave-one-out), time, replay, last, given, holdout or basket."
        ),
    ] = None,
    test_users: Annotated[
        str | None, typer.Option(help="The test users: a count, a fraction or a file of ids.")
    ] = None,
    hide: Annotated[
        str | None,
        typer.Option(help="loo: also hold out the titles that share a top-level segment of this hierarchy."),
    ] = None,
    cutoff: Annotated[
        str | None,
        typer.Option(help="time, replay, basket: the start of the test period, such as 2024-12-01."),
    ] = None,
    folds: Annotated[
        int | None, typer.Option(help="time, replay, basket: the number of test windows.")
    ] = None,
    horizon: Annotated[
        str | None, typer.Option(help="time, replay, basket: the length of a test window, such as 7d.")
    ] = None,
    test: Annotated[str | None, typer.Option(help="given: a file or SELECT of test interactions.")] = None,
    share: Annotated[
        float | None,
        typer.Option(help="holdout, basket: the fraction of a user's titles, or of a basket, to hold out."),
    ] = None,
    seed: Seed = 0,
) -> dict[str, Any]:
    return locals()


ProtocolOptions = Annotated[dict[str, Any], OptionGroup(_collect_protocol_options)]


@register_command(app)
def evaluate(
    warehouse: AnyWarehouse,
    *,
    model: Models = None,
    target: Target = "items",
    params: ParameterValues,
    top_n: Annotated[str, typer.Option(help="The list lengths to evaluate, such as 5,10.")] = "10",
    protocol_options: ProtocolOptions,
    subset: Annotated[
        list[str] | None,
        make_repeated_option(
            "NAME=F", "A file or SELECT of titles for which metrics are also reported separately."
        ),
    ] = None,
    lists: Annotated[
        list[str] | None,
        make_repeated_option("NAME=F", "A file or SELECT of another system's recommendations to evaluate."),
    ] = None,
    rerun: Annotated[
        bool, typer.Option("--rerun", help="Also evaluate configurations that already have a stored run.")
    ] = False,
    read_options: ReadKeywords,
    output: Output,
) -> None:
    """Evaluate models, and store the runs. Commas in a --set value define a grid."""
    if not all(length.strip().isdecimal() for length in top_n.split(",")):
        raise InvalidArgumentError(f"--top-n takes integers, such as 5,10, not {top_n!r}.")
    metrics = warehouse.evaluate(
        ",".join(model) if model else None,
        target,
        set=params,
        top_n=[int(length) for length in top_n.split(",")],
        subsets=parse_pairs("--subset", subset),
        lists=parse_pairs("--lists", lists),
        rerun=rerun,
        **protocol_options,
        **read_options,
    )
    _show_runs(warehouse, metrics, output)


@register_command(app)
def tune(
    warehouse: AnyWarehouse,
    name: RecommenderName,
    *,
    target: Target = "items",
    metric: Annotated[
        str | None, typer.Option(help="The metric to maximize. Default: ndcg, or recall under loo.")
    ] = None,
    top_n: Annotated[int, typer.Option(help="The list length.")] = 20,
    budget: Annotated[str, typer.Option(help="The time limit of the command, such as 90s or 1h.")] = "5m",
    trials: Annotated[int | None, typer.Option(help="The maximum number of fits.")] = None,
    min_coverage: Annotated[float, typer.Option(help="The minimum catalogue coverage, from 0 to 1.")] = 0,
    model: Models = None,
    params: ParameterValues,
    protocol_options: ProtocolOptions,
    read_options: ReadKeywords,
    output: Output,
) -> None:
    """Find the best model, and train it. The search uses validation data, and only its result is tested."""
    metrics = warehouse.tune(
        name,
        target,
        metric=metric,
        top_n=top_n,
        budget=budget,
        trials=trials,
        min_coverage=min_coverage,
        model=",".join(model) if model else None,
        set=params,
        **protocol_options,
        **read_options,
    )
    _show_runs(warehouse, metrics, output)


@register_command(app)
def leaderboard(
    warehouse: LocalWarehouse,
    *,
    target: Annotated[str | None, typer.Option(help="Show only the runs of this target.")] = None,
    output: Output,
) -> None:
    """Rank the stored runs. Runs are ranked together if their data, target, split and list length agree."""
    show_leaderboard(warehouse.leaderboard(target), output)


@register_command(app)
def compare(
    warehouse: LocalWarehouse,
    run: Annotated[int, typer.Argument(metavar="RUN", help="A run id from the leaderboard.")],
    other_run: Annotated[
        int, typer.Argument(metavar="OTHER_RUN", help="A run on the same data, target and split.")
    ],
    *,
    subset: Annotated[str, typer.Option(help="The subset of titles whose metrics are compared.")] = "all",
    output: Output,
) -> None:
    """Test the difference between two runs, paired over users."""
    output.write_rows(warehouse.compare(run, other_run, subset))


def show_leaderboard(rows: pl.DataFrame, output: Destination) -> None:
    from hiersql.evaluation.leaderboard import compact_leaderboard

    output.write_rows(compact_leaderboard(rows) if output.is_table else rows)


def _show_runs(warehouse: Warehouse, metrics: pl.DataFrame, output: Destination) -> None:
    """Write one row per run as a table, or one row per metric in any other format."""
    if output.is_table:
        show_leaderboard(warehouse.leaderboard(runs=metrics["run_id"].unique().to_list()), output)
    else:
        output.write_rows(metrics)
