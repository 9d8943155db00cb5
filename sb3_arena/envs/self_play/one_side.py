"""Matches as one side sees them: the other agents' moves are made inside."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_arena.common.masks import MASK_KEY
from sb3_arena.common.multi_agent import Turn, agent_rewards, next_turn, roster_of, turn_in
from sb3_arena.common.roster import Roster
from sb3_arena.common.shared_view import SharedView
from sb3_arena.envs.players import as_player, merge_actions
from sb3_arena.envs.self_play.opponents import FixedOpponent, PastSelves
from sb3_arena.envs.turn_based import TurnBasedVecEnv

Info = dict[str, Any]
#: What an info says of the whole match, and would be wrong of one side.
_OF_THE_MATCH = {"agents_acting", "agents_out", "agent_rewards", MASK_KEY, "match_score", "episode"}


class _InStep:
    """Any VecEnv of matches, with what `OneSide` uses of a `TurnBasedVecEnv`. It moves in all its matches at once."""

    def __init__(self, venv: VecEnv, roster: Roster) -> None:
        self.venv, self.roster, self.turn = venv, roster, next_turn(venv, roster)
        self.infos: Sequence[Info] = ()

    def reset(self) -> None:
        self.observations: Any = self.venv.reset()
        self.turn = next_turn(self.venv, self.roster)

    def advance(self, _matches: Sequence[int], actions: np.ndarray) -> tuple[np.ndarray, dict[int, Info]]:
        self.observations, rewards, dones, self.infos = self.venv.step(actions)
        self.turn = next_turn(self.venv, self.roster, self.infos, dones)
        last_infos = {match: self.infos[match] for match in dones.nonzero()[0].tolist()}
        return agent_rewards(rewards, self.infos, len(self.roster)), last_infos


class OneSide(VecEnv):
    """A match env of one team, whose agents are the learner's seats. The seats move to the next side after each match.

    There are as many seats as the largest side has agents. Those that a smaller side leaves empty are out.

    :param matches: keeps the multi-agent contract, with rivals.
    :param team: the one side that the learner takes, or None.
    :param random_opening: as for `SelfPlay`.
    """

    opponents: FixedOpponent | PastSelves

    def __init__(self, matches: VecEnv, team: str | None, random_opening: float = 0.0) -> None:
        self.matches, self.team, self.rng = matches, team, np.random.default_rng()
        self.random_opening = random_opening
        self.game_roster = game = roster_of(matches)
        self.view, self._random = SharedView(game), as_player("random", game, self.rng)
        self._table = matches if isinstance(matches, TurnBasedVecEnv) else _InStep(matches, game)
        n_matches, n_seats = matches.num_envs, max(len(game.teams[name]) for name in ([team] if team else game.teams))
        seat_spaces = [self.view.observation_space] * n_seats, [self.view.action_space] * n_seats
        self.roster = Roster.of(range(n_seats), *seat_spaces, keeps_images=game.sees_images)
        super().__init__(n_matches, self.roster.observation_space, self.roster.action_space)
        self.metadata, self.is_slow_to_seed = matches.metadata, getattr(matches.unwrapped, "is_slow_to_seed", False)

        #: For each side, the agent in each seat. An empty one has -1.
        self._seating = np.array([[*members, *[-1] * n_seats][:n_seats] for members in game.teams.values()])
        self._is_opponent = ~np.array([np.isin(range(len(game)), members) for members in game.teams.values()])
        self._action_owners = np.repeat(range(len(game)), [own.stop - own.start for own in game.action_slices])
        self._sides = np.arange(n_matches) % len(game.teams) - 1
        self._totals = np.zeros((n_matches, len(game)))
        #: What each seat has earned and not yet been given, and whether the learner has had a step of the match.
        self._rewards, self._has_stepped = np.zeros((n_matches, n_seats), np.float32), np.zeros(n_matches, bool)
        #: How many more moves of each match's opening are to be made at random, for either side.
        self._random_moves = np.zeros(n_matches, np.int64)
        #: The last infos of matches that ended before the learner's first move. Each gets an empty step of its own.
        self._unplayed: dict[int, Info] = {}
        self.reset_infos = self._turn_infos()

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        self.matches.seed(seed)
        return super().seed(seed)

    def set_options(self, options: list[dict] | dict | None = None) -> None:
        self.matches.set_options(options)

    def reset(self) -> np.ndarray:
        if self._seeds[0] is not None:
            self.rng.bit_generator.state = np.random.default_rng([self._seeds[0], 1]).bit_generator.state
            self._sides = np.arange(self.num_envs) + self.rng.integers(len(self._seating))
            self._reset_seeds()
        self._unplayed = {}
        for match in range(self.num_envs):
            self._begin(match)
        self._table.reset()
        self._play_until_our_turn({})
        self.reset_infos = self._turn_infos()
        return self._observations(self._table.observations, self._sides, list(self._unplayed))

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.reshape(actions, (*self._rewards.shape, -1))

    def step_wait(self) -> VecEnvStepReturn:
        last_infos, self._unplayed = self._unplayed, {}
        moving = np.ones(self.num_envs, bool)
        moving[list(last_infos)] = False
        self._has_stepped |= moving
        self._move(moving, self._joint_actions(), last_infos)
        self._play_until_our_turn(last_infos)

        infos, dones = self._turn_infos(), np.zeros(self.num_envs, bool)
        dones[list(last_infos)] = True
        rewards = self._rewards.copy()
        self._rewards[~dones] = 0
        for match, last_info in last_infos.items():
            self.reset_infos[match], infos[match], rewards[match] = infos[match], last_info, last_info["agent_rewards"]
        for info, own in zip(infos, rewards, strict=True):
            info["agent_rewards"] = own
        for match, inner in enumerate(getattr(self._table, "infos", ())):
            infos[match] = {key: x for key, x in inner.items() if key not in _OF_THE_MATCH} | infos[match]
        observations = self._observations(self._table.observations, self._sides, list(self._unplayed))
        return observations, rewards.sum(1), dones, infos

    def _begin(self, match: int) -> None:
        next_side = (self._sides[match] + 1) % len(self._seating)
        self._sides[match] = next_side if self.team is None else list(self.game_roster.teams).index(self.team)
        self._totals[match] = self._rewards[match] = self._has_stepped[match] = 0
        self._random_moves[match] = self.rng.geometric(1 - self.random_opening) - 1
        self.opponents.begin(match)

    def _play_until_our_turn(self, last_infos: dict[int, Info]) -> None:
        while self._table is self.matches:
            is_our_turn = (self._table.turn.acting & ~self._is_opponent[self._sides]).any(1)
            waiting = ~is_our_turn | (self._random_moves > 0)
            waiting[list(self._unplayed)] = False
            if not waiting.any():
                return
            space: Any = self.game_roster.action_space
            self._move(waiting, np.zeros((self.num_envs, *space.shape), space.dtype), last_infos)

    def _move(self, moving: np.ndarray, actions: np.ndarray, last_infos: dict[int, Info]) -> None:
        """Step the matches that `moving` flags, with the opponents' actions added, and note those that end."""
        rewards, ended = self._table.advance(moving.nonzero()[0].tolist(), self._with_opponents(actions, moving))
        self._totals += rewards
        self._rewards += self._seated(rewards, self._sides)
        for match, info in zip(ended, self._finish(ended), strict=True):
            (last_infos if self._has_stepped[match] else self._unplayed)[match] = info
            self._begin(match)

    def _joint_actions(self) -> np.ndarray:
        """With the learner's in place."""
        actions = np.zeros((self.num_envs, len(self.game_roster) + 1, self._actions.shape[2]), self._actions.dtype)
        actions[np.arange(self.num_envs)[:, None], self._seating[self._sides]] = self._actions
        return self.view.joint_actions(actions[:, :-1])  # Empty seats wrote in the last row.

    def _with_opponents(self, actions: np.ndarray, moving: np.ndarray) -> np.ndarray:
        turn, observations = self._table.turn, self._table.observations
        if (in_opening := moving & (self._random_moves > 0)).any():
            self._random_moves -= in_opening
            seats = turn.acting & in_opening[:, None]
            actions = merge_actions(self.game_roster, actions, self._random.act(observations, turn.masks, seats), seats)
        acting = turn.acting & self._is_opponent[self._sides] & (moving & ~in_opening)[:, None]
        if not acting.any():
            return actions
        for player, matches in self.opponents.lineup(acting.any(1)):
            seats = acting & matches[:, None]
            actions = merge_actions(self.game_roster, actions, player.act(observations, turn.masks, seats), seats)
        if turn.masks is not None and self.game_roster.is_discrete:
            # A policy that knows no masks, such as DQN's, would hand the learner games that it has not won.
            sizes = self.game_roster.action_space.nvec  # type: ignore[union-attr]
            is_illegal = ~np.take_along_axis(turn.masks, sizes.cumsum() - sizes + actions % sizes, 1)
            if (is_illegal := is_illegal & acting[:, self._action_owners]).any():
                actions = np.where(is_illegal, self._random.act(observations, turn.masks, acting), actions)
        return actions

    def _finish(self, ended: dict[int, Info]) -> list[Info]:
        """Rate these matches, and return their last infos as the learner's side sees them."""
        if not ended:
            return []
        infos, sides = list(ended.values()), self._sides[list(ended)]
        turn = turn_in(infos, self.game_roster)
        acting, out = self._seated(turn.acting, sides), ~self._seated(~turn.out, sides)
        observations = self._observations(np.array([info["terminal_observation"] for info in infos]), sides, [])
        return [
            {
                "agent_rewards": self._rewards[match].copy(),
                "agents_acting": acting[row],
                "agents_out": out[row],
                "terminal_observation": observations[row],
                "TimeLimit.truncated": info.get("TimeLimit.truncated", False),
                "agent_infos": info.get("agent_infos", {}),
                **self._rate(match, info),
            }
            for row, (match, info) in enumerate(ended.items())
        ]

    def _rate(self, match: int, info: Info) -> Info:
        """Move the ratings by the match's result, and return that with the scores behind it."""
        scores = info if "team_scores" in info else self.game_roster.scores(self._totals[match], "sum")
        others = dict(scores["team_scores"])
        score = others.pop(team := list(self.game_roster.teams)[self._sides[match]])
        best_other = max(others.values())
        result = 0.5 if score == best_other else float(score > best_other)
        self.opponents.rate(match, result)
        by_name = {"team_scores": scores["team_scores"], "agent_scores": scores.get("agent_scores", {})}
        return {"match_score": score, **by_name, "team": team, "result": result}

    def match_scores(self) -> np.ndarray:
        """What the learner's side has earned so far in each match, for an evaluation that cuts one short."""
        return (self._totals * ~self._is_opponent[self._sides]).sum(1)

    def _seated(self, by_agent: np.ndarray, sides: np.ndarray) -> np.ndarray:
        """(matches, agents, ...) -> (matches, seats, ...), with zeros in empty seats."""
        agents = self._seating[sides]
        by_seat = by_agent[np.arange(len(sides))[:, None], agents]
        by_seat[agents < 0] = 0
        return by_seat

    def _observations(self, joint: np.ndarray, sides: np.ndarray, blank: list[int]) -> np.ndarray:
        observations = self._seated(self.view.observations(joint), sides)
        observations[blank] = 0
        return observations

    def _turn_infos(self) -> list[Info]:
        turn, unplayed = self._table.turn, list(self._unplayed)
        acting, out = self._seated(turn.acting, self._sides), ~self._seated(~turn.out, self._sides)
        acting[unplayed] = False
        infos = [{"agents_acting": own, "agents_out": gone} for own, gone in zip(acting, out, strict=True)]
        if self.game_roster.is_discrete and (turn.masks is not None or self.view.pads_options):
            joint = np.ones((self.num_envs, self.game_roster.n_options), bool) if turn.masks is None else turn.masks
            masks = self._seated(self.view.masks(joint), self._sides) | ~acting[..., None]
            for info, mask in zip(infos, masks.reshape(self.num_envs, -1), strict=True):
                info[MASK_KEY] = mask
        return infos

    def state_dict(self) -> dict[str, Any] | None:
        """Everything but the pool that decides the steps to come, or None if the game cannot tell its own state."""
        if not hasattr(type(self.matches), "state_dict") or self.matches is not self.matches.unwrapped:
            return None
        names = "_sides", "_totals", "_rewards", "_has_stepped", "_random_moves"
        own = {name: getattr(self, name).copy() for name in names}
        own["_unplayed"] = {match: _as_plain_data(info) for match, info in self._unplayed.items()}
        seen = () if self._table is self.matches else (self._table.observations, *self._table.turn)
        inner = {"matches": self.matches.state_dict(), "opponents": self.opponents.state_dict()}  # type: ignore[attr-defined]
        return {"rng": self.rng.bit_generator.state, "own": own, "seen": seen, **inner}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reset_seeds()
        self.rng.bit_generator.state = state["rng"]
        vars(self).update({name: value.copy() for name, value in state["own"].items()})
        self.matches.load_state_dict(state["matches"])  # type: ignore[attr-defined]
        self.opponents.load_state_dict(state["opponents"])
        if isinstance(self._table, _InStep):
            self._table.observations, self._table.turn = state["seen"][0], Turn(*state["seen"][1:])

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.matches.get_images()

    def close(self) -> None:
        self.matches.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name in ("roster", "game_roster"):
            return [getattr(self, attr_name) for _ in self._get_indices(indices)]
        if attr_name in ("n_agents", "symmetry", "cooperative"):  # They tell of the whole match.
            raise AttributeError(attr_name)
        return self.matches.get_attr(attr_name, indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self.matches.set_attr(attr_name, value, indices)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return self.matches.env_method(method_name, *args, indices=indices, **kwargs)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """None of the match's wrappers sees the learner's episodes."""
        return [False for _ in self._get_indices(indices)]


def _as_plain_data(info: Info) -> Info:
    """A game may put any object in its agents' infos. A checkpoint keeps the numbers, which are metrics."""
    numbers = {
        name: {key: value for key, value in own.items() if isinstance(value, Real)}
        for name, own in info["agent_infos"].items()
    }
    return {**info, "agent_infos": numbers}
