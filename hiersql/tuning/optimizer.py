"""Hyperparameter search for one model: hill climbing, then Optuna's TPE once no neighbour is untried."""

from collections.abc import Iterator, Sequence
from itertools import chain, product

from hiersql.models.base import Model
from hiersql.tuning.search_space import ParameterRange

# An index into the values of each parameter range.
type Point = tuple[int, ...]
# By parameter name, index offsets from a point.
type Offsets = dict[str, tuple[int, ...]]

_TPE_SAMPLES_PER_PARAMETER = 3
# The offsets of the points that share the first fit, and of those that share each later one.
_INITIAL_BETA_OFFSETS: Offsets = {"beta": (0, 2, 4)}
_INITIAL_K_OFFSETS: Offsets = {"k": (0, -2, 2)}
_LATER_OFFSETS: Offsets = {"beta": (0, -1, 1)}


class ModelOptimizer:
    """An ask-and-tell maximiser over the grid `ranges`."""

    def __init__(self, model: Model, ranges: dict[str, ParameterRange], seed: int) -> None:
        self.model = model
        self.ranges = ranges
        self.seed = seed
        self.objective_values: dict[Point, float] = {}
        self.cost = 0.0  # in seconds, or in fits if `Objective.trials` is set
        self._asked_points: set[Point] = set()
        self._last_improving_step: Point = (0,) * len(ranges)
        searched_count = sum(len(value_range.values) > 1 for value_range in ranges.values())
        self._remaining_tpe_samples = _TPE_SAMPLES_PER_PARAMETER * searched_count

    @property
    def best_point(self) -> Point:
        return max(self.objective_values, key=self.objective_values.__getitem__)

    def get_config(self, point: Point) -> Model:
        params = {
            name: self.ranges[name].values[index] for name, index in zip(self.ranges, point, strict=True)
        }
        return self.model.with_params(**params)

    def ask(self) -> list[Point]:
        """Return untried points that share one fit, or an empty list once the search is exhausted."""
        if not self._asked_points:
            start_point = tuple(value_range.start_index for value_range in self.ranges.values())
            offsets = _INITIAL_BETA_OFFSETS | (_INITIAL_K_OFFSETS if self.model.supports_k_truncation else {})
            points = self._expand_point(start_point, offsets)
        elif not self.objective_values:
            return []
        else:
            proposals = chain(self._iter_neighbors(), self._iter_tpe_samples())
            point = next((proposal for proposal in proposals if proposal not in self._asked_points), None)
            points = [] if point is None else self._expand_point(point, _LATER_OFFSETS)
        self._asked_points.update(points)
        return points

    def tell(self, points: Sequence[Point], objective_values: Sequence[float]) -> None:
        previous_best = self.best_point if self.objective_values else None
        self.objective_values.update(zip(points, objective_values, strict=True))
        if previous_best is not None and self.best_point != previous_best:
            self._last_improving_step = tuple(
                new - old for new, old in zip(self.best_point, previous_best, strict=True)
            )

    def _expand_point(self, point: Point, offsets: Offsets) -> list[Point]:
        """Return the untried points within the grid at every combination of `offsets` from `point`."""
        indices_by_axis = [
            [
                index + offset
                for offset in offsets.get(name, (0,))
                if 0 <= index + offset < len(value_range.values)
            ]
            for (name, value_range), index in zip(self.ranges.items(), point, strict=True)
        ]
        return [shifted for shifted in product(*indices_by_axis) if shifted not in self._asked_points]

    def _iter_neighbors(self) -> Iterator[Point]:
        """Yield the best point's neighbours: in the direction of the last improvement first, then the least tried."""
        best_point = self.best_point
        moves = []
        for axis, (name, value_range) in enumerate(self.ranges.items()):
            is_unordered = name == "aggregation"
            # None, as in no time decay, is far from every finite value, so it also gets a longer step.
            is_at_none = value_range.values[best_point[axis]] is None
            for index in range(len(value_range.values)):
                step = index - best_point[axis]
                if abs(step) == 1 or is_unordered or (is_at_none and step == -3):
                    changes_direction = step * self._last_improving_step[axis] <= 0
                    trial_count = sum(point[axis] == index for point in self._asked_points)
                    moves.append((changes_direction, trial_count, -abs(step), axis, index))
        for *_, axis, index in sorted(moves):
            yield (*best_point[:axis], index, *best_point[axis + 1 :])

    def _iter_tpe_samples(self) -> Iterator[Point]:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        distributions: dict[str, optuna.distributions.BaseDistribution] = {
            name: optuna.distributions.IntDistribution(0, len(value_range.values) - 1)
            for name, value_range in self.ranges.items()
        }
        while self._remaining_tpe_samples:
            self._remaining_tpe_samples -= 1
            sampler = optuna.samplers.TPESampler(
                seed=self.seed + self._remaining_tpe_samples, n_startup_trials=1
            )
            study = optuna.create_study(direction="maximize", sampler=sampler)
            study.add_trials(
                optuna.trial.create_trial(
                    params=dict(zip(distributions, point, strict=True)),
                    distributions=distributions,
                    value=value,
                )
                for point, value in self.objective_values.items()
            )
            sampled_indices = study.ask(distributions).params
            yield tuple(sampled_indices[name] for name in distributions)
