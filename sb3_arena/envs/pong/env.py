"""Many games of Pong at once, four frames a step: `sb3_arena/Pong-v0`, and ALE's own ids as `PongInput` shows them."""

from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_arena.common.checks import check_choice, check_count, check_number
from sb3_arena.common.cores import usable_cores
from sb3_arena.envs.batched import BatchedEnv
from sb3_arena.envs.pong.emulators import FRAMES_PER_STEP, PICTURE_SHAPES, STILL
from sb3_arena.envs.pong.inputs import check_actions, observation_space, observe
from sb3_arena.envs.pong.workers import LocalGroup, WorkerGroup
from sb3_arena.envs.single import SingleEnv

# With fewer, waking a worker takes a large part of its time.
LEAST_GAMES_PER_PROCESS = 2


class BatchedPong(BatchedEnv):
    """Whole games to 21. Action 0 moves down and 1 moves up; the reward is +1 or -1 for each point.

    :param observation: "court", "screen" or "positions".
    :param sticky_actions: the chance, on each frame, that the previous move is repeated in place of the chosen one.
    :param noop_max: each game starts with 1 to this many idle frames, or with none if it is 0.
    :param n_processes: how many processes emulate, this one included. None is as many as torch has threads.
    """

    state_names: ClassVar[tuple[str, ...]] = ("frames", "last_moves")
    n_actions = 2
    observations: ClassVar[tuple[str, ...]] = ("court", "screen", "positions")
    render_fps = 60 // FRAMES_PER_STEP
    has_cheap_envs = False  # Each is a whole emulator.

    def __init__(
        self,
        n_envs: int,
        max_episode_steps: int | None = None,
        observation: str = "court",
        sticky_actions: float = 0.0,
        noop_max: int = 30,
        n_processes: int | None = None,
    ) -> None:
        check_choice("observation", observation, self.observations)
        check_number("sticky_actions", sticky_actions, least=0, below=1)
        check_count("noop_max", noop_max, least=0)
        check_number("noop_max", noop_max, most=60)  # The first ball is served soon after.
        super().__init__(n_envs, observation_space(observation), spaces.Discrete(self.n_actions), max_episode_steps)
        if n_processes is None:
            n_processes = max(min(th.get_num_threads(), usable_cores(), n_envs // LEAST_GAMES_PER_PROCESS), 1)
        check_count("n_processes", n_processes)
        self.observation, self.sticky_actions, self.noop_max = observation, sticky_actions, noop_max

        height, width = PICTURE_SHAPES[observation]
        # The last frame and this one, 8 pixels to a byte.
        self.frames = np.zeros((n_envs, 2, height, width // 8), np.uint8)
        # What was played on the last frame, and what was asked for. They differ when an action sticks.
        self.last_moves, self.last_actions = np.full((2, n_envs), STILL)
        bounds = np.linspace(0, n_envs, min(n_processes, n_envs) + 1).astype(int).tolist()
        self.shares = [slice(*pair) for pair in pairwise(bounds)]
        self._start_emulators()

    def _start_emulators(self) -> None:
        # Workers start first, so that they load their games while this process loads its own.
        workers = [WorkerGroup(share.stop - share.start, self.observation) for share in self.shares[1:]]
        self.groups: list[LocalGroup | WorkerGroup] = [LocalGroup(self.shares[0].stop, self.observation), *workers]

    def __getstate__(self) -> dict[str, Any]:
        """Emulators cannot be copied, so a copy starts its own and puts the games into them."""
        return {**vars(self), "groups": self._games()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_emulators()
        self._set_games(state["groups"])

    def _observe(self, envs: np.ndarray | slice) -> np.ndarray:
        frames = self.frames[envs]
        pictures = np.unpackbits(frames.reshape(-1)).reshape(*frames.shape[:-1], -1)
        return observe(self.observation, pictures, self.last_actions[envs])

    def _start(self, envs: np.ndarray) -> np.ndarray:
        idle_frames = self.rng.integers(min(1, self.noop_max), self.noop_max, len(envs), endpoint=True)
        for group, share in zip(self.groups, self.shares, strict=True):
            own = (share.start <= envs) & (envs < share.stop)
            group.ask("start", (envs[own] - share.start).tolist(), idle_frames[own].tolist())
        self.frames[envs] = np.concatenate([group.answer() for group in self.groups])[:, None]
        self.last_moves[envs] = self.last_actions[envs] = STILL
        return self._observe(envs)

    def _moves_by_frame(self, actions: np.ndarray) -> list[list[int]]:
        check_actions(actions.tolist(), self.n_actions)
        self.last_actions[:] = actions
        moves = actions.astype(int)[:, None].repeat(FRAMES_PER_STEP, 1)
        if self.sticky_actions:
            stuck = np.logical_and.accumulate(self.rng.random(moves.shape) < self.sticky_actions, axis=1)
            moves = np.where(stuck, self.last_moves[:, None], moves)
            self.last_moves[:] = moves[:, -1]
        return moves.tolist()

    def _advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        moves = self._moves_by_frame(actions)
        for group, share in zip(self.groups, self.shares, strict=True):
            group.ask("step", moves[share])
        self.frames[:, 0] = self.frames[:, 1]
        rewards, game_over = np.empty(self.num_envs, np.float32), np.empty(self.num_envs, bool)
        for group, share in zip(self.groups, self.shares, strict=True):
            pictures, rewards[share], game_over[share] = group.answer()
            self.frames[share, 1] = np.frombuffer(pictures, np.uint8).reshape(-1, *self.frames.shape[2:])
        return self._observe(slice(None)), rewards, game_over

    def _draw(self, env: int) -> np.ndarray:
        group, share = next(pair for pair in zip(self.groups, self.shares, strict=True) if env < pair[1].stop)
        group.ask("draw", env - share.start)
        return group.answer()

    def _games(self) -> list[np.ndarray]:
        for group in self.groups:
            group.ask("get_states")
        return [np.frombuffer(state, np.uint8) for group in self.groups for state in group.answer()]

    def _set_games(self, games: list[np.ndarray]) -> None:
        for group, share in zip(self.groups, self.shares, strict=True):
            group.ask("set_states", [game.tobytes() for game in games[share]])
            group.answer()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "games": self._games()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._set_games(state["games"])

    def close(self) -> None:
        for group in self.groups:
            group.close()


class BatchedAlePong(BatchedPong):
    """What `PongInput` makes of one of ALE's Pong ids, for many games at once. Action 2 stands still."""

    state_names = (*BatchedPong.state_names, "last_actions")
    n_actions = 3
    observations = tuple(PICTURE_SHAPES)


class PongEnv(SingleEnv):
    """One game, as a Gymnasium env. It takes the arguments of `BatchedPong`."""

    def __init__(self, render_mode: str | None = None, **kwargs: Any) -> None:
        super().__init__(BatchedPong(1, **kwargs), render_mode)
