import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper

from sb3_arena import REINFORCE, make_vec_env
from sb3_arena.common.threads import torch_threads
from sb3_arena.reinforce import losses
from sb3_arena.reinforce.episodes import EpisodesInPlay, EpisodeStore, minibatches
from sb3_arena.reinforce.returns import alive_bonus, discounted_sums, lambda_for, lambda_returns, novelties, steady_tail
from tests.toy_envs import Probe

IS_LAST = np.array([False, False, True, False, True])
REWARDS = np.array([1.0, 2.0, 4.0, 8.0, 16.0])


def test_returns_by_hand():
    assert discounted_sums(REWARDS, IS_LAST, 0.5).tolist() == [3, 4, 4, 16, 16]


@pytest.mark.parametrize(
    ("gae_lambda", "expected"), [(1, [1, 0, -2, 8, 6]), (0, [1, 1, -2, 5, 6]), (0.5, [1.125, 0.5, -2, 6.5, 6])]
)
def test_advantages_by_hand(gae_lambda, expected):
    values = np.array([2.0, 4, 6, 8, 10])
    assert (lambda_returns(REWARDS, values, IS_LAST, 0.5, gae_lambda) - values).tolist() == expected


def test_steady_tail_by_hand():
    assert [steady_tail(np.full(10, 2.0), gamma) for gamma in (0.75, 0.99, 1)] == pytest.approx([8, 200, 20])


def test_the_alive_bonus_is_a_positive_typical_reward_that_is_not_the_only_one():
    assert [alive_bonus(np.array(rewards)) for rewards in ([1, 0.9, 1.4], [1, 1], [-1, -2], [0, 0, 5], [])] == [
        1,
        0,
        0,
        0,
        0,
    ]


def test_a_constant_added_to_every_reward_changes_nothing_under_a_time_limit():
    def learned(constant):
        env = gym.wrappers.TimeLimit(Probe(length=99, reward=lambda x, action: constant + action * x[0]), 25)
        return REINFORCE("MlpPolicy", env, gamma=0.99, seed=0).learn(50).policy.outputs(th.eye(3))

    th.testing.assert_close(learned(10.0), learned(0.0), atol=0.01, rtol=0)


def test_clipped_importance_weights_by_hand():
    ratios, advantages = th.tensor([1.1, 1.5, 0.5, 0.9, 0.5, 1.5, 50]), th.tensor([2.0, 2, 2, -2, -2, -2, -2])
    weights = losses.importance_weights(ratios.log(), th.zeros(7), advantages, clip_range=0.2, max_ratio=3)
    th.testing.assert_close(weights, th.tensor([1.1, 0, 0.5, 0.9, 0, 1.5, 3]))


def test_the_kl_estimate_is_exact_on_average():
    old, new = th.tensor([0.5, 0.5]), th.tensor([0.9, 0.1])
    assert losses.approx_kl(new.log(), old.log()).dot(old).item() == pytest.approx(np.log(25 / 9) / 2)


def test_the_store_decays_and_drops():
    store = EpisodeStore()
    for update in range(20):
        store.add({"update": np.full(1 + update % 2, update)}, decay=0.5, min_weight=0.2)
    assert store.steps.columns["update"].tolist() == [17, 17, 18, 19, 19]
    assert store.weights(0.5).tolist() == [0.25, 0.25, 0.5, 1, 1]


@pytest.mark.parametrize("seed", range(5))
def test_each_env_gets_its_own_steps_back(seed):
    rng, in_play, expected = np.random.default_rng(seed), EpisodesInPlay.empty(3), [[], [], []]
    for _ in range(200):
        values = rng.random(3)
        in_play.steps.append({"values": values})
        for steps, value in zip(expected, values, strict=True):
            steps.append(value)
        ended = np.flatnonzero(rng.random(3) < 0.2).tolist()
        for slot, episode in zip(ended, in_play.take(ended), strict=True):
            assert episode["values"].tolist() == expected[slot]
            expected[slot] = []
        assert len(in_play.steps) == max(map(len, expected))


