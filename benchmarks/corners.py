"""Everyday jobs at their usual size and at ten times that or more, each beside SB3's nearest equivalent."""

import tempfile
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from sb3_contrib import ARS
from stable_baselines3 import DDPG, PPO
from stable_baselines3.common import env_util
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv
from torch import nn

from benchmarks.harness import FIRST_SEED, seconds, table
from sb3_arena import CEM, MADDPG, REINFORCE, make_vec_env

PEERS: dict[Any, Any] = {CEM: ARS, REINFORCE: PPO, MADDPG: DDPG}
STEPS = 2048
VECTOR = spaces.Box(-1, 1, (24,))
USUAL_NET, LARGE_NETS = [64, 64], ([256, 256], [800, 800])


class Noise(gym.Env):
    """A user's env that costs next to nothing, so that the algorithm's own time shows."""

    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, observation_space: spaces.Space = VECTOR) -> None:
        self.observation_space = observation_space
        self.observations = [observation_space.sample() for _ in range(7)]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.steps_left = int(self.np_random.integers(30, 70))
        return self.observations[0], {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        self.steps_left -= 1
        return self.observations[self.steps_left % 7], float(action[0]), self.steps_left == 0, False, {}


def noise(observation_space: spaces.Space = VECTOR, n_envs: int = 1, **kwargs: Any) -> Any:
    return env_util.make_vec_env(partial(Noise, observation_space), n_envs, FIRST_SEED, **kwargs)


def build(algorithm: Any, env: Any, net_arch: list[int] = USUAL_NET) -> Any:
    settings: dict[Any, dict[str, Any]] = {
        ARS: {"n_delta": 8 if env.num_envs < 32 else 1},
        PPO: {"n_steps": max(2048 // env.num_envs // 16 * 16, 8), "batch_size": max(64, 2 * env.num_envs)},
        # These two make the same updates.
        MADDPG: {"batch_size": 96, "updates_per_step": 0.125, "policy_delay": 1},
        DDPG: {"learning_starts": 300, "batch_size": 96, "train_freq": 8, "gradient_steps": env.num_envs},
    }
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    return algorithm(
        policy,
        env,
        policy_kwargs={"net_arch": net_arch, "activation_fn": nn.Tanh if algorithm in (REINFORCE, PPO) else nn.ReLU},
        seed=FIRST_SEED,
        **settings.get(algorithm, {}),
    )


def learning(
    algorithm: Any, env: Any, net_arch: list[int] = USUAL_NET, length: int = 1, episode_length: int = 0
) -> float:
    """Seconds for each step, since algorithms overshoot a budget by different amounts."""
    model = build(algorithm, env, net_arch)
    # Several episodes in each slot, so that few steps are left over that nothing has learned from.
    least = env.num_envs * (8 if algorithm in (MADDPG, DDPG) else 5 * episode_length)
    time = seconds(lambda: model.learn(max(length * STEPS, least)), 1)
    env.close()
    return time / model.num_timesteps


def predicting(algorithm: Any, net_arch: list[int], n_rows: int) -> float:
    model, repeats = build(algorithm, noise(), net_arch), 1 + 500 // n_rows
    observations = np.random.default_rng(0).uniform(-1, 1, (n_rows, 24)).astype(np.float32).squeeze()
    return seconds(lambda: [model.predict(observations, deterministic=True) for _ in range(repeats)], 7) / repeats


def trained(algorithm: Any, net_arch: list[int]) -> Any:
    return build(algorithm, noise(), net_arch).learn(500)


def saving(algorithm: Any, net_arch: list[int]) -> float:
    return seconds(partial(trained(algorithm, net_arch).save, "model"), 7)


def loading(algorithm: Any, net_arch: list[int]) -> float:
    trained(algorithm, net_arch).save("model")
    return seconds(lambda: algorithm.load("model"), 7)


def evaluating(algorithm: Any, n_episodes: int) -> float:
    return seconds(partial(evaluate_policy, build(algorithm, noise()), noise(), n_episodes))


def on_slots(algorithm: Any, n_envs: int) -> float:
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


class Job(NamedTuple):
    name: str
    #: (algorithm, size) -> seconds
    time: Callable[[Any, Any], float]
    sizes: tuple[Any, Any]
    #: The work at the second size over that at the first.
    growth: int
    algorithms: tuple[Any, ...] = tuple(PEERS)


JOBS = [
    Job("`predict`: 1, 4,096 observations", lambda each, n: predicting(each, USUAL_NET, n), (1, 4096), 4096),
    Job("`predict` of 1: layers of 256, 800", lambda each, net: predicting(each, net, 1), LARGE_NETS, 9),
    Job("`predict` of 4,096: layers of 256, 800", lambda each, net: predicting(each, net, 4096), LARGE_NETS, 9),
    Job("`evaluate_policy`: 10, 100 episodes", evaluating, (10, 100), 10),
    Job("`save`: layers of 64, 800", saving, (USUAL_NET, LARGE_NETS[1]), 112),
    Job("`load`: layers of 64, 800", loading, (USUAL_NET, LARGE_NETS[1]), 112),
    Job("Step: a run, one 10 times as long", lambda each, n: learning(each, noise(), length=n), (1, 10), 1),
    Job("Step: layers of 256, 800", lambda each, net: learning(each, noise(), net), LARGE_NETS, 9),
    Job("Step: 32, 1,024 envs", on_slots, (32, 1024), 1),
    Job("Step: our Pendulum-v1 with 1, 1,024 envs", on_pendulum, (1, 1024), 1),
    Job("Step: `SubprocVecEnv` of 2, 20", on_processes, (2, 20), 1),
    Job("Step: Dict of 2, 20 parts", on_dict, (2, 20), 10, (CEM, REINFORCE)),
    Job("Step: colour images of side 32, 100", on_image, (32, 100), 10, (CEM, REINFORCE)),
]


def _duration(time: float) -> str:
    return f"{time * 1e6:.3g} µs" if time < 0.9995e-3 else f"{time * 1e3:.3g} ms"


def sweep() -> str:
    rows, ratios, n_outgrowing = [], [], 0
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for algorithm in *PEERS, *PEERS.values():
            trained(algorithm, USUAL_NET)
        for job in JOBS:
            for algorithm in job.algorithms:
                # ARS takes no Dict. In that row alone the two sides' activations differ.
                peer = PPO if job.time is on_dict else PEERS[algorithm]
                (small, their_small), (large, their_large) = (
                    (job.time(algorithm, size), job.time(peer, size)) for size in job.sizes
                )
                ratios += [their_small / small, their_large / large]
                gains = [f"{ratio:.2f}x" if ratio >= 1 else f"**{ratio:.2f}x**" for ratio in ratios[-2:]]
                n_outgrowing += large / small > 1.2 * job.growth
                pair, growth = f"{algorithm.__name__}, {peer.__name__}", f"{large / small:.2g}x for {job.growth:,}x"
                rows.append((job.name, pair, _duration(small), gains[0], _duration(large), gains[1], growth))
    n_slower = sum(ratio < 1 for ratio in ratios)
    summary = [
        ("Slower than the peer", f"{n_slower} of {len(ratios)}; the lowest ratio is {min(ratios):.2f}x"),
        ("Time outgrows the work by over a fifth", f"{n_outgrowing} of {len(rows)}"),
    ]
    header = "Job: sizes", "Ours, peer", "Small", "Peer / ours", "Large", "Peer / ours", "Time for work"
    return f"""## Everyday jobs, small and large

Both sides have both cores and the same network, with the peer's default activation and, unless the row says otherwise, two
layers of 64. The env is a few lines
of Python with 24 inputs, 2 actions and episodes of about 50 steps. "Step" is one env step of `learn`, from a single run; the
other rows are medians of 3 or 7. PPO makes its usual 10 passes over its steps, in batches that grow with the envs; REINFORCE
makes 5, or more where it fills up small batches. DDPG and MADDPG make as many updates, but MADDPG has twin critics with layer norm. ARS runs one candidate in all its envs, and CEM
another in each. Our `save` waits for the disk and holds CEM's search and REINFORCE's episodes; the peers' does neither.

{table(header, rows)}

{table(("", "Measured"), summary)}
"""
