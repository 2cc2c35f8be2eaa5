"""Storage of the tables from `Model.compute_diagnostics`."""

from hiersql.db import Session, quote_identifier
from hiersql.models.base import Diagnostics


def save_diagnostics(
    db: Session,
    diagnostics: Diagnostics,
    *,
    run_id: int | None = None,
    fold: int | None = None,
    recommender: str | None = None,
) -> None:
    """Store `diagnostics` for either a `fold` of `run_id`, or a `recommender`."""
    for table, rows in diagnostics.items():
        db.execute(
            "runs/insert_diagnostics",
            table=quote_identifier(table),
            new_rows=rows,
            run_id=run_id,
            fold=fold,
            recommender=recommender,
        )
