"""The cross-entropy method: play a population, keep the best, draw the next population around them."""

import math
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.vec_env import unwrap_vec_wrapper

from sb3_arena.cem.distribution import draw, refit
from sb3_arena.cem.policies import LinearPolicy, MlpPolicy, MultiInputPolicy
from sb3_arena.cem.population import Generation, Players
from sb3_arena.cem.ray_workers import RayWorkers
from sb3_arena.common.algorithm import ArenaAlgorithm
from sb3_arena.common.checks import check_count, check_finite, check_flag, check_number
from sb3_arena.envs.make import resolve_env
from sb3_arena.networks.policies import check_spaces


class CEM(ArenaAlgorithm):
    """The cross-entropy method over a network's weights. The policy holds the mean of the search distribution.

    :param policy: "MlpPolicy", "LinearPolicy", "MultiInputPolicy" or a subclass of them.
    :param env: an id, a Gymnasium env or a VecEnv with any number of slots.
    :param pop_size: how many candidates each generation draws and waits for.
    :param n_top: how many of the best become parents. None is a quarter of `pop_size`.
    :param initial_std: the first generation's spread, in the units of `policy.search_scales`.
    :param extra_noise_std: spread added to the parents' own, in the same units.
    :param noise_multiplier: shrinks that extra spread after each generation.
    :param n_eval_episodes: how many games a candidate plays. It is ranked by their average.
    :param zero_policy: centre the first generation on zero weights, not on a random network.
    :param alive_bonus_offset: added to each step's reward when ranking, to cancel a bonus for staying alive.
    """

    kind = "CEM"
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "LinearPolicy": LinearPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    state_names = ("std", "generation", "players")
    policy: MlpPolicy
    _check_spaces = staticmethod(check_spaces)

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | None,
        pop_size: int = 8,
        n_top: int | None = None,
        initial_std: float = 1.0,
        extra_noise_std: float = 0.8,
        noise_multiplier: float = 0.99,
        n_eval_episodes: int = 1,
        zero_policy: bool = True,
        alive_bonus_offset: float = 0.0,
        policy_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        self.pop_size = pop_size
        self.n_top = n_top
        self.initial_std = initial_std
        self.extra_noise_std = extra_noise_std
        self.noise_multiplier = noise_multiplier
        self.n_eval_episodes = n_eval_episodes
        self.zero_policy = zero_policy
        self.alive_bonus_offset = alive_bonus_offset
        self._check_settings()
        super().__init__(
            policy,
            self._resolve_env(env),
            learning_rate=0.0,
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
        check_count("pop_size", self.pop_size, least=2)
        if self.n_top is not None:
            check_count("n_top", self.n_top)
            check_number("n_top, which cannot exceed pop_size,", self.n_top, most=self.pop_size)
        check_number("initial_std", self.initial_std, above=0)
        check_number("extra_noise_std", self.extra_noise_std, least=0)
        check_number("noise_multiplier", self.noise_multiplier, least=0, most=1)
        check_count("n_eval_episodes", self.n_eval_episodes)
        check_flag("zero_policy", self.zero_policy)
        check_number("alive_bonus_offset", self.alive_bonus_offset)

    def _resolve_env(self, env: GymEnv | str | None) -> GymEnv:
        # More slots step faster, but play more candidates beyond `pop_size` while the last members finish.
        return resolve_env(env, batched_slots=math.ceil(self.pop_size * 3 / 4))

    def _setup_model(self) -> None:
        self._check_settings()
        self.set_random_seed(self.seed)
        self.policy = self._make_policy()
        if self.zero_policy:
            for parameter in self.policy.net.parameters():
                parameter.zero_()
        self.std = self.initial_std * self.policy.search_scales()
        self.generation = self._new_generation()
        self.players: Players | None = None

    def _restart_episodes(self) -> None:
        self.players = None

    def _new_generation(self) -> Generation:
        return Generation.empty(self.pop_size, self.n_top or max(self.pop_size // 4, 1), len(self.std))

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str = "CEM",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train for `total_timesteps` env steps, logging every `log_interval` generations."""
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        env, policy, normalizer = self.env, self.policy, self._vec_normalize_env
        assert env is not None
        callback.on_training_start(locals(), globals())
        if workers := unwrap_vec_wrapper(env, RayWorkers):
            workers.train(self, callback, log_interval)
            callback.on_training_end()
            return self

        mean = policy.parameters_to_vector()
        if self.players is None:
            # The reset cut the games in play short, so the members among them are drawn again.
            self.generation.members_to_start = self.generation.members_to_finish
            weights = draw(mean, self.std, env.num_envs, self.rng)
            self.players = Players.seated(weights, self.generation.enrol(env.num_envs))
        players, actor = self.players, policy.population_actor(self.players.weights)

        callback.on_rollout_start()
        while self.num_timesteps < total_timesteps:
            rows = policy.rows(self._last_obs)
            policy.observe(rows)
            outputs = actor(policy.features(rows))
            actions = policy.head.to_action(policy.head.sample(outputs, self.rng))
            new_obs, rewards, dones, infos = env.step(actions)
            self._last_obs = new_obs  # type: ignore[assignment]
            self.num_timesteps += env.num_envs
            players.reward_sums += rewards if normalizer is None else normalizer.get_original_reward()
            if self.alive_bonus_offset:
                players.reward_sums += self.alive_bonus_offset

            if len(ended := dones.nonzero()[0]):
                self._update_info_buffer(infos, dones)
                free_slots = self._score_players(players, ended)
                if self.generation.members_to_finish == 0:
                    callback.on_rollout_end()
                    mean = self._next_generation(log_interval)
                    callback.on_rollout_start()
                weights = draw(mean, self.std, len(free_slots), self.rng)
                players.replace(free_slots, weights, self.generation.enrol(len(free_slots)))

            callback.update_locals(locals())
            if not callback.on_step():
                break
        else:
            self._warn_if_untrained("No generation ended", "lower pop_size or use fewer env slots")

        return self._end_learn(callback)

    def _score_players(self, players: Players, ended: np.ndarray) -> list[int]:
        """Rank the candidates that have played all their episodes, and return their slots."""
        players.n_episodes[ended] += 1
        slots = [slot for slot in ended.tolist() if players.n_episodes[slot] >= self.n_eval_episodes]
        for slot in slots:
            score = players.reward_sums.item(slot) / players.n_episodes.item(slot)
            if not math.isfinite(score):
                check_finite(f"the env's rewards, in the episode that ended at step {self.num_timesteps}", score)
            self.generation.rank(players.weights[slot], score, players.is_member.item(slot))
        return slots

    def _next_generation(self, log_interval: int | None) -> np.ndarray:
        """Fit the distribution to the parents, and return its mean."""
        generation, scales = self.generation, self.policy.search_scales()
        extra_std = self.extra_noise_std * self.noise_multiplier**self._n_updates
        mean, self.std = refit(generation.best(), extra_std * scales)
        self.policy.load_from_vector(mean)
        self.generation = self._new_generation()
        self._n_updates += 1
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)

        if log_interval and self._n_updates % log_interval == 0:
            self.logger.record("train/generations", self._n_updates)
            self.logger.record("train/candidates", generation.n_scored)
            self.logger.record("train/mean_score", generation.score_sum / generation.n_scored)
            self.logger.record("train/parent_score", float(generation.parent_scores.mean()))
            self.logger.record("train/std", float((self.std / scales).mean()))
            self.logger.record("train/extra_noise_std", extra_std)
            self.dump_logs()
        return mean
