"""CEM and REINFORCE on every kind of space, at any scale."""

import gym as old_gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize
from torch import distributions

from sb3_arena import CEM, REINFORCE, make_vec_env
from sb3_arena.common.features import flatten, unflatten
from sb3_arena.common.heads import make_head
from sb3_arena.common.normalizer import Normalizer
from tests.toy_envs import Probe

both = pytest.mark.parametrize("algorithm", [CEM, REINFORCE])

ACTION_SPACES = [
    spaces.Discrete(3, start=-7),
    spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, -1], [0, 5]]),
    spaces.MultiBinary([2, 3]),
    spaces.Box(np.array([0.1, -50], np.float32), np.array([0.3, 20], np.float32)),
    spaces.Box(-1, 3, (2, 2), np.float64),
    spaces.Box(0, 255, (2,), np.uint8),
    spaces.Box(-1, 1, ()),
]
OBSERVATION_SPACES = [
    spaces.Discrete(4, start=3),
    spaces.MultiDiscrete([2, 3], start=[1, -1]),
    spaces.MultiBinary(3),
    spaces.Box(-1, 1, (2, 3), np.float16),
    spaces.Box(0, 1, (4,), bool),
    spaces.Box(-1, 1, ()),
    spaces.Box(0, 255, (9, 8, 3), np.uint8),
    spaces.Dict(b=spaces.Discrete(3), a=spaces.Box(0, 9, (2,)), image=spaces.Box(0, 255, (8, 8, 1), np.uint8)),
]


@both
@pytest.mark.parametrize(
    "given",
    [{"action_space": s} for s in ACTION_SPACES] + [{"observation_space": s} for s in OBSERVATION_SPACES],
    ids=str,
)
def test_trains_saves_and_predicts(algorithm, given, tmp_path):
    env = Probe(**given, reward=lambda observation, action: float(np.sum(action)))
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    trained = algorithm(policy, env, seed=0).learn(100 if algorithm is CEM else 15)
    trained.save(tmp_path / "model")
    model = algorithm.load(tmp_path / "model", env)
    for _ in range(10):
        observation = env.observation_space.sample()
        action, _ = model.predict(observation, deterministic=True)
        assert env.action_space.contains(action[()])
        assert env.action_space.contains(model.predict(observation)[0][()])
        np.testing.assert_array_equal(action, trained.predict(observation, deterministic=True)[0])
        np.testing.assert_allclose(model.policy(model.policy.obs_to_tensor(observation)[0])[0].detach(), action, 1e-4)


def test_whole_numbers_that_a_wrapper_has_standardised_are_not_rounded():
    assert flatten(np.float32([[-0.5, 0.25]]), spaces.Box(0, 9, (2,), np.uint16)).tolist() == [[-0.5, 0.25]]


@pytest.mark.parametrize("space", OBSERVATION_SPACES[:-1], ids=str)
def test_rows_match_gymnasiums_flatten(space):
    space.seed(0)
    samples = [space.sample() for _ in range(5)]
    rows = flatten(np.array(samples), space)
    np.testing.assert_array_equal(rows, [spaces.flatten(space, s) for s in samples])
    np.testing.assert_array_equal(unflatten(rows, space), samples)


@both
@pytest.mark.parametrize(("centre", "reach"), [(0, 1e-12), (1e9, 1), (0, 1e12)])
def test_learns_at_any_scale(algorithm, centre, reach):
    env = Probe(
        spaces.Box(centre - reach, centre + reach, (2,), np.float64),
        length=20,
        reward=lambda observation, action: float(action == (observation[0] > centre)),
    )
    model = CEM("MlpPolicy", env, seed=0) if algorithm is CEM else REINFORCE("MlpPolicy", env, gamma=0, seed=0)
    model.learn(3000 if algorithm is CEM else 600)
    assert evaluate_policy(model, Monitor(env))[0] > 16  # Guessing scores 10.


@both
@pytest.mark.parametrize(("low", "high"), [(-np.inf, np.inf), (-1e10, 1e10), (0, np.inf)])
def test_learns_actions_with_no_real_bounds(algorithm, low, high):
    env = Probe(spaces.Box(0, 1, (1,)), spaces.Box(low, high, (1,)), 10, lambda x, action: -abs(action[0] - 2 * x[0]))
    model = algorithm("MlpPolicy", env, seed=0).learn(6000 if algorithm is CEM else 3000)
    assert evaluate_policy(model, Monitor(env))[0] > -3  # The best constant answer scores -5.


