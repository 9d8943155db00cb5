"""Scoring a model on whole episodes, in all envs at once and without favouring short ones."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_wrapper

from sb3_arena.common.algorithm import global_generators_kept
from sb3_arena.common.checks import check_count, check_finite, unknown_name
from sb3_arena.common.masks import MaskReader
from sb3_arena.common.monitor import EpisodeMonitor, has_monitor
from sb3_arena.common.multi_agent import next_turn, roster_of
from sb3_arena.common.scores import as_number, with_agent_metrics
from sb3_arena.common.seeding import derive_seed
from sb3_arena.common.statistics import margin_of_error
from sb3_arena.common.threads import torch_threads
from sb3_arena.envs.players import Opposed, Player, as_player, fits, takes_masks
from sb3_arena.zoo.runs.options import MAX_EPISODES

#: Above Atari's customary 27,000 steps.
MAX_EPISODE_STEPS = 30_000
#: An evaluation has played enough once its 95% interval reaches no further than this share of its mean.
PRECISION = 0.02
#: Fewer episodes than this can all miss a rare outcome, and so hide the noise.
_EPISODES_TO_JUDGE_NOISE = 100
_OUR_OWN_ENTRIES = ("r", "l", "t", "match_score", "TimeLimit.truncated")


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The episodes that a model played.

    :param scores: one for each episode. Where the model played each of several rival teams, these are the `leads` of
        its weakest side.
    :param lengths: one for each episode.
    :param n_cut: how many were ended by the evaluation's own step limit.
    :param successes: each episode's last `info["is_success"]`. Empty if the env reports none.
    :param metrics: each episode's value of the metrics that were asked for, of the monitor's numeric keywords, and of
        `team/NAME` and `agent/NAME`.
    :param sides: how it did as each rival team. Empty unless it was judged by its lead over random play.
    """

    scores: np.ndarray
    lengths: np.ndarray
    n_cut: int = 0
    successes: np.ndarray = field(default_factory=lambda: np.empty(0))
    metrics: dict[str, np.ndarray] = field(default_factory=dict)
    sides: dict[str, "Side"] = field(default_factory=dict)

    @property
    def mean(self) -> float:
        """The mean score."""
        return float(self.scores.mean())

    @property
    def std(self) -> float:
        """The standard deviation of the scores."""
        return float(self.scores.std())

    @property
    def margin(self) -> float:
        """Half the width of the mean's 95% interval."""
        return margin_of_error(self.scores)

    @property
    def success_rate(self) -> float | None:
        """None if the env reports no successes."""
        return float(self.successes.mean()) if len(self.successes) else None

    def means(self, prefix: str = "") -> dict[str, float]:
        """The mean of each metric.

        :param prefix: such as "team/", to get only those, without it.
        """
        found = {name: values for name, values in self.metrics.items() if name.startswith(prefix)}
        return {name.removeprefix(prefix): float(values.mean()) for name, values in found.items()}

    def scored_by(self, metric: str) -> "Evaluation":
        """The same episodes, with a metric for their score.

        :param metric: a key of `metrics`.
        """
        if metric not in self.metrics:
            raise unknown_name("metric", metric, self.metrics)
        return replace(self, scores=self.metrics[metric], sides={})

    def __add__(self, other: "Evaluation") -> "Evaluation":
        scores, lengths = np.append(self.scores, other.scores), np.append(self.lengths, other.lengths)
        successes = np.append(self.successes, other.successes)
        metrics = {name: np.append(x, other.metrics[name]) for name, x in self.metrics.items() if name in other.metrics}
        return Evaluation(scores, lengths, self.n_cut + other.n_cut, successes, metrics)

    def __repr__(self) -> str:
        return f"<Evaluation: {self}>"

    def __str__(self) -> str:
        if self.sides:
            lines = [f"\n  As {team}: {side}" for team, side in self.sides.items()]
            return f"{self.mean:.2f}, the weakest side's lead over random play, in standard deviations" + "".join(lines)
        count, low, high = len(self.scores), self.mean - self.margin, self.mean + self.margin
        notes = [f"95% interval {low:.2f} to {high:.2f}", f"standard deviation {self.std:.2f}"] if count > 1 else []
        notes += [] if self.success_rate is None else [f"{self.success_rate:.0%} successes"]
        notes += [f"{self.n_cut} cut short at the step limit"] if self.n_cut else []
        return f"{self.mean:.2f} over {count:,} episode{'s' * (count > 1)}" + (
            f" ({', '.join(notes)})" if notes else ""
        )


@dataclass(frozen=True)
class Side:
    """How a model did as one of several rival teams.

    :param evaluation: its matches, scored by that team's score.
    :param random_scores: that team's scores when all play at random.
    """

    evaluation: Evaluation
    random_scores: np.ndarray

    @property
    def leads(self) -> np.ndarray:
        """How far each score lies above random play's mean, in its standard deviations, or in points if it has none."""
        unit = self.random_scores.std() if np.ptp(self.random_scores) else 1
        return (self.evaluation.scores - self.random_scores.mean()) / unit

    def __str__(self) -> str:
        return f"{self.evaluation}; random play {self.random_scores.mean():.2f}, lead {self.leads.mean():.2f}"


