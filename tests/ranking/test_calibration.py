"""The kernels of caps, calibration and per-user rules, compared with a brute-force implementation."""

import math

import numpy as np
from fixtures.matrices import generate_ratings, make_dataset
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

from hiersql.data.dataset import LeaveOneOutBatch
from hiersql.models.neighborhood.item_knn import ItemKNN
from hiersql.ranking.calibration import FIXED_POINT_SCALE
from hiersql.ranking.constraints import Calibration, RankingConstraints, SegmentCaps, UserMultipliers
from hiersql.ranking.ranker import Ranker

USER_COUNT, TITLE_COUNT, GROUP_COUNT, TOP_N = 6, 150, 4, 5


def rerank_brute_force(scores, history, members, limits, group_weights, shares, strength):
    candidates = sorted(np.flatnonzero(scores), key=lambda title: (-scores[title], title))
    target_shares = group_weights[history].sum(axis=0) / max(len(history), 1) if shares is None else shares
    selected = []
    while len(selected) < TOP_N:
        is_full = members[selected].sum(axis=0) >= limits
        candidates = [
            title for title in candidates if title not in selected and not (members[title] & is_full).any()
        ]
        if not candidates:
            break
        share_deficits = target_shares - group_weights[selected].sum(axis=0) / (len(selected) + 1)
        weight = strength * target_shares.any()
        objectives = [
            (1 - weight) * scores[title] / scores[candidates[0]]
            + weight * share_deficits[group_weights[title] > 0].max()
            for title in candidates
        ]
        selected.append(
            candidates[np.argmax([math.floor(objective * 1e9 + 0.5) for objective in objectives])]
        )
    return selected


@given(st.integers(0, 10_000), st.sampled_from([0, 0.3, 0.9, 1]), st.booleans())
def test_rerank_leave_one_out_with_constraints_matches_brute_force(seed, strength, has_fixed_shares):
    random = np.random.default_rng(seed)
    data = make_dataset(generate_ratings(seed, 40, TITLE_COUNT, 0.1, False))
    trained = ItemKNN(k=60).train(data, 0)
    test_data = data.take_rows(random.permutation(40)[:USER_COUNT])
    members = random.random((TITLE_COUNT, GROUP_COUNT)) < 0.3
    limits = random.integers(1, 4, GROUP_COUNT)
    # The last group is rare, so that its best title is beyond the first candidates.
    group_weights = (random.random((TITLE_COUNT, GROUP_COUNT)) < [0.5, 0.3, 0.3, 0.02]).astype(float)
    group_weights[group_weights.sum(axis=1) == 0, 0] = 1
    group_weights /= group_weights.sum(axis=1, keepdims=True)
    shares = random.dirichlet(np.ones(GROUP_COUNT)) if has_fixed_shares else None
    group_multipliers = random.choice(np.float32([0, 1, 1, 2]), (2, TITLE_COUNT))
    group_indices = random.integers(0, 2, 40)
    overrides = csr_array(random.random((40, TITLE_COUNT)) < 0.2, dtype=np.float32)
    is_overridden = overrides.toarray() > 0
    overrides.data[:] = 0
    constraints = RankingConstraints(
        None,
        UserMultipliers(data.user_keys, group_multipliers, group_indices, overrides),
        SegmentCaps(csr_array(members, dtype=np.float32), limits, np.arange(GROUP_COUNT)),
        Calibration(csr_array(group_weights * FIXED_POINT_SCALE, dtype=np.float32), shares, strength),
    )
    batch = LeaveOneOutBatch(test_data, 0, min(test_data.ratings.nnz, 30))
    result = Ranker(trained.popularity, [0], False, constraints).rank(
        trained.scorer.score_leave_one_out(batch), batch, TOP_N
    )
    for row, ratings in enumerate(batch.materialized.ratings.toarray().astype(float)):
        user = batch.materialized.user_keys[row] - 1
        multipliers = group_multipliers[group_indices[user]] * ~is_overridden[user] * (ratings == 0)
        scores = (ratings @ trained.scorer.weights * multipliers).astype(np.float32).astype(float)
        expected = rerank_brute_force(
            scores, np.flatnonzero(ratings), members, limits, group_weights, shares, strength
        )
        assert result.title_indices[0, row].tolist() == expected + [-1] * (TOP_N - len(expected))
