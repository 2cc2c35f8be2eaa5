"""Live models, which SQL computes exactly from any history. They serve what a recommender's model cannot."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from hiersql.data.dataset import Data
from hiersql.models import BUILT_IN_MODELS, LIVE_MODELS, get_model_class
from hiersql.models.base import Model, TrainedModel, get_sql_export
from hiersql.models.ensembles.members import parse_members
from hiersql.utils.errors import InvalidArgumentError

DEFAULT_LIVE_MODEL = "item_knn"
# Independent of the recommender's seed, so that the configurations of a grid share a fit.
LIVE_MODEL_SEED = 0

_INHERITED_PARAMETERS = frozenset(Model.model_fields) - {"beta", "live_model"}
_fits_by_dataset: WeakKeyDictionary[object, dict[tuple[type[Model], str], TrainedModel]] = WeakKeyDictionary()

type ModelFitter = Callable[[Model], TrainedModel]


@dataclass(frozen=True, eq=False)
class LiveModel:
    """A live model that is fitted or loaded on first use, since most lists do not reach it."""

    config: Model
    load: Callable[[], TrainedModel]

    @cached_property
    def trained(self) -> TrainedModel:
        trained = self.load()
        if not get_sql_export(trained.scorer).is_live:
            raise InvalidArgumentError(
                f"Bad live_model {self.config.name!r}: SQL cannot compute its scorer "
                f"{type(trained.scorer).__name__}. Return a WeightMatrix from `fit`, or choose from: "
                f"{', '.join(LIVE_MODELS)}."
            )
        return trained

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the trained model, since `load` may refer to a dataset or a cluster."""
        return LiveModel.from_trained, (self.trained,)

    @staticmethod
    def from_trained(trained: TrainedModel) -> LiveModel:
        return LiveModel(trained.model, lambda: trained)


def parse_live_model(raw_value: Any) -> Model:
    """Return the one model of a value of `live_model`, which has the syntax of an ensemble's member."""
    try:
        (config,) = parse_members(raw_value)
    except ValueError as error:
        raise ValueError(
            "expected one model, as in rp3beta(k=200 beta=0.25), without the rating parameters, the rules and "
            "recommend_seen, which it inherits"
        ) from error
    # Whether a custom model is live is known only after its fit.
    if config.name in BUILT_IN_MODELS and config.name not in LIVE_MODELS:
        raise ValueError(f"SQL cannot compute {config.name}. Choose from: {', '.join(LIVE_MODELS)}")
    return config


def inherit_parameters(config: Model, model: Model) -> Model:
    """Return `config` with the rating parameters, constraints and `recommend_seen` of `model`."""
    return config.with_params(**{name: getattr(model, name) for name in _INHERITED_PARAMETERS})


def get_default_config(model: Model) -> Model:
    return inherit_parameters(get_model_class(DEFAULT_LIVE_MODEL)(), model)


def select_live_model(trained: TrainedModel, fit_model: ModelFitter) -> LiveModel | None:
    """Return the parameter `live_model`, else None if `trained` is live, else its best live member or the default."""
    model = trained.model
    if model.live_model is not None:
        config = inherit_parameters(model.live_model, model)
    elif get_sql_export(trained.scorer).is_live:
        return None
    elif (member := trained.scorer.get_live_member()) is not None:
        return LiveModel.from_trained(replace(member, popularity=trained.popularity))
    else:
        config = get_default_config(model)
    return LiveModel(config, lambda: fit_model(config))


def fit_live_model(data: Data, config: Model) -> TrainedModel:
    return fit_once(data, config, lambda: config.train(data, LIVE_MODEL_SEED))


def fit_once(dataset: object, config: Model, fit_model: Callable[[], TrainedModel]) -> TrainedModel:
    """Return `fit_model()`, cached by `dataset` and `config` for as long as `dataset` exists."""
    fits = _fits_by_dataset.setdefault(dataset, {})
    key = (type(config), config.model_dump_json())
    if key not in fits:
        fits[key] = fit_model()
    return fits[key]
