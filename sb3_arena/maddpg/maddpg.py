"""Multi-agent DDPG: agents act on what they see alone, and learn from critics that see everything."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import update_learning_rate

from sb3_arena.common.action_parts import ActionParts
from sb3_arena.common.algorithm import ArenaAlgorithm
from sb3_arena.common.archive import Source
from sb3_arena.common.checks import check_array_size, check_finite
from sb3_arena.common.features import as_batch, check_observation_space
from sb3_arena.common.masks import MASK_KEY
from sb3_arena.common.multi_agent import agent_rewards, credited_rewards, declared_symmetries, is_cooperative, roster_of
from sb3_arena.common.roster import Roster
from sb3_arena.common.symmetry import Symmetries
from sb3_arena.envs.resolve import resolve_env
from sb3_arena.maddpg import losses
from sb3_arena.maddpg.credit import CriticKinds
from sb3_arena.maddpg.migration import upgrade_format_1, upgrade_format_2
from sb3_arena.maddpg.noise import PERSISTENCE, decayed, next_noise
from sb3_arena.maddpg.policies import CnnPolicy, MlpPolicy
from sb3_arena.maddpg.replay import Batch, JointReplay
from sb3_arena.maddpg.settings import (
    LONG_HORIZON,
    affordable_buffer_size,
    check_env_fits,
    check_settings,
    find_symmetries,
    suit_horizon,
)
from sb3_arena.maddpg.turns import OUT, Situation, SituationReader, of_those
from sb3_arena.networks.adam import make_optimizer
from sb3_arena.networks.layers import in_numpy
from sb3_arena.networks.weights import Weights
from sb3_arena.symmetry import flip_at_random


class MADDPG(ArenaAlgorithm):
    """DDPG for any number of agents. A step is a transition of a whole match, however many parallel envs play.

    Lowe et al. (2017), "Multi-Agent Actor-Critic for Mixed Cooperative-Competitive Environments",
    https://arxiv.org/abs/1706.02275. Twin critics, target smoothing and delayed actor updates are from TD3:
    Fujimoto et al. (2018), https://arxiv.org/abs/1802.09477. Discrete actions are drawn by the Gumbel-softmax:
    Jang et al. (2017), https://arxiv.org/abs/1611.01144.

    :param policy: "MlpPolicy" (or "MultiInputPolicy", which is the same), "CnnPolicy", or a subclass of either.
    :param env: an id, a PettingZoo game, or any env for one agent or several. Actions may be continuous or discrete.
    :param learning_rate: the actors', and the critics' unless they have their own. A number or a schedule.
    :param critic_learning_rate: the critics'.
    :param buffer_size: how many transitions replay holds. "auto" is a million, or as many as fit in 2 GB.
    :param learning_starts: how many steps of uniformly random play come first.
    :param batch_size: transitions in each update.
    :param tau: the share of the way that target networks move after each update.
    :param gamma: the discount. "auto" is 0.99, or `1 - 2 / T` if that is less and a time limit of T steps ends every
        episode of the random play.
    :param n_steps: how many rewards a target sums before it trusts the critic. "auto" is 5, or likewise `T // 8`.
    :param updates_per_step: updates for each transition gathered: 0.125 is one for every eight.
    :param opening_updates: each of an episode's first so many steps earns one more update. Agents that still fail
        early thus learn more from each step, and agents that have long episodes spend little time on updates.
    :param opening_share: the share of each batch drawn from the openings of episodes, which long episodes crowd out.
    :param policy_delay: critic updates for each actor update.
    :param symmetry: mirror images to learn from: the env's own ("auto"), one or several given here, or None.
    :param shared_actor: one actor for each role. "auto" shares if the env declares a symmetry that swaps agents.
    :param critic: one "central" network, or one "per_agent", on all observations and actions; or a "local" one
        for each actor, on its own agent's, which is DDPG. A dict gives each team its kind.
    :param team_reward: agents raise the sum of their team's rewards. "auto" does so if the env is `cooperative`.
    :param reward_scale: multiplies rewards for the critics. "auto" makes the largest seen so far 1 in size.
    :param saturation_penalty: the first weight of the actors' squared outputs before tanh in their loss. It keeps
        them from running to the bounds after an untrained critic.
    :param final_saturation_penalty: the weight that it fades to.
    :param noise_type: "normal" is drawn afresh on each step. In "ornstein-uhlenbeck", 85% carries over.
    :param noise_std: the first standard deviation of the noise on continuous actions, where their bounds are -1 and 1;
        or a schedule, which is used as it is.
    :param final_noise_std: the standard deviation that it fades to.
    :param noise_half_life: the steps in which it goes half way there. None keeps it fixed.
    :param policy_kwargs: further arguments of the policy.
    :param stats_window_size: how many episodes the logged means cover.
    :param tensorboard_log: a folder for TensorBoard's files.
    :param verbose: 1 prints the logs.
    :param seed: of the networks, the noise, replay and the env.
    :param device: "auto" is the CPU, which is quicker than a GPU at the default sizes.
    :param opening_steps: how many of an episode's steps are its opening, for `opening_share`.
    :param saturation_half_life: the steps in which the saturation penalty goes half way to its final weight.
    :param target_policy_noise: the standard deviation of the noise on the target actors' actions.
    :param target_noise_clip: the bound of that noise.
    :param averaging_updates: `predict` plays the actors' weights averaged over about this many of their updates, or a
        tenth of all so far if that is fewer. That is far steadier than the latest weights, which None plays.
    :param decay_after: after this many updates, a learning rate that is a number falls as one over the square root of
        their count, which lets the networks settle however long the run is. None keeps it fixed.
    :param pessimism: how far a target goes from the mean of the critics' values to the lowest. TD3 goes all the way.
    :param center_rewards: if no episode terminates in the random play, critics learn values less that of earning its
        mean reward for ever. The best policy stays the same, and a constant in the rewards is not theirs to learn.
    """

    kind = "MADDPG"
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "MultiInputPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
    }
    state_names = (
        "n_transitions",
        "largest_reward",
        "base_value",
        "noise",
        "episode_steps",
        "status",
        "forbidden",
        "provisional",
        "time_limit",
    )
    policy: MlpPolicy
    _upgrade_format_1 = staticmethod(upgrade_format_1)
    _upgrade_format_2 = staticmethod(upgrade_format_2)

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 3e-3,
        critic_learning_rate: float | Schedule | None = None,
        buffer_size: int | Literal["auto"] = "auto",
        learning_starts: int = 1000,
        batch_size: int = 128,
        tau: float = 0.05,
        gamma: float | Literal["auto"] = "auto",
        n_steps: int | Literal["auto"] = "auto",
        updates_per_step: float = 0.25,
        opening_updates: int = 0,
        opening_share: float = 0.0,
        policy_delay: int = 2,
        symmetry: Symmetries | Literal["auto"] | None = "auto",
        shared_actor: bool | Literal["auto"] = "auto",
        critic: CriticKinds = "central",
        team_reward: bool | Literal["auto"] = "auto",
        reward_scale: float | Literal["auto"] = "auto",
        saturation_penalty: float = 0.1,
        final_saturation_penalty: float = 5e-4,
        noise_type: Literal["normal", "ornstein-uhlenbeck"] = "normal",
        noise_std: float | Schedule = 0.5,
        final_noise_std: float = 0.15,
        noise_half_life: float | None = 10_000,
        policy_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        opening_steps: int = 70,
        saturation_half_life: float = 700,
        target_policy_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        averaging_updates: int | None = 500,
        decay_after: int | None = 5000,
        pessimism: float = 0.75,
        center_rewards: bool = True,
        _init_setup_model: bool = True,
    ) -> None:
        super().__init__(
            policy,
            self._resolve_env(env),
            learning_rate,
            policy_kwargs=policy_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            seed=seed,
            device=device,
            support_multi_env=True,
        )
        self.critic_learning_rate = critic_learning_rate
        self.buffer_size: Any = buffer_size
        self.learning_starts = learning_starts
        self.batch_size = batch_size
        self.tau = tau
        self.gamma: Any = gamma
        self.n_steps: Any = n_steps
        self.updates_per_step = updates_per_step
        self.opening_updates = opening_updates
        self.opening_share = opening_share
        self.opening_steps = opening_steps
        self.policy_delay = policy_delay
        self.symmetry = symmetry
        self.shared_actor = shared_actor
        self.critic = critic
        self.team_reward = team_reward
        self.reward_scale = reward_scale
        self.saturation_penalty = saturation_penalty
        self.final_saturation_penalty = final_saturation_penalty
        self.saturation_half_life = saturation_half_life
        self.noise_type = noise_type
        self.noise_std = noise_std
        self.final_noise_std = final_noise_std
        self.noise_half_life = noise_half_life
        self.target_policy_noise = target_policy_noise
        self.target_noise_clip = target_noise_clip
        self.averaging_updates = averaging_updates
        self.decay_after = decay_after
        self.pessimism = pessimism
        self.center_rewards = center_rewards
        self.replay_buffer: JointReplay | None = None
        #: What "auto" means for the networks. The first env decides, and a saved model remembers.
        self.automatic = {"shared_actor": False, "team_reward": False}
        #: The agents, with their teams and roles. A saved model remembers them.
        self.roster: Roster
        if self.env is not None:
            self.roster = roster_of(self.env)
            swaps = [each.swaps_agents for each in declared_symmetries(self.env)]
            self.automatic = {"shared_actor": any(swaps), "team_reward": is_cooperative(self.env)}
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        #: The settings left to "auto" that wait for the first episodes to end, with their values until then.
        self.provisional = {name: value for name, value in LONG_HORIZON.items() if getattr(self, name) == "auto"}
        vars(self).update(self.provisional)
        check_settings(self)
        self.set_random_seed(self.seed)
        shared_actor, team_reward = (
            self.automatic[name] if getattr(self, name) == "auto" else bool(getattr(self, name))
            for name in ("shared_actor", "team_reward")
        )
        is_averaged = self.averaging_updates is not None
        self.policy = policy = self._make_policy(shared_actor, self.critic, team_reward, is_averaged, self.roster)
        check_array_size(
            "batch_size x an observation's values", self.batch_size, policy.n_agents, policy.observations.size
        )
        if self.buffer_size == "auto":
            self.buffer_size = affordable_buffer_size(policy)
        self.symmetries = find_symmetries(self)
        self.actor_optimizer, self.critic_optimizer = (
            make_optimizer(policy.optimizer_class, network.parameters(), self.lr_schedule(1), policy.optimizer_kwargs)
            for network in (policy.actor, policy.critic)
        )
        self.weights = {name: Weights(network) for name, network in policy.named_children()}
        # Unlike num_timesteps this is never reset, so that a second call of learn() does not play at random again.
        self.n_transitions = 0
        #: The length of the longest episode so far, while settings are `provisional`.
        self.time_limit = 0
        self.largest_reward = 0.0
        self.base_value: Any = 0.0
        #: The `Situation` of the last observations.
        self.status: np.ndarray | None = None
        self.forbidden: np.ndarray | None = None
        self.noise, self.episode_steps = np.zeros(0, np.float32), np.zeros(0, np.int64)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 20,
        tb_log_name: str = "MADDPG",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Play and update in turns.

        :param total_timesteps: how many env steps to play.
        :param callback: called after each step of the parallel envs.
        :param log_interval: log after every so many episodes. Until the first such log, also after episodes 1, 2, 4 and
            so on, so that a slow env soon shows progress.
        :param tb_log_name: the run's name in TensorBoard.
        :param reset_num_timesteps: count steps, and schedules, from 0. Replay, noise and episodes carry on either way.
        :param progress_bar: show one.
        """
        check_settings(self)  # They may have been assigned to since the last call.
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        self._prepare_replay()
        self._update_learning_rates()
        env = self.env
        assert env is not None
        reader = SituationReader(env, self.policy.actions)
        callback.on_training_start(locals(), globals())

        callback.on_rollout_start()
        while self.num_timesteps < total_timesteps:
            situation = Situation(self.status, self.forbidden)
            buffer_actions = self._explore(situation)
            actions = self.policy.actions.to_env(buffer_actions)
            new_obs, rewards, dones, infos = env.step(actions)
            reached, (self.status, self.forbidden) = reader.after_step(situation, new_obs, infos, dones)
            self._remember(situation, buffer_actions, reached, new_obs, rewards, dones, infos)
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

    def train(self, gradient_steps: int, batch_size: int) -> None:
        """Update the critics and, after every `policy_delay` of their updates, the actors.

        :param gradient_steps: how many updates of the critics to make.
        :param batch_size: transitions in each.
        """
        weights = self.weights
        self._update_learning_rates()
        with self.policy.updating(batch_size * weights["critic"].count):
            for _ in range(gradient_steps):
                batch = self._sample(batch_size)
                self._descend("critic", self._critic_loss(batch), self.critic_optimizer)
                weights["critic_target"].follow(weights["critic"], self.tau)

                self._n_updates += 1
                if self._n_updates % self.policy_delay == 0:
                    with weights["critic"].frozen():
                        self._descend("actor", self._actor_loss(batch), self.actor_optimizer)
                    weights["actor_target"].follow(weights["actor"], self.tau)
                    if self.averaging_updates:
                        weights["actor_average"].follow(weights["actor"], self._averaging_share())
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _critic_loss(self, batch: Batch) -> th.Tensor:
        policy, after = self.policy, batch.next_situation
        # Targets need no gradient, so they are worked out in numpy, which is quicker.
        next_outputs = in_numpy(policy.actor_target)(batch.next_observations)
        next_actions = policy.actions.noisy(
            next_outputs, self._target_noise(len(next_outputs)), after.forbidden, self.rng
        )
        next_q_values = in_numpy(policy.critic_target)(batch.next_observations, of_those(after.acting, next_actions))
        next_q_values = policy.credit.inherited(next_q_values, after.in_play)
        targets = losses.td_targets(batch.rewards, batch.discounts, next_q_values, self.pessimism)

        q_values = policy.critic(self._tensor(batch.observations), self._tensor(batch.actions))
        return losses.critic_loss(q_values, self._tensor(targets), self._values_of(batch.situation.in_play))

    def _actor_loss(self, batch: Batch) -> th.Tensor:
        policy, observations, acting = self.policy, self._tensor(batch.observations), batch.situation.acting
        outputs = policy.actor(observations)
        actions = policy.actions.differentiable(outputs, batch.situation.forbidden, self.rng)
        q_values = policy.critic.through_own_actions(observations, of_those(acting, actions, th))
        saturation = of_those(acting, policy.actions.saturation(outputs), th)
        penalty = self._faded(self.saturation_penalty, self.final_saturation_penalty, self.saturation_half_life)
        return losses.actor_loss(q_values, saturation, penalty, self._values_of(acting))

    def _values_of(self, agents: np.ndarray | None) -> th.Tensor | None:
        """Flags (n, agents) -> flags for the values that those agents own. None stands for all."""
        return None if agents is None else self._tensor(self.policy.credit.of_any_owner(agents))

    def _descend(self, network: str, loss: th.Tensor, optimizer: th.optim.Optimizer) -> None:
        if not math.isfinite(value := loss.item()):
            check_finite(f"the {network}'s loss", value, "Lower learning_rate or reward_scale")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        self.logger.record_mean(f"train/{network}_loss", value)

    def _tensor(self, array: np.ndarray) -> th.Tensor:
        return th.from_numpy(array) if self.device.type == "cpu" else th.tensor(array, device=self.device)

    def _target_noise(self, n: int) -> np.ndarray | float:
        """With noise on its continuous actions, a target cannot rest on a narrow peak of the critics' error."""
        if not self.target_policy_noise:
            return 0.0
        noise = self.target_policy_noise * self._normal_noise(n)
        return noise.clip(-self.target_noise_clip, self.target_noise_clip)

    def _normal_noise(self, n: int) -> np.ndarray:
        return self.rng.standard_normal((n, self.policy.n_agents, self.policy.actions.n_values), np.float32)

    def _averaging_share(self) -> float:
        """The average reaches back no further than a tenth of the run, so that it keeps up with early progress."""
        assert self.averaging_updates is not None
        return 1 / min(self.averaging_updates, 1 + self._n_updates / self.policy_delay / 10)

    def _sample(self, batch_size: int) -> Batch:
        """A batch as the networks read it. Flipping comes first, since a symmetry holds for raw values only."""
        if self.replay_buffer is None or self.replay_buffer.size() == 0:
            raise ValueError("The replay buffer is empty. Call learn() or load_replay_buffer() first.")
        batch = self.replay_buffer.sample(batch_size, self.opening_share, self.n_steps, self.gamma, self.rng)
        policy, (before, actions, rewards, after, discounts, *situations) = self.policy, batch
        statuses, masks = ([each for each in field if each is not None] for field in zip(*situations, strict=True))
        flip_at_random(self.symmetries, self.rng, [before, after], actions, [rewards, *statuses], masks)
        scale = 1 / (self.largest_reward or 1.0) if self.reward_scale == "auto" else self.reward_scale
        base_value = self.base_value
        if wrapper := self._vec_normalize_env:
            base_value = 0.0 if wrapper.norm_reward else base_value
            if wrapper.norm_obs:
                raw = map(policy.observations.observations, (before, after))
                before, after = (policy.rows(wrapper.normalize_obs(each)) for each in raw)
            rewards = wrapper.normalize_reward(rewards)
            scale = 1.0 if wrapper.norm_reward and self.reward_scale == "auto" else scale
        if (in_play := batch.next_situation.in_play) is not None:
            discounts = discounts * policy.credit.lives_on(in_play)
        rewards = (policy.credit.rewards(rewards) - base_value * (1 - discounts)) * np.float32(scale)
        return Batch(policy.inputs(before), actions, rewards, policy.inputs(after), discounts, *situations)

    def _explore(self, situation: Situation) -> np.ndarray:
        """Actions as `ActionLayout` has them: random at first, then the actors' own with noise."""
        policy, rows = self.policy, self.policy.rows(self._last_obs)
        policy.observe(rows, situation.acting)
        if self.n_transitions < self.learning_starts:
            return policy.actions.random(len(rows), situation.forbidden, self.rng)
        self.noise = next_noise(self.noise, self._normal_noise(len(rows)), PERSISTENCE[self.noise_type])
        outputs = policy.outputs(rows, policy.actor)
        return policy.actions.noisy(outputs, self.current_noise_std() * self.noise, situation.forbidden, self.rng)

    def _remember(
        self,
        situation: Situation,
        actions: np.ndarray,
        reached: Situation,
        new_obs: Any,
        rewards: np.ndarray,
        dones: np.ndarray,
        infos: Any,
    ) -> None:
        """Store a step as the env gave it, before any VecNormalize."""
        assert self.replay_buffer is not None
        wrapper, rows = self._vec_normalize_env, self.policy.rows
        observations = rows(self._last_obs if wrapper is None else self._last_original_obs)
        raw_new_obs: Any = new_obs if wrapper is None else wrapper.get_original_obs()
        rewards = rewards if wrapper is None else wrapper.get_original_reward()
        rewards = agent_rewards(rewards, infos, self.policy.n_agents)
        if situation.status is not None and not self.policy.team_reward:  # A team's sum already counts for all.
            rewards = credited_rewards(rewards, situation.status == OUT, self.roster)
        next_observations, terminated = rows(raw_new_obs).copy(), dones.copy()
        for env in dones.nonzero()[0].tolist():
            if (last := infos[env].get("terminal_observation")) is not None:
                check_finite("the env's observations", next_observations[env])
                last = last if wrapper is None else wrapper.unnormalize_obs(last)
                next_observations[env] = rows(as_batch(last, self.observation_space)[0])[0]
                terminated[env] = not infos[env].get("TimeLimit.truncated", False)
        check_finite("the env's observations", next_observations)
        if not math.isfinite(largest := float(abs(self.policy.credit.rewards(rewards)).max())):
            check_finite("the env's rewards", largest)

        in_opening = self.episode_steps < self.opening_steps
        step = observations, of_those(situation.acting, actions), rewards, next_observations, terminated, dones
        self.replay_buffer.add(*step, in_opening, situation, reached)
        self.largest_reward = max(self.largest_reward, largest)
        self.n_transitions += len(dones)
        self.episode_steps += 1
        if self.provisional and dones.any():
            self.time_limit = max(self.time_limit, int(self.episode_steps[dones].max()))
        if self.n_transitions - len(dones) < self.learning_starts <= self.n_transitions:
            self.base_value = self._value_of_mean_reward(self.replay_buffer)
        if self.provisional and self.time_limit and self.n_transitions >= self.learning_starts:
            self._settle_horizon(self.replay_buffer)
        self._last_obs, self._last_original_obs = new_obs, raw_new_obs

    def _settle_horizon(self, replay: JointReplay) -> None:
        """Choose `gamma` and `n_steps`, unless they have been given or assigned to."""
        suited = LONG_HORIZON if replay.terminated[: replay.size()].any() else suit_horizon(self.time_limit)
        gamma_so_far = self.gamma
        vars(self).update(
            {name: suited[name] for name, value in self.provisional.items() if getattr(self, name) == value}
        )
        self.provisional = {}
        if self.gamma != gamma_so_far:
            self.base_value = self._value_of_mean_reward(replay)

    def _value_of_mean_reward(self, replay: JointReplay) -> Any:
        """What the critics' values are measured from: see `center_rewards`."""
        if not self.center_rewards or self.gamma == 1 or replay.has_endings():
            return 0.0
        return self.policy.credit.rewards(replay.rewards[: replay.size()]).mean(0) / (1 - self.gamma)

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

    def _restart_episodes(self) -> None:
        self.episode_steps = np.zeros(self.n_envs, np.int64)
        self.noise = self._normal_noise(self.n_envs)
        assert self.env is not None
        self.status, self.forbidden = SituationReader(self.env, self.policy.actions).after_reset(self._last_obs)

    def _end_episodes(self, dones: np.ndarray, infos: list[dict[str, Any]], log_interval: int | None) -> None:
        self.noise[dones] = self._normal_noise(int(dones.sum()))
        self.episode_steps[dones] = 0
        n_before = self._episode_num
        self._update_info_buffer(infos, dones)
        if log_interval and _is_log_due(n_before, self._episode_num, log_interval):
            self.logger.record("rollout/noise_std", self.current_noise_std())
            self.dump_logs()

    def _faded(self, first: float, final: float, half_life: float | None) -> float:
        return decayed(first, final, half_life, max(self.n_transitions - self.learning_starts, 0))

    def current_noise_std(self) -> float:
        """The standard deviation of the exploration noise at this point of training."""
        if callable(self.noise_std):
            return self.noise_std(max(self._current_progress_remaining, 0.0))
        return self._faded(self.noise_std, self.final_noise_std, self.noise_half_life)

    def _rate(self, setting: float | Schedule, progress_remaining: float) -> float:
        if callable(setting):
            return setting(progress_remaining)
        if self.decay_after is None or self._n_updates <= self.decay_after:
            return setting
        return setting * math.sqrt(self.decay_after / self._n_updates)

    def lr_schedule(self, progress_remaining: float) -> float:
        """The actors' rate. To change it during training, assign to this or to `learning_rate`."""
        return self._rate(self.learning_rate, progress_remaining)

    def _update_learning_rates(self) -> None:
        progress_remaining = max(self._current_progress_remaining, 0.0)
        actor_rate = critic_rate = self.lr_schedule(progress_remaining)
        if self.critic_learning_rate is not None:
            critic_rate = self._rate(self.critic_learning_rate, progress_remaining)
        update_learning_rate(self.actor_optimizer, actor_rate)
        update_learning_rate(self.critic_optimizer, critic_rate)
        self.logger.record("train/learning_rate", actor_rate)

    @classmethod
    def _check_spaces(cls, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        check_observation_space(observation_space)
        ActionParts(action_space)

    def _resolve_env(self, env: GymEnv | str | None) -> GymEnv:
        # Updates take most of the time, so further parallel envs would only leave more episodes unfinished.
        return resolve_env(env, n_batched_envs=4)

    def _prepare_replay(self) -> None:
        check_env_fits(self)
        check_finite("the env's observations", self.policy.rows(self._last_obs))
        self.symmetries = find_symmetries(self)
        self.replay_buffer = self.replay_buffer or self._new_replay_buffer()

    def _new_replay_buffer(self) -> JointReplay:
        policy = self.policy
        dtype = np.uint8 if policy.observations.is_image else np.float32
        return JointReplay(self.buffer_size, policy.n_agents, policy.observations.size, policy.action_size, dtype)

    def set_env(self, env: GymEnv | str, force_reset: bool = True) -> None:
        """Train on `env` from now on. Its agents take the places of the model's, whose teams and roles stay.

        :param env: with the model's spaces, and any number of parallel envs.
        :param force_reset: False carries on the episodes in play.
        """
        super().set_env(env, force_reset)
        assert self.env is not None
        if len(roster := roster_of(self.env)) == len(self.roster):
            self.roster = self.policy.roster = replace(roster, teams=self.roster.teams, roles=self.roster.roles)

    def predict(  # type: ignore[override]
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """The actions that the agents think best, with no noise, and `state`.

        :param observation: PettingZoo's dict of any of the agents' own observations, which gives a dict of their own
            actions. Or a match's joint observation, or a batch of those, which gives joint actions.
        :param state: returned as it is.
        :param episode_start: not used.
        :param deterministic: not used.
        :param action_masks: true where an option is allowed. With a dict, a dict of the agents' own masks, or
            PettingZoo's `infos`. An `action_mask` in an observation is found without this.
        """
        if not isinstance(observation, Mapping) or isinstance(self.observation_space, spaces.Dict):
            return super().predict(observation, state, episode_start, deterministic, action_masks=action_masks)
        if not isinstance(action_masks, Mapping | None):
            raise ValueError("With a dict of observations, action_masks must be a dict too, by the agents' names.")
        roster = self.roster
        infos = {name: x if isinstance(x, Mapping) else {MASK_KEY: x} for name, x in (action_masks or {}).items()}
        joint, masks = roster.join_observations(observation), roster.join_masks(observation, infos)
        if masks is None and action_masks is not None and roster.n_options:
            masks = np.ones(roster.n_options, bool)
        action, state = super().predict(joint.reshape(self.observation_space.shape), state, action_masks=masks)
        return roster.split_action(action, sorted(map(roster.position, observation)), masks), state

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "actor_optimizer", "critic_optimizer"], []

    def save(self, path: Source, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        super().save(path, exclude, ["automatic", "roster", *(include or ())])

    def save_replay_buffer(self, path: Source) -> None:
        """Write the stored transitions. The old file stays whole until the new one is.

        :param path: used as it is, with no suffix added.
        """
        (self.replay_buffer or self._new_replay_buffer()).save(path)

    def load_replay_buffer(self, path: Source, truncate_last_traj: bool = True) -> None:
        """Read what `save_replay_buffer` wrote.

        :param path: its file.
        :param truncate_last_traj: SB3's tools pass it. Either way, an episode carries on only if the env continues it.
        """
        replay_buffer = self._new_replay_buffer()
        replay_buffer.load(path)
        self.replay_buffer = replay_buffer
        rewards = self.policy.credit.rewards(replay_buffer.rewards[: replay_buffer.size()])
        self.largest_reward = max(self.largest_reward, float(abs(rewards).max(initial=0)))


def _is_log_due(n_before: int, n_episodes: int, interval: int) -> bool:
    if n_episodes < interval:
        return n_episodes.bit_length() > n_before.bit_length()
    return n_episodes // interval > n_before // interval
