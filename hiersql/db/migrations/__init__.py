"""Migrations from one format version to the next."""

from collections.abc import Callable

from hiersql.db import queries
from hiersql.db.migrations.scorer_tags import tag_scorers
from hiersql.db.session import Session

# By target format version: the steps that SQL cannot express.
PYTHON_STEPS: dict[int, list[Callable[[Session], None]]] = {2: [tag_scorers]}


def apply_migration(db: Session, version: int) -> None:
    """Migrate from `version` - 1: the files of `sql/migrations/<version>/` in name order, then the Python steps."""
    for name in queries.list_files(f"migrations/{version}"):
        db.execute(name)
    for step in PYTHON_STEPS.get(version, []):
        step(db)