@pytest.mark.parametrize("batch_size", [2, 4])
def test_minibatches_weigh_steps_as_the_store_does(batch_size):
    totals = np.zeros(4)
    for steps, shares in minibatches(np.array([1.0, 1, 2, 4]), batch_size, 100, np.random.default_rng(0)):
        np.add.at(totals, steps, shares)
    np.testing.assert_allclose(totals / 100, [1 / 8, 1 / 8, 1 / 4, 1 / 2], atol=0.01)


class Recorder(BaseCallback):
    def __init__(self):
        super().__init__()
        self.steps = []

    def _on_step(self):
        self.steps.append([self.locals[name][0] for name in ("rows", "actions", "rewards")])
        return True


def probabilities(weights, observation):
    odds = np.exp(weights @ np.append(observation, 1))
    return odds / odds.sum()


def textbook_gradient(weights, episode, gamma, behaviour=None):
    """The sum over steps of return x gradient of log-probability, for a linear softmax policy."""
    total = 0
    for time, (observation, action, _) in enumerate(episode):
        discounted_return = sum(gamma**delay * reward for delay, (_, _, reward) in enumerate(episode[time:]))
        now = probabilities(weights, observation)
        ratio = 1 if behaviour is None else now[action] / probabilities(behaviour, observation)[action]
        total += ratio * discounted_return * np.outer(np.eye(2)[action] - now, np.append(observation, 1))
    return total


def train_linear_policy(n_episodes, **settings):
    """Plain gradient ascent at rate 0.1. Returns the episodes, and the weights before and after each."""
    env = Probe(length=4, reward=lambda observation, action: observation[0] + action)
    network = {"net_arch": [], "normalize_observations": False, "optimizer_class": th.optim.SGD}
    model = REINFORCE(
        "MlpPolicy", env, 0.1, 0.9, baseline="none", ent_coef=0, policy_kwargs=network, seed=0, **settings
    )
    layer, episodes, weights = model.policy.net[0], [], [np.zeros((2, 4))]
    for _ in range(n_episodes):
        model.learn(4, recorder := Recorder(), reset_num_timesteps=False)
        episodes.append(recorder.steps)
        weights.append(th.cat([layer.weight, layer.bias[:, None]], 1).detach().numpy())
    return episodes, weights


def test_without_decay_it_is_exactly_plain_reinforce():
    episodes, weights = train_linear_policy(4, episode_decay=0)
    for episode, before, after in zip(episodes, weights, weights[1:], strict=False):
        np.testing.assert_allclose(after - before, 0.1 * textbook_gradient(before, episode, 0.9) / 4, atol=1e-6)


@pytest.mark.parametrize("correction", ["none", "clip"])
def test_an_older_episode_counts_by_its_decay(correction):
    settings = {"episode_decay": 0.5, "gradient_steps": 1, "correction": correction, "clip_range": 1}
    (old, new), (first, before, after) = train_linear_policy(2, **settings)
    old_gradient = textbook_gradient(before, old, 0.9, behaviour=first if correction == "clip" else None)
    expected = (0.5 * old_gradient + textbook_gradient(before, new, 0.9)) / (0.5 * 4 + 4)
    np.testing.assert_allclose(after - before, 0.1 * expected, atol=1e-6)


