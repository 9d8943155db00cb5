"""A model that is ready to play, with the envs that it plays on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_wrapper

from sb3_arena.common.algorithm import global_generators_kept
from sb3_arena.common.checks import check_count
from sb3_arena.common.monitor import EpisodeMonitor
from sb3_arena.common.roster import Roster
from sb3_arena.common.scores import TEAM
from sb3_arena.common.wrapper_statistics import WrapperStatistics
from sb3_arena.envs.players import ModelPlayer, Player, outer_statistics
from sb3_arena.zoo.configs.config import Config
from sb3_arena.zoo.configs.env_ids import plays_deterministically
from sb3_arena.zoo.runs.evaluation import MAX_EPISODE_STEPS, Evaluation, check_playable, evaluate
from sb3_arena.zoo.runs.normalization import Statistics
from sb3_arena.zoo.runs.opponents import facing, judge, random_play, rivals_in, teams_to_play
from sb3_arena.zoo.runs.options import MAX_EPISODES

MAX_EVALUATION_ENVS = 1024
#: Beyond this many, making another single env costs more than a shared `predict` saves.
_MOST_SINGLE_ENVS = 10

#: Given a number of episodes and a seed, plays them.
PlayEpisodes = Callable[..., Evaluation]


class Agent(ABC):
    """What `load_agent` gives. It owns the envs that it makes, so use it in a ``with`` block.

    :param seed: picks the episodes of evaluations, unless they are told otherwise.
    :param n_eval_envs: parallel envs for evaluation. None picks a number that suits the env.
    """

    model: BaseAlgorithm
    #: What the model was trained with, if it is from a run.
    config: Config | None = None
    #: The file that the model came from, if any.
    path: Path | None = None
    #: False for a lone model that was given no env.
    has_env = True

    def __init__(self, seed: int = 0, n_eval_envs: int | None = None) -> None:
        check_count("seed", seed, least=0)
        if n_eval_envs is not None:
            check_count("n_eval_envs", n_eval_envs)
        self.seed, self.n_eval_envs = seed, n_eval_envs
        self._eval_envs: dict[int, VecEnv] = {}
        self._random_play: Evaluation | None = None

    @property
    @abstractmethod
    def env_id(self) -> str | None:
        """None if the env was given as an object, or not at all."""

    @property
    @abstractmethod
    def algo(self) -> str:
        """The algorithm's name, as for ``--algo``."""

    @abstractmethod
    def _make_evaluation_env(self, n_envs: int) -> VecEnv: ...

    def _usual_n_envs(self) -> int:
        """How many copies of the env ran side by side in training."""
        return 1

    def only_team(self) -> str | None:
        """The one team that the model learned to play, if it did not learn all."""
        return None

    def teams_in(self, env: VecEnv, team: str | None = None, opponent: Any = None) -> list[str]:
        """The rival teams that the model plays, if the env has any.

        :param env: what is played.
        :param team: the user's choice.
        :param opponent: likewise. An env without rivals refuses both.
        """
        return teams_to_play(env, team or (self.only_team() if rivals_in(env) else None), opponent)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the envs that it has made."""
        while self._eval_envs:
            close_env(self._eval_envs.popitem()[1])

    def statistics(self) -> Statistics:
        """Those of the config's normalising wrappers, as they belong to the model as it is now."""
        return {}

    def outer_statistics(self) -> WrapperStatistics | None:
        """Those by which observations are standardised before they reach the model's ``predict``."""
        return outer_statistics(self.model)

    def wrapper_statistics(self) -> WrapperStatistics | None:
        """What turns raw observations into the policy's, be it a wrapper's doing or the model's. It opens no env."""
        return self.outer_statistics() or getattr(self.model, "wrapper_statistics", None)

    def as_player(self, roster: Roster, rng: np.random.Generator, deterministic: bool) -> Player:
        """The model as an opponent in another's game.

        :param roster: that game's agents.
        :param rng: for sampling its actions.
        :param deterministic: False samples them.
        """
        return ModelPlayer(roster, self.model, rng, deterministic, self.outer_statistics())

    def plays_deterministically(self, deterministic: bool | None = None) -> bool:
        """Whether to take the likeliest actions.

        :param deterministic: the user's choice. None is True, except on MiniGrid and, but for `PongPolicy`, on Atari.
        """
        if deterministic is None:
            return self.env_id is None or bool(atari_wrapper_of(self.model)) or plays_deterministically(self.env_id)
        return deterministic

    def evaluation_env(self, n_episodes: int) -> VecEnv:
        """Parallel envs with the model's present statistics, frozen. They are kept for reuse.

        :param n_episodes: how many they are to play.
        """
        most = self.n_eval_envs or self._usual_n_envs()
        env = self._kept_env(_even_envs(n_episodes, most))
        if self.n_eval_envs is None and most < min(n_episodes, more := _harmless_copies(env)):
            env = self._kept_env(_even_envs(n_episodes, more))
        check_playable(self.model, env, self.env_id or "the env")
        return env

    def _kept_env(self, n_envs: int) -> VecEnv:
        if n_envs not in self._eval_envs:
            with global_generators_kept():
                self._eval_envs[n_envs] = self._make_evaluation_env(n_envs)
        return self._eval_envs[n_envs]

    def evaluate(
        self,
        n_episodes: int = 100,
        seed: int | None = None,
        deterministic: bool | None = None,
        max_episode_steps: int = MAX_EPISODE_STEPS,
        *,
        team: str | None = None,
        opponent: Any = None,
        metrics: Sequence[str] = (),
    ) -> Evaluation:
        """Score the model on a separate env. This never changes how it trains, so a callback may call it.

        :param n_episodes: how many to play, for each team that the model plays.
        :param seed: picks the episodes. None derives one from the agent's, unrelated to the training episodes.
        :param deterministic: None is True, except on Atari and MiniGrid.
        :param max_episode_steps: a longer episode is cut, and counts with its score so far.
        :param team: where there are rivals, the one to play and to score. None plays each in turn.
        :param opponent: plays the other teams: "random", "self", a model, an `Agent` or a function. None is "random".
        :param metrics: entries of an episode's last ``info`` to report, besides the monitor's keywords.
        """
        check_count("The number of episodes", n_episodes, most=MAX_EPISODES)
        seed = self.seed if seed is None else seed
        env, options = self.evaluation_env(n_episodes), {"max_episode_steps": max_episode_steps, "metrics": metrics}
        return self._judge(env, lambda play: play(n_episodes, seed, **options), deterministic, team, opponent)

    def _judge(
        self,
        env: VecEnv,
        measure: Callable[[PlayEpisodes], Evaluation],
        deterministic: bool | None = None,
        team: str | None = None,
        opponent: Any = None,
    ) -> Evaluation:
        """Measure the model once, or where there are rivals, once for each team that it is to play."""
        deterministic = self.plays_deterministically(deterministic)

        def play(side: str | None, n_episodes: int, seed: int, **options: Any) -> Evaluation:
            with facing(env, side, opponent, seed, deterministic):
                result = evaluate(self.model, env, n_episodes, deterministic, seed, **options)
            return result if side is None else result.scored_by(TEAM + side)

        teams, roster = self.teams_in(env, team, opponent), rivals_in(env)
        if roster is None or team is not None:
            return measure(partial(play, team))
        if self._random_play is None:  # On one env, as the number of envs would decide which matches are played.
            self._random_play = random_play(unwrap_vec_wrapper(self.evaluation_env(1), EpisodeMonitor) or env)
        return judge(lambda side: measure(partial(play, side)), teams, roster, self._random_play)