class _Episode(NamedTuple):
    record: dict[str, Any]
    info: dict[str, Any]
    is_cut: bool


@contextmanager
def seeded_play(model: BaseAlgorithm | Player, env: VecEnv, seed: int | None) -> Iterator[None]:
    """Seed the env and the model's sampling, and leave the generators and statistics as training had them."""
    policy: Any = getattr(model, "policy", None)
    own_generator = getattr(policy, "rng", None)
    with global_generators_kept(), torch_threads(1), _own_statistics_frozen(model):
        set_random_seed(derive_seed(seed, "evaluation globals"))
        env.seed(derive_seed(seed, "evaluation env"))
        if own_generator:
            policy.rng = np.random.default_rng(derive_seed(seed, "evaluation actions"))
        try:
            yield
        finally:
            if own_generator:
                policy.rng = own_generator


@contextmanager
def _own_statistics_frozen(model: BaseAlgorithm | Player) -> Iterator[None]:
    """A model may be played on the env that it trains on."""
    wrapper = model.get_vec_normalize_env() if isinstance(model, BaseAlgorithm) else None
    if wrapper is None or not wrapper.training:
        yield
        return
    wrapper.training = False
    try:
        yield
    finally:
        wrapper.training = True


def _needs_seats(model: BaseAlgorithm, env: VecEnv) -> bool:
    """Whether the env is a whole match, of which the model sees one agent at a time."""
    is_game = env.has_attr("roster") or env.has_attr("n_agents")
    return is_game and not fits(model, env.observation_space, env.action_space)


def check_playable(model: BaseAlgorithm, env: VecEnv, name: str) -> None:
    """Refuse an env, which goes by that name, for which the model has the wrong spaces."""
    if not hasattr(model, "observation_space"):
        return
    if _needs_seats(model, env):
        as_player(model, roster_of(env), np.random.default_rng())
    elif not fits(model, env.observation_space, model.action_space) or not _has_actions(env, model.action_space):
        raise ValueError(
            f"The model takes {model.observation_space} and gives {model.action_space}, but {name} has "
            f"{env.observation_space} and {env.action_space}. Use its own env, with the wrappers that it had."
        )


def _has_actions(env: VecEnv, space: spaces.Space) -> bool:
    return env.action_space.shape == space.shape and spaces.flatdim(space) <= spaces.flatdim(env.action_space)


def play(model: BaseAlgorithm | Player, env: VecEnv, deterministic: bool) -> Iterator[None]:
    """Reset the env, then pause after each step, without end. The env's monitor tells what happened."""
    if env.env_is_wrapped(EpisodicLifeEnv)[0]:  # Its reset would carry on the game that an earlier call left.
        env.env_method("set_wrapper_attr", "was_real_done", True)
    if isinstance(model, Player) or _needs_seats(model, env):
        rng = np.random.default_rng(np.random.randint(2**31))
        return _play_seats(as_player(model, roster_of(env), rng, deterministic), env)
    return _play_env(model, env, deterministic)


def _play_seats(player: Player, env: VecEnv) -> Iterator[None]:
    opposed: Any = unwrap_vec_wrapper(env, Opposed)
    seats = ~opposed.seats if opposed else True
    observations: Any = env.reset()
    infos, dones = None, None
    while True:
        turn = next_turn(env, player.roster, infos, dones)
        observations, _, dones, infos = env.step(player.act(observations, turn.masks, turn.acting & seats))
        yield


def _play_env(model: BaseAlgorithm, env: VecEnv, deterministic: bool) -> Iterator[None]:
    observations: Any = env.reset()
    state, dones, infos = None, np.ones(env.num_envs, bool), None
    reader = MaskReader(env) if takes_masks(model) else None
    while True:
        masks = reader.read(observations, infos, dones) if reader else None
        options: dict[str, Any] = {} if masks is None else {"action_masks": masks}
        actions, state = model.predict(observations, state, dones, deterministic, **options)
        observations, _, dones, infos = env.step(actions)
        yield


def evaluate(
    model: BaseAlgorithm | Player,
    env: VecEnv,
    n_episodes: int = 100,
    deterministic: bool = True,
    seed: int | None = 0,
    max_episode_steps: int = MAX_EPISODE_STEPS,
    stop_if_endless: bool = False,
    metrics: Sequence[str] = (),
) -> Evaluation:
    """Score a model. Each env owes a fixed share of the episodes, as the first to finish would be the short ones.

    :param model: any SB3 algorithm, or a player of all the agents.
    :param env: a monitored env, such as ``make_vec_env`` gives.
    :param n_episodes: how many to play.
    :param deterministic: False samples the actions.
    :param seed: picks the episodes and the sampled actions.
    :param max_episode_steps: a longer episode is cut, and counts with its score so far.
    :param stop_if_endless: play no more if the first episode of each env is cut.
    :param metrics: entries of an episode's last `info` to report, besides the monitor's keywords.
    """
    check_count("The number of episodes", n_episodes, most=MAX_EPISODES)
    check_count("max_episode_steps", max_episode_steps)
    if not has_monitor(env):
        raise ValueError("Evaluation reads its scores from a monitor. Use make_vec_env, or wrap the env in VecMonitor.")
    if (monitor := unwrap_vec_wrapper(env, EpisodeMonitor)) is None:
        env = monitor = EpisodeMonitor(env)
    assert isinstance(monitor, EpisodeMonitor)
    owed = (n_episodes + np.arange(monitor.num_envs)[::-1]) // monitor.num_envs
    episodes: list[_Episode] = []
    metrics = [metrics] if isinstance(metrics, str) else metrics
    with seeded_play(model, env, seed):
        while owed.any():
            for episode in _play_round(play(model, env, deterministic), monitor, owed, max_episode_steps):
                if not episodes:  # A slip in a name should cost one episode, and not all.
                    _metrics_of([episode], (), [name for name in metrics if name != "is_success"])
                episodes.append(episode)
            if stop_if_endless and all(episode.is_cut for episode in episodes):
                break
    return _evaluation_of(episodes, monitor.columns, metrics)


