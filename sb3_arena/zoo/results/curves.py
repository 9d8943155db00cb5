"""Learning curves as numbers: which ones a run has, smoothing, and averaging over seeds."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from sb3_arena.common.checks import unknown_name
from sb3_arena.common.statistics import bootstrap_interval
from sb3_arena.common.teams import AGENT, TEAM
from sb3_arena.zoo.results.records import FAMILIES, INFO, Records, Table, as_numbers, column_of, family_in

N_POINTS = 500
_EVAL = "eval"


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray


class Quantity(NamedTuple):
    """What a panel shows: the label of its y axis, and the team or agent, if it is about one."""

    label: str
    whose: str = ""


def default_metric(runs: list[Records]) -> str:
    """Evaluations are fair to every algorithm, since training episodes include its exploration. But one is no curve."""
    for run in runs:
        with suppress(ValueError):  # `read_curves` will say that the file is damaged.
            if len(run.evaluations["steps"]) > 1:
                return _EVAL + "/reward"
    return "reward"


def read_curves(run: Records, x_axis: str, metric: str, window: int | None) -> dict[Quantity, Curve]:
    """One curve, or one for each team or agent. A run that has none raises a ValueError that says why.

    The default window is one evaluation, or a twentieth of the episodes and at most 100.
    """
    is_evaluation = metric == _EVAL or metric.startswith(_EVAL + "/")
    table = run.evaluations if is_evaluation else run.episodes
    count = len(table["steps"])
    if not count and is_evaluation:
        raise ValueError("No evaluation has finished. To draw training episodes, add -y reward.")
    if not count:
        raise ValueError("No episode has finished. If episodes never end, plot with -y eval.")
    name = (metric.partition("/")[2] or "reward") if is_evaluation else metric
    has_rivals = run.has_rivals(table)
    if has_rivals and name == "reward" and metric != _EVAL:  # Rivals are never summed.
        name = "teams"
    columns = family_in(table, name) if name in FAMILIES else [column_of(name)]
    if not columns or columns[0] not in table:
        raise _not_recorded(name, table, is_evaluation)

    x, curves = run.axis(table, x_axis), {}
    for column in columns:
        y = as_numbers(table[column], column.removeprefix(INFO))
        if (known := np.isfinite(x) & np.isfinite(y)).any():
            size = window or (1 if is_evaluation else min(count // 20 + 1, 100))
            curves[_quantity(column, is_evaluation, has_rivals)] = smooth(x[known], y[known], size)
    if not curves:
        raise ValueError(f"No value of {metric} is recorded against {x_axis}.")
    return curves


def _quantity(column: str, is_evaluation: bool, has_rivals: bool) -> Quantity:
    name, source = column.removeprefix(INFO), "Evaluation" if is_evaluation else "Training"
    if name.startswith((TEAM, AGENT)):
        label = "Score against random play" if is_evaluation and has_rivals else f"{source} score"
        return Quantity(label, name[0].upper() + name[1:].replace("/", ": ", 1))
    if column == "reward":
        return Quantity("Weakest team's lead over random" if has_rivals else f"{source} score")
    return Quantity(f"{source} episode length" if column == "length" else f"{name} ({source.lower()})")


def _not_recorded(name: str, table: Table, is_evaluation: bool) -> ValueError:
    names = ["reward", "length", *(family for family in FAMILIES if family_in(table, family))]
    names += [column.removeprefix(INFO) for column in table if column.startswith(INFO)]
    remedy = (
        f"The {'evaluations' if is_evaluation else 'training episodes'} have {', '.join(names[:30])}. "
        "To record an entry of info, train with monitor_kwargs: {info_keywords: [KEY]} in the config."
    )
    return unknown_name("metric", name, names if is_evaluation else [_EVAL, *names], remedy)


def smooth(x: np.ndarray, y: np.ndarray, window: int) -> Curve:
    """The mean of the last ``window`` values (of all so far, at first), at no more than ``N_POINTS`` places."""
    ends = np.flatnonzero(np.diff(x, append=np.inf)) + 1  # Of several values at one x, the last has them all behind it.
    if len(ends) > N_POINTS:
        places = np.linspace(x[0], x[-1], N_POINTS)
        ends = np.unique(ends[np.searchsorted(x[ends - 1], places)])
    starts, totals = np.maximum(ends - min(window, len(y)), 0), np.concatenate([[0], y.cumsum()])
    return Curve(x[ends - 1], (totals[ends] - totals[starts]) / (ends - starts))


def mean_and_interval(curves: list[Curve]) -> tuple[Curve, np.ndarray]:
    """The mean of several curves, and the lower and upper edge of its 95% bootstrap interval.

    It covers only the stretch that all of them do, since runs that end early are seldom a fair sample.
    """
    start, end = max(curve.x[0] for curve in curves), min(curve.x[-1] for curve in curves)
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    x = x[(start <= x) & (x <= end)]
    x = np.linspace(start, end, N_POINTS) if len(x) > N_POINTS else x
    values = np.array([np.interp(x, *curve) for curve in curves])
    return Curve(x, values.mean(0)), bootstrap_interval(values)
