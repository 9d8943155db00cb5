"""Scoring a model on whole episodes, in all envs at once and without favouring short ones."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_wrapper

from sb3_arena.common.algorithm import global_generators_kept
from sb3_arena.common.checks import check_count, check_finite
from sb3_arena.common.masks import MaskReader
from sb3_arena.common.monitor import EpisodeMonitor, has_monitor
from sb3_arena.common.seeding import derive_seed
from sb3_arena.common.statistics import margin_of_error
from sb3_arena.common.threads import torch_threads
from sb3_arena.zoo.runs.options import MAX_EPISODES

#: Above Atari's customary 27,000 steps.
MAX_EPISODE_STEPS = 30_000
#: An evaluation has played enough once its 95% interval reaches no further than this share of its mean.
PRECISION = 0.02
#: Fewer episodes than this can all miss a rare outcome, and so hide the noise.
_EPISODES_TO_JUDGE_NOISE = 100


@dataclass(frozen=True)
class Evaluation:
    """The episodes that a model played.

    :param scores: one for each episode.
    :param lengths: one for each episode.
    :param n_cut: how many were ended by the evaluation's own step limit.
    :param successes: each episode's last `info["is_success"]`. Empty if the env reports none.
    """

    scores: np.ndarray
    lengths: np.ndarray
    n_cut: int = 0
    successes: np.ndarray = field(default_factory=lambda: np.empty(0))

    @property
    def mean(self) -> float:
        return float(self.scores.mean())

    @property
    def std(self) -> float:
        return float(self.scores.std())

    @property
    def margin(self) -> float:
        """Half the width of the mean's 95% interval."""
        return margin_of_error(self.scores)

    @property
    def success_rate(self) -> float | None:
        return float(self.successes.mean()) if len(self.successes) else None

    def __add__(self, other: "Evaluation") -> "Evaluation":
        scores, lengths = np.append(self.scores, other.scores), np.append(self.lengths, other.lengths)
        return Evaluation(scores, lengths, self.n_cut + other.n_cut, np.append(self.successes, other.successes))

    def __str__(self) -> str:
        count, low, high = len(self.scores), self.mean - self.margin, self.mean + self.margin
        notes = [f"95% interval {low:.2f} to {high:.2f}", f"standard deviation {self.std:.2f}"] if count > 1 else []
        notes += [] if self.success_rate is None else [f"{self.success_rate:.0%} successes"]
        notes += [f"{self.n_cut} cut short at the step limit"] if self.n_cut else []
        return f"{self.mean:.2f} over {count:,} episode{'s' * (count > 1)}" + (
            f" ({', '.join(notes)})" if notes else ""
        )


class _Episode(NamedTuple):
    score: float
    length: int
    is_cut: bool
    success: Any


@contextmanager
def seeded_play(model: BaseAlgorithm, env: VecEnv, seed: int | None) -> Iterator[None]:
    """Seed the env and the model's sampling, and afterwards leave every generator as training had it."""
    policy: Any = model.policy
    own_generator = getattr(policy, "rng", None)
    with global_generators_kept(), torch_threads(1):
        set_random_seed(derive_seed(seed, "evaluation globals"))
        env.seed(derive_seed(seed, "evaluation env"))
        if own_generator:
            policy.rng = np.random.default_rng(derive_seed(seed, "evaluation actions"))
        try:
            yield
        finally:
            if own_generator:
                policy.rng = own_generator


def play(model: BaseAlgorithm, env: VecEnv, deterministic: bool) -> Iterator[None]:
    """Reset the env, then pause after each step, without end. The env's monitor tells what happened."""
    if env.env_is_wrapped(EpisodicLifeEnv)[0]:  # Its reset would carry on the game that an earlier call left.
        env.env_method("set_wrapper_attr", "was_real_done", True)
    observations: Any = env.reset()
    state, dones, infos = None, np.ones(env.num_envs, bool), None
    obeys_masks = "action_masks" in inspect.signature(getattr(model.policy, "predict", model.predict)).parameters
    reader = MaskReader(env) if obeys_masks else None
    while True:
        masks = reader.read(observations, infos, dones) if reader else None
        options: dict[str, Any] = {} if masks is None else {"action_masks": masks}
        actions, state = model.predict(observations, state, dones, deterministic, **options)
        observations, _, dones, infos = env.step(actions)
        yield


def evaluate(
    model: BaseAlgorithm,
    env: VecEnv,
    n_episodes: int = 100,
    deterministic: bool = True,
    seed: int | None = 0,
    max_episode_steps: int = MAX_EPISODE_STEPS,
    stop_if_endless: bool = False,
) -> Evaluation:
    """Score a model. Each env owes a fixed share of the episodes, as the first to finish would be the short ones.

    :param model: any SB3 algorithm.
    :param env: a monitored env, such as ``make_vec_env`` gives.
    :param n_episodes: how many to play.
    :param deterministic: False samples the actions.
    :param seed: picks the episodes and the sampled actions.
    :param max_episode_steps: a longer episode is cut, and counts with its score so far.
    :param stop_if_endless: play no more if the first episode of each env is cut.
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
    with seeded_play(model, env, seed):
        while owed.any():
            episodes += _play_round(play(model, env, deterministic), monitor, owed, max_episode_steps)
            if stop_if_endless and all(episode.is_cut for episode in episodes):
                break
    return _evaluation_of(episodes)


def _play_round(steps: Iterator[None], monitor: EpisodeMonitor, owed: np.ndarray, limit: int) -> Iterator[_Episode]:
    """Yield episodes and take them off `owed`. One env cannot be reset alone, so one that is cut sits out."""
    playing, next_check = set(owed.nonzero()[0].tolist()), limit
    for step, _ in enumerate(steps, 1):
        for index, info in monitor.ended:
            if index in playing:
                yield _Episode(info["episode"]["r"], info["episode"]["l"], False, info.get("is_success"))
                owed[index] -= 1
                if not owed[index]:
                    playing.remove(index)
        if playing and step >= next_check:
            ages = monitor.n_steps - monitor.episode_starts
            for index in sorted(index for index in playing if ages[index] >= limit):
                record = monitor.so_far(index)
                yield _Episode(record["r"], record["l"], True, monitor.latest_infos[index].get("is_success"))
                owed[index] -= 1
                playing.remove(index)
            next_check = step + limit - max((ages[index] for index in playing), default=0)
        if not playing:
            return


def _evaluation_of(episodes: Sequence[_Episode]) -> Evaluation:
    scores, lengths, cuts, successes = zip(*episodes, strict=True)
    check_finite("the rewards of an evaluation", scores)
    # Some envs mention success only when there is one.
    flags = [bool(success) for success in successes] if any(success is not None for success in successes) else []
    return Evaluation(np.array(scores, float), np.array(lengths), sum(cuts), np.array(flags, bool))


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
