"""Evaluating many runs, and summing them up over their seeds."""

import math
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from tqdm import tqdm

from sb3_arena.common.checks import check_count, check_number
from sb3_arena.common.cores import how_many_at_once
from sb3_arena.common.errors import is_refusal
from sb3_arena.common.statistics import bootstrap_interval, interquartile_mean
from sb3_arena.common.teams import TEAM
from sb3_arena.zoo.configs.env_ids import UNITY_EDITOR
from sb3_arena.zoo.results.comparison import LEAD, SCORE, Comparison, ComparisonRow
from sb3_arena.zoo.results.groups import Group, LeftOut, group_seeds, name_left_out
from sb3_arena.zoo.results.records import FAMILIES, INFO, Records, column_of, family_in
from sb3_arena.zoo.runs.options import MAX_EPISODES
from sb3_arena.zoo.runs.run_folder import Folders, Names, RunFolder, as_list, resume_command, select_runs

if TYPE_CHECKING:  # Torch is loaded late, so that a mistake is told at once.
    from sb3_arena.zoo.runs.evaluation import Evaluation

#: Worker processes pay once the runs that are left would take this many seconds here, by the way that they start.
_SECONDS_FOR_WORKERS = {"fork": 1.0, "spawn": 15.0}
#: The first evaluation also loads compiled code.
_SECONDS_TO_WARM_UP = 0.5


class _Settings(NamedTuple):
    n_episodes: int
    metrics: list[str]
    target: float | None
    load_best: bool
    deterministic: bool | None
    seed: int


class _Outcome(NamedTuple):
    """One run by one metric. A cost is infinite for a target that was never reached, and NaN if it is not known."""

    score: float
    steps: int
    seconds: float
    target: float | None
    steps_to_target: float
    seconds_to_target: float


def compare(
    folders: Folders = "logs",
    n_episodes: int = 100,
    target: float | None = None,
    *,
    algos: Names = (),
    env_ids: Names = (),
    metrics: Names = (),
    load_best: bool = False,
    deterministic: bool | None = None,
    seed: int = 0,
    n_jobs: int | None = 1,
) -> Comparison:
    """Evaluate runs on fresh episodes, and give a row for each env, algorithm and setting, over its seeds.

    The bootstrap interval and the interquartile mean follow Agarwal et al., "Deep Reinforcement Learning at the Edge of
    the Statistical Precipice" (2021). A warning names each run that is left out, such as one that has not finished.

    :param folders: runs, or folders of runs.
    :param n_episodes: how many each run plays, for each team that it plays.
    :param target: count the steps and seconds until an evaluation during training first reached this value of
        the first metric. For the score, None is the env's ``reward_threshold``, if it has one.
    :param algos: only the runs of these algorithms. Empty is all.
    :param env_ids: only the runs on these envs. Empty is all.
    :param metrics: measure these in place of the score: "length", "teams", "agents", or entries of an episode's last
        ``info``. Each gets a row, and so does "score" if it is among them.
    :param load_best: evaluate each run's ``best_model.zip``, and not its final model.
    :param deterministic: False samples the actions. None is True, except on Atari and MiniGrid.
    :param seed: added to each run's own seed, to pick its episodes.
    :param n_jobs: how many runs are evaluated at once, which changes no result. None or -1 is one for each core, if
        that pays. In a script, anything but 1 needs ``if __name__ == "__main__":``.
    """
    check_count("--episodes", n_episodes, most=MAX_EPISODES)
    check_count("--seed", seed, least=0)
    check_count("--n-jobs", 1 if n_jobs in (None, -1) else n_jobs)
    check_number("--target", 0 if target is None else target)
    settings = _Settings(n_episodes, as_list(metrics) or [SCORE], target, load_best, deterministic, seed)
    left_out: LeftOut = {}
    finished = []
    for run in select_runs(folders, algos, env_ids, nested=True):
        if run.is_finished():
            finished.append(run)
        else:
            left_out[run.path] = f"It has not finished. Carry on with: {resume_command([run])}"
    groups = group_seeds(finished, left_out)
    runs, outcomes = [run for group in groups for run in group.runs.values()], {}
    results = _measure_all(runs, settings, n_jobs)
    for run, result in tqdm(results, "Evaluating", len(runs), leave=False, unit=" runs", disable=None):
        if not isinstance(result, Exception):
            outcomes[run] = result
        elif is_refusal(result):
            left_out[run.path] = str(result)
        else:
            result.add_note(f"While evaluating {run.path}")
            raise result
    if not outcomes and len(reasons := set(left_out.values())) == 1:
        raise ValueError(f"Cannot compare {', '.join(map(str, left_out))}: {reasons.pop()}")
    name_left_out(left_out)
    if not outcomes:
        raise ValueError("None of these runs can be compared.")
    return Comparison([row for group in groups for row in _rows(group, outcomes)], left_out, n_episodes)


