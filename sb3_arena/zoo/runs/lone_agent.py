"""A model that belongs to no run: an object, or a file that Python saved."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_arena.common.algorithm import ArenaAlgorithm
from sb3_arena.common.errors import explained
from sb3_arena.common.labels import labels_of
from sb3_arena.common.monitor import monitored
from sb3_arena.common.multi_agent import roster_of
from sb3_arena.common.wrapper_statistics import WrapperStatistics
from sb3_arena.envs.agent_slots import AgentsAsSlots
from sb3_arena.envs.foreign import as_vec_env
from sb3_arena.envs.make import make_vec_env
from sb3_arena.envs.players import fits, outer_statistics
from sb3_arena.envs.resolve import is_bare_atari
from sb3_arena.envs.self_play.one_side import OneSide
from sb3_arena.envs.self_play.opponents import PastSelves
from sb3_arena.zoo.configs.algorithms import ALGORITHMS, OWN_ALGORITHMS, algorithm_class
from sb3_arena.zoo.runs.agent_base import Agent, atari_wrapper_of, check_device, spec_of_copies
from sb3_arena.zoo.runs.agent_file import read_kind, read_state
from sb3_arena.zoo.runs.loading import load_lone_model
from sb3_arena.zoo.runs.normalization import as_wrapper_statistics, statistics_of


class LoneAgent(Agent):
    """A model with no config. It gets the normalisation that it was trained with, and `PongPolicy` its input.

    :param model: any SB3 algorithm.
    :param env: an id, or an env object, which is not closed. None serves where nothing is played.
    :param env_kwargs: for an id.
    :param statistics: those that standardise its observations. None asks the model.
    :param seed: picks the episodes of evaluations.
    :param n_eval_envs: parallel envs to make from an id. None picks a number that suits the env.
    """

    def __init__(
        self,
        model: BaseAlgorithm,
        env: Any = None,
        env_kwargs: Mapping[str, Any] | None = None,
        statistics: WrapperStatistics | None = None,
        seed: int = 0,
        n_eval_envs: int | None = None,
    ) -> None:
        super().__init__(seed, n_eval_envs)
        if env_kwargs and not isinstance(env, str):
            raise ValueError("env_kwargs go with the id of an env. Give one with --env.")
        self.model, self.has_env, self._statistics = model, env is not None, statistics
        self._wrapper = atari_wrapper_of(model) if atari_wrapper_of(model) and is_bare_atari(env) else None
        if env is not None and not isinstance(env, str):
            env = _as_played(self._wrapper(env) if self._wrapper else env)
        self._env: Any = env
        self._env_kwargs = dict(env_kwargs or {})

    @property
    def env_id(self) -> str | None:
        return self._env if isinstance(self._env, str) else None

    @property
    def algo(self) -> str:
        names = {path.rpartition(".")[2]: name for name, path in ALGORITHMS.items()}
        classes = [kind.__name__ for kind in type(self.model).__mro__]
        return next((names[name] for name in classes if name in names), classes[0])

    def outer_statistics(self) -> WrapperStatistics | None:
        return self._statistics or outer_statistics(self.model)

    def only_team(self) -> str | None:
        return labels_of(self.model.action_space).get("team") if hasattr(self.model, "action_space") else None

    def _usual_n_envs(self) -> int:
        own = getattr(self.model, "env", None)
        spec = own and spec_of_copies(own)
        return own.unwrapped.num_envs if own and spec and spec.id == str(self.env_id).rpartition(":")[2] else 1

    def _kept_env(self, n_envs: int) -> VecEnv:
        if self._env is None:
            raise ValueError(
                f"{self.path or 'The model'} belongs to no run, so say what it is to play, as in --env CartPole-v1, "
                'or in Python env="CartPole-v1".'
            )
        # The statistics are laid on anew, as the model may have trained since.
        env = super()._kept_env(n_envs) if self.env_id else self._env
        statistics = self.outer_statistics()
        if statistics is None or WrapperStatistics.of(env) is not None:
            return env
        if not fits(self.model, env.observation_space, env.action_space) and len(roster_of(env)) > 1:
            env = AgentsAsSlots(env)
        # An env that does not fit is refused later, with the spaces in the message.
        return statistics.wrap(env) if fits(self.model, env.observation_space, env.action_space) else env

    def _make_evaluation_env(self, n_envs: int) -> VecEnv:
        with explained(f"Cannot make {self._env}", gym.error.Error):
            return make_vec_env(self._env, n_envs, self.seed, self._env_kwargs, wrapper_class=self._wrapper)


def _as_played(env: Any) -> VecEnv:
    """A monitored VecEnv. Self-play is taken off unless its opponent is fixed, as past selves are no yardstick."""
    venv = as_vec_env(env)
    side = venv.unwrapped
    return monitored(side.matches if isinstance(side, OneSide) and isinstance(side.opponents, PastSelves) else venv)


def algorithm_of(path: Path, algo: str | None) -> str:
    """The name of the algorithm in a file. One of SB3's is a pickle, which is opened only on the user's word."""
    kind = read_kind(path)
    if kind is None:
        if algo is None or algo in OWN_ALGORITHMS:
            raise ValueError(
                f"{path} was not saved by sb3_arena. If it is SB3's, name its algorithm, as in --algo ppo. "
                "SB3's files can run code when they are opened, so open only those that you trust."
            )
        return algo
    if kind.lower() not in OWN_ALGORITHMS:
        raise ValueError(f"{path} holds a {kind:.40}, which is no model of ours. Load it in Python, and pass that.")
    if algo not in (None, kind.lower()):
        raise ValueError(f"{path} is a model of {kind.lower()}, not {algo}. Leave out --algo.")
    return kind.lower()


def open_lone_file(
    path: Path, algo: str, device: str, allow_pickle: bool, vec_normalize: str | Path | None
) -> tuple[BaseAlgorithm, WrapperStatistics | None]:
    """The model, and for one of SB3's, the statistics that its observations need. Ours know their own."""
    check_device(device)
    algorithm = algorithm_class(algo)
    is_ours = issubclass(algorithm, ArenaAlgorithm)
    if is_ours and vec_normalize:
        raise ValueError(f"A model of {algo} holds its own statistics, so leave out --vec-normalize.")
    model = load_lone_model(algorithm, path, device, allow_pickle)
    if is_ours:
        return model, None
    if vec_normalize:
        return model, _pickled_statistics(Path(vec_normalize))
    state = read_state(path)
    # Only behind VecNormalize does an on-policy model keep this. An off-policy one always does, so it gives no hint.
    if not state and isinstance(model, OnPolicyAlgorithm) and model._last_original_obs is not None:
        raise ValueError(
            f"{path} was trained behind VecNormalize, whose statistics SB3 keeps apart. "
            "Give the file that VecNormalize.save wrote with --vec-normalize FILE."
        )
    return model, as_wrapper_statistics(state.get("statistics", {}))


def _pickled_statistics(path: Path) -> WrapperStatistics | None:
    try:
        wrapper = pickle.loads(path.read_bytes())
    except (pickle.UnpicklingError, EOFError, ValueError, LookupError):
        wrapper = None
    if not isinstance(wrapper, VecNormalize):
        raise ValueError(f"{path} is damaged, or is not what VecNormalize.save writes.")
    settings = {"clip_obs": wrapper.clip_obs, "epsilon": wrapper.epsilon}
    return as_wrapper_statistics(statistics_of([wrapper]), settings)