def _play_round(steps: Iterator[None], monitor: EpisodeMonitor, owed: np.ndarray, limit: int) -> Iterator[_Episode]:
    """Yield episodes and take them off `owed`. One env cannot be reset alone, so one that is cut sits out."""
    playing, next_check = set(owed.nonzero()[0].tolist()), limit
    for step, _ in enumerate(steps, 1):
        for index, info in monitor.ended:
            if index in playing:
                yield _Episode(info["episode"], info, False)
                owed[index] -= 1
                if not owed[index]:
                    playing.remove(index)
        if playing and step >= next_check:
            ages = monitor.n_steps - monitor.episode_starts
            for index in sorted(index for index in playing if ages[index] >= limit):
                yield _Episode(monitor.so_far(index), monitor.latest_infos[index], True)
                owed[index] -= 1
                playing.remove(index)
            next_check = step + limit - max((ages[index] for index in playing), default=0)
        if not playing:
            return


def _evaluation_of(episodes: Sequence[_Episode], columns: Sequence[str], wanted: Sequence[str]) -> Evaluation:
    scores = np.array([episode.record["r"] for episode in episodes], float)
    lengths = np.array([episode.record["l"] for episode in episodes])
    check_finite("the rewards of an evaluation", scores)
    successes = [episode.info.get("is_success") for episode in episodes]
    # Some envs mention success only when there is one.
    flags = [bool(success) for success in successes] if any(success is not None for success in successes) else []
    n_cut = sum(episode.is_cut for episode in episodes)
    return Evaluation(scores, lengths, n_cut, np.array(flags, bool), _metrics_of(episodes, columns, wanted))


def _metrics_of(episodes: Sequence[_Episode], columns: Sequence[str], wanted: Sequence[str]) -> dict[str, np.ndarray]:
    """The values of all that are wanted, and of those of the monitor's columns that hold numbers."""
    metrics = {}
    rows = [with_agent_metrics(each.info) | each.record for each in episodes] if wanted or columns else []
    for name in dict.fromkeys([*wanted, *columns]):
        values = [as_number(row.get(name)) for row in rows]
        if name == "is_success" and any(value is not None for value in values):
            values = [value or 0.0 for value in values]
        if None not in values:
            metrics[name] = np.array(values, float)
        elif name in wanted:
            raise _no_such_metric(name, rows[values.index(None)])
    return metrics


def _no_such_metric(name: str, entries: dict[str, Any]) -> ValueError:
    if name in entries:
        return ValueError(f"The metric {name} must be a number, and an episode's is {entries[name]!r:.60}.")
    numbers = [key for key, value in entries.items() if as_number(value) is not None and key not in _OUR_OWN_ENTRIES]
    remedy = f"An episode's last info must hold it, and one had {', '.join(numbers) or 'no numbers'}."
    return unknown_name("metric", name, numbers, remedy)


def evaluate_until_precise(
    play_episodes: Callable[[int, int], Evaluation], batch: int, max_steps: float, seed: int
) -> Evaluation:
    """Play batches of episodes until the mean is known to `PRECISION`, or `max_steps` allow no further batch.

    How many are played depends on scores and steps alone, so a seed repeats the result on any machine.

    :param play_episodes: given a number of episodes and a seed, plays them.
    """
    evaluation = play_episodes(batch, seed)
    while evaluation.n_cut < len(evaluation.scores):  # Episodes that never end are too dear to play more of.
        count, tolerance = len(evaluation.scores), PRECISION * abs(evaluation.mean)
        needed = _EPISODES_TO_JUDGE_NOISE
        if evaluation.margin > tolerance:  # The margin shrinks with the root of the count, which at most trebles.
            needed = max(needed, math.ceil(count * (evaluation.margin / max(tolerance, evaluation.margin / 1.7)) ** 2))
        affordable = min(max_steps / max(evaluation.lengths.mean(), 1), MAX_EPISODES)
        n_batches = min(math.ceil((needed - count) / batch), int((affordable - count) / batch))
        if n_batches < 1:
            break
        evaluation += play_episodes(n_batches * batch, derive_seed(seed, f"after {count} episodes"))
    return evaluation
