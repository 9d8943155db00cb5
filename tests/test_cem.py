import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_arena import CEM, make_vec_env
from sb3_arena.cem.distribution import draw, refit
from sb3_arena.cem.population import Generation
from tests.toy_envs import Probe


def test_refit_by_hand():
    mean, std = refit(np.array([[1.0, 2.0], [7.0, 2.0]]), extra_std=np.array([4.0, 0.5]))
    assert mean.tolist() == [4, 2]
    assert std.tolist() == [5, 0.5]  # The parents' deviations are 3 and 0.


def test_draws_of_many_weights_follow_the_distribution_and_the_seed():
    mean, std = np.tile(np.float32([1, -2]), 20_000), np.tile(np.float32([0.5, 3]), 20_000)
    rng = np.random.default_rng(0)
    first, second = draw(mean, std, 2, rng), draw(mean, std, 2, rng)
    np.testing.assert_allclose(first.reshape(-1, 2).mean(0), [1, -2], atol=0.05)
    np.testing.assert_allclose(first.reshape(-1, 2).std(0), [0.5, 3], atol=0.05)
    assert (first == draw(mean, std, 2, np.random.default_rng(0))).all()
    assert (first != second).mean() > 0.99


def test_draws_follow_the_distribution():
    candidates = draw(np.array([1, -2]), np.array([0.5, 3]), 20_000, np.random.default_rng(0))
    np.testing.assert_allclose([candidates.mean(0), candidates.std(0)], [[1, -2], [0.5, 3]], atol=0.05)


@pytest.mark.parametrize("seed", range(5))
def test_the_parents_are_the_best(seed):
    scores = np.random.default_rng(seed).normal(size=30)
    generation = Generation.empty(pop_size=30, n_top=4, n_weights=1)
    for candidate, score in enumerate(scores):
        generation.rank(np.array([candidate]), score, is_member=True)
    assert set(generation.parents[:, 0]) == set(scores.argsort()[-4:])


def test_a_tie_for_first_place_makes_parents_of_all_who_share_it():
    generation = Generation.empty(pop_size=8, n_top=2, n_weights=1)
    for scores, expected in ([5, 1, 5, 5], [0, 2, 3]), ([9, 5], [4, 2]):
        for score in scores:
            generation.rank(np.array([generation.n_scored]), score, is_member=True)
        assert generation.best()[:, 0].tolist() == expected


@pytest.mark.parametrize("activation_fn", [th.nn.Tanh, th.nn.ReLU, th.nn.Sigmoid, th.nn.GELU])
@pytest.mark.parametrize("net_arch", [[], [5], [4, 3]])
def test_the_batched_pass_equals_each_candidate_in_torch(net_arch, activation_fn):
    env = Probe(action_space=spaces.Box(-1, 1, (2,)))
    model = CEM("MlpPolicy", env, policy_kwargs={"net_arch": net_arch, "activation_fn": activation_fn})
    rng = np.random.default_rng(0)
    candidates, features = rng.standard_normal((6, len(model.std)), "f"), rng.standard_normal((6, 3), "f")
    for candidate, row, outputs in zip(
        candidates, features, model.policy.population_actor(candidates)(features), strict=True
    ):
        model.policy.load_from_vector(candidate)
        np.testing.assert_allclose(model.policy.outputs_from(th.from_numpy(row[None]))[0], outputs, atol=1e-5)


class Audit(BaseCallback):
    """Keeps its own books: for each candidate, known by its first weight, the raw rewards of each episode."""

    def __init__(self):
        super().__init__()
        self.episodes, self.generations = {}, []

    def _on_rollout_end(self):
        self.generations.append(self.model.generation)

    def _on_step(self):
        return True

    def watch(self, env):
        step = env.step

        def audited_step(actions):
            names = self.model.players.weights[:, 0].tolist()
            result = step(actions)
            for name, reward, done in zip(names, env.get_original_reward(), result[2], strict=True):
                episodes = self.episodes.setdefault(name, [[]])
                episodes[-1].append(reward)
                if done:
                    episodes.append([])
            return result

        env.step = audited_step


