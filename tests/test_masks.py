"""No forbidden move reaches an env, wherever the env keeps its mask."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_arena import CEM, REINFORCE, make_vec_env

both = pytest.mark.parametrize("algorithm", [CEM, REINFORCE])


class Doors(gym.Env):
    """One of three doors is shut, and the observation says which. A higher door pays more."""

    def __init__(self, source, action_space=None):
        self.source, self.action_space = source, action_space or spaces.Discrete(3)
        self.observation_space = spaces.Box(0, 1, (3,))
        self.n_flags = 3 if action_space is None else 6
        if source == "key":
            self.observation_space = spaces.Dict(shut=self.observation_space, action_mask=spaces.Box(0, 1, (3,)))
        if source == "method":
            self.action_masks = lambda: self.mask

    def show(self):
        shut = self.np_random.integers(3)
        self.mask, seen = np.arange(self.n_flags) != shut, np.eye(3, dtype=np.float32)[shut]
        observation = {"shut": seen, "action_mask": 1 - seen} if self.source == "key" else seen
        return observation, {"action_mask": self.mask.astype(np.int8)} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show()

    def step(self, action):
        options_each = self.n_flags // np.size(action)
        assert self.mask[np.arange(0, self.n_flags, options_each) + action].all()
        self.time += 1
        observation, info = self.show()
        return observation, float(np.sum(action)), self.time == 4, False, info


@both
@pytest.mark.parametrize(
    ("source", "action_space"),
    [
        ("method", None),
        ("info", None),
        ("key", None),
        ("info", spaces.MultiDiscrete([3, 3])),
        ("method", spaces.MultiBinary(3)),
    ],
    ids=str,
)
def test_training_obeys_the_mask(algorithm, source, action_space, tmp_path):
    env = make_vec_env(lambda: Doors(source, action_space), 3, seed=0)
    algorithm("MlpPolicy", env, seed=0).learn(99).learn(99).save(tmp_path / "model")
    model = algorithm.load(tmp_path / "model", env, force_reset=False).learn(300, reset_num_timesteps=False)
    assert model._n_updates > 0


@both
@pytest.mark.parametrize("source", ["method", "info"])
def test_sb3s_evaluation_callback_obeys_the_mask(algorithm, source):
    evaluation = EvalCallback(make_vec_env(lambda: Doors(source), 2), n_eval_episodes=10, eval_freq=50, verbose=0)
    algorithm("MlpPolicy", Doors(source), seed=0).learn(100, [evaluation]).learn(100, evaluation)
    assert evaluation.last_mean_reward > 0


@both
def test_a_mask_in_the_observation_survives_normalising_and_stacking(algorithm):
    env = VecFrameStack(VecNormalize(make_vec_env(lambda: Doors("key"), 2, seed=0)), 2)
    model = algorithm("MultiInputPolicy", env, seed=0).learn(200)
    model.set_env(VecFrameStack(make_vec_env(lambda: Doors("key"), 2, seed=0), 2))
    # The env asserts that no shut door is tried.
    assert evaluate_policy(model, model.get_env(), 20, deterministic=False, warn=False)[0] > 0


@both
def test_predict_and_the_module_obey_a_mask(algorithm):
    model, seen = algorithm("MlpPolicy", Doors("key"), seed=0), np.eye(3, dtype=np.float32).repeat(20, 0)
    observations, only = {"shut": seen, "action_mask": 1 - seen}, np.roll(seen, 1, 1)
    tensors = model.policy.obs_to_tensor(observations)[0]
    for deterministic in True, False:
        assert (model.predict(observations, deterministic=deterministic)[0] != seen.argmax(1)).all()
        assert (model.predict(observations, deterministic=deterministic, action_masks=only)[0] == only.argmax(1)).all()
    assert (model.policy(tensors).numpy() != seen.argmax(1)).all()
    assert (model.policy(tensors, th.from_numpy(only)).numpy() == only.argmax(1)).all()
    np.testing.assert_allclose(model.policy.get_distribution(tensors, only).distribution.probs.detach(), only)
    assert model.predict({"shut": seen[0], "action_mask": seen[0]}, action_masks=[False, True, False])[0] == 1
    with pytest.raises(ValueError, match="one flag for each option"):
        model.predict(observations, action_masks=[True, False])


def test_reinforce_learns_the_mask_for_evaluations_that_pass_none():
    env = make_vec_env(lambda: Doors("info"), seed=0)
    model = REINFORCE("MlpPolicy", env, seed=0).learn(1000)
    # The env asserts that no shut door is tried. The best open door pays 5/3 on average.
    with pytest.warns(UserWarning, match="trained with action masks"):
        assert evaluate_policy(model, env, 50)[0] > 6
