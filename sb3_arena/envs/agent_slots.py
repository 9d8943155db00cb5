"""Each agent of each match as an env of its own, so that a single-agent algorithm can learn one shared policy."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_arena.common.encoding import encode
from sb3_arena.common.labels import labelled, labels_of
from sb3_arena.common.masks import MASK_KEY
from sb3_arena.common.monitor import monitored
from sb3_arena.common.multi_agent import Turn, agent_rewards, credited_rewards, next_turn, roster_of, turn_in
from sb3_arena.common.shared_view import SharedView
from sb3_arena.common.vec_wrapper import first_infos
from sb3_arena.envs.foreign import as_vec_env
from sb3_arena.envs.make import make_vec_env


class AgentsAsSlots(VecEnvWrapper):
    """Shows each agent of each match as a parallel env, so that a single-agent algorithm learns one policy for all.

    Parallel env `match * n_agents + agent` gets that agent's observation and reward, and logs the match's score.
    Agents that differ share padded spaces, as `SharedView` lays out. A step in which an agent did not act has
    `info["is_absent"]`. An agent that is out of the match is paid the mean reward of its teammates.

    :param venv: envs of one match each, or whatever else an algorithm takes as its env. Their monitor goes on
        counting matches.
    """

    def __init__(self, venv: VecEnv | Any) -> None:
        if not isinstance(venv, VecEnv):
            venv = make_vec_env(venv) if isinstance(venv, str) else as_vec_env(venv)
        venv = monitored(venv)
        self.view = SharedView(roster_of(venv))
        self.n_agents = len(self.view.roster)
        labels = {**labels_of(venv.action_space), "shared_by": encode(self.view.roster, {})}
        super().__init__(venv, self.view.observation_space, labelled(self.view.action_space, **labels))
        self.num_envs = venv.num_envs * self.n_agents
        self._turn = next_turn(venv, self.view.roster)
        self._observations = np.zeros((venv.num_envs, self.n_agents, *self.view.observation_space.shape))

    def reset(self) -> np.ndarray:
        self._observations = self.view.observations(self.venv.reset())  # type: ignore[arg-type]
        self._turn = next_turn(self.venv, self.view.roster)
        return np.concatenate(self._observations)

    def step_async(self, actions: np.ndarray) -> None:
        self.venv.step_async(self.view.joint_actions(np.reshape(actions, (self.venv.num_envs, self.n_agents, -1))))

    def step_wait(self) -> VecEnvStepReturn:
        joint, rewards, dones, match_infos = self.venv.step_wait()
        roster, before = self.view.roster, self._turn
        rewards = credited_rewards(agent_rewards(rewards, match_infos, self.n_agents), before.out, roster)
        infos = self._own_infos(match_infos)
        if not before.acting.all():
            for info, acted in zip(infos, before.acting.ravel().tolist(), strict=True):
                info["is_absent"] = not acted
        if ended := dones.nonzero()[0].tolist():
            self._end_matches(ended, match_infos, infos)
        self._turn = next_turn(self.venv, roster, match_infos, dones)
        waiting = self._turn.waiting & ~dones[:, None]
        self._observations = _while_waiting(self.view.observations(joint), self._observations, waiting)  # type: ignore[arg-type]
        return np.concatenate(self._observations), rewards.ravel(), dones.repeat(self.n_agents), infos

    def first_infos(self) -> list[dict[str, Any]]:
        """Each agent's part of the infos of the latest resets."""
        return self._own_infos(first_infos(self.venv))

    def _own_infos(self, match_infos: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """A copy for each agent, with its own flag and mask in place of the match's."""
        turn = turn_in(match_infos, self.view.roster)
        infos = [dict(info) for info in match_infos for _ in range(self.n_agents)]
        for info, acting in zip(infos, turn.acting.reshape(-1, 1), strict=True):
            info.pop(MASK_KEY, None)
            info.pop("agents_out", None)  # Its episode, and its credit, go on until the match ends.
            if "agents_acting" in info:
                info["agents_acting"] = acting
        if self._has_masks(turn):
            for info, mask in zip(infos, self._own_masks(turn), strict=True):
                info[MASK_KEY] = mask
        return infos

    def _has_masks(self, turn: Turn) -> bool:
        return self.view.roster.is_discrete and (self.view.pads_options or turn.masks is not None)

    def _own_masks(self, turn: Turn) -> np.ndarray:
        masks = np.ones((self.venv.num_envs, self.view.roster.n_options), bool) if turn.masks is None else turn.masks
        return np.concatenate(self.view.masks(masks))

    def _end_matches(self, ended: list[int], match_infos: list[dict[str, Any]], infos: list[dict[str, Any]]) -> None:
        """Give the info of each agent of these matches its own last observation, and its own cause of the end."""
        last_infos = [match_infos[match] for match in ended]
        turn = turn_in(last_infos, self.view.roster)
        own_infos = [infos[match * self.n_agents + agent] for match in ended for agent in range(self.n_agents)]
        if all("terminal_observation" in info for info in last_infos):
            last = self.view.observations(np.array([info["terminal_observation"] for info in last_infos]))
            last = _while_waiting(last, self._observations[ended], turn.waiting)
            for own, observation in zip(own_infos, last.reshape(-1, *last.shape[2:]), strict=True):
                own["terminal_observation"] = observation
        for own in compress(own_infos, turn.out.ravel()):
            own["TimeLimit.truncated"] = False

    def action_masks(self) -> np.ndarray:
        """(envs, options): what each agent may choose now."""
        return self._own_masks(self._turn)

    def state_dict(self) -> dict[str, Any]:
        return {"turn": list(self._turn), "observations": self._observations}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._turn, self._observations = Turn(*state["turn"]), state["observations"]

    def has_attr(self, attr_name: str) -> bool:
        if attr_name == "action_masks":
            return self._has_masks(self._turn)
        return self.venv.has_attr(attr_name)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if method_name == "action_masks":
            return list(self.action_masks()[list(self._get_indices(indices))])
        matches = None if indices is None else self._matches(indices)
        return self.venv.env_method(method_name, *args, indices=matches, **kwargs)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self.venv.get_attr(attr_name, self._matches(indices))

    def _matches(self, indices: VecEnvIndices) -> list[int]:
        return [index // self.n_agents for index in self._get_indices(indices)]


def _while_waiting(observations: np.ndarray, earlier: np.ndarray, waiting: np.ndarray) -> np.ndarray:
    """An agent that waits for its next decision keeps what it last saw, from which a value can be judged."""
    if not waiting.any():
        return observations
    observations = observations.copy()
    observations[waiting] = earlier[waiting]
    return observations
