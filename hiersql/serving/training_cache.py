"""What `train` leaves in memory for a following `recommend` of all users, where reading it takes half of the time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hiersql.data.dataset import Data
from hiersql.datasets.loader import WarehouseLoader, get_model_inputs, get_target_state
from hiersql.db import Session
from hiersql.models.base import Model, RatingParameters
from hiersql.models.neighborhood.weights import WeightMatrix
from hiersql.serving.training import LocalTrainingSet, TrainingResult


@dataclass(frozen=True)
class TrainingCache:
    data: Data
    scorer: WeightMatrix | None
    recommender_row: dict[str, Any]

    @staticmethod
    def from_result(result: TrainingResult[LocalTrainingSet]) -> TrainingCache:
        # The weights are large and stored exactly. Another scorer may hold state that `load_scorer` does not restore.
        scorer = result.scorer if type(result.scorer) is WeightMatrix else None
        return TrainingCache(result.training_set.data, scorer, result.recommender_row)

    def get_scorer(self, recommender_row: dict[str, Any]) -> WeightMatrix | None:
        """Return the scorer if `load_scorer` would return the same for `recommender_row`."""
        return self.scorer if recommender_row == self.recommender_row else None

    def get_dataset(
        self, db: Session, target: str, model: Model, user_keys: np.ndarray, title_keys: np.ndarray
    ) -> Data | None:
        """Return the dataset if `load_dataset` with these arguments would return the same."""
        data = self.data
        if not isinstance(loader := data.loader, WarehouseLoader):
            return None
        state = get_target_state(db, target)
        is_current = (
            (loader.fingerprint, loader.inputs) == (state["fingerprint"], get_model_inputs(model, state))
            and loader.rating_params
            == model.get_params(RatingParameters) | {"target": target, "mixed": state["mixed"]}
            and np.array_equal(data.user_keys, user_keys)
            and np.array_equal(data.title_keys, title_keys)
        )
        return data if is_current else None
