"""The rows of the views `selector_labels`, `selector_probabilities`, `selector_importances` and `selector_bounds`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.models.ensembles import boosting
from hiersql.models.ensembles.validation_set import ValidationSet

if TYPE_CHECKING:
    from hiersql.models.ensembles.selector import Selector, SelectorScorer


def compute_selector_diagnostics(
    scorer: SelectorScorer, config: Selector, data: Data, ground_truth: csr_array | None, top_n: int
) -> dict[str, pl.DataFrame]:
    tables = {"selector_probabilities": _compute_probabilities(scorer, data)}
    if len(scorer.user_keys):
        tables["selector_labels"] = _get_labels(scorer)
    if scorer.classifier_text:
        gains = boosting.load_booster(scorer.classifier_text).feature_importance("gain")
        importances = {"feature": scorer.feature_names, "importance": gains / (gains.sum() or 1)}
        tables["selector_importances"] = pl.DataFrame(importances)
    bounds = []
    if len(member_ndcgs := scorer.user_ndcgs[scorer.is_validation_user]):
        selector_ndcg = scorer.validation_ndcg
        if selector_ndcg is None:
            selector_ndcg = member_ndcgs[:, scorer.best_member_index].mean()
        bounds.append(_compute_bounds(scorer, "validation", config.ndcg_at, member_ndcgs, selector_ndcg))
    if ground_truth is not None and ground_truth.nnz:
        assert scorer.title_user_counts is not None
        test_set = ValidationSet(data, ground_truth, scorer.title_user_counts, config.recommend_seen)
        test_set = test_set.take_rows(test_set.get_rows_with_labels())
        member_ndcgs = np.stack(
            [test_set.compute_model_ndcg(member, top_n) for member in scorer.members], axis=1
        )
        selected_members = scorer.select_members(test_set.histories)
        selector_ndcg = member_ndcgs[np.arange(len(member_ndcgs)), selected_members].mean()
        bounds.append(_compute_bounds(scorer, "test", top_n, member_ndcgs, selector_ndcg))
    return tables | ({"selector_bounds": pl.concat(bounds)} if bounds else {})


def _get_labels(scorer: SelectorScorer) -> pl.DataFrame:
    return pl.DataFrame(
        {
            "user_key": scorer.user_keys,
            "member": pl.Series(scorer.member_names).gather(scorer.user_ndcgs.argmax(axis=1)),
            "gain": np.ptp(scorer.user_ndcgs, axis=1),
            "held_out": scorer.is_validation_user,
        }
    ).with_columns(member=pl.when(pl.col("gain") > 0).then("member"))


def _compute_probabilities(scorer: SelectorScorer, data: Data) -> pl.DataFrame:
    probabilities = scorer.predict_probabilities(data)
    rows, member_indices = np.indices(probabilities.shape).reshape(2, -1)
    return pl.DataFrame(
        {
            "user_key": data.user_keys[rows],
            "member": pl.Series(scorer.member_names).gather(member_indices),
            "probability": probabilities.ravel(),
            "chosen": scorer.select_members(data)[rows] == member_indices,
        }
    )


def _compute_bounds(
    scorer: SelectorScorer, period: str, top_n: int, member_ndcgs: np.ndarray, selector_ndcg: float
) -> pl.DataFrame:
    """`member_ndcgs` has shape (user_count, member_count). The role hindsight is the per-user oracle."""
    return pl.DataFrame(
        {
            "role": ["member"] * member_ndcgs.shape[1] + ["selector", "hindsight"],
            "member": [*scorer.member_names, None, None],
            "ndcg": [*member_ndcgs.mean(axis=0), selector_ndcg, member_ndcgs.max(axis=1).mean()],
            "period": period,
            "top_n": top_n,
            "users": len(member_ndcgs),
            "chooses": scorer.is_classifier_enabled,
        }
    )
