"""Reading, configuring and dropping stored campaigns."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import polars as pl
from pydantic import Field

from hiersql.db import Session
from hiersql.utils.errors import make_unknown_name_error
from hiersql.utils.interface import format_command, format_option
from hiersql.utils.logging import logger
from hiersql.utils.parameters import Parameters
from hiersql.utils.time_types import Days, Timestamp


class CampaignTiming(Parameters):
    """A mailing's send time, and its attribution window."""

    time: Timestamp | None = None
    window: Days | None = None


class HoldoutParameters(Parameters):
    holdout: float | None = Field(None, ge=0, lt=1)
    holdout_salt: str | None = None


def list_campaigns(db: Session) -> dict[str, dict[str, Any]]:
    return {row["campaign"]: row for row in db.fetch_rows("campaigns/list")}


def check_campaign_exists(db: Session, name: str) -> None:
    if name not in (campaigns := list_campaigns(db)):
        raise make_unknown_name_error("campaign", name, campaigns)


def configure_campaigns(
    db: Session, names: Sequence[str], control: str | None, window: timedelta | None
) -> None:
    """Set `window` on the campaigns `names`, and `control` on those that have that arm. None changes nothing."""
    if window is not None:
        db.execute("campaigns/configure", names=names, control=None, window=window)
    if control is not None:
        arms_by_campaign = {name: row["arms"] for name, row in list_campaigns(db).items() if name in names}
        names_with_control = [name for name, arms in arms_by_campaign.items() if control in arms]
        if not names_with_control:
            valid_arms = {arm for arms in arms_by_campaign.values() for arm in arms}
            raise make_unknown_name_error("arm", control, valid_arms)
        db.execute("campaigns/configure", names=names_with_control, control=control, window=None)


def get_link_rates(db: Session, name: str | None) -> pl.DataFrame:
    if name is not None:
        check_campaign_exists(db, name)
    rates = db.fetch_frame("campaigns/get_link_rates", name=name)
    has_several_arms = pl.col("campaign").is_duplicated()
    for campaign in rates.filter(pl.col("control").is_null(), has_several_arms)["campaign"].unique():
        logger.warning(
            f"{campaign!r} has no control, so no lift. "
            f"Pass {format_option('control')} to {format_command('campaign_set')}."
        )
    return rates


def get_effects(db: Session, name: str | None) -> pl.DataFrame:
    if name is not None:
        check_campaign_exists(db, name)
    effects = db.fetch_frame("campaigns/get_effects", name=name)
    if effects.is_empty():
        logger.warning(
            "An effect needs mailed users and a holdout. "
            f"Pass {format_option('holdout', 0.1)} to the next {format_command('campaign_send')}."
        )
    for campaign in effects.filter(is_complete=False)["campaign"].unique(maintain_order=True):
        logger.warning(f"The interactions end before the window of {campaign!r} does. Load the later ones.")
    return effects


def drop_campaign(db: Session, name: str) -> None:
    check_campaign_exists(db, name)
    db.execute("campaigns/drop", name=name)