def test_training_saving_and_loading_do_not_import_torchs_compiler(tmp_path):
    program = """
import sys
from sb3_arena import REINFORCE
REINFORCE("MlpPolicy", "CartPole-v1").learn(200).save(sys.argv[1])
REINFORCE.load(sys.argv[1])
print("torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "model"], text=True) == "False\n"


@pytest.mark.parametrize(("width", "n_threads"), [(64, 1), (800, 2)])
def test_only_a_large_network_gets_threads(width, n_threads):
    seen = []
    model = REINFORCE("MlpPolicy", Probe(length=20), gradient_steps=1, policy_kwargs={"net_arch": [width] * 2})
    model.policy.value_net.register_forward_hook(lambda *_: seen.append(th.get_num_threads()))
    with torch_threads(2):
        model.learn(20)
        assert th.get_num_threads() == 2
    assert seen[-1] == n_threads


@pytest.mark.parametrize(("length", "batch_size"), [(100, 8), (1000, 40)])
def test_batches_grow_with_a_large_update(length, batch_size):
    sizes = []
    model = REINFORCE("MlpPolicy", Probe(length=length), batch_size=8, gradient_steps=1)
    model.policy.value_net.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    model.learn(length)
    assert sizes[-1] == batch_size


def test_with_no_weight_on_the_value_loss_no_value_steers():
    model = REINFORCE("MlpPolicy", "CartPole-v1", vf_coef=0)
    assert (model.baseline, model.gae_lambda) == ("mean", 1)
    with pytest.raises(ValueError, match="vf_coef above 0"):
        REINFORCE("MlpPolicy", "CartPole-v1", vf_coef=0, gae_lambda=0.9)


def test_an_episode_that_never_ends_is_learned_from_in_parts():
    env = Probe(length=10**9, reward=lambda observation, action: float(action == (observation[0] > 0)))
    model = REINFORCE("MlpPolicy", env, gamma=0.5, max_episode_steps=100, seed=0).learn(1000)
    assert model.predict(np.array([[-0.5, 0, 0], [0.5, 0, 0]]), deterministic=True)[0].tolist() == [0, 1]
    assert not model.ep_info_buffer


def test_episodes_that_a_reset_between_calls_cut_short_are_learned_from():
    model = REINFORCE("MlpPolicy", env := Probe(length=50), seed=0)
    for _ in range(3):
        model.learn(10)
        env.reset()
    assert model.policy.return_normalizer.n_rows == 2 * 9


def test_a_move_of_the_observations_mean_does_not_move_the_policy():
    model = REINFORCE("MlpPolicy", "CartPole-v1", seed=0).learn(200)
    old_mean = th.tensor(model.policy.normalizer.moments()[0][None])
    before = model.policy.outputs(old_mean)
    model.policy.observe(np.full((100, 4), 0.5))
    th.testing.assert_close(model.policy.outputs(old_mean), before)


@pytest.mark.parametrize("baseline", ["none", "mean", "value"])
def test_a_time_limit_is_not_a_failure(baseline):
    def last_return(env):
        model = REINFORCE("MlpPolicy", env, gamma=0.5, baseline=baseline, episode_decay=0, seed=0).learn(100)
        return model.store.steps.columns["rewards"][-1]

    assert last_return(Probe(length=10)) == 1
    # A reward of 1 for ever is worth 2.
    assert last_return(gym.wrappers.TimeLimit(Probe(length=99), 10)) == pytest.approx(2, abs=0.01)


def test_the_default_discount_looks_no_further_than_the_time_limit():
    def discount(**settings):
        return REINFORCE("MlpPolicy", gym.wrappers.TimeLimit(Probe(length=99), 10), **settings).learn(10).discount

    assert (discount(), discount(gamma=0.99)) == (0.9, 0.99)


def test_a_flat_reward_is_searched_by_random_policies():
    def best_score(**settings):
        model = REINFORCE("MlpPolicy", "MountainCar-v0", seed=0, **settings).learn(8000)
        return max(episode["r"] for episode in model.ep_info_buffer)

    assert best_score() > best_score(search_after=0) == -200


def test_novelty_by_hand():
    one_hots = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [0, 0, 0, 0]], bool)
    assert novelties(one_hots, np.array([4, 16, 1, 100])) == pytest.approx([(1 / 2 + 1) / 2, (1 / 4 + 1 / 10) / 2, 0])


def test_novelty_leads_out_of_the_safe_corner():
    def n_arrivals(**settings):
        return REINFORCE("MlpPolicy", "CliffWalking-v1", seed=3, **settings).learn(10_000)._episode_num

    assert n_arrivals() > 20 > n_arrivals(novelty_coef=0)


@pytest.mark.parametrize(("length", "expected"), [(1, 0), (20, 0.75), (1000, 11 / 12)])
def test_lambda_follows_the_length_of_episodes(length, expected):
    assert lambda_for(length) == pytest.approx(expected)


def test_an_update_stays_within_its_trust_region_at_any_learning_rate():
    model = REINFORCE("MlpPolicy", Probe(length=100, reward=lambda _, action: action), 1.0, seed=0).learn(100)
    chances = model.policy.get_distribution(th.rand(200, 3) * 2 - 1).distribution.probs
    assert 0.001 < (0.5 * (0.5 / chances).log()).sum(1).mean() < 5 * model.target_kl
    assert model.trust_region.lr_factor < 0.1


def test_a_first_reward_that_is_an_integer_does_not_round_the_rest():
    class Uncast(VecEnvWrapper):
        """Like SubprocVecEnv, passes on the env's own types."""

        def reset(self):
            self.rewards = iter([0, 0.5, 0.25])
            return self.venv.reset().astype(int)

        def step_wait(self):
            observations, _, dones, infos = self.venv.step_wait()
            return observations, np.array([next(self.rewards)]), dones, infos

    model = REINFORCE("MlpPolicy", Uncast(DummyVecEnv([lambda: Probe(length=3)])), alive_bonus_share=0).learn(3)
    assert model.store.steps.columns["rewards"].tolist() == [0, 0.5, 0.25]
    assert model.store.steps.columns["rows"][1:].all()


