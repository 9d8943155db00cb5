"""Config -> env -> model, with no files. ``train``, ``evaluate`` and each tuning trial go through this."""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_wrapper

from sb3_arena.common.algorithm import check_weights
from sb3_arena.common.checks import check_choice, limited_weights
from sb3_arena.common.errors import explained
from sb3_arena.common.features import SMALLEST_CNN_SIDE
from sb3_arena.common.monitor import EpisodeMonitor
from sb3_arena.common.seeding import derive_seed
from sb3_arena.common.wrapper_statistics import WrapperStatistics
from sb3_arena.envs.self_play import SelfPlay
from sb3_arena.envs.turn_based import TurnBasedVecEnv
from sb3_arena.zoo.configs.config import Config, env_changes
from sb3_arena.zoo.configs.env_ids import is_unity
from sb3_arena.zoo.runs.agent_base import Agent, PlayEpisodes, are_envs_cheap, check_device, close_env
from sb3_arena.zoo.runs.evaluation import Evaluation, evaluate_until_precise
from sb3_arena.zoo.runs.loading import load_model
from sb3_arena.zoo.runs.normalization import Normalizers, Statistics, as_wrapper_statistics
from sb3_arena.zoo.runs.opponents import teams_to_play
from sb3_arena.zoo.runs.wrapping import call, make_env

#: Left to itself, an evaluation takes at most this share of the steps of the training that it judges.
EVALUATION_SHARE = 0.05
_LEAST_FINAL_STEPS = 1000


