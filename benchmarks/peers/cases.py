"""The datasets, and the inputs that every library reads."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, load_npz

N = 10
SMALL_K, LARGE_K = 10, 100
GRID_KS, GRID_BETAS, GRID_NS = (10, 25, 50, 100, 250, 1000), (0, 0.25, 0.5, 0.75, 1), (10, 20)
FACTORS, SWEEPS, ALPHA, REGULARIZATION = 64, 10, 3.0, 20.0


class Case(NamedTuple):
    """Test user counts are smaller where the peers would need minutes to materialise the histories."""

    warehouse: str
    target: str
    item_knn_users: int
    user_knn_users: int
    grid_users: int


CASES = {
    "titles": Case("reference", "shows", 5000, 500, 200),
    "items": Case("reference", "items", 5000, 250, 20),
    "gowalla": Case("gowalla", "items", 5000, 500, 200),
    "journey": Case("cj", "items", 200, 20, 5),
    "small": Case("ml", "items", 122, 25, 10),
}


class LogSize(NamedTuple):
    row_count: int
    user_count: int
    item_count: int


# Cases of only the end-to-end job, on the target `items`.
GENERATED_LOGS = {
    "export-85k": LogSize(85_000, 2_000, 5_000),
    "export-1.2m": LogSize(1_200_000, 25_000, 38_000),
    "export-9m": LogSize(9_000_000, 90_000, 50_000),
}


def get_csv_name(case: str) -> str:
    return f"{case if case in GENERATED_LOGS else CASES[case].warehouse}.csv"


@dataclass(frozen=True)
class Inputs:
    """One case's files. Users are in random order, and the first ones are the test users."""

    directory: Path
    case: Case
    is_warmup: bool = False

    def get_warmup_inputs(self) -> Inputs:
        """Return inputs of a few users, for a run that triggers imports and compilation."""
        return replace(
            self, case=self.case._replace(item_knn_users=2, user_knn_users=1, grid_users=1), is_warmup=True
        )

    def load_matrix(self, name: str) -> csr_array:
        """Load `ratings`, its split `train` and `validation`, `weights_small_k` or `weights_large_k`."""
        matrix = load_npz(self.directory / f"{name}.npz")
        return (
            matrix[: self.case.item_knn_users + 20]
            if self.is_warmup and name in ("ratings", "train")
            else matrix
        )

    def load_split(self, test_user_count: int) -> tuple[csr_array, csr_array]:
        """Return the ratings of the training users and of the first `test_user_count` test users."""
        ratings = self.load_matrix("ratings")
        return ratings[self.case.item_knn_users :], ratings[:test_user_count]

    def load_vectors(self) -> tuple[Any, Any]:
        users, titles = (np.load(self.directory / f"{side}.npy") for side in ("users", "titles"))
        return users[: self.case.item_knn_users + 20] if self.is_warmup else users, titles
