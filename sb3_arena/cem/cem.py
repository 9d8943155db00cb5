"""The cross-entropy method: play a population, keep the best, draw the next population around them."""

import math
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from sb3_arena.cem.distribution import (
    alive_bonus,
    correlation,
    parent_shares,
    ranks_with_novelty,
    refit,
    refit_table,
    twins,
)
from sb3_arena.cem.generation import STEPS, Generation, InPlay, rounded_size
from sb3_arena.cem.migration import upgrade_format_1, upgrade_format_2
from sb3_arena.cem.monitors import Monitors
from sb3_arena.cem.policies import CnnPolicy, LinearPolicy, MlpPolicy, MultiInputPolicy
from sb3_arena.cem.venue import Venue
from sb3_arena.common.algorithm import ArenaAlgorithm
from sb3_arena.common.checks import SIZE_LIMITS, check_array_size, check_choice, check_count, check_flag, check_number
from sb3_arena.envs.resolve import resolve_env, shared_among_rivals
from sb3_arena.networks.policies import check_spaces

#: The population does not grow past so many weights in all, which take 64 MB.
_MOST_WEIGHTS_TO_GROW = 2**24


class CEM(ArenaAlgorithm):
    """The cross-entropy method over a network's weights.

    Rubinstein, "The cross-entropy method for combinatorial and continuous optimization" (1999), with the extra noise
    of Szita and Lőrincz, "Learning Tetris using the noisy cross-entropy method" (2006). `CEM.TEXTBOOK` holds the
    settings that turn our additions off.

    :param policy: "MlpPolicy", "LinearPolicy", "CnnPolicy", "MultiInputPolicy" or a subclass of them.
    :param env: an id, a Gymnasium env or a VecEnv of any size.
    :param pop_size: how many candidates each generation draws. It is rounded up to fill all parallel envs. None
        starts with `min_pop_size`, and draws more where `generation_steps` or `generation_share` asks for them.
    :param n_top: how many of the best become parents. None is half of the candidates.
    :param initial_std: the first generation's spread, in the units of `policy.search_scales`. None is
        0.8 / sqrt(values in an action), which moves the action as a whole by the same distance whatever its size.
    :param extra_noise_std: spread added to the parents' own, in the same units. None is 0.7 of `initial_std`.
    :param noise_multiplier: shrinks that extra spread after each generation.
    :param n_eval_episodes: how many episodes a candidate plays at least. It is ranked by their average.
    :param zero_policy: centre the first generation on a network whose outputs are zero, not on a random one.
    :param alive_bonus_offset: added to each step's reward when ranking, to cancel a bonus for staying alive. None
        cancels `alive_bonus_share` of what the first generation's best tenth earned in a step, and fades as the extra
        spread does.
    :param policy_kwargs: the policy's arguments.
    :param stats_window_size: how many episodes the logged averages cover.
    :param tensorboard_log: a folder for TensorBoard's logs.
    :param verbose: 0 prints nothing, and 1 the metrics.
    :param seed: decides the whole run.
    :param device: where the policy lives. "auto" is the CPU.
    :param n_workers: above 1, how many local processes play the episodes, each on a copy of the env.
    :param start_method: how workers start: "fork" or "spawn". None is "fork" on Linux and "spawn" elsewhere.
    :param mirrored: draw candidates in pairs, on opposite sides of the mean, that play from the same start.
    :param weighted_parents: give better parents larger shares, by the logarithm of their rank.
    :param std_smoothing: the share of the old variance that each generation keeps.
    :param averaged_share: the policy is a running average of the means of about this share of all generations, the
        latest ones. With 0 it is the latest mean.
    :param alive_bonus_share: see `alive_bonus_offset`.
    :param initial_horizon: the first generation's episodes are cut after so many steps. None is `max_episode_steps`.
    :param horizon_growth: how many steps the horizon gains in each generation.
    :param max_episode_steps: the horizon's limit, which is where an episode that never ends is cut.
    :param max_temperature: while all candidates tie and have gained nothing, each generation divides its logits by a
        random number up to this, so that discrete actions vary more. 1 turns that off.
    :param one_hot_decay: takes the place of `weight_decay` for discrete observations.
    :param weight_decay: the share of the first layer's weights that each generation forgets, so that noise does not
        pile up in them. It fades as the extra spread does, and is less in proportion under a smaller `initial_std`.
    :param novelty: while the best candidates tie and have gained nothing, prefer those that met rare observations.
    :param visited_only: for discrete observations, fit a state's weights only to the parents that visited it.
    :param min_pop_size: with `pop_size=None`, the candidates of the first generation, and the fewest of any.
    :param max_pop_size: the most that it grows to.
    :param generation_steps: it grows until a generation plays about so many steps, which short episodes need.
    :param generation_share: it also grows until a generation plays this share of all steps so far.
    :param doubling_share: the horizon doubles when this share of the candidates, two at least, tie for best at it.
    """

    kind = "CEM"
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "LinearPolicy": LinearPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    #: `CEM("MlpPolicy", env, **CEM.TEXTBOOK)`: independent candidates, whole episodes, plain rewards, equal parents.
    TEXTBOOK: ClassVar[dict[str, Any]] = {
        "mirrored": False,
        "weighted_parents": False,
        "std_smoothing": 0.0,
        "averaged_share": 0.0,
        "alive_bonus_offset": 0.0,
        "initial_horizon": None,
        "max_temperature": 1.0,
        "one_hot_decay": 0.0,
        "weight_decay": 0.0,
        "novelty": False,
        "visited_only": False,
        "generation_steps": 0,
        "generation_share": 0.0,
    }
    state_names = (
        "std",
        "mean_offset",
        "horizon_gain",
        "alive_bonus",
        "first_score",
        "luck",
        "temperature",
        "n_stuck",
        "total_activity",
        "n_steps_scored",
        "wanted_size",
        "generation",
        "in_play",
    )
    policy: MlpPolicy
    std: np.ndarray
    #: The distribution's mean less the policy's weights. Kept so, the search goes on from weights that a user sets.
    mean_offset: np.ndarray
    horizon_gain: int
    temperature: float
    n_stuck: int
    total_activity: np.ndarray
    n_steps_scored: int
    wanted_size: int
    generation: Generation | None
    in_play: InPlay | None
    _check_spaces = staticmethod(check_spaces)
    _upgrade_format_1 = staticmethod(upgrade_format_1)
    _upgrade_format_2 = staticmethod(upgrade_format_2)

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | None,
        pop_size: int | None = None,
        n_top: int | None = None,
        initial_std: float | None = None,
        extra_noise_std: float | None = None,
        noise_multiplier: float = 0.995,
        n_eval_episodes: int = 1,
        zero_policy: bool = True,
        alive_bonus_offset: float | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        n_workers: int = 1,
        start_method: str | None = None,
        mirrored: bool = True,
        weighted_parents: bool = True,
        std_smoothing: float = 0.9,
        averaged_share: float = 0.07,
        alive_bonus_share: float = 0.95,
        initial_horizon: int | None = 120,
        horizon_growth: int = 10,
        max_episode_steps: int = 10_000,
        max_temperature: float = 1.0,
        one_hot_decay: float = 0.02,
        weight_decay: float = 0.015,
        novelty: bool = True,
        visited_only: bool = True,
        min_pop_size: int = 16,
        max_pop_size: int = 512,
        generation_steps: int = 300,
        generation_share: float = 0.008,
        doubling_share: float = 0.5,
    ) -> None:
        self.pop_size, self.n_top, self.n_eval_episodes = pop_size, n_top, n_eval_episodes
        self.initial_std, self.extra_noise_std, self.noise_multiplier = initial_std, extra_noise_std, noise_multiplier
        self.zero_policy, self.mirrored, self.weighted_parents = zero_policy, mirrored, weighted_parents
        self.std_smoothing, self.averaged_share = std_smoothing, averaged_share
        self.alive_bonus_offset, self.alive_bonus_share = alive_bonus_offset, alive_bonus_share
        self.initial_horizon, self.horizon_growth = initial_horizon, horizon_growth
        self.max_episode_steps, self.max_temperature = max_episode_steps, max_temperature
        self.one_hot_decay, self.weight_decay = one_hot_decay, weight_decay
        self.novelty, self.visited_only, self.doubling_share = novelty, visited_only, doubling_share
        self.min_pop_size, self.max_pop_size = min_pop_size, max_pop_size
        self.generation_steps, self.generation_share = generation_steps, generation_share
        self.n_workers, self.start_method = n_workers, start_method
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

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str = "CEM",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train for `total_timesteps` env steps, logging every `log_interval` generations. The rest is as in SB3."""
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        env = self.env
        assert env is not None
        callback.on_training_start(locals(), globals())
        self._take_up_generation()
        player = self._venue.player(env, self.policy, self.in_play, self.n_workers, self.start_method)
        monitors = Monitors(env)
        callback.on_rollout_start()
        while self.num_timesteps < total_timesteps:
            generation = self.generation = self.generation or self._new_generation()
            for actions, new_obs, rewards, dones, infos, unrecorded in player.steps(generation):  # noqa: B007
                self.num_timesteps += env.num_envs
                self.in_play = player.in_play
                if new_obs is not None:
                    self._last_obs = new_obs
                if np.count_nonzero(dones):
                    for index in unrecorded:
                        monitors.record(index, infos[index], self.num_timesteps)
                    self._update_info_buffer(infos, dones)
                    if generation.is_scored:
                        callback.on_rollout_end()
                        self._update(generation, log_interval)
                        callback.on_rollout_start()
                callback.update_locals(locals())
                if not callback.on_step():
                    return self._end_learn(callback)
                if self.num_timesteps >= total_timesteps:
                    break
        self._warn_if_untrained("No generation ended", "lower pop_size or use fewer parallel envs")
        return self._end_learn(callback)

    def _mean(self) -> np.ndarray:
        return self.policy.parameters_to_vector() + self.mean_offset

    def _new_generation(self) -> Generation:
        sizes = self._checked_size(), self.n_envs, self.n_eval_episodes
        return Generation.drawn(self._mean(), self.std, self.rng, *sizes, self.mirrored, self.horizon, self.temperature)

    def _take_up_generation(self) -> None:
        """Go on with the generation that an earlier call left, unless the weights or the sizes have changed since."""
        if (generation := self.generation) is None:
            return
        fits = (generation.size, generation.n_envs) == (self._checked_size(), self.n_envs)
        if not (fits and np.array_equal(generation.mean, self._mean())):
            self.generation = self.in_play = None
        elif generation.is_scored:  # It was saved or interrupted in `on_rollout_end`.
            self._update(generation, log_interval=None)

    def _update(self, generation: Generation, log_interval: int | None) -> None:
        """Fit the distribution to the best candidates, and move the policy towards its mean."""
        scores, lengths = generation.scores, generation.lengths
        fading = self.noise_multiplier ** (self._n_updates - self.n_stuck)
        if self._n_updates == 0:
            self.alive_bonus, self.first_score = alive_bonus(scores, lengths), float(scores.mean())
        if self.novelty:
            self.total_activity = self.total_activity + generation.activity.sum(0)

        objectives = self._objectives(scores, lengths, fading, generation.mirrored)
        if explores := self.novelty and generation.gives_no_lead(self.first_score):
            objectives = ranks_with_novelty(scores, generation.activity, self.total_activity)
        shares = parent_shares(objectives, self.n_top or len(scores) // 2, self.weighted_parents)
        mean, self.std, extra_std = self._refit(generation, shares, fading)

        # One generation's mean is a noisy estimate, so the policy trails it.
        n_averaged = max(self.averaged_share * (self._n_updates + 1), 1)
        self.mean_offset = (1 - 1 / n_averaged) * (mean - self.policy.parameters_to_vector())
        self.policy.load_from_vector(mean - self.mean_offset)

        # Parents that do worse than random play were chosen for dying early, so too much was cancelled.
        if shares @ scores < self.first_score:
            self.alive_bonus *= 0.7
        self._plan_next(generation, explores)
        self.generation = None
        self._n_updates += 1
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)

        if log_interval and self._n_updates % log_interval == 0:
            self.logger.record("train/generations", self._n_updates)
            self.logger.record("train/candidates", len(scores))
            self.logger.record("train/horizon", generation.horizon)
            self.logger.record("train/mean_score", float(scores.mean()))
            self.logger.record("train/parent_score", float(shares @ scores))
            self.logger.record("train/std", float((self.std / self._scales.clip(1e-30))[self._scales > 0].mean()))
            self.logger.record("train/extra_noise_std", extra_std)
            self.dump_logs()

    def _plan_next(self, generation: Generation, explores: bool) -> None:
        """Choose the next generation's horizon, temperature and size."""
        best, steps = generation.scores.max(), generation.tally[STEPS]
        # What cannot be told apart within the horizon needs a longer one, unless each step only adds to a cost.
        are_alike = generation.n_best_at_horizon >= max(self.doubling_share * generation.size, 2)
        doubles = are_alike and not (explores and best < 0)
        self.horizon_gain += generation.horizon if doubles else self.horizon_growth
        # Some rare rewards are met by steady actions and others by varied ones. A temperature that helps cools slowly.
        is_stuck = generation.scores.min() == best <= self.first_score and self.policy.log_std is None
        self.temperature = self.max_temperature ** self.rng.random() if is_stuck else max(self.temperature / 1.03, 1.0)
        self.n_stuck += bool(explores or (is_stuck and self.max_temperature > 1))
        # The differences that are left get ever smaller, so it takes ever more episodes to see them.
        self.n_steps_scored += int(steps.sum())
        wanted_steps = max(self.generation_steps, self.generation_share * self.n_steps_scored)
        self.wanted_size = min(int(wanted_steps / steps.mean()), 2 * generation.size)

    def _refit(self, generation: Generation, shares: np.ndarray, fading: float) -> tuple[np.ndarray, np.ndarray, float]:
        """The next generation's mean and standard deviation, and the extra spread within that."""
        # The extra spread and the decay both make up for the noise of a few parents, so more parents need less.
        fewness = 1.0 if self.n_top else self._least_size() / generation.size
        initial_std, extra_std = self._spreads()
        extra_std *= fading * math.sqrt(fewness)
        mean, std = refit(generation.candidates, shares, self.std, extra_std * self._scales, self.std_smoothing)

        first, activity = self._first_layer, generation.activity
        if self.visited_only and self.policy.reads_one_hots and first.shape[1] == activity.shape[1]:
            mean[first] = refit_table(generation.candidates[:, first], generation.mean[first], shares, activity > 0)
        # Under noisy scores weights drift, until the hidden units are saturated and no candidate acts otherwise.
        decay = self.weight_decay * min(initial_std / self._default_std(), 1)
        mean[first] *= 1 - (self.one_hot_decay if self.policy.reads_one_hots else decay) * fading * fewness
        return np.where(self._scales > 0, mean, generation.mean), std, extra_std

    def _objectives(self, scores: np.ndarray, lengths: np.ndarray, fading: float, mirrored: bool) -> np.ndarray:
        """What candidates are ranked by: their scores, less the part that they did not earn."""
        offset = self.alive_bonus_offset
        if offset is None:
            offset = -self.alive_bonus_share * self.alive_bonus * fading
        objectives = scores + offset * lengths
        if not mirrored:
            return objectives
        # A candidate's twin had the same start, so as far as twins score alike, its score is luck.
        self.luck += (correlation(objectives, twins(objectives)) - self.luck) / (self._n_updates + 1)
        return objectives - max(self.luck, 0) * twins(objectives)

    def _spreads(self) -> tuple[float, float]:
        """`initial_std` and `extra_noise_std`, with their defaults filled in."""
        initial = self.initial_std or self._default_std()
        return initial, 0.7 * initial if self.extra_noise_std is None else self.extra_noise_std

    def _default_std(self) -> float:
        return 0.8 / math.sqrt(math.prod(self.action_space.shape or ()))

    @property
    def horizon(self) -> int:
        """The number of steps after which the next generation's episodes are cut."""
        return min((self.initial_horizon or self.max_episode_steps) + self.horizon_gain, self.max_episode_steps)

    def close_workers(self) -> None:
        """End the local worker processes now, and not when this model is deleted. `learn` starts new ones."""
        self._venue.close()

    def _check_settings(self) -> None:
        if self.pop_size is not None:
            check_count("pop_size", self.pop_size, least=2)
        check_count("min_pop_size", self.min_pop_size, least=2)
        check_count("max_pop_size", self.max_pop_size, least=self.min_pop_size)
        check_count("generation_steps", self.generation_steps, least=0)
        if self.n_top is not None:
            check_count("n_top", self.n_top)
            check_number("n_top, which cannot exceed pop_size,", self.n_top, most=self.pop_size or self.min_pop_size)
        for name in "n_eval_episodes", "n_workers", "max_episode_steps":
            check_count(name, getattr(self, name))
        for name in "zero_policy", "mirrored", "weighted_parents", "novelty", "visited_only":
            check_flag(name, getattr(self, name))
        for name in "noise_multiplier", "std_smoothing", "averaged_share", "alive_bonus_share", "one_hot_decay":
            check_number(name, getattr(self, name), least=0, most=1)
        for name in "weight_decay", "generation_share", "doubling_share":
            check_number(name, getattr(self, name), least=0, most=1)
        check_count("horizon_growth", self.horizon_growth, least=0)
        check_number("max_temperature", self.max_temperature, least=1)
        check_choice("start_method", self.start_method, [None, "fork", "spawn"])
        if self.initial_std is not None:
            check_number("initial_std", self.initial_std, above=0)
        if self.extra_noise_std is not None:
            check_number("extra_noise_std", self.extra_noise_std, least=0)
        if self.initial_horizon is not None:
            check_count("initial_horizon", self.initial_horizon)
        if self.alive_bonus_offset is not None:
            check_number("alive_bonus_offset", self.alive_bonus_offset)

    def _least_size(self) -> int:
        return rounded_size(self.pop_size or self.min_pop_size, getattr(self, "n_envs", 1), self.mirrored)

    def _checked_size(self) -> int:
        """The number of candidates in the next generation."""
        size, n_weights = self._least_size(), len(self._scales)
        if self.pop_size is None:
            wanted = min(self.wanted_size, self.max_pop_size, _MOST_WEIGHTS_TO_GROW // n_weights)
            size = max(size, wanted - wanted % rounded_size(1, getattr(self, "n_envs", 1), self.mirrored))
        check_array_size("pop_size x the policy's weights", size, n_weights)
        check_array_size("pop_size x n_eval_episodes", size, self.n_eval_episodes)
        return size

    def _resolve_env(self, env: GymEnv | str | None) -> GymEnv:
        # Further envs cost a batched simulator next to nothing, so it gets as many as one round can use.
        n_envs = 1 if self.n_workers > 1 else -(-(self.pop_size or self.min_pop_size) // (1 + self.mirrored))
        self._venue = Venue(env if isinstance(env, str) else None)
        return shared_among_rivals(resolve_env(env, min(n_envs, SIZE_LIMITS["n_envs"])), self)

    def _setup_model(self) -> None:
        self._check_settings()
        self.set_random_seed(self.seed)
        self.policy = self._make_policy()
        if self.zero_policy:
            self.policy.start_at_zero()
        self._scales, self._first_layer = self.policy.search_scales(), self.policy.first_layer()
        self.total_activity, self.n_steps_scored, self.wanted_size = np.zeros(self.policy.n_direct_inputs), 0, 0
        self._checked_size()
        self.std = self._spreads()[0] * self._scales
        self.mean_offset, self.temperature, self.n_stuck = np.zeros_like(self.std), 1.0, 0
        self.horizon_gain, self.alive_bonus, self.first_score, self.luck = 0, 0.0, 0.0, 0.0
        self.generation = self.in_play = None

    def _restart_episodes(self) -> None:
        self.in_play = None
        self._venue.close()  # The workers' copies of the env are out of date.
