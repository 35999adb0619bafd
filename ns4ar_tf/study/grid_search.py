"""A best-first search of a grid of settings, with a fixed number of trials, on validation."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from ns4ar_tf.data import Split
from ns4ar_tf.errors import InputError
from ns4ar_tf.evaluation.metrics import compute_validation_score
from ns4ar_tf.study.plan import Row, Trial, compute_run_key
from ns4ar_tf.study.results import load_result, save_result
from ns4ar_tf.study.search_space import get_search_space
from ns4ar_tf.training.config import Config
from ns4ar_tf.utils.progress import logger

type Axes = Mapping[str, Sequence[float]]  # each setting's values, ascending
type Point = dict[str, float]  # one value of each setting


def make_axes(grid: Axes, config: Config) -> dict[str, list[float]]:
    """The settings of `grid` that `config`'s components declare searchable, with their values.

    Each axis also holds the value in `config`, which must be resolved.
    """
    space, start = get_search_space(config), config.to_dict()
    return {
        name: sorted(
            {start[name], *(config.replace_values({name: v}).to_dict()[name] for v in values)}
        )
        for name, values in grid.items()
        if name in space
    }


def search_grid(
    axes: Axes, start: Point, trial_count: int, validate: Callable[[Point], float]
) -> list[Trial]:
    """Tries `start`, then always an untried neighbour of the best point that has one.

    Args:
        axes: The grid. A neighbour is one step away on one axis.
        start: The first point.
        trial_count: The number of trials, unless the grid has fewer points.
        validate: Returns a point's validation score.
    """
    trials = [Trial(start, validate(start))]
    while len(trials) < trial_count:
        tried = [trial.point for trial in trials]
        neighbours = (
            point
            for trial in sorted(trials, key=lambda trial: -trial.score)
            for point in _list_neighbours(axes, trial.point, tried)
            if point not in tried
        )
        if (point := next(neighbours, None)) is None:
            break
        trials.append(Trial(point, validate(point)))
    return trials


def _list_neighbours(axes: Axes, point: Point, tried: list[Point]) -> Iterator[Point]:
    """Those with a value that no trial had come first, so that every axis is explored."""
    steps = [
        (name, values[index])
        for name, values in axes.items()
        for index in (values.index(point[name]) + 1, values.index(point[name]) - 1)
        if 0 <= index < len(values)
    ]
    steps.sort(key=lambda step: any(other[step[0]] == step[1] for other in tried))
    return (point | {name: value} for name, value in steps)


def get_best_trial(trials: Sequence[Trial]) -> Trial:
    """The earliest of the `trials` with the highest score."""
    return max(trials, key=lambda trial: trial.score)


def find_edge_settings(trials: list[Trial], config: Config) -> list[str]:
    """Names of the settings whose best value is the lowest or highest that `trials` had.

    A value is exempt on a side where the setting of `config` allows no other, such as `hardest`=1.
    """

    def is_valid(name: str, value: float) -> bool:
        try:
            config.replace_values({name: value})
        except InputError:
            return False
        return True

    def is_open(name: str, value: float, sign: int) -> bool:
        is_enclosed = any(sign * trial.point[name] > sign * value for trial in trials)
        beyond = value + sign if isinstance(value, int) else math.nextafter(value, sign * math.inf)
        return not is_enclosed and is_valid(name, beyond)

    best_point = get_best_trial(trials).point
    return [name for name, v in best_point.items() if is_open(name, v, 1) or is_open(name, v, -1)]


def search_row(
    split: Split, row: Row, trial_count: int, directory: Path, cache_dir: str | None
) -> list[Trial]:
    """Searches the grid that `row` is stored with.

    Args:
        split: The data set.
        row: Its settings are the first trial.
        trial_count: The number of trials, including stored ones.
        directory: Stores each trial's validation metrics, from which the search resumes.
        cache_dir: The directory of the region cache.
    """
    from ns4ar_tf.study.cpu_time import run_with_timer

    def validate(point: Point) -> float:
        config = row.config.replace_values(point)
        path = directory / f"{compute_run_key(split, row, config)}.npz"
        if (result := load_result(path)) is None:
            try:
                run, _ = run_with_timer(split, config, cache_dir, row.cpu_limit, is_trial=True)
            except InputError as error:  # such as a non-finite loss; it counts as a trial
                logger.info("%s with %s: %s", row.label, point, error)
                return -math.inf
            save_result(path, result := {"valid": run.metrics["valid"]})
            metric, value = next(iter(result["valid"].items()))
            logger.info("%s: valid %s %.4f with %s", row.label, metric, value, point)
        return compute_validation_score(result["valid"], config.training.cutoffs[0])

    settings = row.config.resolve_for_data(split.train).to_dict()
    return search_grid(row.axes, {name: settings[name] for name in row.axes}, trial_count, validate)
