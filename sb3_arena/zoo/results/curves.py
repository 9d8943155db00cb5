"""Learning curves from run folders, as numbers: reading, smoothing, and averaging over seeds."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sb3_arena.common.statistics import t_95
from sb3_arena.zoo.configs.yaml_file import read_yaml
from sb3_arena.zoo.runs.history import read_history
from sb3_arena.zoo.runs.monitor_file import read_monitor_file
from sb3_arena.zoo.runs.run_folder import RunFolder

N_POINTS = 500


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray


def read_episodes(folder: Path) -> dict[str, np.ndarray]:
    """A run's training episodes in the order they ended: reward, length, and the step, count and time of each."""
    files = [read_monitor_file(path) for path in sorted(folder.glob("*monitor.csv"))]
    first_start = min((header["t_start"] for header, _ in files), default=0.0)
    tables = [np.empty((0, 4))]
    for header, columns in files:
        time = columns["t"] + (header["t_start"] - first_start)
        steps = columns.get("timesteps", np.zeros_like(time))  # SB3's own monitors do not record the step.
        tables.append(np.column_stack([columns["r"], columns["l"], time, steps]))
    rows = np.concatenate(tables)
    reward, length, time, steps = (rows[np.argsort(rows[:, 2], kind="stable")] if len(files) > 1 else rows).T
    return {
        "reward": reward,
        "length": length,
        "steps": steps if steps.all() else length.cumsum(),
        "episodes": np.arange(1, len(rows) + 1),
        "time": time,
    }


def smooth(x: np.ndarray, y: np.ndarray, window: int) -> Curve:
    """The mean of the last ``window`` values (of all so far, at first), at no more than ``N_POINTS`` places."""
    last_at_each_x = np.flatnonzero(np.diff(x, append=np.inf))
    places = np.linspace(x[0], x[-1], N_POINTS)
    ends = np.unique(last_at_each_x[np.searchsorted(x[last_at_each_x], places)]) + 1
    starts, totals = np.maximum(ends - window, 0), np.concatenate([[0], y.cumsum()])
    return Curve(x[ends - 1], (totals[ends] - totals[starts]) / (ends - starts))


def read_curve(run: RunFolder, x_axis: str, y_axis: str, window: int | None) -> Curve | None:
    """None for a run with nothing to show yet. The default window is a twentieth of the run, and at most 100."""
    if y_axis == "eval":
        if x_axis != "steps":
            raise ValueError("Evaluations are recorded by step only. Use -x steps with -y eval.")
        history = dict(sorted(read_history(run.evaluations).items()))
        scores = np.array([row["results"].mean() for row in history.values()])
        return smooth(np.array(list(history)), scores, window or 1) if history else None
    episodes = read_episodes(run.path)
    count = len(episodes["reward"])
    return smooth(episodes[x_axis], episodes[y_axis], window or min(count // 20 + 1, 100)) if count else None


def mean_and_interval(curves: list[Curve]) -> tuple[Curve, np.ndarray]:
    """The mean of two or more curves and the half-width of its 95% interval.

    It covers only the stretch that all of them do, since runs that end early are seldom a fair sample.
    """
    start, end = max(curve.x[0] for curve in curves), min(curve.x[-1] for curve in curves)
    x = np.linspace(start, end, N_POINTS if start <= end else 0)
    values = np.array([np.interp(x, *curve) for curve in curves])
    return Curve(x, values.mean(0)), interval_margin(values)


def interval_margin(values: np.ndarray) -> np.ndarray:
    """(n, ...) -> (...): the half-width of the 95% interval for the mean of two or more samples."""
    return t_95(len(values) - 1) * values.std(0, ddof=1) / np.sqrt(len(values))


def group_seeds(runs: list[RunFolder]) -> dict[str, list[RunFolder]]:
    """Runs that differ only in seed and budget, under a label that says what sets them apart from the others.

    A seed that was run twice is no second sample, so only its last run counts.
    """
    groups: dict[str, tuple[str, dict[str, Any], dict[int, RunFolder]]] = {}
    for run in runs:
        arguments, settings = run.read_arguments(), _flat(read_yaml(run.settings / "config.yml"))
        settings.pop("n_timesteps", None)
        # Separate log folders are how people keep versions of their code or env apart.
        settings["folder"] = os.path.relpath(run.path.resolve().parent.parent)
        if arguments.get("trained_agent"):
            settings["from"] = arguments["trained_agent"]
        key = repr((arguments["algo"], sorted(settings.items())))
        groups.setdefault(key, (arguments["algo"], settings, {}))[2][arguments.get("seed", 0)] = run
    labelled = {}
    for algo, settings, by_seed in groups.values():
        rivals = [other for other_algo, other, _ in groups.values() if other_algo == algo]
        keys = [key for key in settings if any(rival.get(key) != settings[key] for rival in rivals)]
        label, members = " ".join([algo, *(f"{key}={settings[key]}" for key in keys)]), list(by_seed.values())
        labelled[str(members[0].path) if label in labelled or len(label) > 70 else label] = members
    return labelled


def _flat(values: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for key, value in values.items():
        flat.update({f"{key}.{k}": v for k, v in _flat(value).items()} if isinstance(value, dict) else {key: value})
    return flat
