"""Whoever chooses the actions of some agents in a match: a model, a function, or chance."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_arena.common.features import unflatten
from sb3_arena.common.multi_agent import next_turn
from sb3_arena.common.nesting import flat_space
from sb3_arena.common.roster import Roster
from sb3_arena.common.shared_view import SharedView
from sb3_arena.common.vec_wrapper import TransparentWrapper
from sb3_arena.common.wrapper_statistics import WrapperStatistics


class Player(ABC):
    """Plays any agents that it is asked to, in any number of matches at once. It remembers nothing between steps.

    :param roster: the game's agents.
    """

    def __init__(self, roster: Roster) -> None:
        self.roster = roster

    @abstractmethod
    def act(self, observations: np.ndarray, masks: np.ndarray | None, acting: np.ndarray) -> np.ndarray:
        """Joint actions, (matches, ...), of which only the parts of the acting agents mean anything.

        :param observations: joint observations, (matches, ...).
        :param masks: (matches, options), or None if all is allowed.
        :param acting: (matches, agents), true for those whom this player is to move now.
        """

    def _no_actions(self, n_matches: int) -> np.ndarray:
        space: Any = self.roster.action_space
        return np.zeros((n_matches, *space.shape), space.dtype)


class RandomPlayer(Player):
    """Picks evenly among the allowed options and within the bounds. An unbounded value is drawn from a normal.

    :param roster: the game's agents.
    :param rng: its source of chance.
    """

    def __init__(self, roster: Roster, rng: np.random.Generator) -> None:
        super().__init__(roster)
        self.rng = rng

    def act(self, observations: np.ndarray, masks: np.ndarray | None, acting: np.ndarray) -> np.ndarray:
        roster, n_matches = self.roster, len(observations)
        space: Any = roster.action_space
        if roster.is_discrete:
            scores = self.rng.random((n_matches, roster.n_options))
            return np.concatenate(
                [
                    parts.best_choices(scores[:, own], None if masks is None else masks[:, own])
                    for parts, own in zip(roster.action_parts, roster.mask_slices, strict=True)
                ],
                1,
            )
        # Among random scores for discrete options, the env itself takes the best that is allowed.
        shape, is_bounded = (n_matches, *space.shape), space.bounded_below & space.bounded_above
        even = self.rng.uniform(np.where(is_bounded, space.low, 0), np.where(is_bounded, space.high, 0), shape)
        return np.where(is_bounded, even, self.rng.normal(size=shape).clip(space.low, space.high)).astype(space.dtype)


class FunctionPlayer(Player):
    """Asks a function for each move, in the game's own spaces.

    :param roster: the game's agents.
    :param function: from one agent's observation to its action. If it has parameters named `agent` or `action_mask`,
        it also gets the agent's name and its allowed options.
    """

    def __init__(self, roster: Roster, function: Callable[..., Any]) -> None:
        super().__init__(roster)
        self.function = function
        self.wanted = inspect.signature(function).parameters.keys() & {"agent", "action_mask"}

    def act(self, observations: np.ndarray, masks: np.ndarray | None, acting: np.ndarray) -> np.ndarray:
        roster, joint = self.roster, self._no_actions(len(observations))
        masks = _or_all_allowed(masks, roster, len(observations))
        for match in np.flatnonzero(acting.any(1)):
            agents, actions = acting[match].nonzero()[0].tolist(), {}
            own_observations = roster.split_observation(observations[match], agents)
            for index, (name, observation) in zip(agents, own_observations.items(), strict=True):
                extras = {"agent": name, "action_mask": masks[match, roster.mask_slices[index]]}
                actions[name] = self.function(observation, **{key: extras[key] for key in self.wanted})
                _check_action(actions[name], name, roster.action_spaces[index])
            joint[match] = roster.join_actions(actions)
        return joint


def _check_action(action: Any, agent: str, space: spaces.Space) -> None:
    """Refuse what would be rounded to a move that the function never chose. `join_actions` checks shapes and ranges."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        values = np.asarray(action)
        is_numeric = values.dtype.kind in "biuf" and np.isfinite(values).all()
        if not is_numeric or (not isinstance(space, spaces.Box) and (values != values.astype(int)).any()):
            raise ValueError(
                f"The function that plays {agent!r} returned {action!r:.60}, and not an action of {space}."
            )
    elif action is None:
        raise ValueError(f"The function that plays {agent!r} returned None, and not an action of {space}.")


