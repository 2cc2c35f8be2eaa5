"""The registry of models by name. A built-in model's module is imported on first use."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from hiersql.utils.errors import InvalidArgumentError, make_unknown_name_error

if TYPE_CHECKING:
    from hiersql.models.base import Model

# The module, relative to this package, and the class of each built-in model.
BUILT_IN_MODELS = {
    "popular": ("baselines.popular", "Popular"),
    "demographic": ("baselines.demographic", "Demographic"),
    "repeat": ("baselines.repeat", "Repeat"),
    "user_knn": ("neighborhood.user_knn", "UserKNN"),
    "item_knn": ("neighborhood.item_knn", "ItemKNN"),
    "rp3beta": ("neighborhood.rp3beta", "RP3beta"),
    "association": ("neighborhood.association", "Association"),
    "ease": ("neighborhood.ease", "EASE"),
    "markov": ("markov.model", "Markov"),
    "svd": ("factorization.svd", "SVD"),
    "funk_svd": ("factorization.funk_svd", "FunkSVD"),
    "als": ("factorization.als", "ALS"),
    "word2vec": ("sequential.word2vec", "Word2Vec"),
    "next_item": ("sequential.next_item", "NextItem"),
    "sasrec": ("sequential.sasrec", "SASRec"),
    "selector": ("ensembles.selector", "Selector"),
    "blend": ("ensembles.blend", "Blend"),
}
# The built-in models that SQL computes exactly from any history.
LIVE_MODELS = ("item_knn", "rp3beta", "ease", "markov", "user_knn", "association", "svd", "repeat", "popular")
# The models that `tune` searches by default. Fast ones come first, so that a short budget covers several.
TUNED_MODELS = (
    "popular",
    "repeat",
    "item_knn",
    "markov",
    "rp3beta",
    "svd",
    "als",
    "ease",
    "user_knn",
    "demographic",
    "blend",
)
TUNED_MODELS_FOR_BALANCE = ("item_knn", "user_knn")
TUNED_MODELS_FOR_CARTS = ("popular", "association", "item_knn", "rp3beta", "ease")
# The models that `tune` compares its best configuration with.
BASELINE_MODELS = ("popular", "repeat")
_registered: dict[str, type[Model]] = {}


def register[M: type[Model]](model: M) -> M:
    """Class decorator that registers a custom model under its `name`, replacing any earlier one of that name."""
    if not isinstance(getattr(model, "name", None), str):
        raise InvalidArgumentError(f"{model.__name__} needs a name: add `name = '…'` to the class.")
    if model.name in BUILT_IN_MODELS:
        raise InvalidArgumentError(f"{model.name!r} is a built-in model. Set another `name` in your class.")
    _registered[model.name] = model
    return model


def get_custom_models() -> list[type[Model]]:
    return list(_registered.values())


def get_model_class(name: str) -> type[Model]:
    if name in BUILT_IN_MODELS:
        module, class_name = BUILT_IN_MODELS[name]
        return getattr(import_module(f"{__name__}.{module}"), class_name)
    if name in _registered:
        return _registered[name]
    raise make_unknown_name_error("model", name, [*BUILT_IN_MODELS, *_registered])
