"""The stored default rating parameters of a target."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from hiersql.db import Session
from hiersql.models.base import RatingParameters
from hiersql.utils.errors import make_unknown_name_error


def describe_target(db: Session, name: str) -> pl.DataFrame:
    target = db.fetch_frame("hierarchies/get_target", name=name)
    if target.is_empty():
        raise make_unknown_name_error(
            "target", name, db.fetch_frame("hierarchies/list_target_names")["target"]
        )
    return target


def set_defaults(db: Session, name: str, params: Mapping[str, Any]) -> None:
    db.execute("hierarchies/set_target_defaults", name=name, **dict(RatingParameters(**params)))
