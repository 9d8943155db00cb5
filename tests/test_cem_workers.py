"""CEM's local worker processes."""

import copy
import errno
import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan, VecMonitor, VecNormalize

from sb3_arena import CEM, make_vec_env
from sb3_arena.cem import process_pool, workers_pay
from tests.toy_envs import Probe
from tests.tuning_envs import DiesOnce
from tests.zoo_helpers import weights

pytestmark = pytest.mark.filterwarnings("ignore:No generation ended", "ignore:This process .* is multi-threaded")
STEPS = 1500


def make(env=None, n_workers=2, **settings):
    return CEM("MlpPolicy", env or gym.make("CartPole-v1"), pop_size=6, seed=0, n_workers=n_workers, **settings)


def assert_same(model, other):
    assert model._n_updates == other._n_updates > 1
    assert th.equal(weights(model), weights(other))
    np.testing.assert_array_equal(model.policy.normalizer.statistics, other.policy.normalizer.statistics)


@pytest.fixture(scope="module")
def reference():
    model = make().learn(STEPS)
    model.close_workers()
    return model


def test_any_number_of_workers_learns_the_same(reference):
    assert_same(make(n_workers=3).learn(STEPS), reference)


class Chatty(gym.Wrapper):
    """In a worker it uses the standard streams, which must not be the pipes."""

    def __init__(self, env):
        super().__init__(env)
        self.learner = os.getpid()

    def step(self, action):
        if os.getpid() != self.learner:
            os.write(1, b".")
            assert os.read(0, 1) == b""
        return self.env.step(action)


