"""Gymnasium envs stepped one after another, for a few microseconds a step."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_arena.envs.plain import copied, plain_reward


class SequentialVecEnv(DummyVecEnv):
    """SB3's `DummyVecEnv` without its `deepcopy`, which costs as much as a step of MuJoCo.

    It also copies an episode's last observation and info before the reset, which may overwrite them, and not after.
    It has no state of its own, so a `DummyVecEnv` can be turned into one.
    """

    def step_async(self, actions: Any) -> None:
        self.actions = copied(actions)  # An env may scale its action in place, or keep it.

    def step_wait(self) -> VecEnvStepReturn:
        for i, env in enumerate(self.envs):
            observation, reward, terminated, truncated, info = env.step(self.actions[i])
            self.buf_rews[i] = plain_reward(reward)
            self.buf_dones[i] = done = terminated or truncated
            self.buf_infos[i] = info = copied(info)
            info["TimeLimit.truncated"] = truncated and not terminated
            if done:
                info["terminal_observation"] = copied(observation)
                observation, self.reset_infos[i] = env.reset()
            self._save_obs(i, observation)
        return self._obs_from_buf(), self.buf_rews.copy(), self.buf_dones.copy(), self.buf_infos.copy()

    def _save_obs(self, env_idx: int, obs: Any) -> None:
        try:
            super()._save_obs(env_idx, obs)
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(
                f"The env's observation does not fit its observation_space, {self.observation_space} ({error!r}). "
                "Change one of them."
            ) from error

    def _obs_from_buf(self) -> Any:
        if None in self.buf_obs:
            return self.buf_obs[None].copy()  # type: ignore[index]
        observations = {key: values.copy() for key, values in self.buf_obs.items()}
        return tuple(observations.values()) if isinstance(self.observation_space, spaces.Tuple) else observations
