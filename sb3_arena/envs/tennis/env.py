"""Tennis as a batched VecEnv, and as a Gymnasium env on top of that."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_arena.common.checks import check_flag
from sb3_arena.common.symmetry import Symmetry
from sb3_arena.envs.batched import BatchedEnv, Infos
from sb3_arena.envs.single import SingleEnv
from sb3_arena.envs.tennis import physics
from sb3_arena.envs.tennis.drawing import draw

#: Each agent sees and acts in its own frame, so the mirror image of a match swaps the two and changes no sign.
MIRROR = Symmetry(agents=(1, 0))


class BatchedTennis(BatchedEnv):
    """One match in each parallel env.

    :param n_envs: the number of matches.
    :param max_episode_steps: the time limit, or None.
    :param ball_velocity: observe the ball's velocity where the Udacity build repeats the racket's.
    """

    n_agents = 2
    symmetry = MIRROR
    cooperative = True
    state_names = ("bodies", "last_hits", "frames", "scores")
    render_fps = round(1 / (physics.TICK * physics.TICKS_PER_STEP))

    def __init__(
        self, n_envs: int, max_episode_steps: int | None = physics.MAX_STEPS, ball_velocity: bool = False
    ) -> None:
        check_flag("ball_velocity", ball_velocity)
        shape = 2, physics.N_FRAMES * physics.FRAME_SIZE
        # Unbounded, as Unity's spaces are, so that a model can move between the two.
        super().__init__(n_envs, spaces.Box(-np.inf, np.inf, shape), spaces.Box(-1, 1, (2, 2)), max_episode_steps)
        self.ball_velocity = bool(ball_velocity)
        self.bodies = np.zeros((n_envs, 3, 4))
        self.last_hits = np.full(n_envs, physics.NOBODY, np.int8)
        self.frames = np.zeros((n_envs, *shape), np.float32)
        self.scores = np.zeros((n_envs, 2))

    def _start(self, matches: np.ndarray) -> np.ndarray:
        bodies, frames = (
            physics.serve(self.rng, len(matches)),
            np.zeros((len(matches), *self.frames.shape[1:]), np.float32),
        )
        physics.observe(bodies, frames, self.ball_velocity)
        self.bodies[matches], self.frames[matches] = bodies, frames
        self.last_hits[matches], self.scores[matches] = physics.NOBODY, 0
        return frames

    def _advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        self._rewards, faults = physics.step(self.bodies, self.last_hits, np.ascontiguousarray(actions, np.float32))
        physics.observe(self.bodies, self.frames, self.ball_velocity)
        self.scores += self._rewards
        return self.frames.copy(), self._rewards[:, 0] + self._rewards[:, 1], faults

    def _infos(self, dones: np.ndarray) -> Infos:
        infos: Infos = [{"agent_rewards": rewards} for rewards in self._rewards]
        for match in dones.nonzero()[0].tolist():
            infos[match].update(self.score_entries(match))
        return infos

    def score_entries(self, match: int) -> dict[str, Any]:
        first, second = self.scores[match].tolist()
        return {"match_score": max(first, second), "agent_scores": {"agent_0": first, "agent_1": second}}

    def match_scores(self) -> np.ndarray:
        """Each match's score so far."""
        return self.scores.max(1)

    def _draw(self, match: int) -> np.ndarray:
        return draw(self.bodies[match])


class TennisEnv(SingleEnv):
    """`sb3_arena/Tennis-v0`: one match, with both agents' observations and actions stacked.

    :param render_mode: "human" opens a window, and "rgb_array" makes `render` return a picture.
    :param ball_velocity: observe the ball's velocity where the Udacity build repeats the racket's.
    """

    n_agents = 2
    symmetry = MIRROR
    cooperative = True

    def __init__(self, render_mode: str | None = None, ball_velocity: bool = False) -> None:
        self.match = BatchedTennis(1, None, ball_velocity)
        super().__init__(self.match, render_mode)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        observation, reward, terminated, truncated, info = super().step(action)
        # Gymnasium's time limit is a wrapper, so any step may turn out to be the last.
        info.update(self.match.score_entries(0))
        return observation, reward, terminated, truncated, info