@both
def test_learns_behind_vec_normalize(algorithm):
    env = VecNormalize(make_vec_env("CartPole-v1", 2))
    model = algorithm("MlpPolicy", env, seed=0).learn(15_000 if algorithm is CEM else 5_000)
    assert evaluate_policy(model, env, 4)[0] > 150


@both
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"action_space": spaces.Tuple([spaces.Discrete(2)])}, "Actions of Tuple"),
        ({"observation_space": spaces.Text(4)}, "Observations of Text"),
    ],
)
def test_other_spaces_are_refused(algorithm, given, message):
    with pytest.raises(ValueError, match=message):
        algorithm("MlpPolicy", Probe(**given))


def test_predict_explains_wrong_input():
    model = CEM("MlpPolicy", Probe())
    with pytest.raises(ValueError, match="Unpack it"):
        model.predict(Probe().reset())
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        model.predict(np.zeros(4))
    with pytest.raises(FloatingPointError, match="observation"):
        model.predict(np.full(3, np.nan))
    with pytest.raises(ValueError, match="not in Discrete"):
        CEM("MlpPolicy", Probe(spaces.Discrete(4))).predict(4)


class OldGymEnv(old_gym.Env):
    """The interface of Gym 0.21: `seed`, a bare observation from `reset`, four values from `step`."""

    observation_space, action_space = old_gym.spaces.Box(0, 1, (1,)), old_gym.spaces.Discrete(2)

    def seed(self, seed=None):
        pass

    def reset(self):
        return np.zeros(1, np.float32)

    def step(self, action):
        return self.reset(), float(action), True, {}


@both
@pytest.mark.filterwarnings("ignore:You provided an OpenAI Gym")
def test_old_gym_envs_learn(algorithm):
    model = algorithm("MlpPolicy", OldGymEnv(), seed=0).learn(64)
    assert model.predict(np.zeros(1), deterministic=True)[0] == 1


@pytest.mark.parametrize(
    ("space", "reference"),
    [
        (spaces.Discrete(4), lambda o: distributions.Categorical(logits=o)),
        (spaces.MultiDiscrete([2, 2]), lambda o: distributions.Categorical(logits=o.view(-1, 2, 2))),
        (spaces.MultiBinary(4), lambda o: distributions.Bernoulli(logits=o)),
        (spaces.Box(-1, 1, (2,)), lambda o: distributions.Normal(o[:, :2], o[:, 2:].exp())),
    ],
)
def test_heads_sample_and_score_as_torchs_distributions(space, reference):
    head, outputs = make_head(space), np.tile(np.float32([0.5, -1, 0.2, -0.4]), (20_000, 1))
    choices = th.from_numpy(head.sample(outputs, np.random.default_rng(0)))
    log_probs, entropies = head.log_prob(th.from_numpy(outputs), choices), head.entropy(th.from_numpy(outputs))
    expected = reference(th.from_numpy(outputs))
    th.testing.assert_close(log_probs, expected.log_prob(choices.float()).view(len(outputs), -1).sum(1))
    th.testing.assert_close(entropies, expected.entropy().view(len(outputs), -1).sum(1))
    # True only if the samples follow the distribution that is scored.
    assert -log_probs.mean().item() == pytest.approx(entropies[0].item(), abs=0.02)


def test_normalizer_matches_numpy_whatever_the_batches():
    rows = np.random.default_rng(0).normal([5, -1e6, 7], [2, 1e-3, 0], (100, 3))
    normalizer = Normalizer(3)
    for batch in np.split(rows, [1, 2, 40]):
        normalizer.update(batch)
    expected = (rows - rows.mean(0)) / [*rows.std(0)[:2], 1]
    np.testing.assert_allclose(normalizer.standardize(rows), expected, atol=1e-4)
    np.testing.assert_allclose(normalizer(th.from_numpy(rows)), expected, atol=1e-4)
    assert normalizer.standardize(np.array([[1e9, -1e9, 8]])).tolist() == [[10, -10, 0]]
