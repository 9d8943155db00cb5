"""Multi-agent DDPG: agents act on what they see alone, and learn from critics that see everything."""

import math
import os
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_arena.common.algorithm import ArenaAlgorithm
from sb3_arena.common.archive import Source, read_archive, write_archive
from sb3_arena.common.checks import check_choice, check_count, check_finite, check_flag, check_number
from sb3_arena.common.files import atomic_write
from sb3_arena.common.monitor import EpisodeMonitor
from sb3_arena.common.multi_agent import agent_rewards, declared_symmetries, is_cooperative, joint_shapes
from sb3_arena.common.symmetry import Symmetries, Symmetry, as_symmetries
from sb3_arena.common.threads import blas_threads, threads_for, torch_threads
from sb3_arena.envs.make import resolve_env
from sb3_arena.maddpg.gradients import actor_gradient, bellman_targets, critic_gradient
from sb3_arena.maddpg.networks import Adam, Array
from sb3_arena.maddpg.noise import PERSISTENCE, decayed, next_noise
from sb3_arena.maddpg.policies import MlpPolicy
from sb3_arena.maddpg.replay import JointReplay, flip_at_random

PENALTY_HALF_LIFE = 700
OPENING_STEPS = 70
_REPLAY_KIND = "MADDPG replay buffer"


