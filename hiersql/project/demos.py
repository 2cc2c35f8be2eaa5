"""The demos. Each is an ordinary project, which is written to a directory, run and reported on."""

from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from hiersql.demo import retail, streaming
from hiersql.project import runner
from hiersql.utils import table_output
from hiersql.utils.logging import logger
from hiersql.warehouse import Warehouse


class DemoResult(NamedTuple):
    warehouse: Warehouse
    recommender: str
    target: str

    def find_example(self) -> tuple[str, str]:
        """Return the id of a user with a median history length, and the id of their top recommendation."""
        with self.warehouse.store.read() as db:
            row = db.fetch_rows("demo/find_example", recommender=self.recommender)[0]
        return row["user_id"], row["id"]

    def get_example_queries(self, user_id: str, title: str) -> list[str]:
        if self.target == "items":
            return [
                f"FROM recommend('categories', '{user_id}')",
                f"FROM recommend_for('cart', ['{title}'], n := 5)",
                f"FROM audience('discovery', '{title}', n := 20)",
                "FROM campaign_effects",
                "FROM selector_bounds WHERE period = 'test'",
            ]
        return [
            f"FROM because('shows', '{user_id}', '{title}')",
            f"FROM similar_to('shows', '{title}')",
            f"FROM ratings('genres') WHERE user_id = '{user_id}' ORDER BY rating DESC",
        ]


def run_demo(
    name: str, size: str, output_directory: Path, threads: int | None = None, memory: str | None = None
) -> DemoResult:
    label = f"demo-{name}" + ("" if size == "small" else f"-{size}")
    project_file = output_directory / "warehouse" / label / "project.toml"
    # Existing files are not overwritten, since the user may have edited them.
    if not project_file.exists():
        if name == "retail":
            for table, rows in retail.load_complete_journey(include_orders=True)._asdict().items():
                table_output.write_table(rows, project_file.with_name(f"{table}.parquet"))
        else:
            logger.info("Generating a streaming service.")
            streaming.write_csv_files(
                project_file.parent, **(streaming.DEMO_SIZE if size == "small" else streaming.REFERENCE_SIZE)
            )
        project_file.write_bytes(files("hiersql.project").joinpath(f"{name}.toml").read_bytes())
    warehouse = runner.run(project_file, threads, memory)
    warehouse.report(output_directory / "reports" / f"{label}.html", title=f"The {name} demo")
    recommender, target = ("products", "items") if name == "retail" else ("shows", "shows")
    return DemoResult(warehouse, recommender, target)
