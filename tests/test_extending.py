"""Each way of extending a stochastic policy changes what is played, trained and exported."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_arena import CEM, REINFORCE, PongPolicy, cem, reinforce
from tests.toy_envs import Probe

IMAGES = spaces.Box(0, 255, (1, 8, 8), np.uint8)
every_policy = pytest.mark.parametrize(
    ("algorithm", "base"), [(CEM, cem.MlpPolicy), (REINFORCE, reinforce.MlpPolicy), (REINFORCE, PongPolicy)]
)
both = pytest.mark.parametrize("algorithm", [CEM, REINFORCE])


def never_0(logits):
    if logits.shape[1] == 1:  # PongPolicy has the one logit of action 1.
        return logits + 1e4
    return logits.masked_fill(th.tensor([True, False]), -th.inf)


def by_outputs(base):
    class Policy(base):
        def outputs(self, observations):
            return never_0(super().outputs(observations))

    return Policy


def by_outputs_from(base):
    class Policy(base):
        def outputs_from(self, features):
            return never_0(super().outputs_from(features))

    return Policy


def by_get_distribution(base):
    class Policy(base):
        def get_distribution(self, observations):
            return self.head.to_distribution(never_0(self.outputs(observations)))

    return Policy


def by_a_hook(base):
    class Policy(base):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            last = self.output if base is PongPolicy else self.net[-1]
            last.register_forward_hook(lambda _, __, logits: never_0(logits))

    return Policy


@every_policy
@pytest.mark.parametrize("extend", [by_outputs, by_outputs_from, by_get_distribution, by_a_hook])
def test_an_action_ruled_out_in_torch_is_never_played(algorithm, base, extend):
    played = []
    env = Probe(IMAGES, length=2, reward=lambda _, action: played.append(action) or -1.0)
    model = algorithm(extend(base), env, seed=0).learn(150)
    observations = np.array([IMAGES.sample() for _ in range(20)])
    assert model._n_updates > 0
    assert {*played, *model.predict(observations)[0], *model.policy(th.from_numpy(observations)).tolist()} == {1}


@every_policy
def test_an_override_that_training_would_skip_is_refused(algorithm, base):
    class Policy(base):
        def forward(self, observations):
            return 0

    with pytest.raises(ValueError, match=r"overrides forward.*Override outputs"):
        algorithm(Policy, Probe(IMAGES))


class Product(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 1)
        self.gain = nn.Parameter(th.ones(()))

    def forward(self, observations):
        return self.gain * observations.prod(1, keepdim=True).sign()


@both
def test_a_features_extractor_lets_a_linear_policy_learn_exclusive_or(algorithm):
    env = Probe(spaces.Box(-1, 1, (2,)), length=4, reward=lambda x, action: float(action == (x.prod() > 0)))
    options = {"features_extractor_class": Product, "net_arch": []}
    model = algorithm("MlpPolicy", env, seed=0, policy_kwargs=options).learn(800)
    assert model.predict(np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]]), deterministic=True)[0].tolist() == [1, 0, 0, 1]
    assert model.policy.features_extractor.gain != 1
    assert "Product" in str(model.policy) and "Linear(in_features=1" in str(model.policy)


def test_cnn_policy_trains_its_convolutions_and_saves_without_a_pickle(tmp_path):
    env = Probe(spaces.Box(0, 255, (36, 36, 3), np.uint8), reward=lambda _, action: float(action))
    model = REINFORCE("CnnPolicy", env, gradient_steps=2, seed=0)
    before = model.policy.features_extractor.cnn[0].weight.clone()
    model.learn(20).save(tmp_path / "model")
    assert not th.equal(model.policy.features_extractor.cnn[0].weight, before)
    assert REINFORCE.load(tmp_path / "model").predict(env.observe(), deterministic=True)[0] == 1


def test_a_layer_that_a_subclass_adds_is_trained_by_the_optimiser_asked_for():
    class Policy(reinforce.MlpPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.net = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.Dropout(), nn.Linear(8, 2))

    env = Probe(reward=lambda _, action: float(action))
    model = REINFORCE(Policy, env, 0.1, seed=0, policy_kwargs={"optimizer_class": th.optim.SGD}).learn(100)
    assert type(model.policy.optimizer) is th.optim.SGD
    assert (model.policy.net[1].weight != 1).any()
    assert model.predict(np.zeros((50, 3)), deterministic=True)[0].tolist() == [1] * 50


@pytest.mark.parametrize("name", ["values_from", "predict_values"])
def test_the_baseline_is_whatever_a_subclass_predicts(name):
    policy = type("Constant", (reinforce.MlpPolicy,), {name: lambda self, inputs: th.ones(len(inputs), 1)})
    model = REINFORCE(policy, Probe(length=4), episode_decay=0, seed=0).learn(8)
    expected = 1 if name == "predict_values" else sum(model.policy.return_normalizer.moments())[0]
    np.testing.assert_allclose(model.store.steps.columns["values"], expected, rtol=1e-5)


@pytest.mark.parametrize(
    "space",
    [spaces.Discrete(3, start=2), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), spaces.Box(10, 30, (2,))],
    ids=str,
)
def test_evaluate_actions_gives_the_chances_by_which_predict_samples(space):
    model = REINFORCE("MlpPolicy", Probe(action_space=space), seed=0, policy_kwargs={"log_std_init": -3})
    nn.init.normal_(model.policy.net[-1].bias, std=0.3)
    observations = np.zeros((4000, 3), np.float32)
    actions = th.as_tensor(model.predict(observations)[0])
    values, log_probs, entropies = model.policy.evaluate_actions(th.from_numpy(observations), actions)
    assert (values.shape, log_probs.shape, entropies.shape) == ((4000, 1), (4000,), (4000,))
    assert -log_probs.mean().item() == pytest.approx(entropies[0].item(), abs=0.05)
