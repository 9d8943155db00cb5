"""A PettingZoo `ParallelEnv` as one Gymnasium env that keeps our multi-agent contract."""

from importlib import import_module
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_arena.common.checks import check_choice
from sb3_arena.common.symmetry import Symmetries, as_symmetries

_SCORES: dict[str, Any] = {"sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min}


class PettingZooEnv(gym.Env):
    """Stacks the agents' observations and actions, in the order of `possible_agents`.

    :param env: a `ParallelEnv`; or, to make one from `kwargs`, a module with `parallel_env` or an id in PettingZoo's
        registry, such as "sisl/multiwalker-v9".
    :param score: how the agents' episode totals make the match's score: "sum", "mean", "max" or "min".
    :param symmetry: declared for MADDPG. By default, the `symmetry` attribute of `env`, if it has one.
    """

    metadata = {"render_modes": ["human", "rgb_array"]}  # noqa: RUF012

    def __init__(self, env: Any, score: str = "sum", symmetry: Symmetries | None = None, **kwargs: Any) -> None:
        check_choice("score", score, _SCORES)
        if isinstance(env, str):
            env = _make(env, kwargs)
        elif kwargs:
            raise ValueError(f"The env is already made, so it cannot take {', '.join(kwargs)}. Pass its module's name.")
        if hasattr(env, "agent_iter") or not hasattr(env, "possible_agents"):
            raise ValueError(f"PettingZooEnv needs a ParallelEnv, not {type(env).__name__}. Use parallel_env().")
        self.env, self.score = env, score
        self.agents = list(env.possible_agents)
        self.n_agents = len(self.agents)
        self._observation_spaces = [env.observation_space(agent) for agent in self.agents]
        self._action_spaces = [env.action_space(agent) for agent in self.agents]
        for agent, space in zip(self.agents, self._action_spaces, strict=True):
            if not isinstance(space, spaces.Box):
                raise ValueError(
                    f"Actions must be continuous, and those of {agent!r} are {space}. "
                    "Many PettingZoo envs take continuous_actions=True."
                )
        self.observation_space = self._stack("observation", self._observation_spaces)
        self.action_space = self._stack("action", self._action_spaces)
        self.symmetry = as_symmetries(getattr(env.unwrapped, "symmetry", None) if symmetry is None else symmetry)
        for each in self.symmetry:
            each.check_spaces(self.observation_space, self.action_space)
        self.cooperative = getattr(env.unwrapped, "cooperative", False)
        self.metadata = {"render_modes": [], **getattr(env, "metadata", {})}
        self.render_mode = getattr(env, "render_mode", None)
        self._totals = np.zeros(self.n_agents)

    def _stack(self, kind: str, agent_spaces: list[spaces.Space]) -> spaces.Box:
        boxes: list[Any] = [spaces.flatten_space(space) for space in agent_spaces]
        if len({box.shape for box in boxes}) > 1:
            sizes = ", ".join(f"{agent}: {box.shape[0]}" for agent, box in zip(self.agents, boxes, strict=True))
            raise ValueError(
                f"Every agent needs the same number of {kind} values, and these differ ({sizes}). "
                "Pad them to one size with a wrapper first."
            )
        low, high = np.array([[box.low for box in boxes], [box.high for box in boxes]], np.float32)
        return spaces.Box(low, high)

    def _join(self, observations: dict[Any, Any]) -> np.ndarray:
        self._require_all([agent for agent in self.agents if agent not in observations])
        pairs = zip(self._observation_spaces, self.agents, strict=True)
        return np.array([spaces.flatten(space, observations[agent]) for space, agent in pairs], np.float32)

    @staticmethod
    def _require_all(absent: list[Any]) -> None:
        if absent:
            raise ValueError(
                f"All agents must play every step of an episode, and {absent} left early or joined late. "
                "End the episode for all at once, or keep absent agents in it with blank observations."
            )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        observations, infos = self.env.reset(seed=seed, options=options)
        self._totals[:] = 0
        return self._join(observations), {"agent_infos": infos}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        parts = zip(self.agents, self._action_spaces, action, strict=True)
        actions = {agent: np.asarray(values, space.dtype).reshape(space.shape) for agent, space, values in parts}
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        observation = self._join(observations)
        finished = [agent for agent in self.agents if terminations[agent] or truncations[agent]]
        if len(finished) < self.n_agents:
            self._require_all(finished)
        agent_rewards = np.array([rewards[agent] for agent in self.agents], np.float32)
        self._totals += agent_rewards
        score = float(_SCORES[self.score](self._totals))
        info = {"agent_rewards": agent_rewards, "match_score": score, "agent_infos": infos}
        terminated = any(terminations[agent] for agent in finished)
        return observation, float(agent_rewards.sum()), terminated, bool(finished) and not terminated, info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


def _make(name: str, kwargs: dict[str, Any]) -> Any:
    try:
        if "/" in name:
            return import_module("pettingzoo").make("parallel", name, **kwargs)
        module = import_module(name)
    except ModuleNotFoundError as error:
        raise ValueError(f"The PettingZoo env {name!r} needs the module {error.name!r}. Install it.") from error
    if not hasattr(module, "parallel_env"):
        raise ValueError(f"{name} has no parallel_env(). Name a module such as mpe2.simple_spread_v4.")
    return module.parallel_env(**kwargs)
