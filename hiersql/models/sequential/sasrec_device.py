"""The use of torch by `sasrec`: its import, the device, the thread limit and out-of-memory errors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from types import ModuleType

import numpy as np

from hiersql.kernels.sparse import get_entry_offsets
from hiersql.kernels.top_n import ExclusionMask, ScoreMultipliers, TopNResult
from hiersql.models.sequential.transformer.histories import Histories
from hiersql.models.sequential.transformer.network import Weights, encode_histories
from hiersql.ranking.scores import DotProductScores
from hiersql.utils import device, parallel
from hiersql.utils.errors import HiersqlError, InvalidArgumentError
from hiersql.utils.interface import format_option

# Fewer rows are scored on the CPU, so that a request or a small load never imports torch.
MIN_GPU_ROWS = 2000
_SCORING_MEMORY_HINT = "Train sasrec with fewer factors"


def is_torch_installed() -> bool:
    return find_spec("torch") is not None


def import_torch() -> ModuleType:
    if not is_torch_installed():
        raise HiersqlError("sasrec needs PyTorch. Install it with: pip install 'hiersql[torch]'")
    # On a busy machine, OpenMP threads that spin-wait make training many times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    import torch

    return torch


def select_torch_device() -> str:
    """Return "cuda" or "cpu". torch is imported only if there is a GPU."""
    if not device.may_use_gpu():
        return "cpu"
    if device.get_device() == "auto":
        return "cuda" if is_torch_installed() and import_torch().cuda.is_available() else "cpu"
    if not (torch := import_torch()).cuda.is_available():
        raise InvalidArgumentError(
            f"{format_option('device', 'cuda')} needs a CUDA build of PyTorch that matches the driver, and "
            f"{torch.__version__} is none. Install one, or use {format_option('device', 'cpu')}."
        )
    return "cuda"


def select_scoring_device(row_count: int) -> str:
    return select_torch_device() if row_count >= MIN_GPU_ROWS else "cpu"


@contextmanager
def run_with_torch(
    torch_device: str, action: str, memory_hint: str, max_thread_count: int = 1
) -> Iterator[None]:
    """Apply the thread limit, log that sasrec does `action` on `torch_device`, and translate an out-of-memory error."""
    torch = import_torch()
    name = f"the GPU ({torch.cuda.get_device_name()})" if torch_device == "cuda" else "the CPU"
    device.log_placement(f"sasrec {action} on {name}.")
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(min(parallel.get_thread_count(), max_thread_count))
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise HiersqlError(
            f"sasrec ran out of memory on {name}. {memory_hint}, or use {format_option('device', 'cpu')}."
        ) from error
    finally:
        torch.set_num_threads(previous_thread_count)


def encode_on_device(
    torch_device: str, weights: Weights, title_vectors: np.ndarray, histories: Histories
) -> np.ndarray:
    with run_with_torch(torch_device, "scores", _SCORING_MEMORY_HINT):
        from hiersql.models.sequential.transformer.torch_operations import TorchOperations

        operations = TorchOperations(torch_device)
        tensors = {name: operations.from_numpy(value) for name, value in weights.items()}
        return encode_histories(operations, tensors, operations.from_numpy(title_vectors), histories)


def create_scores(user_vectors: np.ndarray, title_vectors: np.ndarray) -> DotProductScores:
    if (torch_device := select_scoring_device(len(user_vectors))) == "cpu":
        return DotProductScores(user_vectors, title_vectors)
    return DeviceScores(user_vectors, title_vectors, torch_device)


@dataclass(frozen=True)
class DeviceScores(DotProductScores):
    """Dot products whose top N are selected on `torch_device`, with the same result as on the CPU."""

    torch_device: str

    def select_top_n(
        self, exclusions: ExclusionMask, multipliers: ScoreMultipliers, top_n: int
    ) -> TopNResult:
        from hiersql.models.sequential.transformer.top_n import select_top_n

        offsets, indptr = get_entry_offsets(
            exclusions.excluded.indptr.astype(np.int64), exclusions.row_indices.astype(np.int64)
        )
        rows = np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))
        titles = exclusions.excluded.indices[offsets].astype(np.int64)
        is_excluded = titles != exclusions.held_out_indices[rows]
        with run_with_torch(self.torch_device, "scores", _SCORING_MEMORY_HINT):
            arrays = (
                self.user_vectors,
                self.title_vectors,
                *multipliers,
                rows[is_excluded],
                titles[is_excluded],
            )
            return TopNResult(*select_top_n(self.torch_device, *arrays, top_n))