def _measure_all(runs: list[RunFolder], settings: _Settings, n_jobs: int | None) -> Iterator[tuple[RunFolder, Any]]:
    """Each run with its outcomes, or with its error."""
    from sb3_arena.zoo.runs.workers import Workers, start_method

    waiting, is_automatic = runs[::-1], n_jobs in (None, -1)
    size = how_many_at_once(len(runs)) if n_jobs is None or is_automatic else n_jobs
    start, use_workers = time.monotonic(), size > 1 and not is_automatic
    while waiting and not (use_workers and len(waiting) > 1):
        run = waiting.pop()
        try:
            result: Any = _measure(run, settings)
        except Exception as error:
            result = error
        yield run, result
        seconds_each = (time.monotonic() - start - _SECONDS_TO_WARM_UP) / (len(runs) - len(waiting))
        use_workers = size > 1 and seconds_each * len(waiting) > _SECONDS_FOR_WORKERS[start_method(1)]
    if waiting:
        with Workers(size, 1, {run.read_arguments()["env"] for run in waiting}) as workers:
            for index, result, _ in workers.run([partial(_measure, run, settings) for run in waiting]):
                yield waiting[index], result


def _measure(run: RunFolder, settings: _Settings, _report: object = None) -> dict[str, _Outcome]:
    """Evaluate one run, and look up what it cost."""
    from sb3_arena.common.solved import reward_threshold
    from sb3_arena.zoo.runs.agent import load_agent
    from sb3_arena.zoo.runs.agent_file import read_timesteps

    if run.read_arguments()["env"] == UNITY_EDITOR:
        raise ValueError("It would wait for the Unity Editor. Score it with `sb3-arena evaluate`.")
    keywords = [name.removeprefix(INFO) for name in settings.metrics if name not in (SCORE, "length", *FAMILIES)]
    with load_agent(run.pick_model(best=settings.load_best), seed=run.seed() + settings.seed) as agent:
        result = agent.evaluate(settings.n_episodes, deterministic=settings.deterministic, metrics=keywords)
        threshold = reward_threshold(agent.evaluation_env(settings.n_episodes))

    first = settings.metrics[0]
    targets: dict[str, float | None] = {SCORE: threshold}
    if settings.target is not None:  # Where there are rivals it is a lead, as for `train --target-score`.
        targets |= dict.fromkeys([LEAD] if first == SCORE and result.sides else _scores(result, first), settings.target)
    records, steps = Records(run), read_timesteps(run.final_model)
    seconds = _seconds_until(records, steps)
    return {
        name: _Outcome(score, steps, seconds, targets.get(name), *_cost_of_target(records, name, targets.get(name)))
        for metric in settings.metrics
        for name, score in _scores(result, metric).items()
    }


def _scores(result: "Evaluation", metric: str) -> dict[str, float]:
    """The mean of the metric, or of each that it stands for."""
    if metric == SCORE and result.sides:  # Rivals are never summed.
        return {TEAM + team: side.evaluation.mean for team, side in result.sides.items()} | {LEAD: result.mean}
    if metric in FAMILIES:
        if not (means := result.means(FAMILIES[metric])):
            raise ValueError(f"Its env has no {metric}.")
        return {FAMILIES[metric] + name: mean for name, mean in means.items()}
    if metric in (SCORE, "length"):
        return {metric: result.mean if metric == SCORE else float(result.lengths.mean())}
    return {metric: result.scored_by(metric.removeprefix(INFO)).mean}


def _seconds_until(records: Records, steps: int) -> float:
    """By the evaluation at that step, or else by the episodes."""
    table = records.evaluations
    times = table["time"][(table["steps"] == steps) & np.isfinite(table["time"])]
    return float(times[0] if len(times) else records.at_steps(np.array([steps]), "time")[0])


def _cost_of_target(records: Records, metric: str, target: float | None) -> tuple[float, float]:
    """The steps and seconds to the first evaluation that reached it."""
    table = records.evaluations
    values = table.get("reward" if metric in (SCORE, LEAD) else column_of(metric), np.empty(0))
    is_a_sum = metric == LEAD and not family_in(table, "teams")  # As runs of formats 1 and 2 recorded it.
    if target is None or is_a_sum or np.isnan(values).all():
        return math.nan, math.nan
    if not (reached := table["steps"][values >= target]).size:
        return math.inf, math.inf
    return int(reached[0]), _seconds_until(records, reached[0])


def _rows(group: Group, outcomes: dict[RunFolder, dict[str, _Outcome]]) -> Iterator[ComparisonRow]:
    runs = [run for run in group.runs.values() if run in outcomes]
    for metric in dict.fromkeys(metric for run in runs for metric in outcomes[run]):
        own: dict[Path, _Outcome] = {run.path: outcomes[run][metric] for run in runs if metric in outcomes[run]}
        scores, steps, seconds, targets, steps_to_target, seconds_to_target = zip(*own.values(), strict=True)
        low, high = bootstrap_interval(np.sort(scores)).tolist() if len(own) > 1 else (None, None)
        median_steps = _median(steps_to_target)
        yield ComparisonRow(
            env=group.env,
            algo=group.algo,
            setting=group.setting,
            metric=metric,
            seeds=len(own),
            mean=float(np.mean(scores)),
            ci_low=low,
            ci_high=high,
            iqm=interquartile_mean(np.array(scores)),
            steps=round(np.median(steps)),
            seconds=_median(seconds),
            target=targets[0],
            reached=None if np.isnan(steps_to_target).any() else int(np.isfinite(steps_to_target).sum()),
            steps_to_target=None if median_steps is None else round(median_steps),
            seconds_to_target=_median(seconds_to_target),
            scores=dict(zip(own, scores, strict=True)),
        )


def _median(costs: Sequence[float]) -> float | None:
    """A run that never got there costs more than all that did. None if the middle one is such, or one is unknown."""
    median = float(np.median(costs))
    return median if math.isfinite(median) else None
