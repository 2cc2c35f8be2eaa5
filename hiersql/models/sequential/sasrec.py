"""A causal transformer over each user's titles, with embeddings of their segments."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from hiersql.data.dataset import Data, LeaveOneOutBatch
from hiersql.models.base import Model, SearchSpace
from hiersql.models.factorization.factors import MAX_FACTORS, Factors
from hiersql.models.sequential import sasrec_device
from hiersql.models.sequential.sasrec_inputs import build_histories, build_segments
from hiersql.models.sequential.transformer.config import TrainingConfig
from hiersql.models.sequential.transformer.histories import Histories
from hiersql.models.sequential.transformer.network import Operations, encode_histories
from hiersql.ranking.scores import DotProductScores
from hiersql.utils import parallel
from hiersql.utils.errors import HiersqlError
from hiersql.utils.logging import show_progress
from hiersql.utils.memory import check_available_memory

_DEFAULTS = TrainingConfig()
_MIN_ROWS_PER_THREAD = 1024
_MIN_TOKENS_PER_THREAD = 256


class SASRec(Model):
    """score(u, i) = the cosine of the transformer's output at u's last step and the vector of i.

    The network (Kang and McAuley, 2018) is trained with a sampled softmax at every step. A title's vector is its own
    embedding plus those of its segments at every level. The titles of one basket form one step.
    """

    name = "sasrec"
    uses_rating_values = False

    factors: int = Field(_DEFAULTS.factors, ge=2, le=MAX_FACTORS, description="The length of each vector.")
    layers: int = Field(_DEFAULTS.layers, ge=1, le=16, description="The number of transformer blocks.")
    heads: int = Field(_DEFAULTS.heads, ge=1, le=64, description="Attention heads; must divide `factors`.")
    max_length: int = Field(
        _DEFAULTS.max_length, ge=1, le=1024, description="The number of latest steps that the network reads."
    )
    hierarchy: bool = Field(True, description="Whether a title's vector includes its segments' embeddings.")
    dropout: float = Field(_DEFAULTS.dropout, ge=0, lt=1, description="The dropout probability.")
    temperature: float = Field(
        _DEFAULTS.temperature, ge=0.04, le=1, description="The divisor of the cosines in the softmax."
    )
    negatives: int = Field(
        _DEFAULTS.negatives, ge=1, description="The sampled titles in each batch's softmax."
    )
    learning_rate: float = Field(_DEFAULTS.learning_rate, gt=0, le=1, description="Adam's step size.")
    epochs: int = Field(_DEFAULTS.epochs, ge=1, le=1000, description="The limit of early stopping.")
    batch_size: int | None = Field(
        None, ge=1, description="Steps per update. By default 1/128 of the data, from 256 to 16,384."
    )

    @model_validator(mode="after")
    def _validate_heads(self) -> Self:
        if self.factors % self.heads:
            raise ValueError(f"heads={self.heads} must divide factors={self.factors}")
        return self

    def fit(self, data: Data, seed: int) -> SASRecScorer:
        histories = build_histories(data)
        if histories.lengths.max(initial=0) < 2:
            raise HiersqlError(
                "sasrec trains on transitions between titles, and no user has different titles at different "
                "times. Load timestamps of a finer resolution, or choose another model."
            )
        segments = build_segments(data.groups.values() if self.hierarchy else (), len(data.title_keys))
        config = TrainingConfig(**{field.name: getattr(self, field.name) for field in fields(TrainingConfig)})
        batch_size = config.get_batch_size(histories)
        memory_hint = f"Lower batch_size (now {batch_size}), negatives or factors"
        torch_device = sasrec_device.select_torch_device()
        with sasrec_device.run_with_torch(
            torch_device, "trains", memory_hint, max(1, batch_size // _MIN_TOKENS_PER_THREAD)
        ):
            from hiersql.models.sequential.transformer.training import train_network

            if torch_device == "cpu":
                required_bytes = config.estimate_memory(histories, segments)
                check_available_memory(required_bytes, "Training sasrec", f"{memory_hint}.")
            network = train_network(histories, segments, config, seed, torch_device, show_progress)
        return SASRecScorer(network.title_vectors, network.weights).with_users(data)

    def get_optional_inputs(self) -> set[str]:
        return super().get_optional_inputs() | ({"hierarchy"} if self.hierarchy else set())

    def get_search_space(self, data: Data) -> SearchSpace:
        return super().get_search_space(data) | {
            "temperature": (0.05, 0.07, 0.1, 0.14),
            "dropout": (0.1, 0.2, 0.3, 0.5),
            "factors": tuple(count for count in (32, 64, 128, 256) if count % self.heads == 0),
            "layers": (1, 2),
            "max_length": (16, 32, 64, 128),
        }


@dataclass(frozen=True)
class SASRecScorer(Factors):
    """Scores with numpy, so that serving does not need torch. Only large batches use a GPU."""

    sql_export: ClassVar = Factors.sql_export

    weights: dict[str, np.ndarray]

    def fold_in(self, data: Data) -> np.ndarray:
        histories = build_histories(data, self._has_vector)
        if (torch_device := sasrec_device.select_scoring_device(len(data))) != "cpu":
            return sasrec_device.encode_on_device(torch_device, self.weights, self.title_vectors, histories)

        def encode_rows(start: int, stop: int) -> np.ndarray:
            rows = Histories(
                histories.first_steps[start:stop], histories.stop_steps[start:stop], *histories[2:]
            )
            return encode_histories(Operations(), self.weights, self.title_vectors, rows)

        with parallel.limit_blas_to_one_thread():
            return np.concatenate(parallel.parallel_for(encode_rows, len(data), _MIN_ROWS_PER_THREAD))

    def scores(self, data: Data) -> DotProductScores:
        return sasrec_device.create_scores(self.fold_in(data), self.title_vectors)

    def score_leave_one_out(self, batch: LeaveOneOutBatch) -> DotProductScores:
        return self.scores(batch.materialized)

    @cached_property
    def _has_vector(self) -> np.ndarray:
        return self.title_vectors.any(axis=1)
