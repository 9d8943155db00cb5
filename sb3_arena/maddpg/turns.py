"""Who takes part in a step, and which options they may pick."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_arena.common.features import as_batch
from sb3_arena.common.masks import MASK_KEY, MaskReader, as_masks, observed_masks
from sb3_arena.common.multi_agent import Turn, next_turn, turn_in
from sb3_arena.common.vec_wrapper import first_infos
from sb3_arena.maddpg.actions import ActionLayout

#: An agent acts; or waits between two of its actions; or has yet to join; or has left.
ACTING, WAITING, NOT_YET_IN, OUT = range(4)


class Situation(NamedTuple):
    """What goes with n observations.

    :param status: (n, agents), or None if all act.
    :param forbidden: as in `ActionLayout`, or None if all is allowed.
    """

    status: np.ndarray | None = None
    forbidden: np.ndarray | None = None

    @property
    def acting(self) -> np.ndarray | None:
        return None if self.status is None else self.status == ACTING

    @property
    def in_play(self) -> np.ndarray | None:
        return None if self.status is None else self.status <= WAITING


def of_those(flags: np.ndarray | None, values: Any, xp: Any = np) -> Any:
    """`values` (n, agents, size), with zeros for the agents whose flag is not set. None sets all."""
    return values if flags is None else values * xp.asarray(flags[..., None], device=values.device)


class SituationReader:
    """Reads an env's infos and masks.

    :param env: the parallel envs.
    :param actions: the layout of their actions.
    """

    def __init__(self, env: VecEnv, actions: ActionLayout) -> None:
        self.env, self.actions, self.roster, self.masks = env, actions, actions.roster, MaskReader(env)

    def after_reset(self, observations: Any) -> Situation:
        turn = next_turn(self.env, self.roster)
        return self._situation(turn, NOT_YET_IN, self.masks.read(observations) if self.masks.size else turn.masks)

    def after_step(
        self, before: Situation, observations: Any, infos: Sequence[dict[str, Any]], dones: np.ndarray
    ) -> tuple[Situation, Situation]:
        """Where the step led, and where the next starts. The two differ where a new episode has begun."""
        if not self.actions.n_choices and not any(map(_tells_of_agents, [*infos, *self._first_infos(dones)])):
            return Situation(), Situation()
        earlier = ACTING if before.status is None else before.status
        turn = next_turn(self.env, self.roster, infos, dones)
        masks = self.masks.read(observations, infos, dones) if self.masks.size else turn.masks
        following = self._situation(turn, np.where(dones[:, None], NOT_YET_IN, earlier), masks)
        if not dones.any():
            return following, following
        if masks is not None:
            masks = np.array([self._last_mask(infos[env]) if done else masks[env] for env, done in enumerate(dones)])
        return self._situation(turn_in(infos, self.roster), earlier, masks), following

    def _first_infos(self, dones: np.ndarray) -> list[dict[str, Any]]:
        return list(compress(first_infos(self.env), dones)) if dones.any() else []

    def _last_mask(self, info: dict[str, Any]) -> np.ndarray:
        """That of the state in which an episode ended. A method `action_masks` can no longer tell it."""
        size, last = self.roster.n_options, info.get("terminal_observation")
        if MASK_KEY in info:
            return as_masks([info[MASK_KEY]], 1, size)[0]
        if isinstance(last, dict) and MASK_KEY in last:
            return observed_masks(as_batch(last, self.env.observation_space)[0], size)[0]
        return np.ones(size, bool)

    def _situation(self, turn: Turn, earlier_status: Any, masks: np.ndarray | None) -> Situation:
        status = None
        if not turn.acting.all():
            idle = np.where(turn.out, OUT, np.where(earlier_status <= WAITING, WAITING, NOT_YET_IN))
            status = np.where(turn.acting, ACTING, idle).astype(np.int8)
        return Situation(status, self.actions.forbidden(masks))


def _tells_of_agents(info: dict[str, Any]) -> bool:
    return "agents_acting" in info
