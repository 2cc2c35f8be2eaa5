"""The sample of users on which a search runs, if the budget does not allow one on the whole log."""

from dataclasses import replace

import numpy as np

from hiersql.datasets.user_sample import UserSample
from hiersql.evaluation.runs import Evaluation
from hiersql.evaluation.splitter_factory import take_test_users
from hiersql.evaluation.splitters import GivenSplitter, LeaveOneOutSplitter, RandomSplitter
from hiersql.utils.logging import logger

# Rates for two cores. They are constants, so that the sample is the same on every machine.
# The tests, the refit and the stored lists, which read the whole log.
_FINAL_INTERACTIONS_PER_SECOND = 420_000
# A search with a blend, in the time that those leave.
_SEARCHED_INTERACTIONS_PER_SECOND = 40_000
_MIN_SAMPLED_INTERACTIONS = 1_500_000
_MIN_SAMPLED_USERS = 10_000
# A larger sample would save too little.
_MAX_SAMPLED_SHARE = 0.5


def compute_sampled_user_count(
    user_count: int, mean_history_length: float, budget_seconds: float
) -> int | None:
    """Return the size of the sample, or None for all users."""
    search_seconds = budget_seconds - user_count * mean_history_length / _FINAL_INTERACTIONS_PER_SECOND
    interaction_count = max(search_seconds * _SEARCHED_INTERACTIONS_PER_SECOND, _MIN_SAMPLED_INTERACTIONS)
    sampled_count = max(int(interaction_count / max(mean_history_length, 1e-9)), _MIN_SAMPLED_USERS)
    return sampled_count if sampled_count <= _MAX_SAMPLED_SHARE * user_count else None


def sample_search_users(evaluation: Evaluation, budget_seconds: float) -> UserSample | None:
    """Return the search's users in a random order, or None for all. Also limit `evaluation` to as many test users.

    The test still trains on all users, and its run records the number of test users, so `evaluate` can repeat it.
    """
    with evaluation.source.read() as db:
        user_count = db.fetch_value("tuning/count_users")
        mean_history_length = db.fetch_value("datasets/get_mean_history_length")
        sampled_count = compute_sampled_user_count(user_count, mean_history_length, budget_seconds)
        max_count = evaluation.get_capacity().max_search_interactions / max(mean_history_length, 1e-9)
        if max_count < (sampled_count or user_count):
            sampled_count = int(min(max_count, _MAX_SAMPLED_SHARE * user_count))
        if sampled_count is None:
            return None
        shuffled_keys = (
            db.fetch_frame("splitters/shuffle_users", seed=str(evaluation.seed)).to_series().to_numpy()
        )
    # Users without an interaction count in the mean, and are not among `shuffled_keys`.
    active_count = max(1, sampled_count * len(shuffled_keys) // user_count)
    splitter = evaluation.splitter
    if splitter.test_users is None and not isinstance(splitter, GivenSplitter):
        splitter = replace(splitter, test_users=take_test_users(shuffled_keys, active_count, evaluation.seed))
    user_keys = shuffled_keys
    # Neither protocol separates a test user's test titles in a way that a sample could reproduce.
    if isinstance(splitter, LeaveOneOutSplitter | RandomSplitter) and splitter.test_users is not None:
        user_keys = shuffled_keys[~np.isin(shuffled_keys, splitter.test_users.keys)]
    if len(user_keys) < active_count:
        return None
    evaluation.splitter = splitter
    logger.info(f"To fit the budget, the search uses {active_count:,} of the {len(shuffled_keys):,} users.")
    return UserSample(evaluation.source, user_keys[:active_count])
