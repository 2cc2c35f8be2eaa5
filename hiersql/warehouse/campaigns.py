"""The methods of `Warehouse` that select audiences and run campaigns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from hiersql.utils.forks import guard_methods_against_fork
from hiersql.warehouse.base import BaseWarehouse

if TYPE_CHECKING:
    import polars as pl

    from hiersql.ingest.options import Columns, Source


@guard_methods_against_fork
class CampaignMethods(BaseWarehouse):
    def audience(
        self, recommender: str, id: Any, top_n: int = 500, *, kind: str | None = None
    ) -> pl.DataFrame:
        """Return the `top_n` users who are most likely to buy the title `id` next: rank, user_id and score.

        Args:
            recommender: Supplies the rules, and whether users who have the title are included (`recommend_seen`).
            id: Any item or segment.
            kind: "item" or "segment", if `id` names both.
        """
        with self.store.read() as db:
            return db.fetch_frame(
                "audiences/get", recommender=recommender, id=str(id), top_n=top_n, kind=kind
            )

    def audience_backtest(
        self,
        recommender: str,
        id: Any,
        top_n: int = 500,
        *,
        kind: str | None = None,
        window: str | timedelta = "28d",
    ) -> pl.DataFrame:
        """Select the `audience` and the most frequent buyers before the last `window`, and return their conversion."""
        from hiersql.campaigns.repository import CampaignTiming

        duration = CampaignTiming(window=window).window
        with self.store.read() as db:
            return db.fetch_frame(
                "audiences/backtest",
                recommender=recommender,
                id=str(id),
                top_n=top_n,
                kind=kind,
                window=duration,
            )

    def campaign_send(
        self,
        name: str,
        arms: str | Sequence[str] | Mapping[str, float | str],
        *,
        users: Source | Iterable[Any] | None = None,
        top_n: int = 10,
        time: str | datetime | None = None,
        control: str | None = None,
        window: str | timedelta | None = None,
        holdout: float | None = None,
        holdout_salt: str | None = None,
        columns: Columns | None = None,
        **read_options: Any,
    ) -> pl.DataFrame:
        """Assign users to the arms of the campaign `name`, record their messages as sent, and return them.

        hiersql sends no mail. A call with the same arguments returns the same messages; one with other arguments
        needs another `name`.

        Args:
            arms: Recommender names, or a mapping from name to its relative share of the users.
            users: A list of the recipients' ids, or a source of them. Default: all users.
            top_n: The number of recommendations per message.
            time: The send time to record. Default: now.
            control: The baseline arm. Default: the arm named control or popular.
            window: The attribution window: how long after a send a click or a purchase counts. Default: "7d".
            holdout: The share of users who get no message. Default: that of the previous campaign, or 0.
            holdout_salt: Another value selects other users for the holdout, from now on.
        """
        from hiersql.campaigns.assignment import send_campaign
        from hiersql.campaigns.repository import CampaignTiming, HoldoutParameters
        from hiersql.campaigns.retries import SendArguments, hash_users

        timing = CampaignTiming(time=time, window=window)
        user_ids = self._read_user_ids(users, columns, read_options)
        arguments = SendArguments(
            top_n=top_n,
            time=timing.time,
            control=control,
            window=timing.window,
            user_digests=hash_users(name, user_ids, users),
            **HoldoutParameters(holdout=holdout, holdout_salt=holdout_salt).model_dump(),
        )
        return send_campaign(self.store, name, arms, user_ids, arguments)

    def campaign_load(
        self,
        sends: Source | None = None,
        responses: Source | None = None,
        *,
        campaign: str | None = None,
        control: str | None = None,
        window: str | timedelta | None = None,
        columns: Columns | None = None,
        **read_options: Any,
    ) -> pl.DataFrame:
        """Load the sends of another system, responses, or both, and return their row counts.

        Rows that are already stored are skipped. `control` and `window` are as in `campaign_send`.

        Args:
            sends: A source with the columns campaign, user, arm, item and time.
            responses: A source of clicks, with the columns user, item and time.
            campaign: The campaign of rows that have none.
        """
        from hiersql.campaigns.ingest import load_campaign_logs
        from hiersql.campaigns.repository import CampaignTiming
        from hiersql.ingest import ReadOptions

        window = CampaignTiming(window=window).window
        return load_campaign_logs(
            self.store,
            sends,
            responses,
            campaign,
            control,
            window,
            columns or {},
            ReadOptions(**read_options),
        )

    def campaign_set(
        self, name: str, *, control: str | None = None, window: str | timedelta | None = None
    ) -> None:
        """Change the baseline arm (`control`) or the attribution `window` of the campaign `name`."""
        from hiersql.campaigns import repository

        with self.store.write() as db:
            repository.check_campaign_exists(db, name)
            repository.configure_campaigns(
                db, [name], control, repository.CampaignTiming(window=window).window
            )

    def campaign_rates(self, name: str | None = None) -> pl.DataFrame:
        """Return the view `link_rates`, for the campaign `name` or for all campaigns."""
        from hiersql.campaigns import repository

        with self.store.read() as db:
            return repository.get_link_rates(db, name)

    def campaign_effects(self, name: str | None = None) -> pl.DataFrame:
        """Return the view `campaign_effects`, for the campaign `name` or for all campaigns."""
        from hiersql.campaigns import repository

        with self.store.read() as db:
            return repository.get_effects(db, name)

    def campaign_drop(self, name: str) -> None:
        """Delete the campaign `name`, with its sends and the responses that name it."""
        from hiersql.campaigns import repository

        with self.store.write() as db:
            repository.drop_campaign(db, name)
