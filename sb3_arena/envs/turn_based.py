"""PettingZoo's turn-based (AEC) games as a VecEnv of matches, in which a step is one move."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial
from importlib import import_module
from typing import Any, Literal, Self

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_arena.common.checks import check_choice, check_count
from sb3_arena.common.features import flatten
from sb3_arena.common.masks import MASK_KEY, as_masks
from sb3_arena.common.multi_agent import Turn
from sb3_arena.common.roster import SCORE_RULES
from sb3_arena.common.teams import Teams
from sb3_arena.envs.pettingzoo import game_roster

#: Enough for one pass of a network over all of them to cost less than their moves.
DEFAULT_MATCHES = 32
_NO_VALUES = np.empty(0)


def is_turn_based(env: Any) -> bool:
    """Whether this object is an AEC env, other than a simultaneous game in that form."""
    return hasattr(type(env), "agent_iter") and not getattr(env, "metadata", {}).get("is_parallelizable")


def turn_based_maker(env_id: str) -> Callable[..., Any] | None:
    """What makes the game, if the id is that of a PettingZoo game with no simultaneous form."""
    prefix, _, name = env_id.partition(":")
    if prefix != "pettingzoo" or not name or name.endswith(".py"):
        return None
    with suppress(ModuleNotFoundError):  # The adapter for simultaneous games tells what to install.
        if "/" not in name:
            module = import_module(name)
            return None if hasattr(module, "parallel_env") else getattr(module, "env", None)
        pettingzoo, errors = import_module("pettingzoo"), import_module("pettingzoo.env_registry.exceptions")
        for form in "parallel", "aec":
            with suppress(errors.PettingZooRegistryError):
                spec = pettingzoo.spec(form, name)
                return partial(pettingzoo.make, form, spec) if form == "aec" else None
    return None


def _without_checks(game: Any) -> tuple[Any, float]:
    """The game inside PettingZoo's checking wrappers, which cost more than it does, and an illegal move's pay."""
    wrappers, illegal_reward = import_module("pettingzoo.utils.wrappers"), -1.0
    checks = wrappers.OrderEnforcingWrapper, wrappers.AssertOutOfBoundsWrapper, wrappers.TerminateIllegalWrapper
    while type(game) in checks:
        # The wrapper has no public name for its reward, and prints a warning whenever it pays it. A test pins this.
        game, illegal_reward = game.env, vars(game).get("_illegal_value", illegal_reward)
    return game, illegal_reward


def _rows(observations: list[Any], space: spaces.Space) -> np.ndarray:
    """As `spaces.flatten` on each, in a fraction of the time."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return np.hstack([_rows([each[key] for each in observations], part) for key, part in parts])
    batch = np.array(observations)
    if batch.size != len(batch) * math.prod(space.shape or ()):
        raise ValueError(f"The game gave an observation of shape {batch.shape[1:]}, and its space is {space}.")
    return flatten(batch, space)


