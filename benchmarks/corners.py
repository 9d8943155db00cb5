"""Everyday jobs at their usual size and at ten times that or more, each beside SB3's nearest equivalent."""

import tempfile
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from sb3_contrib import ARS, MaskablePPO
from stable_baselines3 import A2C, DDPG, PPO
from stable_baselines3.common import env_util
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN
from stable_baselines3.common.vec_env import SubprocVecEnv, VecMonitor
from torch import nn

from benchmarks.harness import FIRST_SEED, seconds, table
from sb3_arena import CEM, MADDPG, REINFORCE, make_vec_env
from sb3_arena.envs import AgentsAsSlots, VectorEnvAdapter

PEERS: dict[Any, Any] = {CEM: ARS, REINFORCE: PPO, MADDPG: DDPG}
STEPS = 2048
VECTOR = spaces.Box(-1, 1, (24,))
USUAL_NET, LARGE_NETS = [64, 64], ([256, 256], [800, 800])


class Noise(gym.Env):
    """A user's env that costs next to nothing, so that the algorithm's own time shows."""

    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, observation_space: spaces.Space = VECTOR, length: int = 50) -> None:
        self.observation_space, self.length = observation_space, length
        self.observations = [observation_space.sample() for _ in range(7)]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.steps_left = round(self.length * self.np_random.uniform(0.6, 1.4))
        return self.observations[0], {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        self.steps_left -= 1
        return self.observations[self.steps_left % 7], float(action[0]), self.steps_left == 0, False, {}


class Masked(Noise):
    def __init__(self, n_actions: int) -> None:
        super().__init__()
        self.action_space, self.mask = spaces.Discrete(n_actions), np.arange(n_actions) % 3 > 0

    def action_masks(self) -> np.ndarray:
        return self.mask

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        return super().step(np.atleast_1d(action))


class OwnExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space: spaces.Space, features_dim: int) -> None:
        super().__init__(observation_space, features_dim)
        self.layers = nn.Sequential(nn.Linear(spaces.flatdim(observation_space), features_dim), nn.GELU())

    def forward(self, observations: Any) -> Any:
        return self.layers(observations)


def noise(observation_space: spaces.Space = VECTOR, n_envs: int = 1, **kwargs: Any) -> Any:
    return env_util.make_vec_env(partial(Noise, observation_space), n_envs, FIRST_SEED, **kwargs)


