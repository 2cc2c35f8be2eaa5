"""The parameter `trainer`, which selects the implementation of CBOW."""

from collections.abc import Callable
from importlib import metadata
from typing import Any, Literal

import numpy as np
from pydantic import Field, model_validator

from hiersql.utils.errors import HiersqlError, InvalidArgumentError
from hiersql.utils.parameters import Parameters

# On Python 3.14, a wheel-only install of an unpinned gensim resolves to 0.10.1, which has another API.
_MIN_GENSIM_MAJOR_VERSION = 4


class TrainerParameters(Parameters):
    trainer: Literal["auto", "gensim", "builtin"] = Field(
        "auto",
        description="The CBOW implementation. `auto` is gensim if installed, else builtin.",
    )

    @model_validator(mode="before")
    @classmethod
    def _resolve_auto(cls, values: Any) -> Any:
        """The result counts as set explicitly, so copies, stored `params` and Spark executors all keep it."""
        if isinstance(values, dict) and values.get("trainer", "auto") == "auto":
            return values | {"trainer": "gensim" if is_gensim_installed() else "builtin"}
        return values


def is_gensim_installed() -> bool:
    """Read only the package metadata, since importing gensim takes seconds."""
    try:
        major_version = metadata.version("gensim").partition(".")[0]
    except metadata.PackageNotFoundError:
        return False
    return major_version.isdecimal() and int(major_version) >= _MIN_GENSIM_MAJOR_VERSION


def import_trainer(trainer: str) -> Callable[..., np.ndarray]:
    """Return the trainer's `train_vectors`. Only a fit calls this, so a stored model serves without gensim."""
    if trainer == "builtin":
        from hiersql.models.sequential import cbow

        return cbow.train_vectors
    if not is_gensim_installed():
        raise InvalidArgumentError(
            f"trainer=gensim needs gensim {_MIN_GENSIM_MAJOR_VERSION} or later, which is not installed. "
            "Set trainer=builtin, or install gensim with conda."
        )
    try:
        from hiersql.models.sequential import cbow_gensim
    except (ImportError, ValueError) as error:  # a build for another numpy ABI raises ValueError
        cause = " ".join(str(error).split())
        raise HiersqlError(
            f"gensim is installed but cannot be imported ({cause}). Set trainer=builtin, or reinstall gensim."
        ) from error
    return cbow_gensim.train_vectors