class Experiment(Agent):
    """One config with one seed. It owns the envs that it makes, so use it in a ``with`` block.

    :param config: what to train, or what a model to be loaded was trained with.
    :param seed: decides the training and, unless told otherwise, the episodes of evaluations.
    :param device: for torch.
    :param vec_env: "subproc" for a process for each env; "dummy" runs them all here, batched where possible.
    :param eval_env_kwargs: laid over the config's ``env_kwargs`` for evaluation.
    :param n_eval_envs: parallel envs for evaluation. None picks a number that suits the env.
    """

    config: Config

    def __init__(
        self,
        config: Config,
        seed: int = 0,
        *,
        device: str = "auto",
        vec_env: str = "dummy",
        eval_env_kwargs: Mapping[str, Any] | None = None,
        n_eval_envs: int | None = None,
    ) -> None:
        super().__init__(seed, n_eval_envs)
        check_choice("vec_env", vec_env, ("dummy", "subproc"))
        check_device(device)
        self.config, self.device, self.vec_env = config, device, vec_env
        self.eval_config = config.overlay(env_changes(eval_env_kwargs)) if eval_env_kwargs else config
        self.env: VecEnv | None = None
        self._normalizers: Normalizers | None = None
        self._fixed_statistics: Statistics = {}
        self._callbacks: list[BaseCallback] = []

    @property
    def env_id(self) -> str:
        return self.config.env_id

    @property
    def algo(self) -> str:
        return self.config.algo

    def close(self) -> None:
        if close_workers := getattr(getattr(self, "model", None), "close_workers", None):
            close_workers()
        if self.env is not None:
            close_env(self.env)
        super().close()

    def end_training(self) -> None:
        """Close every env, so that the model can be evaluated where only one may be open at a time."""
        self._fixed_statistics = self.statistics()
        self.close()
        self.env = self._normalizers = None

    def build(self) -> BaseAlgorithm:
        """Make the training env and a new model."""
        config, env = self.config, self.training_env()
        policy = _policy_for(config, env.observation_space)
        with explained(f"Cannot make {config.algo} for {config.env_id}", RuntimeError), limited_weights():
            self.model = config.algorithm(policy, env, seed=self.seed, device=self.device, **self._arguments(env))
        env.seed(derive_seed(self.seed, "env"))  # SB3's own seed + index would overlap with the next seed's
        return self._ready()

    def load(self, path: Path, for_training: bool = False, force_reset: bool = True, update: bool = False) -> Any:
        """Take a saved model, with its normalisation.

        :param for_training: make the training env, and attach it.
        :param force_reset: False carries on the episodes in play.
        :param update: the config's settings and our seed replace the file's. The number of workers always does.
        """
        env = self.training_env() if for_training else None
        changes = {**self._arguments(env), "seed": self.seed} if env else {}
        changes = {key: x for key, x in changes.items() if key == "n_workers" or (update and key != "policy_kwargs")}
        self.model, self._fixed_statistics = load_model(
            self.config, path, env, self.device, self.seed, force_reset, changes
        )
        self.path = path
        if self._normalizers is not None:
            self._normalizers.restore(self._fixed_statistics, frozen=False)
        return self._ready()

    def rival(self, path: Path) -> "Experiment":
        """Another model of this config, which plays on our evaluation envs and needs no closing."""
        rival = copy(self)
        rival.env = rival._normalizers = None
        rival.load(path)
        return rival

    def _ready(self) -> BaseAlgorithm:
        self.model.set_logger(Logger(None, []))  # SB3's default makes a folder for each run, even when silent.
        if self.env is not None:
            if self_play := unwrap_vec_wrapper(self.env, SelfPlay):  # SB3's algorithms do not connect themselves.
                self_play.connect(self.model)
            normalizer, chosen = self.model.get_vec_normalize_env(), self.config.normalize
            if normalizer and chosen is not None and "gamma" not in chosen:
                normalizer.gamma = getattr(self.model, "gamma", normalizer.gamma)
            with explained("Cannot make a callback"):
                self._callbacks = [call(make) for make in self.config.callbacks]
        return self.model

    def learn(self, callback: BaseCallback | None = None, **learn_kwargs: Any) -> BaseAlgorithm:
        """Train until the model has seen ``config.n_timesteps``, building it first if need be.

        Divergence, in any algorithm, raises FloatingPointError.
        """
        model = self.model if hasattr(self, "model") else self.build()
        callbacks = [*self._callbacks, *filter(None, [callback])]
        remaining = self.config.n_timesteps - model.num_timesteps
        try:
            if remaining > 0:
                single = callbacks[0] if len(callbacks) == 1 else callbacks or None
                model.learn(remaining, single, reset_num_timesteps=model.num_timesteps == 0, **learn_kwargs)
        except (ValueError, RuntimeError):
            check_weights(model)  # Torch's distributions notice NaN weights first, and blame their own arguments.
            raise
        check_weights(model)
        return model

    def final_evaluation(self, n_episodes: int | None = None, metrics: Sequence[str] = ()) -> Evaluation:
        """The score of a trained model, on episodes that no periodic evaluation used.

        `train` and `tune` share this rule and the next, so that a trial can be replayed exactly.

        :param n_episodes: None plays as many as the noise needs, within `EVALUATION_SHARE` of the steps trained.
        :param metrics: as for `evaluate`.
        """
        max_steps = max(EVALUATION_SHARE * self.model.num_timesteps, _LEAST_FINAL_STEPS)
        return self._evaluate_within(max_steps, n_episodes, derive_seed(self.seed, "final evaluation"), metrics)

    def periodic_evaluation(
        self, eval_freq: int, n_episodes: int | None = None, metrics: Sequence[str] = ()
    ) -> Evaluation:
        """The score of a model in training.

        :param eval_freq: the timesteps between two evaluations.
        :param n_episodes: None plays as many as the noise needs, within `EVALUATION_SHARE` of `eval_freq`.
        :param metrics: as for `evaluate`.
        """
        seed = derive_seed(self.seed, "periodic evaluation")
        return self._evaluate_within(EVALUATION_SHARE * eval_freq, n_episodes, seed, metrics)

    def _evaluate_within(
        self, max_steps: float, n_episodes: int | None, seed: int, metrics: Sequence[str]
    ) -> Evaluation:
        if n_episodes is not None:
            return self.evaluate(n_episodes, seed, metrics=metrics)
        batch = self.evaluation_batch()
        env = self.evaluation_env(batch)
        # A step of a batched simulator costs about the same with any number of envs. A board game's moves add up.
        if are_envs_cheap(env) and not isinstance(env.unwrapped, TurnBasedVecEnv):
            max_steps *= max(env.num_envs / self.config.n_envs, 1)
        max_steps /= len(teams_to_play(env, self.only_team(), None)) or 1

        def measure(play: PlayEpisodes) -> Evaluation:
            return evaluate_until_precise(partial(play, stop_if_endless=True, metrics=metrics), batch, max_steps, seed)

        return self._judge(env, measure)

    def evaluation_batch(self) -> int:
        """Left to itself, an evaluation plays a multiple of this many episodes."""
        return 40 if are_envs_cheap(self.env or self.evaluation_env(5)) else 5

    @property
    def monitor(self) -> EpisodeMonitor:
        """The account of the training episodes."""
        return unwrap_vec_wrapper(self.training_env(), EpisodeMonitor)  # type: ignore[return-value]

    def training_env(self) -> VecEnv:
        if self.env is None:
            # ARS plays one episode at a time. The zoo reads its n_envs as a number of helper processes.
            self.env = self._make_env(self.config, 1 if self.config.algo == "ars" else self.config.n_envs, True)
            self._normalizers = Normalizers(self.env)
        return self.env

    def evaluation_env(self, n_episodes: int) -> VecEnv:
        env = super().evaluation_env(n_episodes)
        Normalizers(env).restore(self.statistics(), frozen=True)
        return env

    def _make_evaluation_env(self, n_envs: int) -> VecEnv:
        return self._make_env(self.eval_config, n_envs, False)

    def _usual_n_envs(self) -> int:
        return 1 if is_unity(self.config.env_id) else self.eval_config.n_envs

    def only_team(self) -> str | None:
        return (self.config.self_play or {}).get("team")

    def outer_statistics(self) -> WrapperStatistics | None:
        wrappers = [make.keywords for make in self.config.vec_env_wrappers if issubclass(make.func, VecNormalize)]
        return as_wrapper_statistics(self.statistics(), self.config.normalize or next(reversed(wrappers), None))

    def statistics(self) -> Statistics:
        """Those of the normalising wrappers, as they belong to the model as it is now."""
        return self._fixed_statistics if self._normalizers is None else self._normalizers.statistics()

    def _make_env(self, config: Config, n_envs: int, training: bool) -> VecEnv:
        return make_env(config, n_envs, self.seed, self.vec_env == "subproc", training)

    def _arguments(self, env: VecEnv) -> dict[str, Any]:
        arguments = self.config.arguments
        if self.config.action_noise:
            kind, std = self.config.action_noise
            noise = NormalActionNoise if kind == "normal" else OrnsteinUhlenbeckActionNoise
            shape = env.action_space.shape or ()
            arguments["action_noise"] = noise(np.zeros(shape), np.full(shape, std))
        return arguments


def _policy_for(config: Config, space: spaces.Space) -> Any:
    """The config's policy, or one that suits the observations. On a Dict, SB3's MLP is called `MultiInputPolicy`."""
    is_dict = isinstance(space, spaces.Dict)
    if config.policy and not (is_dict and config.policy == "MlpPolicy"):
        return config.policy
    is_picture = is_image_space(space) and min(space.shape[1:]) >= SMALLEST_CNN_SIDE  # type: ignore[index]
    prefix = "MultiInput" if is_dict else "Cnn" if is_picture else "Mlp"
    aliases = list(config.algorithm.policy_aliases)
    return next((alias for alias in aliases if alias.startswith(prefix)), aliases[0])
