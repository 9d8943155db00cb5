"""The batched classic tasks against Gymnasium's, and the choice that make_vec_env makes."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_arena import make_vec_env
from sb3_arena.envs.batched import BatchedEnv
from tests.toy_envs import Probe

TASKS = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]


def push_with_the_motion(env):
    """Half the slots pump energy in, and so reach the goals, walls and speed limits that random play misses."""
    space, direction = env.action_space, np.sign(env.unwrapped.state[:, -1])
    pumping = (direction > 0) * (space.n - 1) if isinstance(space, gym.spaces.Discrete) else 3 * direction[:, None]
    actions = np.array([space.sample() for _ in range(env.num_envs)])
    actions[::2] = pumping[::2]
    return actions


@pytest.mark.parametrize(("env_id", "kwargs"), [*((task, {}) for task in TASKS), ("Pendulum-v1", {"g": 3})])
def test_steps_match_gymnasiums(env_id, kwargs):
    env, original = make_vec_env(env_id, 4, seed=0, env_kwargs=kwargs), gym.make(env_id, **kwargs).unwrapped
    assert isinstance(env.unwrapped, BatchedEnv)
    env.action_space.seed(0)
    env.reset()
    n_terminations = 0
    for _ in range(450):
        states, actions = env.unwrapped.state.copy(), push_with_the_motion(env)
        observations, rewards, dones, infos = env.step(actions)
        for slot, info in enumerate(infos):
            original.reset()
            original.state = states[slot]
            observation, reward, terminated, _, _ = original.step(actions[slot])
            np.testing.assert_allclose(info.get("terminal_observation", observations[slot]), observation, atol=1e-5)
            assert rewards[slot] == pytest.approx(reward, rel=1e-5)
            assert (dones[slot] and not info["TimeLimit.truncated"]) == terminated
            n_terminations += terminated
    assert n_terminations > 0 or env_id == "Pendulum-v1"


@pytest.mark.parametrize("env_id", TASKS)
def test_starts_time_limit_and_pictures_match_gymnasiums(env_id):
    env, original = make_vec_env(env_id, 2000, seed=0), gym.make(env_id, render_mode="rgb_array")
    starts, expected = env.reset(), np.array([original.reset(seed=seed)[0] for seed in range(2000)])
    for quantile in 0, 0.25, 0.75, 1:
        gap = np.quantile(starts, quantile, axis=0) - np.quantile(expected, quantile, axis=0)
        assert (abs(gap) <= 0.06 * np.ptp(expected, axis=0)).all()
    assert env.unwrapped.max_episode_steps == original.spec.max_episode_steps
    single = make_vec_env(env_id)
    single.reset()
    original.unwrapped.state = single.unwrapped.state[0]
    np.testing.assert_array_equal(single.render(), original.render())


def test_a_time_limit_truncates_and_restarts_in_the_same_step(tmp_path):
    env = make_vec_env("Pendulum-v1", 2, seed=0, env_kwargs={"max_episode_steps": 3}, monitor_dir=tmp_path)
    env.reset()
    steps = [env.step(np.zeros((2, 1))) for _ in range(6)]
    assert [dones.tolist() for _, _, dones, _ in steps] == [[False] * 2, [False] * 2, [True] * 2] * 2
    observations, _, _, (info, _) = steps[2]
    assert info["TimeLimit.truncated"]
    assert not np.array_equal(info["terminal_observation"], observations[0])
    assert info["episode"]["r"] == pytest.approx(sum(rewards[0] for _, rewards, _, _ in steps[:3]))
    assert not any(np.shares_memory(observations, other[0]) for other in steps[3:])
    env.close()
    assert load_results(tmp_path)["l"].tolist() == [3] * 4


@pytest.mark.parametrize("vec_env_cls", [None, DummyVecEnv])
def test_neighbouring_seeds_share_no_start(vec_env_cls):
    first, again, other = (make_vec_env("CartPole-v1", 8, s, vec_env_cls=vec_env_cls).reset() for s in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert len(np.unique([first[:, 0], other[:, 0]])) == 16


def test_arguments_that_we_lack_get_gymnasiums_own_env():
    env = make_vec_env("CartPole-v1", 2, env_kwargs={"sutton_barto_reward": True})
    env.reset()
    assert env.step(np.array([0, 1]))[1].tolist() == [0, 0]


def test_a_users_id_works_in_worker_processes():
    gym.register("UsersProbe-v0", Probe, kwargs={"length": 1})
    env = make_vec_env("UsersProbe-v0", 1, vec_env_cls=SubprocVecEnv)
    env.reset()
    assert env.step(np.array([0]))[3][0]["episode"]["l"] == 1
    env.close()


def test_what_a_batch_cannot_do_is_refused():
    env = make_vec_env("CartPole-v1", 2)
    env.reset()
    with pytest.raises(ValueError, match="outside"):
        env.step(np.array([0, 2]))
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        env.step(np.array([0]))
    with pytest.raises(NotImplementedError, match="DummyVecEnv"):
        env.set_attr("gravity", 1.6)