class MADDPG(ArenaAlgorithm, OffPolicyAlgorithm):
    """DDPG for any number of agents. Steps are transitions of a whole match, however many slots gather them.

    :param policy: "MlpPolicy" or a subclass of it.
    :param env: an id, a Gymnasium env or a VecEnv with spaces of (agents, values). Flat spaces are one agent's.
    :param learning_rate: the actors', and the critics' unless `critic_learning_rate` is given.
    :param learning_starts: how many steps of uniformly random play come first.
    :param tau: the share of the way that target networks move after each update.
    :param n_steps: how many rewards a target sums before it trusts the critic.
    :param updates_per_step: updates for each transition gathered: 0.125 is one for every eight.
    :param opening_updates: each of an episode's first so many steps earns one more update. Agents that still fail
        early thus learn more from each step, and agents that have long episodes spend little time on updates.
    :param opening_share: the share of each batch drawn from the first 70 steps of episodes. Once episodes are long,
        their openings would be too rare in replay to be remembered.
    :param policy_delay: critic updates for each actor update.
    :param symmetry: mirror images to learn from: the env's own ("auto"), one or several given here, or None.
    :param shared_actor: one actor for all agents. "auto" shares if the env declares a symmetry that swaps agents.
    :param critic: one "central" network, or one "per_agent", on all observations and actions; or a "local" one
        for each actor, on its own.
    :param team_reward: all agents raise the sum of their rewards. "auto" does so if the env says it is `cooperative`.
    :param reward_scale: multiplies rewards for the critics. "auto" makes the largest seen so far 1 in size.
    :param saturation_penalty: the first weight of the actors' squared outputs before tanh in their loss. It keeps
        them from running to the bounds after an untrained critic, and soon fades to `final_saturation_penalty`.
    :param noise_std: the first deviation of the noise, on actions in [-1, 1]; or a schedule, which is used as it is.
    :param noise_half_life: the steps in which the deviation goes half way to `final_noise_std`. None keeps it fixed.
    """

    kind = "MADDPG"
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"MlpPolicy": MlpPolicy}
    state_names = ("n_transitions", "largest_reward", "noise", "episode_steps")
    policy: MlpPolicy
    replay_buffer: JointReplay | None  # type: ignore[assignment]

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 2e-3,
        critic_learning_rate: float | Schedule | None = None,
        buffer_size: int = 1_000_000,
        learning_starts: int = 300,
        batch_size: int = 96,
        tau: float = 0.07,
        gamma: float = 0.98,
        n_steps: int = 3,
        updates_per_step: float = 0.125,
        opening_updates: int = 25,
        opening_share: float = 0.5,
        policy_delay: int = 2,
        symmetry: Symmetries | Literal["auto"] | None = "auto",
        shared_actor: bool | Literal["auto"] = "auto",
        critic: Literal["central", "per_agent", "local"] = "central",
        team_reward: bool | Literal["auto"] = "auto",
        reward_scale: float | Literal["auto"] = "auto",
        saturation_penalty: float = 0.1,
        final_saturation_penalty: float = 5e-4,
        noise_type: Literal["normal", "ornstein-uhlenbeck"] = "normal",
        noise_std: float | Schedule = 0.6,
        final_noise_std: float = 0.18,
        noise_half_life: float | None = 1000,
        policy_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        super().__init__(
            policy,
            self._resolve_env(env),
            learning_rate,
            buffer_size,
            learning_starts,
            batch_size,
            tau,
            gamma,
            n_steps=n_steps,
            policy_kwargs=policy_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            seed=seed,
            device=device,
            support_multi_env=True,
            sde_support=False,
        )
        self.critic_learning_rate = critic_learning_rate
        self.updates_per_step = updates_per_step
        self.opening_updates = opening_updates
        self.opening_share = opening_share
        self.policy_delay = policy_delay
        self.symmetry = symmetry
        self.shared_actor = shared_actor
        self.critic = critic
        self.team_reward = team_reward
        self.reward_scale = reward_scale
        self.saturation_penalty = saturation_penalty
        self.final_saturation_penalty = final_saturation_penalty
        self.noise_type = noise_type
        self.noise_std = noise_std
        self.final_noise_std = final_noise_std
        self.noise_half_life = noise_half_life
        #: What "auto" means for the networks. The first env decides, and a saved model remembers.
        self.automatic = {"shared_actor": False, "team_reward": False}
        if self.env is not None:
            swaps = [each.swaps_agents for each in declared_symmetries(self.env)]
            self.automatic = {"shared_actor": any(swaps), "team_reward": is_cooperative(self.env)}
        if _init_setup_model:
            self._setup_model()

    def _check_settings(self) -> None:
        for name in "buffer_size", "batch_size", "n_steps", "policy_delay":
            check_count(name, getattr(self, name))
        for name in "learning_starts", "opening_updates":
            check_count(name, getattr(self, name), least=0)
        check_number("tau", self.tau, above=0, most=1)
        for name in "gamma", "opening_share":
            check_number(name, getattr(self, name), least=0, most=1)
        check_number("updates_per_step", self.updates_per_step, above=0)
        for name in "saturation_penalty", "final_saturation_penalty", "final_noise_std":
            check_number(name, getattr(self, name), least=0)
        check_choice("critic", self.critic, ["central", "per_agent", "local"])
        check_choice("noise_type", self.noise_type, PERSISTENCE)
        for name in "learning_rate", "critic_learning_rate", "noise_std":
            check_number(name, self._scheduled(name), least=0)
        for name in self.automatic:
            if getattr(self, name) != "auto":
                check_flag(f'{name}, unless "auto",', getattr(self, name))
        if self.reward_scale != "auto":
            check_number('reward_scale, unless "auto",', self.reward_scale, above=0)
        if self.noise_half_life is not None:
            check_number("noise_half_life", self.noise_half_life, above=0)

    @classmethod
    def _check_spaces(cls, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        joint_shapes(observation_space, action_space)

    @classmethod
    def _wrap_env(cls, env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        venv = super()._wrap_env(env, verbose, monitor_wrapper)
        # SB3's monitor would report the sum over agents, and not the match's score.
        needs_monitor = not isinstance(env, VecEnv) and venv.has_attr("n_agents")
        return EpisodeMonitor(venv) if needs_monitor else venv

    def _resolve_env(self, env: GymEnv | str | None) -> GymEnv:
        # Updates take most of the time, so further slots would only leave more episodes unfinished.
        return resolve_env(env, batched_slots=4)

    def _setup_model(self) -> None:
        self._check_settings()
        self._setup_lr_schedule()
        self.symmetries = self._find_symmetries()
        self.set_random_seed(self.seed)
        shared_actor, team_reward = (
            self.automatic[name] if getattr(self, name) == "auto" else bool(getattr(self, name))
            for name in ("shared_actor", "team_reward")
        )
        self.policy = self._make_policy(shared_actor, self.critic, team_reward)
        self.actor_optimizer = Adam(self.policy.actor.weights)
        self.critic_optimizer = Adam(self.policy.critic.weights)
        # Unlike num_timesteps this is never reset, so that a second call of learn() does not play at random again.
        self.n_transitions = 0
        self.largest_reward = 0.0
        self.noise, self.episode_steps = np.zeros(0, np.float32), np.zeros(0, np.int64)

    def _find_symmetries(self) -> list[Symmetry]:
        if self.symmetry == "auto":
            symmetries = [] if self.env is None else declared_symmetries(self.env)
        else:
            symmetries = as_symmetries(self.symmetry)
        for symmetry in symmetries:
            try:
                symmetry.check_spaces(self.observation_space, self.action_space)
            except ValueError as error:
                if self.symmetry != "auto":
                    raise
                remedy = "The env declares it. If a wrapper has changed the spaces, pass another symmetry or None."
                raise ValueError(f"{error} {remedy}") from None
        return symmetries

    def _scheduled(self, name: str) -> float:
        """The present value of a setting that may be a function of the progress remaining."""
        value = getattr(self, name)
        value = self.learning_rate if value is None and name == "critic_learning_rate" else value
        return value(max(self._current_progress_remaining, 0.0)) if callable(value) else value

    def _new_replay_buffer(self) -> JointReplay:
        try:
            return JointReplay(self.buffer_size, *joint_shapes(self.observation_space, self.action_space))
        except MemoryError as error:
            raise ValueError(f"The replay buffer does not fit in memory ({error}). Lower buffer_size.") from error

    def _restart_episodes(self) -> None:
        self.episode_steps = np.zeros(self.n_envs, np.int64)
        self.noise = self.rng.standard_normal((self.n_envs, self.policy.n_agents, self.policy.action_size), np.float32)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 20,
        tb_log_name: str = "MADDPG",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train for `total_timesteps` env steps, logging every `log_interval` episodes."""
        check_count("buffer_size, to hold a step of each slot,", self.buffer_size, least=self.n_envs)
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        env, policy = self.env, self.policy
        assert env is not None
        if self._vec_normalize_env and self._vec_normalize_env.observation_space.shape != env.observation_space.shape:
            raise ValueError(
                "A wrapper around VecNormalize changes the observations' shape. "
                "Make VecNormalize the last wrapper, or drop it: the policy standardises observations itself."
            )
        self.symmetries = self._find_symmetries()
        self.replay_buffer = self.replay_buffer or self._new_replay_buffer()
        check_finite("the env's observations", self._last_obs)
        callback.on_training_start(locals(), globals())

        callback.on_rollout_start()
        while self.num_timesteps < total_timesteps:
            buffer_actions = self._explore()
            actions = policy.to_env(buffer_actions)
            new_obs, rewards, dones, infos = env.step(actions)
            self._remember(buffer_actions, new_obs, rewards, dones, infos)
            self.num_timesteps += env.num_envs
            self._update_current_progress_remaining(self.num_timesteps, total_timesteps)

            if n_updates := self._updates_due():
                callback.on_rollout_end()
                self.train(n_updates, self.batch_size)
                callback.on_rollout_start()
            if dones.any():
                self._end_episodes(dones, infos, log_interval)

            callback.update_locals(locals())
            if not callback.on_step():
                break
        else:
            self._warn_if_untrained("The random warm-up did not end", "or lower learning_starts")

        return self._end_learn(callback)

    def current_noise_std(self) -> float:
        if callable(self.noise_std):
            return self._scheduled("noise_std")
        n_steps = max(self.n_transitions - self.learning_starts, 0)
        return decayed(self.noise_std, self.final_noise_std, self.noise_half_life, n_steps)

    def _explore(self) -> np.ndarray:
        """Actions (slots, agents, values) in [-1, 1]: random at first, then the actors' own with noise."""
        actions = self.policy.scaled_actions(self._last_obs, learn=True)  # type: ignore[arg-type]
        if self.n_transitions < self.learning_starts:
            return self.rng.uniform(-1, 1, actions.shape).astype(np.float32)
        fresh = self.rng.standard_normal(actions.shape, np.float32)
        self.noise = next_noise(self.noise, fresh, PERSISTENCE[self.noise_type])
        return (actions + self.current_noise_std() * self.noise).clip(-1, 1)

    def _remember(self, actions: np.ndarray, new_obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: Any) -> None:
        """Store a step as the env gave it, before any VecNormalize."""
        assert self.replay_buffer is not None
        wrapper = self._vec_normalize_env
        observations: Any = self._last_obs if wrapper is None else self._last_original_obs
        raw_new_obs: Any = new_obs if wrapper is None else wrapper.get_original_obs()
        rewards = rewards if wrapper is None else wrapper.get_original_reward()
        rewards = agent_rewards(rewards, infos, self.policy.n_agents)
        next_observations, terminated = raw_new_obs.copy(), dones.copy()
        for slot in dones.nonzero()[0].tolist():
            if (last := infos[slot].get("terminal_observation")) is not None:
                next_observations[slot] = last if wrapper is None else wrapper.unnormalize_obs(last)
                terminated[slot] = not infos[slot].get("TimeLimit.truncated", False)
                check_finite("the env's observations", raw_new_obs[slot])
        check_finite("the env's observations", next_observations)
        largest = float(abs(rewards.sum(1) if self.policy.team_reward else rewards).max())
        if not math.isfinite(largest):
            check_finite("the env's rewards", largest)

        in_opening = self.episode_steps < OPENING_STEPS
        self.replay_buffer.add(observations, actions, rewards, next_observations, terminated, dones, in_opening)
        self.largest_reward = max(self.largest_reward, largest)
        self.n_transitions += len(dones)
        self.episode_steps += 1
        self._last_obs, self._last_original_obs = new_obs, raw_new_obs

    def _updates_due(self) -> int:
        """How many updates the last step has earned. A model loaded without its replay buffer first refills that."""
        assert self.replay_buffer is not None
        n_past_warm_up = self.n_transitions - self.learning_starts
        n_past_refill = self.replay_buffer.n_added - min(self.learning_starts, self.buffer_size)
        n_earning = min(self.n_envs, n_past_warm_up, n_past_refill)
        if n_earning <= 0:
            return 0
        before, now = (math.floor(n * self.updates_per_step) for n in (n_past_warm_up - n_earning, n_past_warm_up))
        return now - before + int(np.count_nonzero(self.episode_steps[-n_earning:] <= self.opening_updates))

    def _end_episodes(self, dones: np.ndarray, infos: list[dict[str, Any]], log_interval: int | None) -> None:
        self.noise[dones] = self.rng.standard_normal(self.noise[dones].shape, np.float32)
        self.episode_steps[dones] = 0
        n_before = self._episode_num
        self._update_info_buffer(infos, dones)
        if log_interval and self._episode_num // log_interval > n_before // log_interval:
            self.logger.record("rollout/noise_std", self.current_noise_std())
            self.dump_logs()

    def train(self, gradient_steps: int, batch_size: int) -> None:
        """Make `gradient_steps` updates, each on a new batch."""
        # The products are numpy's, and torch's threads would only compete with them.
        with blas_threads(threads_for(batch_size * self.policy.critic.n_weights)), torch_threads(1), th.no_grad():
            self._update(gradient_steps, batch_size)

    def _update(self, gradient_steps: int, batch_size: int) -> None:
        policy = self.policy
        actor_rate, critic_rate = self._scheduled("learning_rate"), self._scheduled("critic_learning_rate")
        n_steps = max(self.n_transitions - self.learning_starts, 0)
        penalty = decayed(self.saturation_penalty, self.final_saturation_penalty, PENALTY_HALF_LIFE, n_steps)
        for _ in range(gradient_steps):
            features, actions, rewards, next_features, discounts = self._sample(batch_size)
            targets = bellman_targets(policy, rewards, discounts, next_features)
            loss, gradient = critic_gradient(policy, features, actions, targets)
            if not math.isfinite(loss):
                check_finite("the critic's loss", loss, "Lower learning_rate or reward_scale")
            self.critic_optimizer.step(policy.critic.weights, gradient, critic_rate)
            policy.critic_target.follow(policy.critic, self.tau)
            self.logger.record_mean("train/critic_loss", loss)

            self._n_updates += 1
            if self._n_updates % self.policy_delay == 0:
                value, gradient = actor_gradient(policy, features, penalty)
                self.actor_optimizer.step(policy.actor.weights, gradient, actor_rate)
                policy.actor_target.follow(policy.actor, self.tau)
                self.logger.record_mean("train/actor_loss", -value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/learning_rate", actor_rate)

    def _sample(self, batch_size: int) -> tuple[Array, ...]:
        """A batch as the networks read it. Flipping comes first, since a symmetry holds for raw values only."""
        if self.replay_buffer is None or self.replay_buffer.size() == 0:
            raise ValueError("The replay buffer is empty. Call learn() or load_replay_buffer() first.")
        batch = self.replay_buffer.sample(batch_size, self.opening_share, self.n_steps, self.gamma, self.rng)
        observations, actions, rewards, next_observations, discounts = batch
        flip_at_random(self.symmetries, self.rng, [observations, next_observations], actions, rewards)
        scale = 1 / (self.largest_reward or 1.0) if self.reward_scale == "auto" else self.reward_scale
        if wrapper := self._vec_normalize_env:
            observations = np.asarray(wrapper.normalize_obs(observations))
            next_observations = np.asarray(wrapper.normalize_obs(next_observations))
            rewards = wrapper.normalize_reward(rewards)
            scale = 1.0 if wrapper.norm_reward and self.reward_scale == "auto" else scale
        features, next_features = self.policy.features(observations), self.policy.features(next_observations)
        actions, rewards, discounts = map(self.policy.on_device, (actions, rewards * np.float32(scale), discounts))
        return features, actions, rewards, next_features, discounts

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "actor_optimizer", "critic_optimizer"], []

    def save(self, path: Source, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        super().save(path, exclude, ["automatic", *(include or ())])

    def save_replay_buffer(self, path: Source) -> None:
        """Write the stored transitions to `path`, as named. The old file stays whole until the new one is."""
        with atomic_write(path) if isinstance(path, str | os.PathLike) else nullcontext(path) as file:
            write_archive(file, _REPLAY_KIND, (self.replay_buffer or self._new_replay_buffer()).state_dict())

    def load_replay_buffer(self, path: Source, truncate_last_traj: bool = True) -> None:
        """Read what `save_replay_buffer` wrote. An unfinished episode is carried on only if the env continues it."""
        with open(path, "rb") if isinstance(path, str | os.PathLike) else nullcontext(path) as file:
            state = read_archive(file, _REPLAY_KIND)[0]
        replay_buffer = self._new_replay_buffer()
        replay_buffer.load_state_dict(state)
        self.replay_buffer = replay_buffer
        rewards = state["rewards"].sum(1) if self.policy.team_reward else state["rewards"]
        self.largest_reward = max(self.largest_reward, float(abs(rewards).max(initial=0)))
