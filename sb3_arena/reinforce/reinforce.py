"""REINFORCE: make each action more likely by the return that followed it, and learn again from past episodes."""

import math
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule

from sb3_arena.common.algorithm import ArenaAlgorithm
from sb3_arena.common.checks import check_choice, check_count, check_finite, check_flag, check_number
from sb3_arena.common.features import as_batch, count_one_hots
from sb3_arena.common.masks import MaskReader
from sb3_arena.common.threads import threads_sized_for
from sb3_arena.envs.resolve import resolve_env, shared_among_rivals
from sb3_arena.networks.policies import check_spaces
from sb3_arena.reinforce import losses
from sb3_arena.reinforce.episodes import Columns, EpisodesInPlay, EpisodeStore, NewEpisodes, minibatches, tensors
from sb3_arena.reinforce.migration import upgrade_format_1, upgrade_format_2
from sb3_arena.reinforce.policies import TEXTBOOK, CnnPolicy, MlpPolicy, MultiInputPolicy, ReinforcePolicy
from sb3_arena.reinforce.pong_policy import PongPolicy
from sb3_arena.reinforce.returns import (
    alive_bonus,
    discounted_sums,
    lambda_for,
    lambda_returns,
    novelties,
    standardized,
    steady_tail,
    without_absences,
)
from sb3_arena.reinforce.trust_region import TrustRegion


