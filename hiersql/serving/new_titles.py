"""Keeping each recommender's added titles, and the segments of its new titles, current.

It runs only SQL, so it imports no heavy library.
"""

from hiersql.db import Session

NEW_TITLE_TABLES = ("new_title_inputs", "served_titles", "title_segments")


def refresh_new_titles(db: Session) -> None:
    """Derive the rows of each recommender for which the catalog or a hierarchy has changed."""
    for row in db.fetch_rows("new_titles/list_outdated_recommenders"):
        levels = db.fetch_rows("datasets/list_other_levels", target=row["target"])
        db.execute("new_titles/refresh", levels=[level["target"] for level in levels], **row)
