"""CEM's population on Ray, for slow simulators: each worker plays whole episodes on an env of its own."""

import inspect
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecTransposeImage, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_arena.cem.distribution import draw
from sb3_arena.cem.policies import MlpPolicy
from sb3_arena.cem.ray_pool import RayPool
from sb3_arena.common.checks import check_count, check_finite
from sb3_arena.common.monitor import EpisodeMonitor
from sb3_arena.envs.make import find_spec, make_vec_env

if TYPE_CHECKING:
    from sb3_arena.cem.cem import CEM


class Episode(NamedTuple):
    rows: np.ndarray  # (steps, inputs), or empty for a policy with no normaliser
    rewards: np.ndarray  # (steps,)
    info: dict[str, Any]  # the last step's


def play(env: VecEnv, shared: tuple[MlpPolicy, int], job: tuple[np.ndarray, int]) -> Episode:
    """One episode, decided by its arguments alone and not by what this worker played before."""
    (policy, max_steps), (weights, seed) = shared, job
    if policy.normalizer is not None:  # Ray unpacks the policy anew for each call, but with read-only arrays.
        policy.normalizer.statistics = policy.normalizer.statistics.copy()
    set_random_seed(seed)
    env.seed(seed)
    actor, rng = policy.population_actor(weights[None].copy()), np.random.default_rng([seed, 1])
    observation, rows, rewards = env.reset(), [], []
    for _ in range(max_steps):
        row = policy.rows(observation)
        policy.observe(row)
        if policy.normalizer is not None:
            rows.append(row[0])
        actions = policy.head.to_action(policy.head.sample(actor(policy.features(row)), rng))
        observation, reward, done, infos = env.step(actions)
        rewards.append(reward[0])
        if done[0]:
            break
    return Episode(np.array(rows), np.array(rewards), infos[0])


class _Player:
    """What runs in each of Ray's workers."""

    def __init__(self, make_env: Callable[[], VecEnv]) -> None:
        th.set_num_threads(1)
        env = BaseAlgorithm._wrap_env(make_env())
        self.run, self.close = partial(play, env), env.close


def _registered_env(spec: gym.envs.registration.EnvSpec, env_id: str, env_kwargs: dict[str, Any] | None) -> VecEnv:
    gym.registry.setdefault(spec.id, spec)  # The worker has not run the user's own `register` calls.
    return make_vec_env(env_id, env_kwargs=env_kwargs)


