"""The holdout: the users whom campaigns assign but do not mail."""

from typing import NamedTuple

from hiersql.campaigns.retries import SendArguments
from hiersql.db import Session
from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.interface import format_option

HOLDOUT_ARM = "holdout"


class Holdout(NamedTuple):
    share: float
    salt: str


def resolve_holdout(db: Session, name: str, arms: list[str], arguments: SendArguments) -> Holdout:
    """Return the holdout of the campaign `name`. An omitted argument takes the value that was last passed."""
    stored = Holdout(**db.fetch_rows("campaigns/get_holdout", name=name)[0])
    holdout = Holdout(
        stored.share if arguments.holdout is None else arguments.holdout,
        stored.salt if arguments.holdout_salt is None else arguments.holdout_salt,
    )
    if holdout.share and HOLDOUT_ARM in arms:
        raise InvalidArgumentError(
            f"The arm {HOLDOUT_ARM!r} is reserved for the users of {format_option('holdout')}. "
            "Train that recommender under another name."
        )
    return holdout
