"""A model is played with the statistics that it was trained with."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_arena import REINFORCE, make_vec_env


def pendulum(normalize, n_frames):
    env = make_vec_env("Pendulum-v1", 2, seed=0, env_kwargs={"max_episode_steps": 20})
    env = VecNormalize(env, clip_obs=1.5) if normalize else env
    return VecFrameStack(env, n_frames) if n_frames > 1 else env


def actions_in_play(model, env):
    env.seed(1)
    observations, actions = env.reset(), []
    for _ in range(30):
        actions.append(model.predict(observations, deterministic=True)[0])
        observations = env.step(actions[-1])[0]
    return actions


@pytest.mark.parametrize("n_frames", [1, 3])
def test_a_model_plays_alike_with_its_wrapper_and_without(n_frames, tmp_path):
    wrapped, plain = pendulum(True, n_frames), pendulum(False, n_frames)
    trained = REINFORCE("MlpPolicy", wrapped, seed=0).learn(200)
    trained.get_vec_normalize_env().training = False
    trained.save(tmp_path / "model")
    expected = actions_in_play(trained, wrapped)
    np.testing.assert_array_equal(actions_in_play(REINFORCE.load(tmp_path / "model"), wrapped), expected)
    model = REINFORCE.load(tmp_path / "model", plain)
    assert model.get_env() is plain
    np.testing.assert_allclose(actions_in_play(model, plain), expected, atol=1e-4)

    model.learn(100).save(tmp_path / "model")
    assert np.abs(model.store.steps.columns["rows"]).max() == 1.5
    np.testing.assert_array_equal(*(actions_in_play(m, plain) for m in (model, REINFORCE.load(tmp_path / "model"))))


def test_a_copy_of_a_wrapped_model_trains_as_the_model_does():
    model = REINFORCE("MlpPolicy", pendulum(True, 3), seed=0).learn(50)
    twin = copy.deepcopy(model)
    np.testing.assert_array_equal(*(each.learn(100).policy.parameters_to_vector() for each in (twin, model)))
    assert twin.get_vec_normalize_env() is twin.env.venv is not model.env.venv


def test_gymnasiums_wrapper_counts_too(tmp_path):
    env = gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1"))
    REINFORCE("MlpPolicy", env, seed=0).learn(200).save(tmp_path / "model")
    env.update_running_mean, raw = False, np.float32([1, 0, 3])
    statistics = REINFORCE.load(tmp_path / "model").wrapper_statistics
    np.testing.assert_allclose(statistics.standardize(raw, env.observation_space), env.observation(raw), rtol=1e-5)