class REINFORCE(ArenaAlgorithm):
    """REINFORCE with replay of past episodes, whose weights decay with age.

    Papers: Williams (1992), https://doi.org/10.1007/BF00992696; for GAE, https://arxiv.org/abs/1506.02438; for
    clipped importance ratios, https://arxiv.org/abs/1707.06347.

    A setting left as None takes its value from the policy's `defaults`; those given here are `MlpPolicy`'s. With
    `baseline="none"` given here, the settings marked * are off by default, which leaves the textbook's algorithm.

    :param policy: "MlpPolicy", "MultiInputPolicy", "CnnPolicy", "PongPolicy" or a subclass of them.
    :param env: an id, a Gymnasium env or a vector env.
    :param learning_rate: a number or a schedule (0.004). `target_kl` may lower it.
    :param gamma: the discount (0.99). Giving it turns `gamma_within_limit` off.
    :param n_episodes: how many finished episodes an update waits for (1). Giving it turns `steps_growth` off.
    :param episode_decay: an episode from `age` updates ago has the weight `episode_decay ** age` (0.8).
    :param min_weight: episodes that weigh less are dropped (0.05).
    :param correction: "clip" corrects old episodes by clipped importance ratios; "none" only decays them.
    :param clip_range: how far a ratio may move from 1 before its step stops pushing (0.3).
    :param baseline: what is subtracted from the returns: "none", their "mean", or a learned "value".
    :param gae_lambda: below 1, the learned value also stands in for distant rewards. "auto", the default with a
        learned value, trusts rewards for a fifth of an episode's mean length, and for at most 12 steps.
    :param ent_coef: the weight of the entropy bonus (0).
    :param vf_coef: the weight of the value loss (0.5). 0 is no learned value.
    :param batch_size: * steps in a gradient step (256). When off, as many as the new episodes have, or at least 256.
    :param gradient_steps: in each update. None is enough to use each step `1 / (1 - episode_decay)` times in all.
    :param split_at_rewards: learn as if each reward other than 0 ended an episode, as a point ends a rally (False).
    :param policy_kwargs: arguments of the policy, such as `net_arch`.
    :param stats_window_size: how many of the last episodes the logged means cover.
    :param tensorboard_log: a folder for TensorBoard's logs, or None for none.
    :param verbose: 0 prints nothing, and 1 prints the logged metrics.
    :param seed: decides the first weights, the actions drawn and the env's episodes. None gives a new run each time.
    :param device: where gradient steps are taken. "auto" is the CPU, which is quicker for small networks.
    :param steps_growth: * an update also waits for `steps_growth * (steps so far) ** (2 / 3)` new steps (0.6). Early
        updates are then quick, and late ones precise.
    :param target_kl: * the KL divergence by which an update should move the policy (0.035). Infinity is off.
    :param normalize_advantage: * standardise the advantages over the store (True).
    :param logit_coef: * the weight of the squared logits in the loss (0.003). It keeps every discrete action in reach.
    :param search_after: * if no return has differed from another after this many steps (1000), there is no gradient
        to follow, so each update draws a new policy at random until one does. 0 is off.
    :param gamma_within_limit: * lower the discount so that `1 / (1 - gamma)` is within the env's time limit (True).
    :param alive_bonus_share: * what the first episodes were paid for each step, before they failed, makes standing
        still a trap. This share of it is taken off the rewards (0.9).
    :param novelty_coef: * where the observation is all discrete, each step of an episode that was cut off is paid this
        many standard deviations of the returns, over the square root of how often its observation was seen (0.15).
    :param alive_bonus_half_life: the number of updates in which that share halves.
    :param max_episode_steps: an episode is learned from in parts of this length, so that it need not ever end.
    :param max_ratio: the cap on an importance ratio.
    :param min_revalued_weight: stored steps that weigh less keep their last advantage, which saves time.
    :param mask_coef: the weight of the loss that teaches the network an env's action masks.
    :param least_batch_share: a batch grows beyond `batch_size` to hold this share of the new steps. Hundreds of
        parallel envs then cost no more gradient steps than a few.
    """

    kind = "REINFORCE"
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "MultiInputPolicy": MultiInputPolicy,
        "CnnPolicy": CnnPolicy,
        "PongPolicy": PongPolicy,
    }
    state_names = ("in_play", "new_episodes", "store", "trust_region", "time_limit", "alive_bonus", "visit_counts")
    replay_names = ("store",)
    policy: ReinforcePolicy
    policy_class: type[ReinforcePolicy]
    _check_spaces = staticmethod(check_spaces)
    _upgrade_format_1 = staticmethod(upgrade_format_1)
    _upgrade_format_2 = staticmethod(upgrade_format_2)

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
        baseline: Literal["none", "mean", "value"] | None = "value",
        gae_lambda: float | Literal["auto"] | None = None,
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
        *,
        steps_growth: float | None = None,
        target_kl: float | None = None,
        normalize_advantage: bool | None = None,
        logit_coef: float | None = None,
        search_after: int | None = None,
        gamma_within_limit: bool | None = None,
        alive_bonus_share: float | None = None,
        novelty_coef: float | None = None,
        alive_bonus_half_life: int = 300,
        max_episode_steps: int = 1000,
        max_ratio: float = 3.0,
        min_revalued_weight: float = 0.55,
        mask_coef: float = 0.5,
        least_batch_share: float = 0.04,
    ) -> None:
        policy_class: Any = self._get_policy_from_name(policy) if isinstance(policy, str) else policy
        self.baseline = "none" if baseline is None else "mean" if baseline == "value" and vf_coef == 0 else baseline
        defaults = {**policy_class.defaults, **(TEXTBOOK if self.baseline == "none" else {})}
        if self.baseline != "value":
            defaults["gae_lambda"] = 1.0
        if gamma is not None:
            defaults["gamma_within_limit"] = False
        if n_episodes is not None:
            defaults["steps_growth"] = 0.0

        def given_or_default(name: str, value: Any) -> Any:
            return defaults.get(name) if value is None else value

        self.learning_rate = given_or_default("learning_rate", learning_rate)
        self.gamma = given_or_default("gamma", gamma)
        self.n_episodes = given_or_default("n_episodes", n_episodes)
        self.episode_decay = given_or_default("episode_decay", episode_decay)
        self.min_weight = given_or_default("min_weight", min_weight)
        self.correction = correction
        self.clip_range = given_or_default("clip_range", clip_range)
        self.gae_lambda = given_or_default("gae_lambda", gae_lambda)
        self.ent_coef = given_or_default("ent_coef", ent_coef)
        self.vf_coef = given_or_default("vf_coef", vf_coef)
        self.batch_size = given_or_default("batch_size", batch_size)
        self.gradient_steps = gradient_steps
        self.split_at_rewards = given_or_default("split_at_rewards", split_at_rewards)
        self.steps_growth = given_or_default("steps_growth", steps_growth)
        self.target_kl = given_or_default("target_kl", target_kl)
        self.normalize_advantage = given_or_default("normalize_advantage", normalize_advantage)
        self.logit_coef = given_or_default("logit_coef", logit_coef)
        self.search_after = given_or_default("search_after", search_after)
        self.gamma_within_limit = given_or_default("gamma_within_limit", gamma_within_limit)
        self.alive_bonus_share = given_or_default("alive_bonus_share", alive_bonus_share)
        self.novelty_coef = given_or_default("novelty_coef", novelty_coef)
        self.alive_bonus_half_life = alive_bonus_half_life
        self.max_episode_steps = max_episode_steps
        self.max_ratio = max_ratio
        self.min_revalued_weight = min_revalued_weight
        self.mask_coef = mask_coef
        self.least_batch_share = least_batch_share
        self._check_settings()
        self.policy_class = policy_class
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
        for name in "gamma", "min_revalued_weight", "alive_bonus_share", "least_batch_share":
            check_number(name, getattr(self, name), least=0, most=1)
        for name in "steps_growth", "clip_range", "ent_coef", "vf_coef", "logit_coef", "novelty_coef", "mask_coef":
            check_number(name, getattr(self, name), least=0)
        for name in "n_episodes", "max_episode_steps", "alive_bonus_half_life":
            check_count(name, getattr(self, name))
        for name in "batch_size", "gradient_steps":
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        for name in "normalize_advantage", "gamma_within_limit", "split_at_rewards":
            check_flag(name, getattr(self, name))
        check_number("episode_decay", self.episode_decay, least=0, below=1)
        check_number("min_weight", self.min_weight, above=0, most=1)
        check_count("search_after", self.search_after, least=0)
        if self.gae_lambda != "auto":
            check_number('gae_lambda, unless "auto",', self.gae_lambda, least=0, most=1)
        check_number("max_ratio", self.max_ratio, least=1)
        if self.target_kl != math.inf:
            check_number("target_kl", self.target_kl, above=0)
        check_choice("correction", self.correction, ("clip", "none"))
        check_choice("baseline", self.baseline, ("none", "mean", "value"))
        if self.baseline == "value" and self.vf_coef == 0:
            raise ValueError('With vf_coef=0 no value is learned. Also set baseline="mean" and gae_lambda=1.')
        if self.gae_lambda != 1 and self.baseline != "value":
            raise ValueError(
                'gae_lambda below 1 needs a learned value. Set baseline="value" and vf_coef above 0, or gae_lambda=1.'
            )

    def _resolve_env(self, env: GymEnv | str | None) -> GymEnv:
        # With more envs than an update has episodes, most of each episode would be played by an outdated policy.
        return shared_among_rivals(resolve_env(env, min(self.n_episodes, 32), self.policy_class.atari_wrapper), self)

    def _setup_model(self) -> None:
        self._check_settings()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self.policy = self._make_policy(self.lr_schedule)
        if not hasattr(self.policy, "optimizer"):
            self.policy.optimizer = self.policy.make_optimizer(self.lr_schedule(1))
        self.in_play = EpisodesInPlay.empty(self.n_envs)
        self.new_episodes = NewEpisodes()
        self.store = EpisodeStore()
        self.trust_region = TrustRegion()
        #: The longest episode that the env has truncated, or 0.
        self.time_limit = 0
        self.alive_bonus = 0.0
        #: How often each value of a discrete observation has been seen in episodes that were cut off.
        self.visit_counts: np.ndarray | int = 0

    @property
    def discount(self) -> float:
        """`gamma`, as it is used. A value that looks far past the time limit would rest on nothing but itself."""
        return min(self.gamma, 1 - 1 / self.time_limit) if self.gamma_within_limit and self.time_limit else self.gamma

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []

    def _restart_episodes(self) -> None:
        """Learn from what was played of the lost episodes, or a loop that resets the env would see only short ones."""
        assert self.env is not None
        if long_enough := (self.in_play.lengths() > 1).nonzero()[0].tolist():
            for steps in self.in_play.take(long_enough):
                episode = {name: column[:-1] for name, column in steps.items()}
                self._credit_tail(episode, steps["rows"][-1:])
                self.new_episodes.add(without_absences(episode, self.discount))
        self.in_play = EpisodesInPlay.empty(self.n_envs)
        self._last_masks = MaskReader(self.env).read(self._last_obs)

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
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        env, policy, head = self.env, self.policy, self.policy.head
        assert env is not None
        callback.on_training_start(locals(), globals())
        mask_reader, actor = MaskReader(env), policy.actor()

        callback.on_rollout_start()
        while self.num_timesteps < total_timesteps:
            rows = policy.rows(self._last_obs)
            outputs = actor(rows)
            if math.isnan(outputs.sum()):
                check_finite("the env's observations", rows)
            outputs = head.masked(outputs, self._last_masks)
            choices = head.sample(outputs, self.rng)
            actions = head.to_action(choices)
            new_obs, rewards, dones, infos = env.step(actions)
            self.num_timesteps += env.num_envs
            step = {"rows": rows, "outputs": outputs, "choices": choices, "rewards": rewards.astype(np.float64)}
            if "is_absent" in infos[0]:
                step["has_acted"] = np.array([not info["is_absent"] for info in infos])
            self.in_play.steps.append(step if self._last_masks is None else {**step, "masks": self._last_masks})
            self._last_obs, self._last_masks = new_obs, mask_reader.read(new_obs, infos, dones)  # type: ignore[assignment]

            self._close_episodes(rewards, dones, infos)
            if self._is_update_due():
                callback.on_rollout_end()
                self.train()
                actor = policy.actor()
                if log_interval and self._n_updates % log_interval == 0:
                    self.dump_logs()
                callback.on_rollout_start()

            callback.update_locals(locals())
            if not callback.on_step():
                break
        else:
            self._warn_if_untrained("No batch of episodes ended", "lower n_episodes or use fewer parallel envs")
        return self._end_learn(callback)

    def _close_episodes(self, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        """Move the episodes that this step has ended, or made too long, to `new_episodes`."""
        closes = dones | (rewards != 0) if self.split_at_rewards else dones
        if len(self.in_play.steps) >= self.max_episode_steps:
            closes = closes | (self.in_play.lengths() >= self.max_episode_steps)
        if not (closed := closes.nonzero()[0].tolist()):
            return
        self._update_info_buffer(infos, dones)
        for index, episode in zip(closed, self.in_play.take(closed), strict=True):
            is_rally_over = self.split_at_rewards and rewards[index]
            if not (dones[index] or is_rally_over):
                self._credit_tail(episode, self.policy.rows(self._last_obs)[index, None])
            elif infos[index].get("TimeLimit.truncated") and not is_rally_over:
                self.time_limit = max(self.time_limit, int(infos[index].get("episode", {}).get("l", 0)))
                last_observation, _ = as_batch(infos[index]["terminal_observation"], self.observation_space)
                self._credit_tail(episode, self.policy.rows(last_observation))
            self.new_episodes.add(without_absences(episode, self.discount))

    def _credit_tail(self, episode: Columns, next_row: np.ndarray) -> None:
        """An episode that was cut off has not failed, so its last step is credited with what would have followed."""
        check_finite(f"the env's observations, at step {self.num_timesteps}", next_row)
        has_value = self.baseline == "value" and self._n_updates > 0
        tail = self.policy.values(next_row).item() if has_value else steady_tail(episode["rewards"], self.discount)
        episode["rewards"][-1] += self.discount * tail
        self._reward_novelty(episode)

    def _reward_novelty(self, episode: Columns) -> None:
        """An episode that was cut off may have missed the way out, so its seldom seen states get a fading bonus."""
        if self.novelty_coef and count_one_hots(self.observation_space) and self.policy.returns_have_varied():
            self.visit_counts = self.visit_counts + episode["rows"].sum(0)
            novelty, (_, std) = novelties(episode["rows"], self.visit_counts), self.policy.return_normalizer.moments()
            episode["rewards"] += self.novelty_coef * std * (novelty - novelty.mean())

    def _is_update_due(self) -> bool:
        if self.new_episodes.count < self.n_episodes:
            return False
        return len(self.new_episodes.steps) >= self.steps_growth * self.policy.return_normalizer.n_rows ** (2 / 3)

    def train(self) -> None:
        """Take the new episodes into the store, and learn from all of it."""
        policy, new = self.policy, self._store_new_episodes()
        # Observation statistics change after the gradient steps, so that the new episodes are exactly on-policy.
        # The first ones can come before, since a new policy ignores its input.
        if self._n_updates == 0:
            policy.observe(new["rows"])
        self._update_current_progress_remaining(min(self.num_timesteps, self._total_timesteps), self._total_timesteps)
        learning_rate = self.lr_schedule(self._current_progress_remaining)
        self.trust_region.set_learning_rate(policy.optimizer, learning_rate)
        self.logger.record("train/learning_rate", learning_rate * self.trust_region.lr_factor)

        batch_size = max(self.batch_size or max(len(new["rows"]), 256), int(self.least_batch_share * len(new["rows"])))
        n_batches = self.gradient_steps or round(max(len(new["rows"]) / batch_size, 1) / (1 - self.episode_decay))
        with threads_sized_for(batch_size * policy.work_per_row), self.trust_region.around(policy, new, self.target_kl):
            self._take_gradient_steps(batch_size, n_batches)

        if self._n_updates > 0:
            policy.observe(new["rows"])
        if 0 < self.search_after <= policy.return_normalizer.n_rows and not policy.returns_have_varied():
            policy.draw_at_random(self.rng)
        self._n_updates += 1
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/stored_steps", len(self.store.steps))
        if self.target_kl < math.inf:
            self.logger.record("train/approx_kl", self.trust_region.last_kl)

    def _take_gradient_steps(self, batch_size: int, n_batches: int) -> None:
        policy, head, weights = self.policy, self.policy.head, self.store.weights(self.episode_decay)
        stored = self.store.steps.columns | self._advantages_and_targets(weights)
        policy.set_training_mode(True)
        for steps, shares in minibatches(weights, batch_size, n_batches, self.rng):
            batch = tensors(stored, ("choices", "log_probs", "advantages", "targets", "masks"), steps, policy.device)
            unmasked_outputs, values = policy.evaluate(stored["rows"].take(steps, 0))
            outputs = head.masked(unmasked_outputs, batch.get("masks"), th)
            log_probs, advantages = head.log_prob(outputs, batch["choices"]), batch["advantages"]
            if self.correction == "clip":
                advantages = advantages * losses.importance_weights(
                    log_probs, batch["log_probs"], advantages, self.clip_range, self.max_ratio
                )

            loss, value_loss = losses.policy_loss(log_probs, advantages), losses.value_loss(values, batch["targets"])
            if self.baseline == "value":
                loss = loss.add(value_loss, alpha=self.vf_coef)
            if self.ent_coef:
                loss = loss.sub(head.entropy(outputs), alpha=self.ent_coef)
            if self.logit_coef and not head.n_log_stds:
                loss = loss.add(losses.logit_loss(outputs), alpha=self.logit_coef)
            if self.mask_coef and "masks" in batch:
                loss = loss.add(losses.mask_loss(head, outputs, unmasked_outputs), alpha=self.mask_coef)
            loss = loss.dot(th.as_tensor(shares, device=loss.device))
            if not math.isfinite(loss.item()):
                check_finite(f"the loss, at step {self.num_timesteps}", loss.item(), "Lower learning_rate")

            policy.optimizer.zero_grad()
            loss.backward()
            policy.optimizer.step()
        policy.set_training_mode(False)
        self.logger.record("train/entropy", head.entropy(outputs.detach()).mean().item())
        if self.baseline == "value":
            self.logger.record("train/value_loss", value_loss.mean().item())

    def _store_new_episodes(self) -> Columns:
        """Move the finished episodes into the store, with their returns and behaviour log-probabilities."""
        new = self.new_episodes.steps.columns
        for name, source in ("rows", "observations"), ("rewards", "rewards"):
            check_finite(f"the env's {source}, in an episode that ended by step {self.num_timesteps}", new[name])
        if self.alive_bonus_share:
            typical = alive_bonus(new["rewards"][~new["is_last"]])
            if self._n_updates == 0 and not self.time_limit:
                self.alive_bonus = typical
            share = self.alive_bonus_share * 0.5 ** (self._n_updates / self.alive_bonus_half_life)
            new["rewards"] -= share * min(self.alive_bonus, typical)  # Staying alive must never become a cost.
        log_probs = self.policy.head.log_prob(th.from_numpy(new.pop("outputs")), th.from_numpy(new["choices"]))
        returns = discounted_sums(new["rewards"], new["is_last"], self.discount)
        new.update(log_probs=log_probs.numpy(), returns=returns, values=np.zeros_like(returns))
        self.store.add(new, self.episode_decay, self.min_weight)
        self.policy.return_normalizer.update(returns[:, None])
        self.new_episodes = NewEpisodes()
        return new

    def _advantages_and_targets(self, weights: np.ndarray) -> Columns:
        """For each stored step, the return less the baseline, and the standardised return that its value learns."""
        stored = self.store.steps.columns
        mean, std = self.policy.return_normalizer.moments()
        if self.baseline == "value":
            gae_lambda = lambda_for(1 / stored["is_last"].mean()) if self.gae_lambda == "auto" else self.gae_lambda
            recent = {name: column[np.argmax(weights >= self.min_revalued_weight) :] for name, column in stored.items()}
            recent["values"][:] = self.policy.values(recent["rows"])
            recent["returns"][:] = lambda_returns(
                recent["rewards"], recent["values"], recent["is_last"], self.discount, gae_lambda
            )
            advantages = (stored["returns"] - stored["values"]) / std
        elif self.baseline == "mean":
            advantages = (stored["returns"] - np.average(stored["returns"], weights=weights)) / std
        else:
            advantages = stored["returns"]
        if self.normalize_advantage:
            advantages = standardized(advantages, weights)
        targets = (stored["returns"] - mean) / std
        return {"advantages": advantages.astype(np.float32), "targets": targets.astype(np.float32)}
