"""REINFORCE: make each action more likely by the return that followed it, and learn again from past episodes."""

import math
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule

from sb3_arena.common.algorithm import ArenaAlgorithm
from sb3_arena.common.checks import check_choice, check_count, check_finite, check_flag, check_number
from sb3_arena.common.features import as_batch
from sb3_arena.common.policies import Actor, check_spaces
from sb3_arena.common.threads import blas_threads, threads_for, torch_threads
from sb3_arena.envs.make import resolve_env
from sb3_arena.reinforce.episodes import Columns, EpisodesInPlay, EpisodeStore, least_batch_size, minibatches, pieces
from sb3_arena.reinforce.policies import MlpPolicy, MultiInputPolicy, ReinforcePolicy
from sb3_arena.reinforce.pong_policy import PongPolicy
from sb3_arena.reinforce.returns import discounted_sums, gradient_weights, lambda_returns, steady_tail

MAX_BATCHED_SLOTS = 32
# Steps that weigh less keep their last advantage: valuing the whole store anew would double an update's time.
REVALUED_WEIGHT = 0.55


class REINFORCE(ArenaAlgorithm):
    """REINFORCE with replay of past episodes. A setting left as None takes its value from the policy's `defaults`.

    :param policy: "MlpPolicy", "MultiInputPolicy", "PongPolicy" or a subclass of them.
    :param env: an id, a Gymnasium env or a VecEnv with any number of slots.
    :param n_episodes: how many finished episodes start an update.
    :param episode_decay: an episode from `age` updates ago has the weight `episode_decay ** age`. 0 is no replay.
    :param min_weight: episodes that weigh less are dropped.
    :param correction: "clip" corrects old episodes by clipped importance ratios; "none" only decays them.
    :param clip_range: how far a ratio may move from 1 before its step stops pushing.
    :param baseline: what is subtracted from the returns: "none", their "mean", or a learned "value".
    :param gae_lambda: below 1, the learned value also stands in for distant rewards.
    :param batch_size: steps in a gradient step. With MlpPolicy, None is about as many as the new episodes have.
    :param gradient_steps: in each update. None is enough to use each step `1 / (1 - episode_decay)` times in all.
    :param split_at_rewards: learn as if each reward other than 0 ended an episode, as a point ends a rally.
    """

    kind = "REINFORCE"
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "MultiInputPolicy": MultiInputPolicy,
        "PongPolicy": PongPolicy,
    }
    state_names = ("in_play", "new_episodes", "store")
    replay_names = ("store",)
    policy: ReinforcePolicy
    _check_spaces = staticmethod(check_spaces)

    def __init__(
        self,
        policy: str | type[ReinforcePolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule | None = None,
        gamma: float | None = None,
        n_episodes: int | None = None,
        episode_decay: float | None = None,
        min_weight: float | None = None,
        correction: Literal["clip", "none"] = "clip",
        clip_range: float | None = None,
        baseline: Literal["none", "mean", "value"] = "value",
        gae_lambda: float | None = None,
        ent_coef: float | None = None,
        vf_coef: float | None = None,
        batch_size: int | None = None,
        gradient_steps: int | None = None,
        split_at_rewards: bool | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        policy_class: Any = self._get_policy_from_name(policy) if isinstance(policy, str) else policy

        def given_or_default(name: str, value: Any) -> Any:
            return policy_class.defaults[name] if value is None else value

        self.learning_rate = given_or_default("learning_rate", learning_rate)
        self.gamma = given_or_default("gamma", gamma)
        self.n_episodes = given_or_default("n_episodes", n_episodes)
        self.episode_decay = given_or_default("episode_decay", episode_decay)
        self.min_weight = given_or_default("min_weight", min_weight)
        self.correction = correction
        self.clip_range = given_or_default("clip_range", clip_range)
        self.baseline = "none" if baseline is None else baseline
        self.gae_lambda = (
            1.0 if gae_lambda is None and baseline != "value" else given_or_default("gae_lambda", gae_lambda)
        )
        self.ent_coef = given_or_default("ent_coef", ent_coef)
        self.vf_coef = given_or_default("vf_coef", vf_coef)
        self.batch_size = given_or_default("batch_size", batch_size)
        self.gradient_steps = gradient_steps
        self.split_at_rewards = given_or_default("split_at_rewards", split_at_rewards)
        self._check_settings()
        super().__init__(
            policy,
            self._resolve_env(env),
            self.learning_rate,
            policy_kwargs=policy_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            seed=seed,
            device=device,
            support_multi_env=True,
        )
        if _init_setup_model:
            self._setup_model()

    def _check_settings(self) -> None:
        if not callable(self.learning_rate):
            check_number("learning_rate", self.learning_rate, least=0)
        check_number("gamma", self.gamma, least=0, most=1)
        check_count("n_episodes", self.n_episodes)
        check_number("episode_decay", self.episode_decay, least=0, below=1)
        check_number("min_weight", self.min_weight, above=0, most=1)
        check_choice("correction", self.correction, ("clip", "none"))
        check_number("clip_range", self.clip_range, least=0)
        check_choice("baseline", self.baseline, ("none", "mean", "value"))
        check_number("gae_lambda", self.gae_lambda, least=0, most=1)
        if self.gae_lambda < 1 and self.baseline != "value":
            raise ValueError('gae_lambda below 1 needs a learned value. Set baseline="value", or gae_lambda=1.')
        check_number("ent_coef", self.ent_coef, least=0)
        check_number("vf_coef", self.vf_coef, least=0)
        for name in "batch_size", "gradient_steps":
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        check_flag("split_at_rewards", self.split_at_rewards)

    def _resolve_env(self, env: GymEnv | str | None) -> GymEnv:
        # With more slots than an update has episodes, most of each episode would be played by an outdated policy.
        return resolve_env(env, batched_slots=min(self.n_episodes, MAX_BATCHED_SLOTS))

    def _setup_model(self) -> None:
        self._check_settings()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self.policy = self._make_policy(self.lr_schedule)
        self.in_play: EpisodesInPlay | None = None
        self.new_episodes: list[Columns] = []
        self.store = EpisodeStore()

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 10,
        tb_log_name: str = "REINFORCE",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train for `total_timesteps` env steps, logging every `log_interval` updates."""
        restarts = reset_num_timesteps or self._last_obs is None
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        env, policy = self.env, self.policy
        assert env is not None
        callback.on_training_start(locals(), globals())
        if restarts or self.in_play is None:
            self.in_play = EpisodesInPlay.empty(env.num_envs)
        actor = self._actor()

        callback.on_rollout_start()
        while self.num_timesteps < total_timesteps:
            rows = policy.rows(self._last_obs)
            outputs = actor(policy.features(rows))
            choices = policy.head.sample(outputs, self.rng)
            actions = policy.head.to_action(choices)
            new_obs, rewards, dones, infos = env.step(actions)
            self._last_obs = new_obs  # type: ignore[assignment]
            self.num_timesteps += env.num_envs
            self.in_play.record(rows=rows, outputs=outputs, choices=choices, rewards=rewards.astype(np.float64))

            if ended := (dones | (rewards != 0) if self.split_at_rewards else dones).nonzero()[0].tolist():
                self._update_info_buffer(infos, dones)
                for slot, episode in zip(ended, self.in_play.take(ended), strict=True):
                    self.new_episodes.append(self._close_episode(episode, infos[slot] if dones[slot] else {}))
                if len(self.new_episodes) >= self.n_episodes:
                    callback.on_rollout_end()
                    self.train()
                    actor = self._actor()
                    if log_interval and self._n_updates % log_interval == 0:
                        self.dump_logs()
                    callback.on_rollout_start()

            callback.update_locals(locals())
            if not callback.on_step():
                break
        else:
            self._warn_if_untrained("No batch of episodes ended", "lower n_episodes or use fewer env slots")

        callback.on_training_end()
        return self

    def _actor(self) -> Actor:
        """On a product this large numpy would wake its threads, which then spin on the cores that the update needs."""
        is_large = self.n_envs * self.policy.work_per_row > 200_000
        return blas_threads(1)(self.policy.actor()) if is_large else self.policy.actor()

    def _close_episode(self, episode: Columns, info: dict[str, Any]) -> Columns:
        """Mark the last step and, if a time limit cut the episode off, credit it with what would have followed."""
        check_finite(f"the env's observations, in the episode that ended at step {self.num_timesteps}", episode["rows"])
        rewards = episode["rewards"]
        check_finite(f"the env's rewards, in the episode that ended at step {self.num_timesteps}", rewards)
        if info.get("TimeLimit.truncated") and not (self.split_at_rewards and rewards[-1]):
            if self.baseline == "value" and self._n_updates > 0:
                last_observation, _ = as_batch(info["terminal_observation"], self.observation_space)
                tail = self._values(self.policy.rows(last_observation)).item()
            else:
                tail = steady_tail(rewards, self.gamma)
            rewards[-1] += self.gamma * tail
        episode["is_last"] = np.arange(len(rewards)) == len(rewards) - 1
        return episode

    def _values(self, rows: np.ndarray) -> np.ndarray:
        """The learned value of each state, in units of reward."""
        with th.no_grad():
            features = (self.policy.features(rows[piece]) for piece in pieces(*rows.shape))
            values = th.cat([self.policy.values(each) for each in features])
        mean, deviation = self.policy.return_normalizer.moments()
        return mean + deviation * values.cpu().numpy()

    def _store_new_episodes(self) -> np.ndarray:
        """Move the finished episodes into the store, with their behaviour log-probabilities. Returns their rows."""
        new = {name: np.concatenate([episode[name] for episode in self.new_episodes]) for name in self.new_episodes[0]}
        log_probs, _ = self.policy.head.score(th.from_numpy(new.pop("outputs")), th.from_numpy(new["choices"]))
        returns = discounted_sums(new["rewards"], new["is_last"], self.gamma)
        new.update(log_probs=log_probs.numpy(), returns=returns, values=np.zeros_like(returns))
        self.store.add(new, self.episode_decay, self.min_weight)
        self.policy.return_normalizer.update(returns[:, None])
        self.new_episodes = []
        return new["rows"]

    def _advantages(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each stored step's advantage, and the standardised target for its value."""
        stored = self.store.steps.columns
        mean, deviation = self.policy.return_normalizer.moments()
        if self.baseline == "value":
            recent = {name: column[np.argmax(weights >= REVALUED_WEIGHT) :] for name, column in stored.items()}
            recent["values"][:] = self._values(recent["rows"])
            recent["returns"][:] = lambda_returns(
                recent["rewards"], recent["values"], recent["is_last"], self.gamma, self.gae_lambda
            )
            advantages = (stored["returns"] - stored["values"]) / deviation
        elif self.baseline == "mean":
            advantages = (stored["returns"] - np.average(stored["returns"], weights=weights)) / deviation
        else:
            advantages = stored["returns"]
        return advantages.astype(np.float32), ((stored["returns"] - mean) / deviation).astype(np.float32)

    def train(self) -> None:
        """Take the new episodes into the store, and learn from all of it."""
        n_new_steps, work = sum(len(episode["rewards"]) for episode in self.new_episodes), self.policy.work_per_row
        batch_size = self.batch_size or max(n_new_steps, least_batch_size(work))
        n_batches = self.gradient_steps or round(max(n_new_steps / batch_size, 1) / (1 - self.episode_decay))
        with torch_threads(threads_for(batch_size * work)):
            self._update(batch_size, n_batches)

    def _update(self, batch_size: int, n_batches: int) -> None:
        policy, new_rows = self.policy, self._store_new_episodes()
        # Observation statistics change after the gradient steps, so that the new episodes are exactly on-policy.
        # The first ones can come before, since a new policy ignores its input.
        if self._n_updates == 0:
            policy.observe(new_rows)
        self._update_current_progress_remaining(min(self.num_timesteps, self._total_timesteps), self._total_timesteps)
        learning_rate = self.lr_schedule(self._current_progress_remaining)
        for group in policy.optimizer.param_groups:
            group["lr"] = learning_rate * group.get("lr_scale", 1)

        stored, weights = self.store.steps.columns, self.store.weights(self.episode_decay)
        advantages, targets = self._advantages(weights)
        columns = stored["choices"], stored["log_probs"], advantages, targets
        for steps, shares in minibatches(weights, batch_size, n_batches, self.rng):
            policy.optimizer.zero_grad()
            figures = []
            for piece in pieces(len(steps), new_rows.shape[1]):
                arrays = *(column[steps[piece]] for column in columns), shares[piece]
                tensors = (th.from_numpy(array).to(self.device) for array in arrays)
                figures.append(self._add_gradient(policy.features(stored["rows"][steps[piece]]), *tensors))
            policy.optimizer.step()

        if self._n_updates > 0:
            policy.observe(new_rows)
        self._n_updates += 1
        entropies, value_errors = map(th.cat, zip(*figures, strict=True))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/learning_rate", learning_rate)
        self.logger.record("train/stored_steps", len(weights))
        self.logger.record("train/entropy", entropies.mean().item())
        if self.baseline == "value":
            self.logger.record("train/value_loss", value_errors.mean().item())

    def _add_gradient(
        self,
        features: np.ndarray,
        choices: th.Tensor,
        behaviour_log_probs: th.Tensor,
        advantages: th.Tensor,
        value_targets: th.Tensor,
        shares: th.Tensor,
    ) -> tuple[th.Tensor, th.Tensor]:
        """Add these steps' gradient to the policy's. Returns their entropies and squared value errors, for the log."""
        outputs, values = self.policy.evaluate(features)
        log_probs, entropies = self.policy.head.score(outputs, choices)
        if self.correction == "clip":
            advantages = gradient_weights(advantages, log_probs, behaviour_log_probs, self.clip_range)
        value_errors = th.nn.functional.mse_loss(values, value_targets, reduction="none")

        gains = advantages * log_probs
        if self.ent_coef:
            gains = gains.add(entropies, alpha=self.ent_coef)
        if self.baseline == "value":
            gains = gains.sub(value_errors, alpha=self.vf_coef)
        loss = gains.dot(-shares)
        if not math.isfinite(loss.item()):
            check_finite(f"the loss, at step {self.num_timesteps}", loss.item(), "Lower learning_rate")
        loss.backward()
        return entropies.detach(), value_errors.detach()
