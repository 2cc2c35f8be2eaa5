"""Commands that run a project: `run` and `demo`."""

import os
import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from hiersql.cli.evaluation import show_leaderboard
from hiersql.cli.option_groups import register_command
from hiersql.cli.options import DeviceOption, Memory, Threads, prepare_process
from hiersql.cli.output import Destination, Output

app = typer.Typer()


@register_command(app)
def demo(
    name: Annotated[
        Literal["streaming", "retail"],
        typer.Argument(metavar="[streaming|retail]", help="The sample dataset."),
    ] = "streaming",
    size: Annotated[
        Literal["small", "reference"],
        typer.Option("--size", help="The size of the streaming data: reference has 10 million views."),
    ] = "small",
    output_directory: Annotated[
        Path, typer.Option("--folder", help="The directory in which warehouse/ and reports/ are created.")
    ] = Path(),
    threads: Threads = None,
    memory: Memory = None,
) -> None:
    """Run an example project on sample data. The data is a generated streaming service, or real grocery purchases."""
    prepare_process(threads, memory)
    from hiersql.project import demos

    result = demos.run_demo(name, size if name == "streaming" else "small", output_directory, threads, memory)
    user_id, title = result.find_example()
    print(f"\nThe leaderboard of {result.target}, tested on the latest interactions:\n")
    runs = result.warehouse.leaderboard(result.target)
    show_leaderboard(runs.filter(runs["protocol"].is_in(["time", "replay"])), Destination())
    print(f"\nRecommendations for user {user_id}:\n")
    Destination().write_rows(result.warehouse.recommend(result.recommender, [user_id]).drop("user_id"))
    print("\nTry next, here or in any DuckDB client:\n")
    for query in (
        f"FROM recommend('{result.recommender}', '{user_id}', n := 5)",
        *result.get_example_queries(user_id, title),
        "SELECT target, protocol, model, metric, value, coverage FROM leaderboard WHERE rank <= 3",
    ):
        print(f'  hiersql sql {shlex.quote(os.path.relpath(result.warehouse.path))} "{query}"')


@register_command(app)
def run(
    project: Annotated[Path, typer.Argument(metavar="PROJECT.toml", help="The project file.")],
    output: Output,
    threads: Threads = None,
    memory: Memory = None,
    device: DeviceOption = None,
) -> None:
    """Run the steps of a project file, and show the best runs. It is safe to repeat."""
    prepare_process(threads, memory)
    from hiersql.project import run as run_project

    current_runs = run_project(project, threads, memory, device).leaderboard().filter(stale=False)
    if not output.is_table:
        output.write_rows(current_runs)
    elif current_runs.height:
        show_leaderboard(current_runs.group_by("board", maintain_order=True).head(5), output)