def test_spawned_workers_learn_the_same_and_so_does_the_learner_while_it_waits(reference):
    model = make(Chatty(gym.make("CartPole-v1")), start_method="spawn").learn(STEPS // 2)
    pool, deadline = model._venue.pool, time.monotonic() + 120
    while pool._mail.empty() and not pool.processes[0].is_ready and time.monotonic() < deadline:
        time.sleep(0.05)
    assert_same(model.learn(STEPS // 2), reference)
    assert any(process.is_ready for process in pool.processes)


def test_calls_copies_and_files_continue_exactly(reference, tmp_path):
    model = make()
    for _ in range(10):
        model.learn(STEPS // 20)
    model.save(tmp_path / "model")
    for each in copy.deepcopy(model), CEM.load(tmp_path / "model", gym.make("CartPole-v1")), model:
        assert_same(each.learn(STEPS // 2), reference)


def test_a_worker_that_dies_is_replaced(reference, tmp_path):
    model = make(DiesOnce(gym.make("CartPole-v1"), os.fspath(tmp_path / "died"))).learn(STEPS)
    assert (tmp_path / "died").exists()
    assert_same(model, reference)


def test_an_env_that_always_crashes_or_raises_is_reported():
    with pytest.raises(ChildProcessError, match="keep dying"):
        make(Probe(reward=lambda *_: os._exit(1))).learn(100)
    with pytest.raises(ZeroDivisionError) as error:
        make(Probe(reward=lambda *_: 1 / 0)).learn(100)
    assert "toy_envs.py" in error.value.__notes__[0]


class Counter(BaseCallback):
    def __init__(self):
        super().__init__()
        self.steps, self.lengths = [], []

    def _on_step(self):
        self.steps.append(self.num_timesteps)
        self.lengths += [self.locals["infos"][i]["episode"]["l"] for i in self.locals["dones"].nonzero()[0]]
        return True


@pytest.mark.parametrize("n_envs", [1, 3])
def test_callbacks_and_the_monitor_file_see_every_step_and_episode(n_envs, tmp_path):
    counter = Counter()
    make(make_vec_env("CartPole-v1", n_envs, monitor_dir=tmp_path), initial_horizon=20).learn(600, counter)
    assert counter.steps == list(range(n_envs, 601, n_envs))
    rows = (tmp_path / "0.monitor.csv").read_text().splitlines()[2:]
    assert [int(row.split(",")[1]) for row in rows] == counter.lengths
    assert len(rows) > 12 and 20 in counter.lengths


@pytest.mark.parametrize("n_workers", [1, 2])
@pytest.mark.parametrize("whole", [False, True], ids=["Monitor", "VecMonitor"])
def test_a_monitor_of_sb3_logs_every_episode_once(whole, n_workers, tmp_path):
    env, path, counter = gym.make("CartPole-v1"), os.fspath(tmp_path / "log"), Counter()
    monitor = VecMonitor(DummyVecEnv([lambda: env]), path) if whole else Monitor(env, path)
    make(monitor, n_workers, initial_horizon=20).learn(400, counter)
    rows = (tmp_path / "log.monitor.csv").read_text().splitlines()[2:]
    assert [int(row.split(",")[1]) for row in rows] == counter.lengths
    assert min(counter.lengths) < 20 in counter.lengths
    assert whole or monitor.get_episode_lengths() == counter.lengths


def test_a_worker_that_steps_the_bare_env_learns_as_through_a_vec_env(reference):
    wrapped = VecCheckNan(make_vec_env(lambda: gym.make("CartPole-v1")))
    model = make(wrapped).learn(STEPS)
    assert_same(model, reference)
    assert [{**each, "t": 0} for each in model.ep_info_buffer] == [
        {**each, "t": 0} for each in reference.ep_info_buffer
    ]


def test_learning_goes_on_after_ctrl_c_in_the_middle_of_a_message(reference, monkeypatch):
    def send_half(pipe, pickled):
        pipe.write(pickled[:9])
        raise KeyboardInterrupt

    model = make().learn(STEPS // 2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(process_pool, "_send", send_half)
        model.learn(STEPS)
    assert_same(model.learn(STEPS // 2), reference)


def test_a_pipe_that_fails_as_on_windows_gets_a_new_worker(reference, monkeypatch):
    model, send = make().learn(STEPS // 2), process_pool._send
    dead = model._venue.pool.processes[0]

    def send_unless_dead(pipe, pickled):
        if pipe is dead.questions:
            dead.stop()
            raise OSError(errno.EINVAL, "Invalid argument")
        send(pipe, pickled)

    monkeypatch.setattr(process_pool, "_send", send_unless_dead)
    assert_same(model.learn(STEPS // 2), reference)
    assert dead not in model._venue.pool.processes


def test_a_system_that_cannot_fork_says_so(monkeypatch):
    monkeypatch.delattr(os, "fork", raising=False)
    with pytest.raises(ValueError, match="cannot fork"):
        make(start_method="fork").learn(10)


def test_a_change_to_the_env_between_calls_reaches_the_workers():
    env = Probe()
    model = make(env).learn(30)
    env.length = 3
    assert {episode["l"] for episode in model.learn(30).ep_info_buffer} == {3}


class Locked(Probe):
    def __init__(self):
        super().__init__(length=50)
        self.lock = threading.Lock()


def test_an_env_that_cannot_be_copied_needs_its_id(monkeypatch):
    monkeypatch.setitem(gym.registry, "Locked-v0", gym.envs.registration.EnvSpec("Locked-v0", Locked))
    assert make("Locked-v0").learn(300)._n_updates == 1
    with pytest.raises(ValueError, match="Pass its id"):
        make(Locked()).learn(60)
    with pytest.raises(ValueError, match="VecNormalize"):
        make(VecNormalize(make_vec_env(Probe))).learn(60)


class DeafToSeeds(Probe):
    def reset(self, *, seed=None, options=None):
        return super().reset()


def test_workers_pay_for_single_envs_that_can_be_copied_and_seeded():
    envs = lambda: Probe(length=50), Probe, Locked, lambda: DeafToSeeds(length=50), "CartPole-v1", "FrozenLake-v1"
    assert [workers_pay(make_vec_env(env)) for env in envs] == [True] + [False] * 5


def test_workers_end_with_their_model():
    before = set(psutil.Process().children())
    model = make().learn(100)
    workers = set(psutil.Process().children()) - before
    del model
    gc.collect()
    assert len(workers) == 2 and not any(worker.is_running() for worker in workers)


SCRIPT = """
import os, time, gymnasium as gym
from sb3_arena import CEM

class Hangs(gym.Wrapper):
    def step(self, action):
        os.write(1, b"%d\\n" % os.getpid())
        time.sleep(600)

CEM("MlpPolicy", Hangs(gym.make("CartPole-v1")), n_workers=2).learn(100)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere the learner would play the first episode.")
def test_no_worker_outlives_a_killed_parent_even_in_the_middle_of_a_step():
    with subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE) as parent:
        workers = [psutil.Process(int(parent.stdout.readline())) for _ in range(2)]
        parent.send_signal(signal.SIGKILL)

    def is_alive(worker):
        try:
            return worker.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(is_alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_alive, workers))


class GlobalLuck(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, random.random() + np.random.rand() + th.rand(1).item(), True, False, {}


def test_a_seed_decides_an_env_that_draws_from_the_global_generators():
    two, three = (CEM("MlpPolicy", GlobalLuck(), 16, n_workers=n, seed=0).learn(32) for n in (2, 3))
    assert [episode["r"] for episode in two.ep_info_buffer] == [episode["r"] for episode in three.ep_info_buffer]
    assert len({episode["r"] for episode in two.ep_info_buffer}) == 16  # Twins share a seed.
