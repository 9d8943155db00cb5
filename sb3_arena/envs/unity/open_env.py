"""A scene behind an `mlagents_envs` env that the user has opened."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from mlagents_envs.base_env import ActionTuple, BaseEnv

from sb3_arena.envs.unity.scene import Actions, Batch, Report, Scene, behavior_of, channels_first, has_channels_last


class OpenScene(Scene):
    """Reads its steps into the reports that our own client gives.

    :param env: the user's env.
    """

    def __init__(self, env: BaseEnv) -> None:
        if not isinstance(env, BaseEnv):
            raise TypeError(
                "source must be the path of a Unity build, None for the Editor, or an mlagents_envs BaseEnv, "
                f"not {type(env).__name__}."
            )
        super().__init__()
        self.env = env
        self._channels_last: dict[str, list[int]] = {}

    def send_reset(self) -> None:
        self.env.reset()

    def _send_actions(self, actions: Actions) -> None:
        for name, rows in actions.items():
            _, n_continuous, branches = self.behaviors[name]
            action = ActionTuple(rows[:, :n_continuous], rows[:, n_continuous:]) if branches else ActionTuple(rows)
            self.env.set_actions(name, action)
        self.env.step()

    def receive(self) -> Report:
        decisions, endings = {}, {}
        for name in self.env.behavior_specs:
            if name not in self.behaviors:
                self._add_behavior(name)
            deciding, ended = self.env.get_steps(name)
            if len(deciding.agent_id):
                forbidden = np.concatenate(deciding.action_mask, axis=1) if deciding.action_mask else None
                decisions[name] = self._batch(name, deciding, (), forbidden)
            if len(ended.agent_id):
                endings[name] = self._batch(name, ended, ended.interrupted, None)
        self.waiting = decisions
        return Report(decisions, endings)

    def _add_behavior(self, name: str) -> None:
        sensors, actuators = self.env.behavior_specs[name]
        last = [i for i, sensor in enumerate(sensors) if has_channels_last(sensor.shape, sensor.dimension_property)]
        shapes = tuple(channels_first(sensor.shape, i in last) for i, sensor in enumerate(sensors))
        self._channels_last[name] = last
        self.behaviors[name] = behavior_of(shapes, actuators)

    def _batch(self, name: str, steps: Any, interrupted: Any, forbidden: np.ndarray | None) -> Batch:
        observations = steps.obs
        if last := self._channels_last[name]:
            observations = [part.transpose(0, 3, 1, 2) if i in last else part for i, part in enumerate(observations)]
        rewards = steps.reward + steps.group_reward
        return Batch(steps.agent_id.tolist(), observations, rewards, steps.group_id, interrupted, forbidden)

    def set_parameters(self, parameters: Mapping[str, float]) -> None:
        raise ValueError("An env that you opened takes its parameters through your own EnvironmentParametersChannel.")

    def close(self) -> None:
        self.env.close()
