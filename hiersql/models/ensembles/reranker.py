"""The blend's second stage: the reranker and its training set of labelled candidates."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hiersql.models.ensembles import boosting
from hiersql.models.ensembles.candidates import CandidateGenerator, Candidates, Retrieval
from hiersql.models.ensembles.reranker_mlp import MLPWeights, predict_log_odds, train_mlp
from hiersql.models.ensembles.tree_ensemble import predict_raw_scores
from hiersql.models.ensembles.validation_set import ValidationSet

_DEFAULT_PARAMS = {
    "objective": "binary",
    "learning_rate": 0.06,
    "feature_fraction": 0.2,
    "lambda_l2": 10,
    "max_bin": 63,
}
_MAX_BINNING_EXAMPLES = 50_000
_MAX_VALIDATION_CANDIDATES = 250_000
# Bounds the cost of feature extraction where positives are rare.
_MAX_CANDIDATES_PER_EXAMPLE = 5
# A negative is sampled with probability min(1, fully_sampled_rank / rank), since the top ranks decide the metrics.
# Positives are what limits accuracy, so that rank is low if there are more users than the examples can cover.
_MAX_FULLY_SAMPLED_RANK = 30
_MIN_FULLY_SAMPLED_RANK = 8
_MLP_WEIGHT = 0.3

# LightGBM's model text and the MLP.
type Reranker = tuple[str, MLPWeights]


class Examples(NamedTuple):
    """Labelled candidates, with those of one list adjacent."""

    features: np.ndarray  # (example_count, feature_count)
    labels: np.ndarray
    weights: np.ndarray  # with a mean of 1
    list_numbers: np.ndarray  # consecutive from 0


class ValidationBatch(NamedTuple):
    """Some users of a split, with all their candidates."""

    users: ValidationSet
    candidates: Candidates
    member_ndcgs: np.ndarray  # (member_count, user_count)


@dataclass
class RerankerTrainingSet:
    """Accumulates training examples and validation batches over the splits."""

    ndcg_at: int
    max_examples: int
    rng: np.random.Generator
    features: list[np.ndarray] = field(default_factory=list)
    labels: list[np.ndarray] = field(default_factory=list)
    sample_weights: list[np.ndarray] = field(default_factory=list)
    list_lengths: list[np.ndarray] = field(default_factory=list)
    validation_batches: list[ValidationBatch] = field(default_factory=list)
    member_ndcgs: list[np.ndarray] = field(default_factory=list)  # (member_count, user_count) per batch

    @property
    def example_count(self) -> int:
        return sum(map(len, self.labels))

    def add_training_examples(
        self,
        generator: CandidateGenerator,
        users: ValidationSet,
        rows: np.ndarray,
        sharing_count: int,
        split_count: int,
    ) -> None:
        """Label and sample the candidates of the first `rows`, for 1 / `sharing_count` of the missing examples.

        At most `split_count` splits remain, including this one.
        """
        missing_count = self.max_examples - self.example_count
        fully_sampled_rank = np.clip(
            missing_count / max(len(rows) * split_count, 1), _MIN_FULLY_SAMPLED_RANK, _MAX_FULLY_SAMPLED_RANK
        )
        example_budget = missing_count / sharing_count
        rows = rows[: int(example_budget * _MAX_CANDIDATES_PER_EXAMPLE / generator.candidate_count) + 1]
        for start, stop in generator.get_batch_ranges(len(rows), self.max_examples // 2):
            batch_users, retrieval = self._retrieve_batch(generator, users, rows[start:stop])
            hits = batch_users.find_hits(retrieval.title_indices)
            # A user without a positive carries no ranking signal.
            if not len(hit_rows := np.flatnonzero(hits.any(axis=1))):
                continue
            batch_users, retrieval = batch_users.take_rows(hit_rows), retrieval.take_rows(hit_rows)
            hits = hits[hit_rows]
            ranks = np.arange(1, hits.shape[1] + 1)
            probabilities = np.maximum(hits, np.minimum(fully_sampled_rank / ranks, 1))
            is_example = (retrieval.title_indices >= 0) & (self.rng.random(hits.shape) < probabilities)
            # Inverse sampling probability, over the ideal DCG: as in NDCG, a hit counts less for a user with many.
            weights = 1 / probabilities / batch_users.compute_ideal_dcg(self.ndcg_at)[:, None]
            features = generator.compute_features(batch_users.histories, retrieval)
            self.features.append(np.ascontiguousarray(features[:, is_example].T))
            self.labels.append(hits[is_example])
            self.sample_weights.append(weights[is_example])
            self.list_lengths.append(is_example.sum(axis=1))
            example_budget -= is_example.sum()
            if example_budget <= 0:
                return

    def add_validation_batches(
        self, generator: CandidateGenerator, users: ValidationSet, rows: np.ndarray, sharing_count: int
    ) -> None:
        """Keep the candidates of the first `rows`, for 1 / `sharing_count` of the validation budget."""
        candidate_budget = min(_MAX_VALIDATION_CANDIDATES, 2 * self.max_examples)
        rows = rows[: candidate_budget // generator.candidate_count // sharing_count + 1]
        for start, stop in generator.get_batch_ranges(len(rows), self.max_examples // 2):
            batch_users, retrieval = self._retrieve_batch(generator, users, rows[start:stop])
            features = generator.compute_features(batch_users.histories, retrieval)
            self.validation_batches.append(
                ValidationBatch(
                    batch_users, Candidates(retrieval.title_indices, features), self.member_ndcgs[-1]
                )
            )

    def _retrieve_batch(
        self, generator: CandidateGenerator, users: ValidationSet, rows: np.ndarray
    ) -> tuple[ValidationSet, Retrieval]:
        """Retrieve the candidates of `rows`, and append the members' NDCG on them to `member_ndcgs`."""
        batch_users = users.take_rows(np.sort(rows))
        retrieval = generator.retrieve_candidates(batch_users.histories)
        rankings = [retrieval.source_rankings[index] for index in range(len(generator.members))]
        self.member_ndcgs.append(
            np.array([batch_users.compute_ndcg(ranking.title_indices, self.ndcg_at) for ranking in rankings])
        )
        return batch_users, retrieval

    def concatenate_examples(self) -> Examples:
        features, labels, weights, lengths = map(
            np.concatenate, (self.features, self.labels, self.sample_weights, self.list_lengths)
        )
        weights = (weights / weights.mean()).astype(np.float32)
        return Examples(features, labels, weights, np.repeat(np.arange(len(lengths)), lengths))

    def keep_columns(self, is_kept: np.ndarray) -> None:
        """Drop the other features from the training examples."""
        self.features = [np.compress(is_kept, features, axis=1) for features in self.features]

    def compute_mean_member_ndcgs(self) -> np.ndarray:
        return np.hstack(self.member_ndcgs).mean(axis=1)

    def fit_reranker(self, explicit_params: dict[str, Any], seed: int) -> Reranker | None:
        """Return None without training examples or validation batches. Releases `features`."""
        example_count = self.example_count
        if not example_count or not self.validation_batches:
            return None
        # The number and size of the trees are constant from 300,000 to 800,000 examples, and scale outside that range.
        scale = (example_count / min(max(example_count, 300_000), 800_000)) ** 0.3
        default_params = _DEFAULT_PARAMS | {
            "num_iterations": round(320 * scale),
            "num_leaves": round(18 * scale) + 2,
            "min_data_in_leaf": round(400 * scale**2) + 2,
            # Binning sorts each feature of its sample, which would dominate the cost of a small reranker.
            "bin_construct_sample_cnt": min(_MAX_BINNING_EXAMPLES, self.max_examples // 4),
        }
        params = boosting.build_lightgbm_params(default_params | explicit_params, seed, example_count)
        features, labels, weights, _ = self.concatenate_examples()
        self.features.clear()
        model_text = boosting.train_booster(params, features, labels, weights)
        return model_text, train_mlp(features, labels, weights, seed)

    def compute_validation_ndcg(
        self, reranker: Reranker, baseline_index: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return NDCG@ndcg_at per validation user, for `reranker` and for the member `baseline_index`."""
        reranker_ndcg, baseline_ndcg = [], []
        for users, candidates, member_ndcgs in self.validation_batches:
            order = np.argsort(-predict_scores(reranker, candidates), axis=1, kind="stable")
            reranked_titles = np.take_along_axis(candidates.title_indices, order, axis=1)
            reranker_ndcg.append(users.compute_ndcg(reranked_titles, self.ndcg_at))
            baseline_ndcg.append(member_ndcgs[baseline_index])
        return np.concatenate(reranker_ndcg), np.concatenate(baseline_ndcg)


def predict_scores(reranker: Reranker, candidates: Candidates) -> np.ndarray:
    """Return each candidate's odds, from a weighted mean of the trees' and the MLP's log odds. Padding gets 0."""
    model_text, mlp = reranker
    feature_columns = candidates.features.reshape(len(candidates.features), -1)
    log_odds = predict_raw_scores(model_text, feature_columns)
    log_odds += _MLP_WEIGHT * (predict_log_odds(mlp, feature_columns.T) - log_odds)
    odds = np.exp(np.clip(log_odds, -30, 20)).astype(np.float32)
    return np.where(candidates.title_indices >= 0, odds.reshape(candidates.title_indices.shape), 0)