class ModelPlayer(Player):
    """Asks a model, once for all moves. Its spaces tell how it learned to see the game.

    It may see the whole match, as MADDPG does; any agent through the `SharedView` of `AgentsAsSlots`; or an agent's own
    spaces, as under `SelfPlay`.

    :param roster: the game's agents.
    :param model: an SB3 algorithm or policy.
    :param rng: for sampling its actions.
    :param deterministic: False samples them.
    :param statistics: those of the wrapper that standardised its observations, unless it applies them itself.
    """

    def __init__(
        self,
        roster: Roster,
        model: Any,
        rng: np.random.Generator,
        deterministic: bool = False,
        statistics: WrapperStatistics | None = None,
    ) -> None:
        super().__init__(roster)
        self.model, self.rng, self.deterministic, self.statistics = model, rng, deterministic, statistics
        self.policy, self.obeys_masks = getattr(model, "policy", model), takes_masks(model)
        if hasattr(self.policy, "lstm_actor"):
            raise ValueError("A recurrent model can play only through the wrappers that it was trained with.")
        self.view = SharedView(roster)
        self._has_own_spaces = np.array(
            [fits(model, *own) for own in zip(roster.observation_spaces, roster.action_spaces, strict=True)]
        )
        if fits(model, roster.observation_space, roster.action_space):
            self._act = self._as_whole_match
        elif fits(model, self.view.observation_space, self.view.action_space):
            self._act = self._as_shared_policy
        elif self._has_own_spaces.any():
            self._act = self._in_own_spaces
        else:
            raise self._misfit(0)

    def _misfit(self, agent: int) -> ValueError:
        roster = self.roster
        return ValueError(
            f"The model takes {self.model.observation_space} and gives {self.model.action_space}, but "
            f"{roster.names[agent]!r} has {roster.observation_spaces[agent]} and {roster.action_spaces[agent]}. "
            "Use a model of this game, with the same env_kwargs and no stacked frames."
        )

    def act(self, observations: np.ndarray, masks: np.ndarray | None, acting: np.ndarray) -> np.ndarray:
        if not acting.any():
            return self._no_actions(len(observations))
        return self._act(observations, _or_all_allowed(masks, self.roster, len(observations)), acting)

    def _as_whole_match(self, observations: np.ndarray, masks: np.ndarray, acting: np.ndarray) -> np.ndarray:
        return self._predict(observations, masks)

    def _as_shared_policy(self, observations: np.ndarray, masks: np.ndarray, acting: np.ndarray) -> np.ndarray:
        own_masks = self.view.masks(masks)[acting] if self.roster.is_discrete else None
        chosen = self._predict(self.view.observations(observations)[acting], own_masks)
        actions = np.zeros((*acting.shape, *chosen.shape[1:]), chosen.dtype)
        actions[acting] = chosen
        return self.view.joint_actions(actions)

    def _in_own_spaces(self, observations: np.ndarray, masks: np.ndarray, acting: np.ndarray) -> np.ndarray:
        roster, n_matches = self.roster, len(observations)
        agents, values = np.flatnonzero(acting.any(0)).tolist(), observations.reshape(n_matches, -1)
        for agent in agents:
            if not self._has_own_spaces[agent]:
                raise self._misfit(agent)
        rows = np.concatenate([values[acting[:, agent], roster.observation_slices[agent]] for agent in agents])
        own_masks = np.concatenate([masks[acting[:, agent], roster.mask_slices[agent]] for agent in agents])
        chosen = self._predict(unflatten(rows, flat_space(roster.observation_spaces[agents[0]])), own_masks)
        chosen = (chosen - getattr(self.model.action_space, "start", 0)).reshape(len(rows), -1)
        if (parts := roster.action_parts[agents[0]]).sizes and not roster.is_discrete:
            chosen = np.array([parts.one_hot(choices.astype(int)) for choices in chosen])
        joint = self._no_actions(n_matches)
        for agent, own in zip(agents, np.split(chosen, acting.sum(0)[agents].cumsum()), strict=False):
            joint.reshape(n_matches, -1)[acting[:, agent], roster.action_slices[agent]] = own
        return joint

    def _predict(self, observations: Any, masks: np.ndarray | None) -> np.ndarray:
        if self.statistics:
            observations = self.statistics.standardize(observations, self.model.observation_space)
        options = {"action_masks": masks} if self.obeys_masks and masks is not None and masks.size else {}
        with sampling_from(self.rng, self.policy):
            return self.model.predict(observations, deterministic=self.deterministic, **options)[0]


