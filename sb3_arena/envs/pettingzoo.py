"""A PettingZoo `ParallelEnv` as one Gymnasium env that keeps our multi-agent contract."""

from importlib import import_module
from typing import Any, Literal

import gymnasium as gym
import numpy as np

from sb3_arena.common.checks import check_choice
from sb3_arena.common.masks import MASK_KEY
from sb3_arena.common.roster import SCORE_RULES, Roster
from sb3_arena.common.symmetry import Symmetries, as_symmetries
from sb3_arena.common.teams import Teams, kind_of

# The games of PettingZoo and mpe2 in which agents of different kinds play together. game: {kind: its team}
_ALLIES = {
    "simple_speaker_listener": {"speaker": "team", "listener": "team"},
    "simple_crypto": {"alice": "agent", "bob": "agent", "eve": "adversary"},
    "simple_world_comm": {"leadadversary": "adversary"},
    "collect_treasure": {"collector": "team", "deposit": "team"},
    "knights_archers_zombies": {"archer": "team", "knight": "team"},
    "hanabi": {"player": "team"},
    "entombed_cooperative": {"first": "team", "second": "team"},
}


class PettingZooEnv(gym.Env):
    """One match of a game whose agents move at the same time. Their spaces may differ, and they may leave or join.

    :param env: a `ParallelEnv`; or, to make one from `kwargs`, a module with `parallel_env` or an id in PettingZoo's
        registry, such as "sisl/multiwalker-v10".
    :param score: how the episode totals of a team's agents make its score: "sum" (the default), "mean", "max" or "min".
    :param symmetry: declared for MADDPG. By default, the `symmetry` attribute of `env`, if it has one.
    :param teams: each team's agents, by name or by kind, as in `{"red": ["scout", "tank_0"], "blue": "tank_1"}`. By
        default, the `teams` attribute of `env`; or else agents whose names differ only by a number are a team.
        False makes one team of all.
    :param flatten_images: give images as rows of numbers, like other observations (False).
    :param kwargs: the game's own arguments.
    """

    metadata = {"render_modes": ["human", "rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        env: Any,
        score: str = "sum",
        symmetry: Symmetries | None = None,
        teams: Teams | Literal[False] | None = None,
        flatten_images: bool = False,
        **kwargs: Any,
    ) -> None:
        check_choice("score", score, SCORE_RULES)
        if isinstance(env, str):
            env = _make(env, kwargs)
        elif kwargs:
            raise ValueError(f"The env is already made, so it cannot take {', '.join(kwargs)}. Pass its module's name.")
        if hasattr(env, "agent_iter") and env.metadata.get("is_parallelizable"):
            env = import_module("pettingzoo.utils").aec_to_parallel(env)
        if hasattr(env, "agent_iter") or not hasattr(env, "possible_agents"):
            raise ValueError(f"PettingZooEnv needs a ParallelEnv, not {type(env).__name__}. Use parallel_env().")
        self.env, self.score = env, score
        self.roster = game_roster(env, teams, keeps_images=not flatten_images)
        self.n_agents = len(self.roster)
        self.observation_space, self.action_space = self.roster.observation_space, self.roster.action_space
        self.symmetry = as_symmetries(getattr(env.unwrapped, "symmetry", None) if symmetry is None else symmetry)
        self.cooperative = getattr(env.unwrapped, "cooperative", False) and not self.roster.has_rivals
        self.metadata = {"render_modes": [], **getattr(env, "metadata", {})}
        self.render_mode = getattr(env, "render_mode", None)
        self._totals = np.zeros(self.n_agents)
        self._acting = self._out = np.zeros(self.n_agents, bool)
        self._mask: np.ndarray | None = None
        #: Each agent's latest info, so that the metrics of one that has died last until the match ends.
        self._infos: dict[Any, Any] = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        observations, infos = self.env.reset(seed=seed, options=options)
        self._totals, self._out, self._infos = np.zeros(self.n_agents), np.zeros(self.n_agents, bool), {}
        return self._begin_turn({name: observations[name] for name in self.env.agents if name in observations}, infos)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        roster = self.roster
        actions = roster.split_action(action, self._acting.nonzero()[0].tolist(), self._mask)
        observations, rewards, terminations, truncations, infos = self.env.step(actions)

        dead = {name for name, flag in terminations.items() if flag}
        cut = {name for name, flag in truncations.items() if flag} - dead
        playing = [name for name in self.env.agents if name not in dead and name not in cut]
        # Those whom the time limit stops at the very end are survivors, who could have gone on.
        still_in = playing or [name for name in cut if not self._out[roster.position(name)]]
        self._out = (self._out | self._acting | roster.flags(dead | cut)) & ~roster.flags(still_in)
        observation, info = self._begin_turn(
            {name: observations[name] for name in still_in if name in observations}, infos
        )
        if not still_in:
            observation = roster.join_observations(observations)

        agent_rewards = np.zeros(self.n_agents, np.float32)
        for name, reward in rewards.items():
            agent_rewards[roster.position(name)] = reward
        self._totals += agent_rewards
        info.update(roster.scores(self._totals, self.score), agent_rewards=agent_rewards)
        return observation, float(agent_rewards.sum()), not still_in, bool(still_in) and not playing, info

    def _begin_turn(self, observations: dict[Any, Any], infos: dict[Any, Any]) -> tuple[np.ndarray, dict[str, Any]]:
        """The joint observation and the info, given the observations of those who act next."""
        self._acting, self._mask = self.roster.flags(observations), self.roster.join_masks(observations, infos)
        self._infos = {**self._infos, **infos}
        info: dict[str, Any] = {"agent_infos": self._infos, "agents_acting": self._acting, "agents_out": self._out}
        if self._mask is not None:
            info[MASK_KEY] = self._mask
        return self.roster.join_observations(observations), info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


def game_roster(env: Any, teams: Teams | Literal[False] | None = None, keeps_images: bool = True) -> Roster:
    """The agents of a PettingZoo game, simultaneous or turn-based, in the order of its `possible_agents`."""
    names, game = list(env.possible_agents), env.unwrapped
    if teams is False:
        roster = game_roster(env, None, keeps_images)
        return game_roster(env, {"team": names}, keeps_images) if roster.has_rivals else roster
    if teams is None and isinstance(getattr(game, "teams", None), dict):
        teams = game.teams
    elif teams is None and getattr(game, "cooperative", False):
        teams = {"team": names}
    elif teams is None and (allies := _ALLIES.get(getattr(game, "metadata", {}).get("name", "").rpartition("_v")[0])):
        sides = [allies.get(kind_of(name), kind_of(name)) for name in names]
        teams = {team: [name for name, side in zip(names, sides, strict=True) if side == team] for team in sides}
    return Roster.of(names, map(env.observation_space, names), map(env.action_space, names), teams, keeps_images)


def _make(name: str, kwargs: dict[str, Any]) -> Any:
    if name.endswith(".py") or ":" in name:
        meant = name.partition(":")[0].removesuffix(".py").replace("/", ".")
        raise ValueError(f"Name a module that has parallel_env() or env(), and no file or class: pettingzoo:{meant}.")
    try:
        if "/" in name:
            return import_module("pettingzoo").make("parallel", name, **kwargs)
        module = import_module(name)
    except ModuleNotFoundError as error:
        raise ValueError(f"The PettingZoo env {name!r} needs the module {error.name!r}. Install it.") from error
    if not hasattr(module, "parallel_env"):
        raise ValueError(f"{name} has no parallel_env(). Name a module such as mpe2.simple_spread_v4.")
    return module.parallel_env(**kwargs)