def atari_wrapper_of(model: BaseAlgorithm) -> Any:
    """The wrapper through which the model's policy plays an Atari game, if it has one of its own."""
    return getattr(getattr(model, "policy", None), "atari_wrapper", None)


def close_env(env: VecEnv) -> None:
    # Worker processes get a terminal's Ctrl-C too, and may be gone. A full disk has been reported already.
    with suppress(EOFError, OSError):
        env.close()


def are_envs_cheap(env: VecEnv) -> bool:
    """Whether a further parallel env costs next to nothing, as in a batched simulator."""
    return getattr(env.unwrapped, "has_cheap_envs", False)


def spec_of_copies(env: VecEnv) -> EnvSpec | None:
    """What its parallel envs were made from, if they are single envs that share this process."""
    return env.unwrapped.envs[0].unwrapped.spec if isinstance(env.unwrapped, DummyVecEnv) else None


def _harmless_copies(env: VecEnv) -> int:
    """Copies of a user's env may be heavy or may share state, so only envs that we know get more than they had."""
    if are_envs_cheap(env):
        return MAX_EVALUATION_ENVS
    spec = spec_of_copies(env) if env.render_mode is None else None
    is_known = spec and (str(spec.entry_point).startswith("gymnasium.envs.") or spec.id.startswith("pettingzoo:mpe2."))
    return _MOST_SINGLE_ENVS if is_known else 1


def _even_envs(n_episodes: int, most: int) -> int:
    """The fewest envs that play the episodes in as few turns as ``most`` envs would."""
    return math.ceil(n_episodes / math.ceil(n_episodes / most))


def check_device(device: str) -> None:
    try:
        if device != "auto":
            th.empty(0, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"Cannot use the device {device!r}: {error}") from error
