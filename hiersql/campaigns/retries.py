"""Distinguishing a retry of `campaign_send` from a different mailing under an existing name."""

import json
import os
from datetime import datetime, timedelta
from hashlib import sha256
from typing import Any

from pydantic import BaseModel

from hiersql.campaigns import repository
from hiersql.databases.location import remove_password
from hiersql.db import Session
from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.interface import format_command, format_option

_SCALAR_FIELDS = ("time", "top_n", "control", "window")
_HOLDOUT_FIELDS = ("holdout", "holdout_salt")


class SendArguments(BaseModel):
    """Stored as JSON in `_hiersql.campaigns.send_arguments`. None means that the argument was omitted."""

    top_n: int
    time: datetime | None
    control: str | None
    window: timedelta | None
    user_digests: set[str]
    holdout: float | None = None
    holdout_salt: str | None = None


def hash_users(name: str, user_ids: list[str] | None, source: Any) -> set[str]:
    """Return digests that identify the `users` argument without storing an id. Arguments match if they share one.

    One covers the ids. A path or a query has a second for its text, so that the same command can add new users.
    """
    identities: list[Any] = [None if user_ids is None else sorted(user_ids)]
    if isinstance(source, str | os.PathLike):
        identities.append(remove_password(os.fspath(source)))
    return {sha256(json.dumps([name, identity]).encode()).hexdigest() for identity in identities}


def check_retry(db: Session, name: str, shares: dict[str, float], arguments: SendArguments) -> bool:
    """Return whether the campaign exists. Raise if it was sent with other arguments."""
    campaign = repository.list_campaigns(db).get(name)
    if campaign is None:
        return False
    if json.loads(campaign["arm_shares"] or "null") != shares:
        differences = [f"other arms or weights ({', '.join(campaign['arms'])})"]
    elif campaign["send_arguments"] is None:
        differences = _compare_sends(db, name, arguments)
    else:
        differences = _compare_arguments(
            SendArguments.model_validate_json(campaign["send_arguments"]), arguments
        )
    if differences:
        raise InvalidArgumentError(
            f"The campaign {name!r} exists with {' and '.join(differences)}. For a new mailing, choose another name "
            f"or run {format_command('campaign_drop')} first. For the stored one, repeat its arguments or read "
            f"the view `campaign_sends`. {format_command('campaign_set')} changes its control and window."
        )
    return True


def _compare_arguments(stored: SendArguments, requested: SendArguments) -> list[str]:
    differences = [
        _describe_difference(field, getattr(stored, field), getattr(requested, field))
        for field in _SCALAR_FIELDS + _HOLDOUT_FIELDS
        if getattr(stored, field) != getattr(requested, field)
    ]
    if stored.user_digests.isdisjoint(requested.user_digests):
        differences.append(f"other {format_option('users')}")
    return differences


def _compare_sends(db: Session, name: str, requested: SendArguments) -> list[str]:
    sends = db.fetch_rows("campaigns/compare_sends", name=name, **requested.model_dump())[0]
    return [
        _describe_difference(field, sends[field], getattr(requested, field))
        for field in _SCALAR_FIELDS
        if sends[f"has_other_{field}"]
    ] + ([_describe_difference("holdout", None, requested.holdout)] if requested.holdout else [])


def _describe_difference(field: str, stored: object, requested: object) -> str:
    stored, requested = ("omitted" if value is None else value for value in (stored, requested))
    return f"{format_option(field)} {stored} (now {requested})"
