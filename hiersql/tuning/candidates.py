"""The initial configurations of a search, from the arguments of `tune`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from hiersql.datasets import apply_target_defaults
from hiersql.evaluation.runs import Evaluation
from hiersql.models import (
    BASELINE_MODELS,
    TUNED_MODELS,
    TUNED_MODELS_FOR_BALANCE,
    TUNED_MODELS_FOR_CARTS,
    get_model_class,
)
from hiersql.models.base import Model
from hiersql.models.baselines.demographic import Demographic
from hiersql.models.baselines.repeat import Repeat
from hiersql.models.configs import Models, create_config, get_parameter_values, parse_model_list
from hiersql.ranking.parameters import ConstraintParameters
from hiersql.utils.errors import InvalidArgumentError

_GROUND_TRUTH_PARAMETERS = ("recommend_seen", "min_portion")


class SearchStart(NamedTuple):
    """A model's initial config, and the values that the caller listed for its parameters."""

    config: Model
    explicit_values: dict[str, list[Any]]


@dataclass(frozen=True)
class Candidates:
    starts: list[SearchStart]
    # The baselines with default parameters, on the ground truth and under the constraints of `starts`.
    baselines: list[Model]
    # The requested models that can only recommend seen titles, where those are excluded.
    inapplicable_configs: list[Model]
    # Whether the caller left the choice of models and members open.
    may_add_sasrec: bool = False


def build_candidates(
    evaluation: Evaluation,
    models: Models | None,
    values: Mapping[str, Any],
    for_balance: bool,
    is_default_protocol: bool,
) -> Candidates:
    protocol = evaluation.splitter.protocol
    # By default the task is to predict future interactions, and `holdout` only stands in for missing times. An
    # ensemble that is trained on independent hold-outs learns their leakage, which the future does not have.
    if is_default_protocol and protocol == "holdout":
        protocol = "grouped"
    default_models: tuple[str, ...] = TUNED_MODELS_FOR_BALANCE if for_balance else TUNED_MODELS
    if protocol == "basket":
        default_models = TUNED_MODELS_FOR_CARTS
    model_list = parse_model_list(default_models if models is None else models)
    starts = []
    for model, explicit_values in zip(model_list, get_parameter_values(model_list, values), strict=True):
        _validate_explicit_values(model, explicit_values)
        first_values = {name: parameter_values[0] for name, parameter_values in explicit_values.items()}
        config = create_config(model, first_values).with_protocol(protocol)
        starts.append(SearchStart(apply_target_defaults(config, evaluation.target_state), explicit_values))
    first_config = starts[0].config
    with evaluation.source.read() as db:
        has_times = not db.fetch_rows("datasets/get_time_span")[0]["untimed"]
        has_user_columns = db.fetch_value("tuning/has_user_columns")
    if models is None:
        # A default model that lacks its input would be reported as failed or not tried, although nobody requested it.
        starts = [
            start
            for start in starts
            if (has_user_columns or not isinstance(start.config, Demographic))
            and (has_times or not isinstance(start.config, Repeat))
        ]

    # Trials are comparable only on the same ground truth.
    starts = [start._replace(config=_copy_ground_truth(first_config, start.config)) for start in starts]
    inapplicable_configs = [
        config for config, _ in starts if config.requires_seen_titles and not config.recommend_seen
    ]
    if len(inapplicable_configs) == len(starts):
        raise InvalidArgumentError(
            f"{first_config.name} requires recommend_seen=true. Set that, or another model."
        )
    constraint_params = {
        name: value
        for name, value in first_config.get_explicit_params().items()
        if name in ConstraintParameters.model_fields
    }
    baselines = [
        _copy_ground_truth(first_config, create_config(name, constraint_params))
        for name in BASELINE_MODELS
        if (first_config.recommend_seen and has_times) or not get_model_class(name).requires_seen_titles
    ]
    return Candidates(
        starts=[start for start in starts if start.config not in inapplicable_configs],
        baselines=[apply_target_defaults(config, evaluation.target_state) for config in baselines],
        inapplicable_configs=[] if models is None else inapplicable_configs,
        may_add_sasrec=models is None and not for_balance and "members" not in values,
    )


def _copy_ground_truth(source: Model, config: Model) -> Model:
    """Return `config` with the ground truth parameters of `source`. A shared default stays unset."""
    return config.with_params(
        **{
            name: getattr(source, name)
            for name in _GROUND_TRUTH_PARAMETERS
            if name in source.model_fields_set or getattr(source, name) != getattr(config, name)
        }
    )


def _validate_explicit_values(model: str | Model, explicit_values: dict[str, list[Any]]) -> None:
    for name, parameter_values in explicit_values.items():
        if len(parameter_values) > 1 and name in _GROUND_TRUTH_PARAMETERS:
            raise InvalidArgumentError(
                f"{name} determines the ground truth, so tuning accepts only one value."
            )
        for value in parameter_values:
            create_config(model, {name: value})