def test_rewards_can_end_the_unit_of_learning_but_not_the_logged_episode():
    rewards = iter([0, 1, 0, 0, -1, 0])
    env = Probe(length=6, reward=lambda *_: next(rewards))
    model = REINFORCE("MlpPolicy", env, split_at_rewards=True, n_episodes=3).learn(6)
    assert model.store.steps.columns["is_last"].tolist() == [False, True, False, False, True, True]
    assert [episode["l"] for episode in model.ep_info_buffer] == [6]


@pytest.mark.parametrize(
    ("settings", "n_envs", "n_steps", "least"),
    [
        ({}, 1, 10_000, 475),
        ({}, 8, 20_000, 200),
        ({"baseline": "mean"}, 1, 14_000, 150),
        ({"baseline": "none", "correction": "none", "episode_decay": 0.5, "learning_rate": 2e-3}, 1, 12_000, 60),
    ],
    ids=str,
)
def test_learns_cart_pole(settings, n_envs, n_steps, least):
    model = REINFORCE("MlpPolicy", make_vec_env("CartPole-v1", n_envs), seed=1, **settings).learn(n_steps)
    assert evaluate_policy(model, make_vec_env("CartPole-v1", 10, seed=1))[0] >= least


def test_learns_a_continuous_action_within_its_bounds():
    env = Probe(action_space=spaces.Box(10, 20, (1,)), length=20, reward=lambda _, action: -abs(action[0] - 17))
    model = REINFORCE("MlpPolicy", env, gamma=0, seed=0).learn(2000)
    assert model.predict(np.zeros(3), deterministic=True)[0] == pytest.approx(17, abs=0.5)


def test_divergence_is_named():
    with pytest.raises(FloatingPointError, match="learning_rate"):
        REINFORCE("MlpPolicy", "Pendulum-v1", learning_rate=1e30, seed=0).learn(1000)


@pytest.mark.parametrize(
    "settings",
    [
        {"learning_rate": "1e-3"},
        {"episode_decay": 1},
        {"gamma": 1.1},
        {"n_episodes": 0},
        {"baseline": "vlaue"},
        {"correction": "ppo"},
        {"gae_lambda": 0.9, "baseline": "mean"},
        {"batch_size": 0},
    ],
    ids=str,
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        REINFORCE("MlpPolicy", "CartPole-v1", **settings)
