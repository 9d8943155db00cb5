"""What a study leaves behind: the winner's config, its value on fresh seeds, the table of trials and the plots."""

import csv
import io
import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState

from sb3_arena.common.files import atomic_write
from sb3_arena.common.shell import shell_command
from sb3_arena.common.statistics import margin_of_error
from sb3_arena.tuning.objective import Objective
from sb3_arena.tuning.plots import draw_plots
from sb3_arena.tuning.scoring import Outcome, Run, Scoring
from sb3_arena.zoo.configs.config import Config
from sb3_arena.zoo.configs.yaml_file import write_yaml

N_SHOWN = 10


@dataclass(frozen=True)
class Measurement:
    """One config on fresh seeds: a trial's, or the starting config if `trial` is None."""

    trial: FrozenTrial | None
    seeds: list[int]
    values: list[float]
    runs: list[Run]

    @classmethod
    def of(cls, trial: FrozenTrial | None, stored: list[FrozenTrial], scoring: Scoring) -> Self:
        values = [each.values[0] if each.values else scoring.signed(-math.inf) for each in stored]
        runs = [run for each in stored for run in each.user_attrs.get("runs", [])]
        return cls(trial, [each.user_attrs["seeds"][0] for each in stored], values, runs)

    @property
    def name(self) -> str:
        return f"trial {self.trial.number}" if self.trial else "starting config"

    @property
    def changes(self) -> dict[str, Any]:
        return self.trial.user_attrs["values"] if self.trial else {}

    @property
    def mean(self) -> float:
        return fmean(self.values)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the mean over seeds."""
        low, high = _interval(self.values)
        is_cost = any(run["end"] in ("reached", "missed") for run in self.runs)
        return max(low, 0) if is_cost else low, high

    def improvements_over(self, other: Self, scoring: Scoring) -> list[float]:
        return [scoring.signed(ours - theirs) for ours, theirs in zip(self.values, other.values, strict=True)]

    def __str__(self) -> str:
        ends = Counter(run["end"] for run in self.runs) + Counter(failed=len(self.seeds) - len(self.runs))
        bad = "".join(f", {ends[end]} {end}" for end in ("missed", "diverged", "failed") if ends[end])
        return _with_interval(self.mean, *self.interval) + bad


@dataclass(frozen=True)
class Result:
    """A finished study.

    :param folder: where its files are.
    :param study: Optuna's, with every trial.
    :param config: the winner's.
    :param best: the winner, on seeds that decided nothing.
    :param start: the starting config, on those seeds.
    :param finalists: the starting config and the best trials, on the seeds that chose the winner.
    """

    folder: Path
    study: optuna.Study
    config: Config
    best: Measurement
    start: Measurement
    finalists: list[Measurement]


def _interval(values: list[float]) -> tuple[float, float]:
    mean = fmean(values)
    margin = margin_of_error(np.array(values)) if math.isfinite(mean) else 0.0
    return mean - margin, mean + margin


def _number(value: float) -> str:
    if 0 < abs(value) < 0.1:  # A metric may be of any size.
        return f"{value:.2g}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.2f}"


def _with_interval(mean: float, low: float, high: float) -> str:
    return f"{_number(mean)} ({_number(low)} to {_number(high)})"


def _trial_value(value: float, runs: list[Run]) -> str:
    """A final value comes with its 95% interval: over the seeds or, with only one, over its episodes."""
    scores = [run.get("value", run["score"]) for run in runs if run["end"] == "finished"]
    margin = margin_of_error(np.array(scores)) if len(scores) > 1 else runs[0].get("margin")
    if margin is None or len(scores) < len(runs):
        return _number(value)
    return _with_interval(value, value - margin, value + margin)


def _text(value: Any) -> str:
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)


def _state(trial: FrozenTrial) -> str:
    if trial.state == TrialState.COMPLETE and any(run["end"] == "diverged" for run in trial.user_attrs["runs"]):
        return "diverged"
    return "failed" if trial.state == TrialState.FAIL else trial.state.name.lower()


def _table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def describe_trial(trial: FrozenTrial, outcome: Outcome) -> str:
    if outcome.error is not None:
        verdict = "failed"
    elif outcome.runs[-1]["end"] == "diverged":
        verdict = "diverged"
    elif outcome.pruned:
        verdict = f"pruned at {_number(outcome.value)}"
    else:
        verdict = _trial_value(outcome.value, outcome.runs)
    values = " ".join(f"{key}:{_text(value)}" for key, value in trial.user_attrs["values"].items())
    return f"Trial {trial.number}: {verdict:<28} {values}"


def _replay(objective: Objective, config: Config, path: Path, runs: list[Run], packages: list[str]) -> str:
    """The `train` command that repeats the first run with a score."""
    scoring = objective.scoring
    # Left to itself, `train` may start workers, which a trial does not.
    run = next((run for run in runs if run["score"] is not None), None)
    flags = {
        "--algo": config.algo,
        "--env": config.env_id,
        "-conf": path,
        "--seed": run["seed"] if run else objective.seeds[0],
        "--num-threads": 1,
        "--eval-episodes": scoring.eval_episodes,
        "--target-score": scoring.target_score,
        "--eval-freq": None if scoring.target_score is None else scoring.eval_freq(config),
        "--device": None if objective.device == "auto" else objective.device,
    }
    words = [str(word) for flag in flags.items() if flag[1] is not None for word in flag]
    command = shell_command(["sb3-arena", "train", *words, *(["--gym-packages", *packages] if packages else [])])
    if run is None:
        return f"Train it with:\n  {command}"
    claim = f"reaches the target in {run['steps']:,} steps" if run["end"] == "reached" else f"scores {run['score']:.2f}"
    return f"This replays seed {run['seed']}, which {claim}:\n  {command}"


def write_trial(trial: FrozenTrial, objective: Objective, folder: Path, packages: list[str], replays: bool) -> str:
    path, config = folder / f"trial_{trial.number}.yml", objective.config_of(trial)
    write_yaml(path, {config.env_id: config.values})
    runs = trial.user_attrs.get("runs", []) if replays else []
    return f"Wrote {path}. {_replay(objective, config, path, runs, packages)}"


def _write_trials(path: Path, trials: list[FrozenTrial], keys: list[str]) -> None:
    def cell(value: Any) -> Any:
        # A spreadsheet would run text that starts like a formula.
        return "'" + value if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else _text(value)

    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["trial", "state", "value", "seconds", "seeds", "scores", "episodes", *map(cell, keys)])
    for trial in trials:
        runs, seconds = trial.user_attrs.get("runs", []), trial.duration and round(trial.duration.total_seconds(), 2)
        lists = [json.dumps([run.get(key) for run in runs]) for key in ("seed", "score", "episodes")]
        values = [cell(trial.user_attrs["values"][key]) for key in keys]
        writer.writerow([trial.number, _state(trial), trial.value, seconds, *lists, *values])
    with atomic_write(path) as file:
        file.write(text.getvalue().encode())


def _verdict(result: Result, scoring: Scoring) -> list[str]:
    best, start = result.best, result.start
    lines = [f"On seeds {best.seeds[0]} to {best.seeds[-1]}, which played no part in the choice:"]
    lines.append(_table((each.name, each) for each in ([best, start] if best.trial else [start])))
    if not best.trial:
        lines.append("No trial clearly beat the starting config, so best.yml keeps it.")
        if scoring.objective == "score" and any(each.mean == result.finalists[0].mean for each in result.finalists[1:]):
            lines.append("It ties with a trial. If that is the task's ceiling, tune for speed with --target-score.")
    elif math.isfinite(best.mean) and math.isfinite(start.mean):
        improvements = best.improvements_over(start, scoring)
        low, high = _interval(improvements)
        doubt = "" if low > 0 else ". It did not hold up" if high < 0 else ", which could be luck"
        lines.append(f"Improvement over the starting config: {_with_interval(fmean(improvements), low, high)}{doubt}.")
    if counts := [run["episodes"] for run in best.runs if "episodes" in run]:
        lines.append(f"The winner's runs were scored on {sum(counts):,} episodes in all.")
    if scoring.objective != "score" and (scores := [run["score"] for run in best.runs if "value" in run]):
        lines.append(f"Their mean score was {_number(fmean(scores))}.")  # type: ignore[arg-type]
    if any(run["end"] == "missed" for run in best.runs + start.runs):
        lines.append("A run that missed the target counts as two to three times the budget of steps.")
    return lines


def write_report(
    result: Result, objective: Objective, order: list[FrozenTrial], packages: list[str], replays: bool
) -> str:
    """Write the study's files, and return the summary. `order` holds the trials that have a value, best first."""
    folder, scoring, keys = result.folder, objective.scoring, list(objective.searched_space().dimensions)
    write_yaml(folder / "best.yml", {result.config.env_id: result.config.values})
    trials = [trial for trial in result.study.get_trials(deepcopy=False) if "seeds" in trial.user_attrs]
    _write_trials(folder / "trials.csv", trials, keys)

    counts = ", ".join(f"{count} {state}" for state, count in Counter(map(_state, trials)).most_common())
    top = [trial for trial in order[:N_SHOWN] if _state(trial) == "complete"]
    rows = [
        [t.number, _trial_value(t.values[0], t.user_attrs["runs"]), *(_text(t.user_attrs["values"][k]) for k in keys)]
        for t in top
    ]
    seeds = result.finalists[0].seeds
    lines = [
        f"Trials: {counts}. The best by {scoring.title}, on the seeds that they were picked on:",
        _table([["trial", scoring.objective, *keys], *rows]),
        f"\nFinalists on seeds {seeds[0]} to {seeds[-1]}, with the 95% interval of each mean:",
        _table((each.name, each) for each in result.finalists),
        f"\nWinner: {result.best.name}",
        *_verdict(result, scoring),
        f"\n{_replay(objective, result.config, folder / 'best.yml', result.best.runs if replays else [], packages)}",
    ]
    text = "\n".join(lines)
    with atomic_write(folder / "report.txt") as file:
        file.write(f"{text}\n".encode())
    if find_spec("matplotlib") is None:
        return f'{text}\nFiles: {folder}. For the plots, pip install "sb3_arena[media]" and run the same command.'
    draw_plots(folder, order, scoring, result.finalists[0].mean)
    return f"{text}\nFiles: {folder} (best.yml, report.txt, trials.csv, history.png, importance.png)"
