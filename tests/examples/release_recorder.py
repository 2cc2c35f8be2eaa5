"""Runs the frozen pages of release 0.1.0, and reduces their outputs to the deterministic part.

data/record_release.py runs it under that release, on Python 3.13; test_release_examples.py under the current code.
"""

import json
import shutil
from contextlib import chdir
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import polars as pl
from examples.runner import build_demo_warehouse, find_example, parse_examples, read_csv, run_examples
from fixtures.paths import DATA_DIRECTORY

RELEASE_DIRECTORY = DATA_DIRECTORY / "release-0.1.0"
# Columns that must exist, but whose values are never compared: clock values, digests, and the wording of messages.
VOLATILE_COLUMNS = {
    *("duration", "seconds", "created_at", "trained_at", "loaded_at", "version", "fingerprint"),
    *("details", "note", "reason"),
}
# Columns of text that a printed leaderboard has only for some results.
OPTIONAL_TEXT_COLUMNS = {"lift", "flag"}
# Of a longer table with a column user_id, only the users whose id ends in 1 are recorded, to keep the files small.
MAX_UNSAMPLED_ROWS = 200
JSON_COLUMNS = {"params", "split", "definition"}


class StablePart(NamedTuple):
    """The deterministic part of an example's tables."""

    # The columns whose values are compared. None means all; an empty tuple, not even the row count.
    columns: tuple[str, ...] | None = None
    rows: pl.Expr = pl.lit(True)


POPULAR_BASELINE = StablePart(("model", "ndcg", "map", "recall", "coverage"), pl.col("model") == "popular")
LIST_LENGTHS = StablePart(("user_id", "rank"))
COLUMN_NAMES = StablePart(())
USES_WORD2VEC = ["word2vec", "next_item", "selector"]

# (page, fragment of the example) -> what is compared. Any other example is compared in full.
STABLE_PARTS = {
    # The winner of `tune` depends on its time budget, and later run ids depend on the winner.
    ("README", "hiersql tune"): POPULAR_BASELINE,
    ("README", "hiersql sql"): LIST_LENGTHS,
    ("tuning", "hiersql tune"): POPULAR_BASELINE,
    ("tuning", "FROM trials"): StablePart(("model", "best"), pl.col("model") == "popular"),
    ("tutorial", "hiersql tune"): POPULAR_BASELINE,
    ("tutorial", "hiersql evaluate"): StablePart(("model", "setting", "recall", "low", "high", "coverage")),
    ("tutorial", "home --user u1"): LIST_LENGTHS,
    ("tutorial", "--output lists.csv"): LIST_LENGTHS,
    ("serving", "hiersql tune"): StablePart(("model",), pl.col("model") == "item_knn"),
    # word2vec's vectors depend on its trainer.
    ("all_models", "--model word2vec,next_item,selector"): StablePart(("model",)),
    ("all_models", "FROM recommend('word2vec'"): LIST_LENGTHS,
    ("project_retail", "hiersql run"): COLUMN_NAMES,
    # A singular vector's sign depends on LAPACK.
    ("serving", "embeddings --output"): StablePart(("kind", "id", "label")),
    # File sizes, and the names of private tables.
    ("warehouse", "hiersql compact"): COLUMN_NAMES,
    ("warehouse", "hiersql erase"): COLUMN_NAMES,
}


def list_pages() -> list[Path]:
    return sorted([*RELEASE_DIRECTORY.glob("docs/*.md"), *RELEASE_DIRECTORY.glob("programs/*.md")])


def get_expected_path(page: Path) -> Path:
    return RELEASE_DIRECTORY / "expected" / f"{page.stem}.json"


def prepare_inputs(directory: Path) -> None:
    """Fill `directory` with the frozen CSV files and project files, and build the demo warehouse."""
    shutil.copytree(RELEASE_DIRECTORY / "inputs", directory, dirs_exist_ok=True)
    shutil.copytree(RELEASE_DIRECTORY / "projects", directory / "projects")
    with chdir(directory):
        build_demo_warehouse()


def record_page(page: Path, directory: Path) -> dict[str, dict[str, Any]]:
    """Run a page in `directory`. Return {example text: {output name: a table, or None for another file}}."""
    examples = parse_examples(page.read_text("utf-8"))
    assert len({example.text for example in examples}) == len(examples), f"{page.name} repeats an example."
    stable_parts = {
        find_example(examples, fragment): part
        for (stem, fragment), part in STABLE_PARTS.items()
        if stem == page.stem
    }
    recording = {}
    with chdir(directory):
        known_files = _list_files()
        for result in run_examples(examples):
            outputs = {f"result {number}": table for number, table in enumerate(result.tables, 1)}
            outputs |= {
                name: value for name, value in result.variables.items() if isinstance(value, pl.DataFrame)
            }
            new_files = sorted(_list_files() - known_files)
            known_files.update(new_files)
            # Shell scripts, and files under projects/, only prepare inputs.
            if result.example.language != "shell":
                outputs |= {
                    path.as_posix(): _read_output(path) for path in new_files if path.parts[0] != "projects"
                }
            part = stable_parts.get(result.example, StablePart())
            recording[result.example.text] = {
                name: None if table is None else _to_record(table, part) for name, table in outputs.items()
            }
    return recording


def _list_files() -> set[Path]:
    return {path for path in Path().rglob("*") if path.is_file()}


def _read_output(path: Path) -> pl.DataFrame | None:
    assert path.stat().st_size, f"{path} is empty."
    if path.suffix == ".gexf" and path.stem == "genres":
        graph = ElementTree.parse(path)
        labels = {node.get("id"): node.get("label") for node in graph.iterfind(".//{*}node")}
        edges = [
            (labels[edge.get("source")], labels[edge.get("target")], float(edge.get("weight")))
            for edge in graph.iterfind(".//{*}edge")
        ]
        return pl.DataFrame(edges, ["source", "target", "weight"], orient="row")
    readers = {".csv": read_csv, ".parquet": pl.read_parquet, ".json": pl.read_json}
    return readers[path.suffix](path) if path.suffix in readers else None


def _to_record(table: pl.DataFrame, part: StablePart) -> dict[str, Any]:
    """`columns` and their `rows`, and the `other_columns`, of which only the names are compared."""
    table = table.filter(part.rows)
    if "user_id" in table.columns and table.height > MAX_UNSAMPLED_ROWS:
        table = table.filter(pl.col("user_id").str.ends_with("1"))
    table = table.drop(name for name in OPTIONAL_TEXT_COLUMNS if table.schema.get(name) == pl.String)
    # A run's `params` repeat in each row of its metrics. They are compared in `runs` and `recommenders`.
    ignored = VOLATILE_COLUMNS | ({"params", "split"} if "metric" in table.columns else set())
    columns = [
        name for name in (table.columns if part.columns is None else part.columns) if name not in ignored
    ]
    rows = [[_to_json_value(name, row[name]) for name in columns] for row in table.iter_rows(named=True)]
    return {
        "columns": columns,
        # Whether a search prints `setting` depends on its winner.
        "other_columns": [name for name in table.columns if name not in (*columns, "setting")],
        "rows": rows if columns else [],
    }


def _to_json_value(column: str, value: Any) -> Any:
    if column in JSON_COLUMNS and isinstance(value, str):
        return json.loads(value)
    if isinstance(value, float | Decimal):
        return float(f"{value:.6g}")
    return str(value) if isinstance(value, date | timedelta) else value
