"""Reading of titles that the caller identifies by id: evaluation subsets and external lists."""

from collections.abc import Mapping

import polars as pl

from hiersql.db import Session
from hiersql.ingest import ReadOptions, Source, read_ids, read_table
from hiersql.ingest.options import Columns
from hiersql.utils.errors import InvalidArgumentError, NotFoundError
from hiersql.utils.interface import format_option
from hiersql.utils.logging import logger

_RESERVED_SUBSET_NAMES = ("all", "item", "segment", "repeat", "new")


def read_subsets(
    db: Session, target: str, sources: Mapping[str, Source], options: ReadOptions
) -> pl.DataFrame:
    """Return rows of subset and title_key."""
    frames = [pl.DataFrame(schema={"subset": pl.String, "title_key": pl.Int32})]
    for name, source in sources.items():
        if name in _RESERVED_SUBSET_NAMES or name.startswith("history "):
            raise InvalidArgumentError(f"The subset name {name!r} is reserved. Choose another name.")
        if isinstance(source, list | tuple | set):
            requested_titles = pl.DataFrame({"item": read_ids(source, "item", db=db)}, {"item": pl.String})
        else:
            requested_titles = read_table(source, ("item",), ("kind",), options=options, db=db)
        titles = _resolve_titles(
            db,
            target,
            requested_titles.rename({"item": "id"}),
            f"the subset {name!r}",
            include_segments_of_items=True,
        )
        frames.append(titles.select(subset=pl.lit(name), title_key="title_key"))
    return pl.concat(frames)


def read_lists(
    db: Session,
    target: str,
    source: Source,
    unknown_users: pl.DataFrame,
    columns: Columns,
    options: ReadOptions,
) -> pl.DataFrame:
    """Return rows of fold, user_key, title_key and rank, ordered by `rank`, else `score`, else row order."""
    optional_roles = ("item", "id", "kind", "rank", "score", "fold")
    lists = read_table(source, ("user",), optional_roles, columns, options, db=db)
    if not {"item", "id"} & set(lists.columns):
        raise InvalidArgumentError(
            f"The lists have no column for the title. Name it with {format_option('columns', {'item': 'NAME'})}."
        )
    lists = lists.with_columns(id=pl.col("item" if "item" in lists.columns else "id"))
    numeric_columns = {
        name: lists[name].cast(pl.Float64, strict=False)
        for name in ("rank", "score", "fold")
        if name in lists.columns
    }
    for name, column in numeric_columns.items():
        if (is_invalid := column.fill_nan(None).is_null()).any():
            raise InvalidArgumentError(
                f"The lists' {name} must be a number, not {lists[name].filter(is_invalid)[0]!r}."
            )
    sort_key = numeric_columns.get(
        "rank", -numeric_columns["score"] if "score" in numeric_columns else pl.int_range(pl.len())
    )
    lists = _ensure_kind_column(lists).with_columns(sort_key=sort_key, fold=numeric_columns.get("fold", 1))
    titles = _resolve_titles(db, target, lists, "the lists", include_segments_of_items=False)
    return db.fetch_frame(
        "splitters/key_external_lists", lists=lists, titles=titles, unknown_users=unknown_users
    )


def _ensure_kind_column(frame: pl.DataFrame) -> pl.DataFrame:
    return frame if "kind" in frame.columns else frame.with_columns(kind=pl.lit(None, pl.String))


def _resolve_titles(
    db: Session,
    target: str,
    requested_titles: pl.DataFrame,
    description: str,
    include_segments_of_items: bool,
) -> pl.DataFrame:
    requested_titles = _ensure_kind_column(requested_titles)
    titles = db.fetch_frame(
        "splitters/resolve_titles",
        requested_titles=requested_titles,
        target=target,
        include_segments_of_items=include_segments_of_items,
    )
    if titles["is_ambiguous"].any():
        raise InvalidArgumentError(
            f"In {description}, {titles.filter('is_ambiguous')['id'][0]!r} is both an item and a segment. "
            "Add a column `kind` with the values item and segment."
        )
    if not titles.height:
        raise NotFoundError(
            f"No id in {description} is a title of {target}. Check the ids and {format_option('target')}."
        )
    if unknown_count := requested_titles["id"].n_unique() - titles["id"].n_unique():
        logger.warning(f"{unknown_count:,} ids in {description} are not titles of {target}.")
    return titles