@contextmanager
def sampling_from(rng: np.random.Generator, policy: Any) -> Iterator[None]:
    """Have a policy draw from `rng`. Ours keep a generator of their own, and SB3's use torch's."""
    if own_generator := getattr(policy, "rng", None):
        policy.rng = rng
        try:
            yield
        finally:
            policy.rng = own_generator
    else:
        with th.random.fork_rng(devices=[]):
            th.default_generator.manual_seed(int(rng.integers(2**62)))
            yield


def _or_all_allowed(masks: np.ndarray | None, roster: Roster, n_matches: int) -> np.ndarray:
    return np.ones((n_matches, roster.n_options), bool) if masks is None else masks


def takes_masks(model: Any) -> bool:
    """Whether the `predict` of this model or policy has a use for `action_masks`."""
    return (
        "action_masks"
        in inspect.signature(getattr(getattr(model, "policy", None), "predict", model.predict)).parameters
    )


def fits(model: Any, observation_space: spaces.Space, action_space: spaces.Space) -> bool:
    """Whether a model or policy can play in these spaces. Bounds may differ, and SB3 transposes images itself."""

    def form(space: Any) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: form(part) for key, part in space.items()}
        if not isinstance(space, spaces.Box):
            return space
        return sorted(space.shape) if len(space.shape) == 3 and space.dtype == np.uint8 else list(space.shape)

    if not hasattr(model, "observation_space"):  # Any object with SB3's `predict` can play.
        return True
    own = form(model.observation_space), form(model.action_space)
    return own == (form(flat_space(observation_space)), form(action_space))


def outer_statistics(model: Any) -> WrapperStatistics | None:
    """Those by which a model's observations must be standardised before `predict` gets them."""
    if getattr(model, "takes_raw_observations", False):
        return None
    env = getattr(model, "env", None)
    return (env and WrapperStatistics.of(env)) or getattr(model, "wrapper_statistics", None)


def as_player(who: Any, roster: Roster, rng: np.random.Generator, deterministic: bool = False) -> Player:
    """The player that a user means.

    :param who: "random", an SB3 algorithm or policy, a function as for `FunctionPlayer`, or a `Player`.
    :param roster: the game's agents.
    :param rng: for random play, and for sampling a model's actions.
    :param deterministic: True takes a model's likeliest actions.
    """
    if isinstance(who, Player):
        return who
    if isinstance(who, str) and who == "random":
        return RandomPlayer(roster, rng)
    if hasattr(who, "predict") and not isinstance(who, type):
        return ModelPlayer(roster, who, rng, deterministic, outer_statistics(who))
    if callable(who) and not isinstance(who, type):
        return FunctionPlayer(roster, who)
    raise ValueError(f'A player is "random", a model, or a function from an observation to an action, not {who!r:.80}.')


def merge_actions(roster: Roster, actions: np.ndarray, others: np.ndarray, seats: np.ndarray) -> np.ndarray:
    """Joint `actions`, with the parts of some agents taken from `others`.

    :param roster: the game's agents.
    :param actions: (matches, ...)
    :param others: likewise.
    :param seats: (matches, agents) or (agents,), true for the agents that `others` moves.
    """
    taken = np.repeat(np.atleast_2d(seats), [own.stop - own.start for own in roster.action_slices], 1)
    return np.where(taken.reshape(-1, *others.shape[1:]), others, np.reshape(actions, others.shape))


class Opposed(TransparentWrapper):
    """A game in which a player moves some agents, whatever actions they are given.

    :param game: parallel matches.
    :param opponent: the player.
    :param seats: (agents,), true for those that it moves.
    """

    def __init__(self, game: VecEnv, opponent: Player, seats: np.ndarray) -> None:
        super().__init__(game)
        self.opponent, self.seats, self.roster = opponent, seats, opponent.roster

    def reset(self) -> Any:
        self.observations: Any = self.venv.reset()
        self.turn = next_turn(self.venv, self.roster)
        return self.observations

    def step_async(self, actions: np.ndarray) -> None:
        theirs = self.opponent.act(self.observations, self.turn.masks, self.turn.acting & self.seats)
        self.venv.step_async(merge_actions(self.roster, actions, theirs, self.seats))

    def step_wait(self) -> VecEnvStepReturn:
        self.observations, rewards, dones, infos = self.venv.step_wait()
        self.turn = next_turn(self.venv, self.roster, infos, dones)
        return self.observations, rewards, dones, infos
