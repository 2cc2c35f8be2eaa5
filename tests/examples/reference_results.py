"""Expected results of the docs' examples, computed from the input CSV files without hiersql."""

from collections.abc import Collection, Mapping
from datetime import datetime
from functools import cache, cached_property
from hashlib import md5
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import reference

type Title = tuple[str, str]  # (kind, id)


class Reference:
    """The input tables, and the ratings of the targets `shows` and `genres`."""

    def __init__(self, directory: Path):
        text_ids = {"item_id": pl.String}
        self.interactions = pl.read_csv(
            directory / "interactions.csv", schema_overrides=text_ids, try_parse_dates=True
        )
        self.items = pl.read_csv(directory / "items.csv", schema_overrides=text_ids, infer_schema_length=None)
        self.users = pl.read_csv(directory / "users.csv")
        # Many assertions need the same ratings and models.
        self.get_item_titles = cache(self.get_item_titles)
        self.compute_ratings = cache(self.compute_ratings)
        self.fit = cache(self.fit)
        self.default_cutoff = self.interactions["time"].sort()[self.interactions.height * 9 // 10]

    def get_item_titles(self, target: str = "shows") -> pl.DataFrame:
        """The items, each with the `kind`, `id` and `label` of every title of `target` that contains it."""
        if target == "shows":
            kind = pl.when(pl.col("series").is_null()).then(pl.lit("item")).otherwise(pl.lit("segment"))
            return self.items.with_columns(
                kind=kind, id=pl.coalesce("series", "item_id"), label=pl.coalesce("series", "title")
            )
        items = self.items.with_columns(kind=pl.lit("segment"), id=pl.col(target).str.split("|"))
        return items.explode("id").with_columns(label="id")

    def find_titles(self, item_condition: pl.Expr, target: str = "shows") -> set[Title]:
        """The titles that contain an item which satisfies `item_condition`."""
        return set(self.get_item_titles(target).filter(item_condition)["kind", "id"].rows())

    def find_titles_in_genre(self, genre: str) -> set[Title]:
        return self.find_titles(pl.col("genres").str.split("|").list.contains(genre))

    def compute_ratings(
        self, target="shows", *, aggregation="sum", min_portion=0.5, since=datetime.min, before=datetime.max
    ) -> pl.DataFrame:
        """`user_id, kind, id, rating`, by the formulas of hierarchies.md with c = 1 and max_val = 1."""
        window = self.interactions.filter(pl.col("time").is_between(since, before, closed="left"))
        return self.aggregate_ratings(window, target, aggregation, min_portion)

    def aggregate_ratings(
        self, interactions, target="shows", aggregation="sum", min_portion=0.5
    ) -> pl.DataFrame:
        total = pl.col("portion").sum()
        segment_rating = {"sum": total.clip(upper_bound=1), "log": (1 + total).log(2)}[aggregation]
        return (
            interactions.filter(pl.col("portion") >= min_portion)
            .group_by("user_id", "item_id")
            .agg(pl.col("portion").max())
            .join(self.get_item_titles(target), on="item_id")
            .group_by("user_id", "kind", "id")
            .agg(rating=pl.when(pl.col("kind").first() == "item").then(total).otherwise(segment_rating))
            .sort("user_id", "kind", "id")
        )

    def fit(
        self, model="item_knn", target="shows", *, k=100, beta=0.0, before=datetime.max, excluded_users=()
    ) -> ReferenceModel:
        """Fit `popular`, `item_knn`, `user_knn` or `together` (architecture.md)."""
        ratings = self.compute_ratings(target, before=before)
        if excluded_users:
            ratings = ratings.filter(~pl.col("user_id").is_in(excluded_users))
        config = SimpleNamespace(name=model, k=k, weighting=True, shrink=0, beta=beta)
        return ReferenceModel(self, target, config, ratings)

    def evaluate_time_split(
        self, model, *, cutoff=None, end=datetime.max, top_n=10, is_replay=False, lists="served", **params
    ):
        """Each test user's `ndcg`, `recall` and `precision` on `shows`.

        `lists` is "served", or "unfiltered", which has no fallback and keeps seen and abandoned titles.
        """
        cutoff = cutoff or self.default_cutoff
        fitted = self.fit(model, before=cutoff, **params)
        request_time = self.get_request_time(cutoff, end) if is_replay else pl.lit(cutoff)
        is_earlier = pl.col("time") < request_time
        earlier, later = self.interactions.filter(is_earlier), self.interactions.filter(~is_earlier)
        ratings = self.aggregate_ratings(earlier)
        histories = dict(zip(*fitted.to_matrix(ratings), strict=True))
        started = dict(zip(*fitted.to_matrix(self.aggregate_ratings(earlier, min_portion=0.1)), strict=True))
        relevant = self.aggregate_ratings(later.filter(pl.col("time") < end)).join(
            ratings, on=["user_id", "kind", "id"], how="anti"
        )
        discounts, empty_history = 1 / np.log2(np.arange(2, top_n + 2)), np.zeros(len(fitted.titles))
        rows = []
        for user_id, relevant_row in zip(*fitted.to_matrix(relevant), strict=True):
            history = histories.get(user_id, empty_history)
            excluded = empty_history if lists == "unfiltered" else started.get(user_id, empty_history)
            scores = fitted.score(history)
            if is_replay:
                scores = fitted.add_segment_scores(scores, history, excluded)
            indices = list(
                reference.rank_titles(scores, excluded, fitted.column_sums, top_n, fitted.config.beta)
            )
            if lists == "served":
                by_popularity = np.argsort(-np.count_nonzero(fitted.matrix, axis=0), kind="stable")
                indices = [*dict.fromkeys([*indices, *by_popularity[excluded[by_popularity] == 0]])][:top_n]
            hits, relevant_count = relevant_row[indices] > 0, np.count_nonzero(relevant_row)
            ndcg = discounts[: len(hits)] @ hits / discounts[:relevant_count].sum()
            rows.append((user_id, ndcg, hits.sum() / relevant_count, hits.sum() / top_n))
        return pl.DataFrame(rows, ["user_id", "ndcg", "recall", "precision"], orient="row")

    def get_request_time(self, cutoff: datetime, end: datetime) -> pl.Expr:
        """The request time of a row's user under `replay` with the seed 0, or null if they make no request."""
        window = self.interactions.filter(
            pl.col("portion") >= 0.5, pl.col("time").is_between(cutoff, end, closed="left")
        )
        request_times = {}
        for user_id, times in window.group_by("user_id").agg(pl.col("time").unique().sort()).rows():
            digest = md5(f"request 0 {user_id}".encode()).digest()
            request_times[user_id] = times[int.from_bytes(digest[8:], "little") % len(times)]
        return pl.col("user_id").replace_strict(request_times, default=None)

    def compute_leave_one_out_recall(self, test_users, model, *, top_n=10, subset=None, **params) -> float:
        """The mean recall on `shows`, over the hidden titles in `subset` if it is given."""
        ratings, is_test = self.compute_ratings(), pl.col("user_id").is_in(list(test_users))
        fitted = self.fit(model, excluded_users=tuple(sorted(test_users)), **params)
        recalls = []
        for history in fitted.to_matrix(ratings.filter(is_test))[1]:
            lists = reference.rank_leave_one_out(
                fitted.score, history[None], fitted.column_sums, top_n, beta=fitted.config.beta
            )
            hits = [
                index in indices
                for index, indices in zip(np.flatnonzero(history), lists, strict=True)
                if subset is None or fitted.titles[index] in subset
            ]
            recalls += [np.mean(hits)] if hits else []
        return float(np.mean(recalls))


class ReferenceModel:
    """A model on dense arrays. Columns are sorted by (kind, id), which is the order that breaks ties."""

    def __init__(self, reference: Reference, target: str, config: SimpleNamespace, ratings: pl.DataFrame):
        self.reference, self.config, self.ratings = reference, config, ratings
        self.item_titles = reference.get_item_titles(target)
        self.labels = {
            (kind, id): label for kind, id, label in self.item_titles["kind", "id", "label"].rows()
        }
        self.titles = sorted(self.labels)
        self.title_indices = {title: index for index, title in enumerate(self.titles)}
        user_ids, self.matrix = self.to_matrix(ratings)
        self.histories = dict(zip(user_ids, self.matrix, strict=True))
        self.column_sums = self.matrix.sum(axis=0)

    def to_matrix(self, ratings: pl.DataFrame) -> tuple[list[str], np.ndarray]:
        user_indices = {user_id: index for index, user_id in enumerate(ratings["user_id"].unique().sort())}
        matrix = np.zeros((len(user_indices), len(self.titles)))
        for user_id, kind, id, rating in ratings.rows():
            matrix[user_indices[user_id], self.title_indices[kind, id]] = rating
        return list(user_indices), matrix

    def get_history(self, user_id: str) -> np.ndarray:
        return self.histories.get(user_id, np.zeros(len(self.titles)))

    def to_history(self, titles: Collection[Title]) -> np.ndarray:
        return np.array([title in titles for title in self.titles], float)

    @cached_property
    def score(self):
        """The function from a history to its scores."""
        if self.config.name != "together":
            return reference.make_scorer(self.config, self.matrix)
        counts = np.sign(self.matrix).T @ np.sign(self.matrix)
        np.fill_diagonal(counts, 0)
        return lambda history: history @ (counts * (counts >= 2))

    @cached_property
    def memberships(self) -> np.ndarray:
        """By title, whether it has each genre and each actor."""
        columns = []
        for target in ("genres", "actors"):
            segments = self.reference.get_item_titles(target).select("item_id", segment="id").drop_nulls()
            for rows in self.item_titles.join(segments, on="item_id").partition_by("segment"):
                columns.append(self.to_history(set(rows["kind", "id"].rows())))
        return np.column_stack(columns)

    def add_segment_scores(self, scores: np.ndarray, history: np.ndarray, excluded: np.ndarray) -> np.ndarray:
        """Apply the formulas of new-titles.md for beta = 0, where no segment has over 100 titles."""
        user_counts, members = np.count_nonzero(self.matrix, axis=0), self.memberships
        is_new, scale = user_counts == 0, min(len(self.titles) / 200, 4)
        best_score = scores[excluded == 0].max() or 1
        weights = history / (history.sum() or 1)
        relevance = 0.001 + scale * members @ (weights @ members / members.sum(axis=0))
        is_promoted = is_new & (relevance >= max(scale / 80, 0.008))
        gains = (
            scale * user_counts * (members @ ((weights * is_new) @ members / (user_counts @ members).clip(1)))
        )
        return scores + best_score * (relevance * is_promoted + gains * (self.config.name != "popular"))

    def rank_titles(
        self,
        history: np.ndarray,
        top_n: int,
        allowed: Collection[Title] | None = None,
        boosts: Mapping[Title, float] | None = None,
    ) -> pl.DataFrame:
        """`rank, kind, id, label, score` of the best unseen titles, followed by the popularity fallback."""
        multipliers = np.array([(boosts or {}).get(title, 1) for title in self.titles])
        penalties = np.where(self.column_sums > 0, self.column_sums, 1) ** self.config.beta
        scores = self.score(history) / penalties * multipliers
        user_counts = np.maximum((self.matrix > 0).sum(axis=0), 1e-6) * multipliers
        is_eligible = (history == 0) & (self.to_history(self.labels if allowed is None else allowed) > 0)
        ranked = [
            (self.titles[index], values[index])
            for values, mask in ((scores, scores != 0), (user_counts, scores == 0))
            for index in reference.select_top_n(np.where(is_eligible & mask, values, np.nan), top_n)
        ]
        rows = [(rank, *title, self.labels[title], score) for rank, (title, score) in enumerate(ranked, 1)]
        return pl.DataFrame(rows[:top_n], ["rank", "kind", "id", "label", "score"], orient="row")

    def find_started_titles(self, user_id: str) -> set[Title]:
        """The titles in which the user reached a portion of 0.1."""
        interactions = self.reference.interactions.filter(pl.col("portion") >= 0.1, user_id=user_id)
        return set(self.item_titles.join(interactions, on="item_id", how="semi")["kind", "id"].rows())

    def recommend(self, user_ids: str | Collection[str], top_n=10, allowed=None, boosts=None) -> pl.DataFrame:
        """Served lists, which also exclude the titles that a user abandoned."""
        lists = []
        for user_id in [user_ids] if isinstance(user_ids, str) else user_ids:
            eligible = set(self.titles if allowed is None else allowed) - self.find_started_titles(user_id)
            ranked = self.rank_titles(self.get_history(user_id), top_n, eligible, boosts)
            lists.append(ranked.with_columns(user_id=pl.lit(user_id)))
        return pl.concat(lists)
