"""Commands that train recommenders and serve their recommendations."""

from pathlib import Path
from typing import Annotated

import typer

from hiersql.cli.option_groups import register_command
from hiersql.cli.options import (
    AnyWarehouse,
    LocalWarehouse,
    ParameterValues,
    RecommenderName,
    Seed,
    Target,
    Threads,
    apply_thread_limit,
    make_repeated_option,
)
from hiersql.cli.output import ExactText, Output, print_message
from hiersql.cli.read_options import IdReadKeywords
from hiersql.cli.requests import Exclude, Recent, UserAttributes, Within

app = typer.Typer()


@register_command(app)
def train(
    warehouse: AnyWarehouse,
    name: RecommenderName,
    *,
    model: Annotated[str, typer.Option(help="The model's name, such as item_knn, als or popular.")],
    target: Target = "items",
    params: ParameterValues,
    seed: Seed = 0,
    output: Output,
) -> None:
    """Fit a model on all the data, and store it as a recommender."""
    summary = warehouse.train(name, model, target, set=params, seed=seed)
    output.write_rows(
        summary["recommender", "target", "model", "served", "duration"] if output.is_table else summary
    )


@register_command(app)
def recommend(
    warehouse: AnyWarehouse,
    name: RecommenderName,
    *,
    user: Annotated[
        list[str] | None, make_repeated_option("ID", "The id of a user to recommend for.")
    ] = None,
    users: Annotated[
        str | None, typer.Option(metavar="F", help="A file, SELECT or DATABASE#TABLE of user ids.")
    ] = None,
    top_n: Annotated[int, typer.Option(min=1, help="The number of recommendations per user.")] = 10,
    within: Within = None,
    exclude: Exclude = None,
    recent: Recent = None,
    user_attributes: UserAttributes,
    output_dir: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="On Spark: write all users' recommendations to this directory, as Parquet."
        ),
    ] = None,
    output: Output,
    read_options: IdReadKeywords,
) -> None:
    """Compute recommendations. Without users or filters, they are for all users and are stored in `recommendations`."""
    recommendations = warehouse.recommend(
        name,
        users,
        top_n,
        user=user,
        within=within,
        exclude=exclude,
        recent=recent,
        user_attributes=user_attributes,
        output_dir=output_dir,
        **read_options,
    )
    output.write_rows(recommendations)


@register_command(app)
def rules(
    warehouse: LocalWarehouse,
    name: Annotated[
        str | None,
        typer.Argument(metavar="[RECOMMENDER]", help="Without it, the rules hold for every recommender."),
    ] = None,
    *,
    allow: Annotated[
        list[str] | None, make_repeated_option("QUERY", "Recommend only the titles that this query returns.")
    ] = None,
    deny: Annotated[
        list[str] | None, make_repeated_option("QUERY", "Never recommend the titles that this query returns.")
    ] = None,
    boost: Annotated[
        list[str] | None, make_repeated_option("QUERY", "Multiply scores by this query's column boost.")
    ] = None,
    pin: Annotated[
        list[str] | None, make_repeated_option("QUERY", "Place this query's titles at its column rank.")
    ] = None,
    params: ParameterValues,
    remove: Annotated[
        list[int] | None, make_repeated_option("NUMBER", "Delete the rule with this number.")
    ] = None,
    clear: Annotated[
        bool, typer.Option("--clear", help="Delete every rule, the cap and the balance.")
    ] = False,
    output: Output,
) -> None:
    """Show or change a recommender's rules, cap and balance, or the warehouse's rules.

    A rule is a query with a column item_id or segment_id, and optionally user_id or user_COLUMN. It can read as_of.
    --set takes cap=genres:2, balance=kind, balance_share, balance_strength and new_share.
    """
    current_rules = warehouse.rules(
        name,
        allow=allow or (),
        deny=deny or (),
        boost=boost or (),
        pin=pin or (),
        set=params,
        remove=remove or (),
        clear=clear,
    )
    output.write_rows(current_rules)


@register_command(app)
def publish(
    warehouse: LocalWarehouse,
    copy: Annotated[Path, typer.Argument(metavar="COPY", help="The DuckDB file to create or replace.")],
) -> None:
    """Write a compact copy for serving. It replaces COPY atomically, without blocking its readers."""
    copy_path = warehouse.publish(copy)
    print_message(f"Published {copy_path} ({copy_path.stat().st_size / 1e6:,.1f} MB).")


@register_command(app)
def serve(
    copy: Annotated[Path, typer.Argument(metavar="COPY", help="A copy that `hiersql publish` writes.")],
    *,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="The address to bind to. Any but loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port. With 0, any free one.")] = 8000,
    workers: Annotated[int, typer.Option(min=1, help="The number of processes. Each loads the copy.")] = 1,
    recommender: Annotated[
        list[str] | None, make_repeated_option("NAME", "Serve only this recommender. Default: all.")
    ] = None,
    threads: Threads = None,
) -> None:
    """Serve a published copy's recommenders over HTTP, and follow each new publish. Needs the extra `server`.

    The token is the environment variable HIERSQL_TOKEN. Clients send it as `Authorization: Bearer TOKEN`.
    """
    apply_thread_limit(threads)
    from hiersql.server.runner import run_server

    run_server(copy, host, port, workers, recommender or None, threads)


@register_command(app)
def export(
    warehouse: LocalWarehouse,
    name: RecommenderName,
    what: Annotated[str, typer.Argument(metavar="WHAT", help="What to export: embeddings, lists or graph.")],
    output: Annotated[
        str,
        typer.Option(
            metavar="F", help="A .parquet, .csv or .json file, or DATABASE#TABLE; for the graph, .gexf."
        ),
    ],
    top_n: Annotated[int, typer.Option(min=1, help="The number of edges per segment in the graph.")] = 5,
    exact_text: ExactText = False,
) -> None:
    """Export a recommender's embeddings, lists or graph. The graph links similar segments, for Gephi."""
    print_message(f"Wrote {warehouse.export(name, what, output, top_n, exact_text=exact_text)}.")
