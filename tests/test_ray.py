"""CEM on a real Ray, which listens on loopback only."""

import ipaddress
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_arena import CEM, make_vec_env
from sb3_arena.cem import RayWorkers
from sb3_arena.cem.workers import copier
from sb3_arena.zoo import Config, evaluate, train
from tests.tuning_envs import DiesOnce
from tests.zoo_helpers import weights

pytest.importorskip("ray")

ROOT = Path(__file__).parent.parent
HEAD = """
import ray, sys
from sb3_arena.cem.ray_pool import connect
connect(None, 2)
print("Address:", ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.read()
ray.shutdown()
"""


@pytest.fixture(autouse=True)
def ray_environment(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


class Watcher(BaseCallback):
    def __init__(self, stop_at=None):
        super().__init__()
        self.stop_at, self.steps, self.episodes, self.generations, self.reward = stop_at, [], [], 0, 0

    def _on_step(self):
        self.steps.append(self.num_timesteps)
        self.reward += self.locals["rewards"][0]
        if self.locals["dones"][0]:
            self.episodes.append(self.locals["infos"][0]["episode"]["r"])
            assert self.episodes[-1] == self.reward
            self.reward = 0
        return self.num_timesteps != self.stop_at

    def _on_rollout_end(self):
        self.generations += 1


def learn(env, steps=6000, callback=None):
    return CEM("MlpPolicy", env, pop_size=8, n_eval_episodes=2, seed=0).learn(steps, callback)


def test_one_local_worker_and_two_on_a_cluster_with_one_killed_learn_the_same(tmp_path):
    env = RayWorkers(make_vec_env("CartPole-v1", wrapper_class=gym.Wrapper), n_workers=1)
    try:
        stopped = learn(env, callback=Watcher(stop_at=333))
        alone = learn(env, callback=(watcher := Watcher()))
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        commands = " ".join(word for process in family for word in process.cmdline())
        sockets = [each for process in family for each in process.net_connections() if each.status != "NONE"]
    finally:
        env.close()
    assert "raylet" in commands and "UsageStatsHead" not in commands
    hosts = {end.ip.removeprefix("::ffff:") for each in sockets for end in (each.laddr, each.raddr) if end}
    assert hosts and all(ipaddress.ip_address(host).is_loopback for host in hosts)
    assert stopped.num_timesteps == 333
    assert watcher.steps == list(range(1, 6001))
    assert watcher.generations == alone._n_updates == len(watcher.episodes) // 16
    assert evaluate(alone, make_vec_env("CartPole-v1", 10), 10).mean > 150

    marker = tmp_path / "died"
    with subprocess.Popen([sys.executable, "-c", HEAD], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as head:
        address = next(line for line in head.stdout if line.startswith(b"Address:")).split()[1].decode()
        env = RayWorkers(lambda: DiesOnce(gym.make("CartPole-v1"), os.fspath(marker)), n_workers=2, address=address)
        try:
            shared = learn(env)
        finally:
            env.close()
    assert marker.exists()
    assert len(list(tmp_path.glob("died, closed by *"))) >= 2  # This process, and each worker that was up in time.
    assert th.equal(weights(shared), weights(alone))
    assert np.array_equal(shared.policy.normalizer.statistics, alone.policy.normalizer.statistics)


def test_a_config_can_ask_for_ray(tmp_path):
    values = {"n_timesteps": 41, "pop_size": 4, "env_kwargs": {"max_episode_steps": 2}}
    values["vec_env_wrapper"] = {"sb3_arena.cem.RayWorkers": {"n_workers": 1}}
    result = train(Config("cem", "CartPole-v1", values), seed=0, log_folder=tmp_path, verbose=0)
    assert (result.model.num_timesteps, result.model._n_updates, result.evaluation.mean) == (41, 5, 2)
    rows = (result.folder / "0.monitor.csv").read_text().splitlines()[2:]
    assert [(row.split(",")[0], int(row.split(",")[3])) for row in rows] == [("2.0", n) for n in range(2, 41, 2)]


def test_a_workers_copy_keeps_the_wrappers_but_not_the_log(tmp_path):
    env = RayWorkers(VecFrameStack(make_vec_env("Pendulum-v1", env_kwargs={"g": 3.0}, monitor_dir=tmp_path), 2))
    twin, steps = copier(env.venv)(), []
    for each in env, twin:
        each.seed(1)
        each.reset()
        steps.append([each.step(np.ones((1, 1), np.float32))[0] for _ in range(200)])
    assert np.shape(steps) == (2, 200, 1, 6) and np.array_equal(*steps)
    assert len((tmp_path / "0.monitor.csv").read_text().splitlines()) == 3


def test_what_the_workers_could_not_copy_is_refused():
    with pytest.raises(ValueError, match="last wrapper"):
        learn(VecFrameStack(RayWorkers("CartPole-v1"), 2))
    with pytest.raises(ValueError, match="Unity scene"):
        RayWorkers("unity:Game")
    with pytest.raises(ValueError, match="a function that makes an env"):
        RayWorkers(gym.make("CartPole-v1"))
    with pytest.raises(ValueError, match="VecNormalize"):
        learn(VecNormalize(RayWorkers("CartPole-v1")))
