"""Gymnasium's vector envs and EnvPool behind SB3's interface."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import NormalizeObservation, RecordEpisodeStatistics, TransformReward
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO

from sb3_arena import CEM, MADDPG, REINFORCE, make_vec_env
from sb3_arena.envs import VectorEnvAdapter
from sb3_arena.envs.resolve import resolve_env


class Counter(gym.Env):
    """Shows the step and allows only the action of its parity. Episodes of odd length are cut, and others end."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self, length):
        self.length, self.t, self.n_forbidden = length, 0, 0

    def action_masks(self):
        return np.arange(2) == self.t % 2

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.float32([0]), {"action_mask": self.action_masks(), "is_start": True}

    def step(self, action):
        self.n_forbidden += not self.action_masks()[action]
        self.t += 1
        over, info = self.t == self.length, {"action_mask": self.action_masks(), "t": self.t}
        return np.float32([self.t]), 1.0, over and self.t % 2 == 0, over and self.t % 2 == 1, info


@pytest.fixture
def counters():
    made = []

    def make(mode=AutoresetMode.NEXT_STEP, vector_class=SyncVectorEnv):
        made.append(vector_class([partial(Counter, 2), partial(Counter, 3)], autoreset_mode=mode))
        return made[-1]

    yield make
    made[0].close()


def play(vector_env, n_steps):
    env = resolve_env(vector_env, 1)
    env.reset()
    steps = []
    for _ in range(n_steps):
        observations, rewards, dones, infos = env.step(np.zeros(2, int))
        steps.append((observations[:, 0], rewards, dones))
        for i, (length, info) in enumerate(zip((2, 3), infos, strict=True)):
            assert ("episode" in info) == ("terminal_observation" in info) == dones[i] and "is_start" not in info
            mask = (env.reset_infos[i] if dones[i] else info)["action_mask"]
            assert mask.argmax() == observations[i, 0] % 2
            if dones[i]:
                assert info["terminal_observation"] == info["t"] == info["episode"]["l"] == length
                assert info["episode"]["r"] == length and info["TimeLimit.truncated"] == (length == 3)
    return np.array(steps).transpose(1, 2, 0).tolist()


@pytest.mark.parametrize("vector_class", [SyncVectorEnv, partial(AsyncVectorEnv, context="fork")])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_autoreset_mode_gives_the_same_steps(counters, mode, vector_class):
    observations, rewards, dones = play(TransformReward(counters(mode, vector_class), abs), 6)
    assert observations == [[1, 0, 1, 0, 1, 0], [1, 2, 0, 1, 2, 0]]
    assert rewards == [[1] * 6] * 2
    assert dones == [[0, 1, 0, 1, 0, 1], [0, 0, 1, 0, 0, 1]]


def test_an_env_that_cannot_reset_in_part_ends_its_episodes_a_step_late(counters):
    observations, rewards, dones = play(RecordEpisodeStatistics(counters()), 6)
    assert observations == [[1, 2, 0, 1, 2, 0], [1, 2, 3, 0, 1, 2]]
    assert rewards == [[1, 1, 0, 1, 1, 0], [1, 1, 1, 0, 1, 1]]
    assert dones == [[0, 0, 1, 0, 0, 1], [0, 0, 0, 1, 0, 0]]


@pytest.mark.parametrize("vector_class", [SyncVectorEnv, partial(AsyncVectorEnv, context="fork")])
def test_masks_and_attributes_are_passed_on(counters, vector_class):
    env = VectorEnvAdapter(counters(vector_class=vector_class))
    MaskablePPO("MlpPolicy", env, n_steps=16, batch_size=32, n_epochs=1).learn(32)
    assert env.get_attr("n_forbidden") == [0, 0] and env.get_attr("length", 1) == [3]
    assert not env.has_attr("colour")
    env.set_attr("length", 5)
    assert env.get_attr("length") == [5, 5]


@pytest.mark.filterwarnings("ignore:.*nothing is learned yet")
@pytest.mark.parametrize("algorithm", [CEM, REINFORCE, MADDPG])
def test_our_algorithms_take_a_vector_env(algorithm):
    env = NormalizeObservation(gym.make_vec("Pendulum-v1", 2, max_episode_steps=5))
    episodes = algorithm("MlpPolicy", env, seed=0).learn(60).ep_info_buffer
    assert {episode["l"] for episode in episodes} == {5}


@pytest.mark.parametrize("of_the_whole", [False, True])
def test_a_model_keeps_the_statistics_of_a_vector_envs_wrapper(of_the_whole, tmp_path):
    env = gym.make_vec("CartPole-v1", 1, "sync", wrappers=[] if of_the_whole else [gym.wrappers.NormalizeObservation])
    env = NormalizeObservation(env) if of_the_whole else env
    REINFORCE("MlpPolicy", env, seed=0).learn(60).save(tmp_path / "model")
    running = env.obs_rms if of_the_whole else env.get_attr("obs_rms")[0]
    np.testing.assert_allclose(REINFORCE.load(tmp_path / "model").wrapper_statistics.means[""], running.mean, 1e-6)


def test_a_model_can_be_saved_after_its_env_is_closed(counters, tmp_path):
    env = counters(vector_class=partial(AsyncVectorEnv, context="fork"))
    model = REINFORCE("MlpPolicy", env).learn(12)
    env.close()
    model.save(tmp_path / "model")
    assert REINFORCE.load(tmp_path / "model").num_timesteps == 12


def test_an_id_with_only_a_vector_entry_point(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Flock-v0", vector_entry_point=gym.spec("CartPole-v1").vector_entry_point)
    monkeypatch.setitem(gym.registry, "Flock-v0", spec)
    np.testing.assert_equal(*(make_vec_env("Flock-v0", 3, seed=1).reset() for _ in range(2)))
    for model in PPO("MlpPolicy", make_vec_env("Flock-v0", 4), n_steps=64), REINFORCE("MlpPolicy", "Flock-v0"):
        episodes = model.learn(512).ep_info_buffer
        assert episodes and all(episode["r"] == episode["l"] >= 8 for episode in episodes)
    with pytest.raises(ValueError, match="no single envs"):
        make_vec_env("Flock-v0", wrapper_class=gym.Wrapper)


def test_envpool():
    pytest.importorskip("envpool")
    env, twin = (make_vec_env("envpool:Hopper-v5", 3, seed=0) for _ in range(2))
    np.testing.assert_equal(env.reset(), twin.reset())
    ends = []
    for actions in np.random.default_rng(0).uniform(-1, 1, (100, 3, 3)):
        observations, rewards, dones, infos = env.step(actions)
        assert rewards.all()
        for i in dones.nonzero()[0]:
            height, angle = infos[i]["terminal_observation"][:2]
            assert height < 0.7 or abs(angle) > 0.2
            np.testing.assert_allclose(observations[i, :2], [1.25, 0], atol=0.006)
            ends.append(dones.sum())
    assert min(ends) == 1
    with pytest.raises(ValueError, match="Did you mean 'Hopper-v"):
        make_vec_env("envpool:Hoper-v5")
    with pytest.raises(ValueError, match="EnvPool argument"):
        make_vec_env("envpool:Hopper-v5", env_kwargs={"batch_size": 1})