@pytest.mark.parametrize("n_slots", [1, 3, 8, 20])
def test_candidates_are_scored_on_whole_raw_episodes_of_their_own(n_slots):
    env, audit = VecNormalize(make_vec_env("CartPole-v1", n_slots, env_kwargs={"max_episode_steps": 60})), Audit()
    audit.watch(env)
    CEM("MlpPolicy", env, pop_size=8, n_top=3, n_eval_episodes=2, alive_bonus_offset=-0.5, seed=0).learn(8000, audit)
    assert len(audit.generations) >= 2
    for generation in audit.generations:
        assert generation.n_scored == 8 if n_slots == 1 else generation.n_scored >= 8
        for parent, score in zip(generation.parents, generation.parent_scores, strict=True):
            first, second, nothing = audit.episodes[parent[0].item()]
            assert (score, nothing) == ((sum(first) + sum(second)) / 2 * 0.5, [])
    # No slot waits: only the candidates in play at the end have not been scored.
    assert sum(len(episodes) < 3 for episodes in audit.episodes.values()) <= n_slots


def test_a_generation_waits_for_its_slowest_member():
    env = DummyVecEnv([lambda: Probe(length=2), lambda: Probe(length=50)])
    model = CEM("MlpPolicy", env, pop_size=4, seed=0)
    with pytest.warns(UserWarning, match="No generation ended"):
        model.learn(98)
    assert model.learn(2, reset_num_timesteps=False)._n_updates == 1
    assert model.num_timesteps == sum(env.get_attr("n_steps")) == 100


@pytest.mark.filterwarnings("ignore:No generation ended")
@pytest.mark.parametrize("env", [lambda: "CartPole-v1", lambda: gym.make("CartPole-v1")])
def test_a_loop_of_short_calls_equals_one_long_call(env):
    looped = CEM("MlpPolicy", env(), seed=0)
    for _ in range(30):
        assert looped.learn(60).num_timesteps == 60
    np.testing.assert_array_equal(looped.std, CEM("MlpPolicy", env(), seed=0).learn(1800).std)


@pytest.mark.filterwarnings("ignore:No generation ended")
def test_games_that_something_else_has_stepped_are_played_again():
    model = CEM("MlpPolicy", Probe(length=5), pop_size=3, seed=0).learn(7)
    model.env.step(np.array([0]))
    assert model.learn(9)._n_updates == 0
    assert model.learn(1)._n_updates == 1


def test_extra_noise_keeps_a_single_parent_searching_and_fades():
    env = Probe(length=1, reward=lambda observation, _: observation[0])
    model = CEM("MlpPolicy", env, pop_size=2, n_top=1, extra_noise_std=0.4, noise_multiplier=0.5).learn(6)
    np.testing.assert_allclose(model.std, 0.1 * model.policy.search_scales(), rtol=1e-5)


def test_a_loaded_search_takes_a_new_population_size(tmp_path):
    CEM("MlpPolicy", Probe(length=1), pop_size=10, n_top=5, seed=0).learn(13).save(tmp_path / "model")
    model = CEM.load(tmp_path / "model", Probe(length=1), pop_size=4, n_top=2).learn(7 + 4)
    assert (model._n_updates, len(model.generation.parents)) == (3, 2)


@pytest.mark.parametrize("policy", ["MlpPolicy", "LinearPolicy"])
def test_defaults_solve_cart_pole(policy):
    model = CEM(policy, "CartPole-v1", seed=0).learn(50_000)
    assert evaluate_policy(model, make_vec_env("CartPole-v1", 20, seed=1), 20)[0] >= 475


def test_learns_a_continuous_action_within_its_bounds():
    env = Probe(action_space=spaces.Box(10, 20, (1,)), length=3, reward=lambda _, action: -abs(action[0] - 17))
    model = CEM("MlpPolicy", env, pop_size=60, noise_multiplier=0.7, seed=0).learn(12_000)
    assert model.predict(np.zeros(3), deterministic=True)[0] == pytest.approx(17, abs=0.7)


def test_memory_stays_near_one_copy_of_the_weights_in_play():
    model = CEM("MlpPolicy", make_vec_env("CartPole-v1", 2000), pop_size=2000, policy_kwargs={"net_arch": [143]})
    with pytest.warns(UserWarning, match="No generation ended"):
        model.learn(2000)
        tracemalloc.start()
        model.learn(40_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * model.players.weights.nbytes


@pytest.mark.parametrize(
    "settings",
    [
        {"pop_size": 1},
        {"pop_size": 2.5},
        {"n_top": 99},
        {"initial_std": 0},
        {"extra_noise_std": float("nan")},
        {"noise_multiplier": 1.5},
        {"n_eval_episodes": 0},
        {"zero_policy": "no"},
        {"seed": -1},
    ],
    ids=str,
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        CEM("MlpPolicy", gym.make("CartPole-v1"), **settings)