def build(algorithm: Any, env: Any, net_arch: list[int] = USUAL_NET, **policy_kwargs: Any) -> Any:
    settings: dict[Any, dict[str, Any]] = {
        ARS: {"n_delta": 8 if env.num_envs < 32 else 1},
        PPO: {"n_steps": max(2048 // env.num_envs // 16 * 16, 8), "batch_size": max(64, 2 * env.num_envs)},
        # These two make the same updates.
        MADDPG: {"batch_size": 96, "updates_per_step": 0.125, "policy_delay": 1},
        DDPG: {"learning_starts": 300, "batch_size": 96, "train_freq": 8, "gradient_steps": env.num_envs},
    }
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    activation = nn.ReLU if algorithm in (CEM, ARS, MADDPG, DDPG) else nn.Tanh
    policy_kwargs.update(net_arch=net_arch, activation_fn=activation)
    return algorithm(policy, env, policy_kwargs=policy_kwargs, seed=FIRST_SEED, **settings.get(algorithm, {}))


def learning(
    algorithm: Any,
    env: Any,
    net_arch: list[int] = USUAL_NET,
    length: int = 1,
    episode_length: int = 0,
    **policy_kwargs: Any,
) -> float:
    """Seconds for each step, since algorithms overshoot a budget by different amounts."""
    model = build(algorithm, env, net_arch, **policy_kwargs)
    # Several episodes in each env, so that few steps are left over that nothing has learned from.
    least = env.num_envs * (8 if algorithm in (MADDPG, DDPG) else 5 * episode_length)
    time = seconds(lambda: model.learn(max(length * STEPS, least)), 1)
    env.close()
    return time / model.num_timesteps


def predicting(algorithm: Any, net_arch: list[int], n_rows: int) -> float:
    model, repeats = build(algorithm, noise(), net_arch), 1 + 500 // n_rows
    observations = np.random.default_rng(0).uniform(-1, 1, (n_rows, 24)).astype(np.float32).squeeze()
    return seconds(lambda: [model.predict(observations, deterministic=True) for _ in range(repeats)], 7) / repeats


def trained(algorithm: Any, net_arch: list[int]) -> Any:
    return build(algorithm, noise(), net_arch).learn(2000 if algorithm is CEM else 500)


def saving(algorithm: Any, net_arch: list[int]) -> float:
    return seconds(partial(trained(algorithm, net_arch).save, "model"), 7)


def loading(algorithm: Any, net_arch: list[int]) -> float:
    trained(algorithm, net_arch).save("model")
    return seconds(lambda: algorithm.load("model"), 7)


def evaluating(algorithm: Any, n_episodes: int) -> float:
    return seconds(partial(evaluate_policy, build(algorithm, noise()), noise(), n_episodes))


def on_envs(algorithm: Any, n_envs: int) -> float:
    return learning(algorithm, noise(n_envs=n_envs), episode_length=50)


def on_pendulum(algorithm: Any, n_envs: int) -> float:
    return learning(algorithm, make_vec_env("Pendulum-v1", n_envs), episode_length=200)


def on_processes(algorithm: Any, n_envs: int) -> float:
    return learning(algorithm, noise(n_envs=n_envs, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}))


def on_dict(algorithm: Any, n_parts: int) -> float:
    parts = {str(index): spaces.Discrete(5) if index % 2 else VECTOR for index in range(n_parts)}
    return learning(algorithm, noise(spaces.Dict(parts)))


def on_image(algorithm: Any, side: int) -> float:
    return learning(algorithm, noise(spaces.Box(0, 255, (side, side, 3), np.uint8)))


def with_cnn(algorithm: Any, side: int) -> float:
    env = noise(spaces.Box(0, 255, (side, side, 3), np.uint8))
    return learning(algorithm, env, [], features_extractor_class=NatureCNN)


def with_extractor(algorithm: Any, size: int) -> float:
    own = {"features_extractor_class": OwnExtractor, "features_extractor_kwargs": {"features_dim": size}}
    return learning(algorithm, noise(), **own)


def on_episodes(algorithm: Any, length: int) -> float:
    return learning(algorithm, env_util.make_vec_env(partial(Noise, VECTOR, length)))


def on_masks(algorithm: Any, n_actions: int) -> float:
    return learning(algorithm, env_util.make_vec_env(partial(Masked, n_actions)))


def on_vector_env(algorithm: Any, n_envs: int) -> float:
    return learning(
        algorithm, VecMonitor(VectorEnvAdapter(gym.vector.SyncVectorEnv([Noise] * n_envs))), episode_length=50
    )


def on_shared_policy(algorithm: Any, n_agents: int) -> float:
    return learning(
        algorithm, AgentsAsSlots(make_vec_env("pettingzoo:mpe2.simple_spread_v4", env_kwargs={"N": n_agents}))
    )


class Job(NamedTuple):
    name: str
    #: (algorithm, size) -> seconds
    time: Callable[[Any, Any], float]
    sizes: tuple[Any, Any]
    #: The work at the second size over that at the first.
    growth: int
    peers: dict[Any, Any] = PEERS


JOBS = [
    Job("`predict`: 1, 4,096 observations", lambda each, n: predicting(each, USUAL_NET, n), (1, 4096), 4096),
    Job("`predict` of 1: layers of 256, 800", lambda each, net: predicting(each, net, 1), LARGE_NETS, 9),
    Job("`predict` of 4,096: layers of 256, 800", lambda each, net: predicting(each, net, 4096), LARGE_NETS, 9),
    Job("`evaluate_policy`: 10, 100 episodes", evaluating, (10, 100), 10),
    Job("`save`: layers of 64, 800", saving, (USUAL_NET, LARGE_NETS[1]), 112),
    Job("`load`: layers of 64, 800", loading, (USUAL_NET, LARGE_NETS[1]), 112),
    Job("Step: a run, one 10 times as long", lambda each, n: learning(each, noise(), length=n), (1, 10), 1),
    Job("Step: layers of 256, 800", lambda each, net: learning(each, noise(), net), LARGE_NETS, 9),
    Job("Step: 32, 1,024 envs", on_envs, (32, 1024), 1),
    Job("Step: our Pendulum-v1 with 1, 1,024 envs", on_pendulum, (1, 1024), 1),
    Job("Step: `SubprocVecEnv` of 2, 20", on_processes, (2, 20), 1),
    Job("Step: Gymnasium's `VectorEnv` of 4, 40", on_vector_env, (4, 40), 1),
    Job("Step: episodes of 1, 10 steps", on_episodes, (1, 10), 1, {REINFORCE: A2C}),
    Job("Step: 10, 100 masked actions", on_masks, (10, 100), 10, dict.fromkeys((CEM, REINFORCE), MaskablePPO)),
    Job("Step: own extractor of 64, 640 features", with_extractor, (64, 640), 10, {**PEERS, CEM: PPO}),
    Job("Step: one policy for 3, 30 agents of spread", on_shared_policy, (3, 30), 10, {CEM: PPO, REINFORCE: PPO}),
    # ARS takes no Dict and no extractor.
    Job("Step: Dict of 2, 20 parts", on_dict, (2, 20), 10, {CEM: PPO, REINFORCE: PPO}),
    Job("Step: `NatureCNN` on images of side 36, 84", with_cnn, (36, 84), 5, {REINFORCE: PPO}),
    Job("Step: colour images of side 32, 100", on_image, (32, 100), 10, {CEM: ARS, REINFORCE: PPO}),
]


def _duration(time: float) -> str:
    return f"{time * 1e6:.3g} µs" if time < 0.9995e-3 else f"{time * 1e3:.3g} ms"


def sweep() -> str:
    rows, ratios, n_outgrowing = [], [], 0
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for algorithm in *PEERS, *PEERS.values():
            trained(algorithm, USUAL_NET)
        for job in JOBS:
            for algorithm, peer in job.peers.items():
                (small, their_small), (large, their_large) = (
                    (job.time(algorithm, size), job.time(peer, size)) for size in job.sizes
                )
                ratios += [their_small / small, their_large / large]
                gains = [f"{ratio:.2f}x" if ratio >= 1 else f"**{ratio:.2f}x**" for ratio in ratios[-2:]]
                n_outgrowing += large / small > 1.2 * job.growth
                pair, growth = f"{algorithm.__name__}, {peer.__name__}", f"{large / small:.2g}x for {job.growth:,}x"
                rows.append((job.name, pair, _duration(small), gains[0], _duration(large), gains[1], growth))
    n_slower = sum(ratio < 1 for ratio in ratios)
    header = "Job: sizes", "Ours, peer", "Small", "Peer / ours", "Large", "Peer / ours", "Time for work"
    return f"""## Everyday jobs, small and large

Both sides have both cores and the same env. Unless the row says otherwise, both have two layers of 64, with ReLU for CEM, ARS, MADDPG and DDPG, and
tanh for the others. The env is a few lines
of Python with 24 inputs, 2 actions and episodes of about 50 steps. "Step" is one env step of `learn`, from a single run; the
other rows are medians of 3 or 7. PPO makes its usual 10 passes over its steps, in batches that grow with the envs; REINFORCE
makes 5, or more where it fills up small batches. DDPG and MADDPG make as many updates, but MADDPG has twin critics with layer norm. ARS runs one candidate in all its envs, and CEM
another in each. Our `save` waits for the disk and holds CEM's search and REINFORCE's episodes; the peers' does neither.

{table(header, rows)}

The peer is quicker in {n_slower} of these {len(ratios)} cases, which are in bold. Our time outgrows the work by over a fifth in
{n_outgrowing} of the {len(rows)} rows.
"""