class RayWorkers(VecEnvWrapper):
    """An env that CEM trains on through Ray. To anything else, such as an evaluation, it is one local env.

    :param env: an id, a function that makes a Gymnasium env, or a VecEnv of one slot, which each worker gets a copy of.
    :param address: a running cluster's. None uses the Ray that is connected or `RAY_ADDRESS`, or starts a private one.
    """

    def __init__(
        self,
        env: str | Callable[..., gym.Env] | VecEnv,
        n_workers: int = 2,
        address: str | None = None,
        env_kwargs: dict[str, Any] | None = None,
    ) -> None:
        check_count("n_workers", n_workers)
        self.n_workers, self.address = n_workers, address
        self._pool: RayPool | None = None
        self._make_env: Callable[[], VecEnv] | None = None
        if isinstance(env, VecEnv):
            if env_kwargs:
                raise ValueError("env_kwargs is for an id or a function. This VecEnv is made already.")
        elif isinstance(env, str):
            if env.startswith("unity:"):
                raise ValueError("A Unity scene cannot go on Ray. For more players, use make_vec_env(id, n_envs).")
            self._make_env = partial(_registered_env, find_spec(env), env, env_kwargs)
        elif callable(env):
            self._make_env = partial(make_vec_env, env, env_kwargs=env_kwargs)
        else:
            raise ValueError(f"RayWorkers takes an env id, a function that makes an env, or a VecEnv, not {env!r}.")
        super().__init__(env if isinstance(env, VecEnv) else self._env_maker()())

    def _env_maker(self) -> Callable[[], VecEnv]:
        """A VecEnv is copied only for training. A config wraps its evaluation env too, which has many slots."""
        if self._make_env is None:
            if self.num_envs != 1:
                raise ValueError("Each Ray worker gets a copy of this VecEnv, so use n_envs=1.")
            self._make_env = partial(_unpickled, _pickled(self.venv))
        return self._make_env

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        return self.venv.step_wait()

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None
        self.venv.close()

    def train(self, model: "CEM", callback: BaseCallback, log_interval: int | None) -> None:
        """CEM's loop. Episodes are taken in the order they were drawn, so it does not matter who played which."""
        outer = model.env.venv if isinstance(model.env, VecTransposeImage) else model.env
        if outer is not self or unwrap_vec_normalize(self) is not None:
            raise ValueError(
                "Ray's workers cannot share VecNormalize, and do not see wrappers outside RayWorkers. "
                "Make RayWorkers the last wrapper, and leave normalising to CEM's policy."
            )
        model.players = None  # Any that the plain loop had in play are drawn again.
        while model.num_timesteps < model._total_timesteps:
            callback.on_rollout_start()
            for _ in self._generation(model, callback, log_interval):
                if not callback.on_step():
                    return
                if model.num_timesteps >= model._total_timesteps:
                    break
        model._warn_if_untrained("generation", "or lower pop_size")

    def _generation(self, model: "CEM", callback: BaseCallback, log_interval: int | None) -> Iterator[None]:
        """Play the rest of a generation, pausing after the bookkeeping of each of its steps."""
        self._pool = self._pool or RayPool(partial(_Player, self._env_maker()), self.n_workers, self.address)
        generation, policy, n_games = model.generation, model.policy, model.n_eval_episodes
        candidates = draw(policy.parameters_to_vector(), model.std, generation.members_to_finish, model.rng)
        seeds = model.rng.integers(2**30, size=(len(candidates), n_games)).tolist()
        jobs = [(weights, seed) for weights, own_seeds in zip(candidates, seeds, strict=True) for seed in own_seeds]
        # An episode that outlasts the budget is cut one step beyond it, so its end is never reached.
        episodes = self._pool.map((policy, model._total_timesteps - model.num_timesteps + 1), jobs)
        reward_sum = 0.0
        for number, episode in enumerate(episodes, 1):
            for step, reward in enumerate(episode.rewards, 1):
                model.num_timesteps += 1
                dones, infos = np.array([step == len(episode.rewards)]), [dict[str, Any]()]
                if dones[0]:
                    infos = [episode.info]
                    self._record(model, episode)
                    reward_sum += episode.rewards.sum(dtype=float) + model.alive_bonus_offset * step
                    if number % n_games == 0:
                        generation.rank(jobs[number - 1][0], reward_sum / n_games, is_member=True)
                        reward_sum = 0.0
                    if number == len(jobs):
                        callback.on_rollout_end()
                        model._next_generation(log_interval)
                callback.update_locals({"rewards": np.array([reward]), "dones": dones, "infos": infos})
                yield

    def _record(self, model: "CEM", episode: Episode) -> None:
        check_finite(f"the env's rewards, in the episode that ended at step {model.num_timesteps}", episode.rewards)
        if len(episode.rows):
            model.policy.observe(episode.rows)
        model._update_info_buffer([episode.info], np.ones(1, bool))
        if isinstance(monitor := self.venv, EpisodeMonitor) and monitor.file and "episode" in episode.info:
            seconds = round(time.time() - monitor.t_start, 6)
            monitor.writer.writerow({**episode.info["episode"], "t": seconds, "timesteps": model.num_timesteps})
            monitor.file.flush()


def _pickled(env: VecEnv) -> bytes:
    """SB3's wrappers cannot be pickled as they are, so each goes as its class and its attributes."""
    layers = []
    while isinstance(env, VecEnvWrapper):
        no_log = {"file": None, "writer": None} if isinstance(env, EpisodeMonitor) else {}
        layers.append((type(env), {**vars(env), **no_log, "venv": None, "class_attributes": None}))
        env = env.venv
    try:
        return cloudpickle.dumps((env, layers))
    except Exception as error:
        message = f"This VecEnv cannot be copied to Ray's workers ({error}). Pass a function that makes the env."
        raise ValueError(message) from error


def _unpickled(pickled: bytes) -> VecEnv:
    env, layers = cloudpickle.loads(pickled)
    for kind, attributes in reversed(layers):
        env, inner = kind.__new__(kind), env
        vars(env).update(attributes, venv=inner, class_attributes=dict(inspect.getmembers(kind)))
    return env