class TurnBasedVecEnv(VecEnv):
    """Keeps the multi-agent contract, with one agent acting at a time. It can also step only some of its matches.

    A move that the mask forbids ends the match, and costs its maker 1 or what a `TerminateIllegalWrapper` says.

    :param games: one `AECEnv` for each match.
    :param score: how the episode totals of a team's agents make its score: "sum", "mean", "max" or "min".
    :param teams: each team's agents, as for `PettingZooEnv`.
    """

    spec: EnvSpec | None = None
    has_cheap_envs = True

    def __init__(self, games: Sequence[Any], score: str = "sum", teams: Teams | Literal[False] | None = None) -> None:
        check_choice("score", score, SCORE_RULES)
        self.games, (self.illegal_reward, *_) = zip(*map(_without_checks, games), strict=True)
        self.roster = roster = game_roster(self.games[0], teams)
        self.score, self.n_agents = score, len(roster)
        self.render_mode = getattr(self.games[0], "render_mode", None)
        super().__init__(len(games), roster.observation_space, roster.action_space)
        self.metadata = {**getattr(self.games[0], "metadata", {}), **self.metadata}
        self.rng = np.random.default_rng()
        #: Each match's joint observation, as it is now.
        self.observations = np.zeros((len(games), *roster.observation_space.shape), roster.observation_space.dtype)
        self._acting, self._out = np.zeros((2, len(games), len(roster)), bool)
        self._masks, self._has_masks = np.ones((len(games), roster.n_options), bool), False
        self._totals = np.zeros((len(games), len(roster)))
        #: In each match, the last infos of the agents that have left it, which the game forgets.
        self._past_infos: list[dict[Any, Any]] = [{} for _ in games]
        #: Each match's seed and then its moves, from which a resumed run plays it again.
        self._records: list[list[Any]] = [[] for _ in games]
        self.reset()  # So that the masks are known.

    @classmethod
    def made_by(
        cls,
        make: Callable[..., Any],
        n_envs: int,
        score: str = "sum",
        teams: Teams | Literal[False] | None = None,
        **kwargs: Any,
    ) -> Self:
        """`n_envs` games from `make(**kwargs)`."""
        check_count("n_envs", n_envs)
        return cls([make(**kwargs) for _ in range(n_envs)], score, teams)

    @classmethod
    def copies_of(cls, game: Any, n_envs: int | None = None) -> Self:
        """The game and copies of it. By default `DEFAULT_MATCHES` in all, or one if it draws or cannot be copied."""
        count = n_envs or (1 if getattr(game, "render_mode", None) else DEFAULT_MATCHES)
        try:
            copies = [deepcopy(game) for _ in range(count - 1)]
        except Exception as error:  # An object may refuse with any exception.
            if n_envs:
                raise ValueError(f"The game cannot be copied ({error}). Pass a function that makes it.") from error
            copies = []
        return cls([game, *copies])

    @property
    def turn(self) -> Turn:
        """Who may do what now. Its arrays change with the next move."""
        return Turn(self._acting, self._out, self._masks if self._has_masks else None)

    def reset(self) -> np.ndarray:
        if self._seeds[0] is not None:
            self.rng = np.random.default_rng(self._seeds[0])
        self._start(range(self.num_envs))
        self._reset_seeds()
        return self.observations.copy()

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.asarray(actions)

    def step_wait(self) -> VecEnvStepReturn:
        rewards, last_infos = self.advance(range(self.num_envs), self._actions)
        infos = [last_infos.get(index) or self._info(index) for index in range(self.num_envs)]
        for info, agent_rewards in zip(infos, rewards, strict=True):
            info["agent_rewards"] = agent_rewards
        dones = np.isin(range(self.num_envs), list(last_infos))
        return self.observations.copy(), rewards.sum(1), dones, infos

    def advance(self, matches: Sequence[int], actions: np.ndarray) -> tuple[np.ndarray, dict[int, dict[str, Any]]]:
        """Make a move in each of these matches, and begin a new one where it ends the old.

        :param matches: their indices.
        :param actions: a joint action for each env, whether it moves or not.
        :return: the rewards (envs, agents), and the last info of each match that ended.
        """
        rewards, moves = np.zeros(self._totals.shape, np.float32), actions.reshape(self.num_envs, -1).tolist()
        onlookers, endings = {}, {}
        for index in matches:
            game, survivors = self.games[index], self._move(index, moves[index], rewards[index])
            onlookers[index] = [game.agent_selection] if survivors is None else game.agents
            if survivors is not None:
                endings[index] = survivors
        self._totals += rewards
        self._observe(onlookers)
        last_infos = {index: self._last_info(index, survivors) for index, survivors in endings.items()}
        if endings:
            self._start(list(endings))
        return rewards, last_infos

    def _start(self, matches: Sequence[int], seeds: Sequence[int] | None = None) -> None:
        for index, seed in zip(matches, seeds or self.rng.integers(2**31, size=len(matches)).tolist(), strict=True):
            self.games[index].reset(seed=seed, options=self._options[index] or None)
            self._records[index], self._past_infos[index], self._totals[index], self._out[index] = [seed], {}, 0, False
        self._observe({index: [self.games[index].agent_selection] for index in matches})
        for index in matches:
            self.reset_infos[index] = self._info(index)

    def _move(self, index: int, joint: list[Any], rewards: np.ndarray) -> list[Any] | None:
        """Add the move's rewards to `rewards`. If the match is over, return those whom only a time limit stopped."""
        game, roster = self.games[index], self.roster
        self._records[index].append(joint)
        mover = roster.position(game.agent_selection)
        own, parts = joint[roster.action_slices[mover]], roster.action_parts[mover]
        if not roster.is_discrete:  # Scores choose among what is allowed.
            action = roster.split_action(np.array(joint), [mover], self._masks[index])[game.agent_selection]
        elif self._is_legal(index, mover, own):
            action = parts.build(_NO_VALUES, np.array(own))
        else:
            rewards[mover] = self.illegal_reward
            return []
        while True:
            game.step(action)
            for name, reward in game.rewards.items():
                if reward:
                    rewards[roster.position(name)] += reward
            dead, cut, name = game.terminations, game.truncations, game.agent_selection
            if game.agents and not (dead[name] or cut[name]):
                return None
            if all(dead[name] or cut[name] for name in game.agents):
                return [name for name in game.agents if not dead[name]]
            self._past_infos[index][name] = game.infos.get(name, {})
            self._out[index, roster.position(name)], action = True, None  # PettingZoo's way to take an agent out.

    def _is_legal(self, index: int, mover: int, choices: list[int]) -> bool:
        first = self.roster.mask_slices[mover].start
        for choice, size in zip(choices, self.roster.action_parts[mover].sizes, strict=True):
            if not 0 <= choice < size:
                raise ValueError(
                    f"The action {choice} of {self.roster.names[mover]!r} is not one of its {size} options."
                )
            if not self._masks[index, first + choice]:
                return False
            first += size
        return True

    def _observe(self, onlookers: dict[int, list[Any]]) -> None:
        """Note what some agents of each of these matches see and may do, in one batch for each agent."""
        roster, values, matches = self.roster, self.observations.reshape(self.num_envs, -1), list(onlookers)
        values[matches], self._acting[matches], self._masks[matches] = 0, False, True
        for agent, name in enumerate(roster.names):
            if not (own := [index for index, names in onlookers.items() if name in names]):
                continue
            seen = [self.games[index].observe(name) for index in own]
            values[own, roster.observation_slices[agent]] = _rows(seen, roster.observation_spaces[agent])
            self._acting[own, agent] = True
            has_masks = isinstance(seen[0], dict) and MASK_KEY in seen[0]
            sources = seen if has_masks else [self.games[index].infos.get(name, {}) for index in own]
            masks = {index: each[MASK_KEY] for index, each in zip(own, sources, strict=True) if MASK_KEY in each}
            if masks:
                n_options, self._has_masks = roster.action_parts[agent].n_options, True
                self._masks[list(masks), roster.mask_slices[agent]] = as_masks([*masks.values()], len(masks), n_options)

    def _last_info(self, index: int, survivors: list[Any]) -> dict[str, Any]:
        self._acting[index] = self.roster.flags(survivors)
        self._out[index] = ~self._acting[index]
        agent_infos = {**self._past_infos[index], **self.games[index].infos}
        return {
            **self._info(index),
            **self.roster.scores(self._totals[index], self.score),
            "agent_infos": {name: dict(info) for name, info in agent_infos.items()},
            "terminal_observation": self.observations[index].copy(),
            "TimeLimit.truncated": bool(survivors),
        }

    def _info(self, index: int) -> dict[str, Any]:
        info = {"agents_acting": self._acting[index].copy(), "agents_out": self._out[index].copy()}
        return {**info, MASK_KEY: self._masks[index].copy()} if self._has_masks else info

    def state_dict(self) -> dict[str, Any]:
        """Everything that decides the steps to come, if the game draws its chances from its seed."""
        return {"rng": self.rng.bit_generator.state, "records": deepcopy(self._records)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reset_seeds()
        self._start(range(self.num_envs), [seed for seed, *_ in state["records"]])
        for index, (_, *moves) in enumerate(state["records"]):
            for move in moves:
                if self.advance([index], np.tile(move, (self.num_envs, 1)))[1]:
                    break  # It took another course this time.
        self.rng.bit_generator.state = state["rng"]

    def get_images(self) -> Sequence[np.ndarray | None]:
        return [game.render() for game in self.games]

    def close(self) -> None:
        for game in self.games:
            game.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        is_own = attr_name in ("roster", "n_agents", "render_mode", "spec")
        return [getattr(self if is_own else self.games[index], attr_name) for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        for index in self._get_indices(indices):
            setattr(self.games[index], attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return [method(*args, **kwargs) for method in self.get_attr(method_name, indices)]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]
