import sys
import tracemalloc
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
import yaml
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_arena import CEM, make_vec_env
from sb3_arena.cem.acting import Actors
from sb3_arena.cem.distribution import (
    alive_bonus,
    correlation,
    draw,
    parent_shares,
    ranks_with_novelty,
    refit,
    refit_table,
    twins,
)
from sb3_arena.cem.generation import InPlay, Round
from sb3_arena.common.normalizer import Normalizer
from sb3_arena.envs import AgentsAsSlots, UnityVecEnv
from tests.toy_envs import Probe
from tests.unity_player import build

pytestmark = pytest.mark.filterwarnings("ignore:No generation ended")


def test_refit_by_hand():
    candidates, shares = np.array([[1.0, 2.0], [99.0, 99.0], [7.0, 2.0]]), np.array([0.5, 0, 0.5])
    mean, std = refit(candidates, shares, np.array([1.0, 3.5]), extra_std=np.array([4.0, 0.5]), smoothing=0)
    assert (mean.tolist(), std.tolist()) == ([4, 2], [5, 0.5])  # The parents' standard deviations are 3 and 0.
    _, std = refit(candidates, shares, np.array([35.0, 3.5]), extra_std=np.array([4.0, 0.5]), smoothing=0.5)
    assert std.tolist() == [25, 2.5]


@pytest.mark.parametrize("mirrored", [False, True])
def test_draws_follow_the_distribution(mirrored):
    candidates = draw(np.float32([1, -2]), np.float32([0.5, 3]), 20_000, np.random.default_rng(0), mirrored)
    np.testing.assert_allclose([candidates.mean(0), candidates.std(0)], [[1, -2], [0.5, 3]], atol=0.05)
    assert np.allclose(candidates[:10_000] + candidates[10_000:], [2, -4], atol=1e-5) == mirrored


def test_shares_by_hand():
    assert parent_shares(np.array([1, 9, 3, 7]), 2, weighted=False).tolist() == [0, 0.5, 0, 0.5]
    first, second = np.log([2.5, 1.25]) / np.log(2.5 * 1.25)
    np.testing.assert_allclose(parent_shares(np.array([1, 9, 3, 7]), 2, weighted=True), [0, first, 0, second])


def test_equal_scores_get_equal_shares():
    assert parent_shares(np.array([5, 1, 5, 5, 5]), 2, weighted=True).tolist() == [0.25, 0, 0.25, 0.25, 0.25]
    assert parent_shares(np.array([9, 5, 5, 1]), 2, weighted=False).tolist() == [0.5, 0.25, 0.25, 0]


def test_novelty_breaks_ties_and_nothing_else():
    activity = np.array([[0, 4, 0], [3, 1, 0], [4, 0, 0], [4, 0, 0], [4, 0, 0]])  # The second state is the rarer.
    ranks = ranks_with_novelty(np.array([-9, -1, -1, -1, 0]), activity, total_activity=np.array([100, 5, 0]))
    assert ranks.tolist() == [0, 2, 1, 1, 3]


def test_a_states_weights_are_fitted_to_the_parents_that_visited_it():
    tables, old = np.array([[[5.0, 5, 5]], [[9, 9, 9]]]), np.ones((1, 3))
    is_visited = np.array([[True, True, False], [True, False, False]])
    assert refit_table(tables, old, np.array([0.25, 0.75]), is_visited).tolist() == [[8, 3, 1]]


def test_twins_that_score_alike_show_luck():
    scores = np.array([[1, 5, 1, 5], [1, 5, 5, 1], [2, 2, 2, 2]])
    assert [correlation(each, twins(each)) for each in scores] == pytest.approx([1, -1, 0])


def test_an_alive_bonus_is_found_only_where_lasting_pays():
    lengths, wins = np.array([1, 2, 3, 4]), np.array([1, -1, -1, 1])
    assert [alive_bonus(scores, lengths) for scores in (3 * lengths, -3 * lengths, lengths - 100, wins)] == [3, 0, 0, 0]


def test_statistics_gathered_apart_equal_those_gathered_together():
    first, second, third = np.random.default_rng(0).normal([1e6, 0, 3], [1, 1e-9, 0], (3, 50, 3))
    together, own, other = Normalizer(3), Normalizer(3), Normalizer(3)
    together.update(np.vstack([first, second, third]))
    for rows in [first], [second, third]:
        before = own.statistics.copy()
        for part in rows:
            other.statistics = before.copy()
            other.update(part)
            own.update_as(before, other.statistics)
    np.testing.assert_allclose(own.statistics, together.statistics, rtol=1e-7)


@pytest.mark.parametrize("activation_fn", [th.nn.Tanh, th.nn.ReLU, th.nn.GELU, th.nn.PReLU])
@pytest.mark.parametrize("net_arch", [[], [5], [4, 3]])
def test_the_population_plays_as_each_candidate_does_in_torch(net_arch, activation_fn):
    env = Probe(action_space=spaces.Box(-1, 1, (2,)))
    model = CEM("MlpPolicy", env, policy_kwargs={"net_arch": net_arch, "activation_fn": activation_fn})
    rng = np.random.default_rng(0)
    candidates, rows = rng.standard_normal((6, len(model.std)), "f"), rng.standard_normal((6, 3), "f")
    for candidate, row, outputs in zip(candidates, rows, model.policy.population_actor(candidates)(rows), strict=True):
        model.policy.load_from_vector(candidate)
        np.testing.assert_allclose(model.policy.outputs(th.from_numpy(row[None]))[0].detach(), outputs, atol=1e-5)


@pytest.mark.parametrize("activation_fn", [th.nn.Tanh, th.nn.ReLU])
@pytest.mark.parametrize("is_discrete", [False, True])
def test_the_compiled_step_acts_as_the_policy_and_its_head_do(is_discrete, activation_fn):
    actions = spaces.Discrete(3, start=2) if is_discrete else spaces.Box(np.float32([0, -1]), np.float32([9, 1]))
    options, rng = {"net_arch": [4, 3], "activation_fn": activation_fn}, np.random.default_rng(0)
    all_rows, masks = rng.normal(3, 2, (40, 6, 3)).astype("f"), np.tile([True, False, True], (6, 1))

    def play(is_compiled):
        policy = CEM("MlpPolicy", Probe(action_space=actions), policy_kwargs=options).policy
        candidates = np.random.default_rng(1).standard_normal((6, len(policy.search_scales())), "f")
        in_play = InPlay(None, masks if is_discrete else None, np.random.default_rng(2), None, None, None)
        actors, played = Actors(policy, 6), []
        assert actors.is_compiled
        actors.is_compiled = is_compiled
        act = actors.of(Round(candidates, 0, 40, temperature=1.0 + is_discrete), in_play)
        for in_play.n_steps, rows in enumerate(all_rows):
            played.append(act(rows))
        return played, in_play.activity, policy.normalizer.statistics

    for quick, plain in zip(play(True), play(False), strict=True):
        np.testing.assert_allclose(quick, plain, rtol=1e-4, atol=1e-4)


class Generations(BaseCallback):
    """Keeps each generation, and the records of the episodes that ended in it."""

    def __init__(self):
        super().__init__()
        self.all, self.episodes = [], []

    def _on_rollout_end(self):
        self.all.append(self.model.generation)

    def _on_step(self):
        self.episodes += [info["episode"] for info in self.locals["infos"] if "episode" in info]
        return True


class Diary(gym.Wrapper):
    """Notes the first observation and the rewards of each episode in which a step was made."""

    def __init__(self, env):
        super().__init__(env)
        self.episodes = []

    def reset(self, **kwargs):
        observation, info = self.env.reset(**kwargs)
        self.first = observation
        return observation, info

    def step(self, action):
        if self.first is not None:
            self.episodes.append((self.first.tolist(), []))
        result, self.first = self.env.step(action), None
        self.episodes[-1][1].append(result[1])
        return result


def test_candidates_are_scored_on_raw_episodes_of_their_own_and_twins_share_starts():
    env, generations = Diary(gym.make("CartPole-v1")), Generations()
    wrapped = VecNormalize(DummyVecEnv([lambda: env]))
    CEM("MlpPolicy", wrapped, pop_size=6, n_eval_episodes=2, initial_horizon=20, seed=0).learn(300, generations)
    starts, rewards = zip(*env.episodes[:12], strict=True)
    assert starts[:6] == starts[6:] and len(set(map(tuple, starts))) == 6
    lengths = np.reshape([len(each) for each in rewards], (6, 2))
    assert lengths.min() < lengths.max() == 20
    np.testing.assert_array_equal(generations.all[0].tally[:3], [lengths.sum(1), lengths.sum(1), [2] * 6])


def test_the_textbook_form_plays_whole_episodes_one_after_another():
    env, generations = Diary(Probe(length=150, reward=lambda x, action: float(x[0] * action))), Generations()
    model = CEM("MlpPolicy", env, pop_size=5, n_top=2, extra_noise_std=0.3, seed=0, **CEM.TEXTBOOK).learn(
        750, generations
    )
    scores = [sum(rewards) for _, rewards in env.episodes]
    assert [len(rewards) for _, rewards in env.episodes] == [150] * 5 and len(set(scores)) == 5
    parents = generations.all[0].candidates[np.argsort(scores)[-2:]]
    np.testing.assert_allclose(model.policy.parameters_to_vector(), parents.mean(0), atol=1e-5)
    extra_std = model.extra_noise_std * model.policy.search_scales()
    np.testing.assert_allclose(model.std, np.hypot(parents.std(0), extra_std), rtol=1e-4)


def test_a_round_waits_for_its_slowest_env_while_the_others_play_again():
    env, generations = DummyVecEnv([lambda: Probe(length=2), lambda: Probe(length=25)]), Generations()
    model = CEM("MlpPolicy", env, pop_size=3, seed=0)
    with pytest.warns(UserWarning, match="No generation ended"):
        model.learn(98)
    assert model.learn(2, generations, reset_num_timesteps=False)._n_updates == 1
    assert model.num_timesteps == sum(env.get_attr("n_steps")) == 100
    assert generations.all[0].tally[:3].tolist() == [[24, 25] * 2, [24, 25] * 2, [12, 1] * 2]


@pytest.mark.parametrize("settings", [{}, CEM.TEXTBOOK], ids=["defaults", "textbook"])
def test_an_episode_that_never_ends_is_cut_and_logged(settings, tmp_path):
    env = make_vec_env(lambda: Probe(length=0, reward=lambda _, action: float(action)), monitor_dir=tmp_path)
    model = CEM("MlpPolicy", env, pop_size=4, max_episode_steps=30, seed=0, **settings).learn(
        1200, last := Generations()
    )
    assert last.locals["dones"].all() and last.locals["infos"][0]["TimeLimit.truncated"]
    np.testing.assert_array_equal(last.locals["infos"][0]["terminal_observation"], env.get_attr("observation")[0])
    assert model._n_updates == 10 and {episode["l"] for episode in model.ep_info_buffer} == {30}
    rows = [row.split(",") for row in (tmp_path / "0.monitor.csv").read_text().splitlines()[2:]]
    assert [int(row[3]) for row in rows] == list(range(30, 1201, 30))


@pytest.mark.parametrize(("n_lasting", "horizon"), [(3, 13), (4, 20)])
def test_the_horizon_doubles_only_once_half_of_the_candidates_tie_at_it(n_lasting, horizon):
    env = DummyVecEnv([lambda i=i: Probe(length=50 if i < n_lasting else 2) for i in range(8)])
    assert CEM("MlpPolicy", env, 8, mirrored=False, initial_horizon=10, horizon_growth=3).learn(80).horizon == horizon


def test_a_match_whose_agents_are_parallel_envs_is_cut_and_logged_once(tmp_path):
    env = AgentsAsSlots(make_vec_env("sb3_arena/Tennis-v0", 2, monitor_dir=tmp_path))
    CEM("MlpPolicy", env, initial_horizon=3, seed=0).learn(12)
    assert [row.split(",")[1] for row in (tmp_path / "0.monitor.csv").read_text().splitlines()[2:]] == ["3", "3"]


def test_the_horizon_grows_and_doubles_until_it_reaches_a_late_reward():
    env = Probe(length=70)
    env.reward = lambda observation, action: (env.time == 70) * (env.n_steps + action)
    generations = Generations()
    CEM("MlpPolicy", env, pop_size=2, initial_horizon=10, horizon_growth=3, seed=0).learn(420, generations)
    assert [generation.horizon for generation in generations.all] == [10, 20, 40, 80, 83]


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({}, [16, 32, 64, 100, 100]),
        ({"max_pop_size": 41}, [16, 32, 40, 40, 40]),
        ({"generation_steps": 0, "generation_share": 0.75}, [16, 16, 24, 42, 72]),
        ({"pop_size": 16}, [16] * 5),
    ],
)
def test_the_population_grows_for_short_episodes_and_long_runs_unless_its_size_is_given(settings, sizes):
    CEM("MlpPolicy", Probe(length=3), seed=0, **settings).learn(3 * sum(sizes), generations := Generations())
    assert [generation.size for generation in generations.all] == sizes


def test_cancelling_the_alive_bonus_ranks_running_above_standing_until_it_fades():
    model = CEM("MlpPolicy", "CartPole-v1", alive_bonus_share=0.5, seed=0).learn(2000)
    scores, lengths = np.array([100.0, 70, 10]), np.array([100, 20, 10])  # One stands, one runs and falls, one falls.
    assert model._objectives(scores, lengths, fading=1, mirrored=False).tolist() == [50, 60, 5]
    assert model._objectives(scores, lengths, fading=0, mirrored=False).tolist() == [100, 70, 10]


def test_a_bonus_estimated_too_high_does_not_teach_dying():
    model = CEM("MlpPolicy", "CartPole-v1", seed=0).learn(2000)
    model.alive_bonus = 3.0  # Every step now costs nearly 2.
    assert evaluate_policy(model.learn(60_000), make_vec_env("CartPole-v1", 10, seed=1))[0] > 400


@pytest.mark.parametrize(("reward_unit", "observation_unit"), [(1024, 1), (1 / 1024, 1), (1, 1024), (1, 1 / 1024)])
def test_units_change_nothing(reward_unit, observation_unit):
    def weights(reward_unit, observation_unit):
        env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: reward * reward_unit)
        env = gym.wrappers.TransformObservation(env, lambda values: values * observation_unit, env.observation_space)
        return CEM("MlpPolicy", env, pop_size=6, seed=0).learn(800).policy.parameters_to_vector()

    np.testing.assert_array_equal(weights(reward_unit, observation_unit), weights(1, 1))


@pytest.mark.parametrize("env", [lambda: "CartPole-v1", lambda: gym.make("CartPole-v1")])
@pytest.mark.parametrize("settings", [{}, CEM.TEXTBOOK], ids=["defaults", "textbook"])
def test_a_loop_of_short_calls_equals_one_long_call(env, settings):
    looped, whole = (CEM("MlpPolicy", env(), pop_size=4, max_episode_steps=110, seed=0, **settings) for _ in range(2))
    for _ in range(20):
        assert looped.learn(60).num_timesteps == 60
    np.testing.assert_array_equal(looped.std, whole.learn(1200).std)
    assert whole._n_updates > 1


def test_an_episode_that_something_else_has_stepped_is_played_again():
    model = CEM("MlpPolicy", Probe(length=5), pop_size=4, seed=0).learn(7)
    model.env.step(np.array([0]))
    assert model.learn(14)._n_updates == 0
    assert model.learn(1)._n_updates == 1
    assert {episode["r"] for episode in model.ep_info_buffer} == {5}


def test_the_search_goes_on_from_weights_that_a_user_sets():
    model, generations = CEM("MlpPolicy", Probe(), pop_size=4, seed=0).learn(7), Generations()
    model.policy.load_from_vector(np.full_like(model.std, 50))
    model.learn(20, generations)
    np.testing.assert_allclose(generations.all[0].candidates.mean(0), 50, rtol=1e-5)


def test_extra_noise_keeps_a_single_parent_searching_and_fades():
    env = Probe(length=1, reward=lambda observation, _: observation[0])
    model = CEM("MlpPolicy", env, pop_size=2, n_top=1, extra_noise_std=0.4, noise_multiplier=0.5, **CEM.TEXTBOOK)
    np.testing.assert_allclose(model.learn(6).std, 0.1 * model.policy.search_scales(), rtol=1e-5)


def test_a_loaded_search_takes_a_new_population_size(tmp_path):
    CEM("MlpPolicy", Probe(length=1), pop_size=10, n_top=5, seed=0).learn(13).save(tmp_path / "model")
    model = CEM.load(tmp_path / "model", Probe(length=1), pop_size=4, n_top=2).learn(8)
    assert model._n_updates == 3


def test_a_model_of_format_1_keeps_its_way_of_learning():
    model = CEM.load(Path(__file__).parent / "format_1" / "cem.zip")
    assert {name: getattr(model, name) for name in CEM.TEXTBOOK} == CEM.TEXTBOOK
    # 4 inputs, 16 hidden units and 2 logits, with their biases.
    np.testing.assert_allclose(model.policy.search_scales(), np.repeat([0.5, 0.05, 8, 0.8], [64, 16, 32, 2]))


def test_a_model_of_format_2_goes_on_as_it_would_have():
    folder = Path(__file__).parent / "format_2"
    model = CEM.load(folder / "cem.zip", gym.make("FrozenLake-v1"), n_workers=2)
    np.testing.assert_allclose(model.learn(1500).policy.parameters_to_vector(), np.load(folder / "cem.npy"), atol=1e-4)


def test_the_default_section_changes_no_setting():
    section = yaml.safe_load((Path(__file__).parent.parent / "zoo_configs" / "cem.yml").read_text())["default"]
    assert not section.keys() & set(CEM.setting_names())


@pytest.mark.parametrize("policy", ["MlpPolicy", "LinearPolicy"])
def test_defaults_solve_cart_pole(policy):
    model = CEM(policy, "CartPole-v1", seed=0).learn(50_000)
    assert evaluate_policy(model, make_vec_env("CartPole-v1", 20, seed=1), 20)[0] >= 475


class Corridor(gym.Env):
    """Only the far end pays. A policy that never varies its action in a state gets there once in 4,096 tries."""

    observation_space, action_space = spaces.Discrete(7), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.place = self.time = 0
        return 0, {}

    def step(self, action):
        self.place, self.time = self.place + int(action == self.place % 4), self.time + 1
        return self.place, float(self.place == 6), self.place == 6, self.time == 30, {}


@pytest.mark.parametrize("settings", [{}, {"novelty": False, "max_temperature": 50}], ids=["novelty", "temperature"])
def test_a_rare_reward_is_found(settings):
    model = CEM("MlpPolicy", Corridor(), seed=1, **settings).learn(8000)
    assert evaluate_policy(model, make_vec_env(Corridor), 1)[0] == 1


@pytest.mark.parametrize(
    ("space", "initial_std", "kept"),
    [(spaces.Discrete(7), 0.8, 0.75), (spaces.Box(0, 1, (7,)), 0.8, 0.5), (spaces.Box(0, 1, (7,)), 0.2, 0.875)],
)
def test_only_the_first_layers_weights_decay(space, initial_std, kept):
    env = gym.wrappers.TransformObservation(Corridor(), lambda _: space.sample(), space)
    settings = {"one_hot_decay": 0.25, "weight_decay": 0.5, "novelty": False, "max_episode_steps": 1}
    model = CEM("MlpPolicy", env, initial_std=initial_std, visited_only=False, seed=0, **settings)
    model.policy.load_from_vector(np.ones_like(model.std))
    weights = model.learn(16).policy.parameters_to_vector()  # All tie, so twins cancel out.
    np.testing.assert_allclose(weights, np.where(np.arange(len(weights)) < 7 * 16, kept, 1), rtol=1e-5)


@pytest.mark.parametrize(
    ("exploring", "extra_std"), [({}, 0.4), ({"novelty": False, "max_temperature": 50}, 0.4), ({"novelty": False}, 0.1)]
)
def test_extra_noise_does_not_fade_while_nothing_is_gained(exploring, extra_std):
    settings = {"extra_noise_std": 0.4, "noise_multiplier": 0.5, "std_smoothing": 0, **exploring}
    model = CEM("MlpPolicy", Corridor(), pop_size=2, max_episode_steps=1, seed=0, **settings).learn(4)
    model.std[:] = 0  # The parents then add no spread of their own.
    np.testing.assert_allclose(model.learn(2).std, extra_std * model.policy.search_scales(), rtol=1e-5)


def test_learns_a_continuous_action_within_its_bounds():
    env = Probe(action_space=spaces.Box(10, 20, (1,)), length=3, reward=lambda _, action: -abs(action[0] - 17))
    model = CEM("MlpPolicy", env, seed=0).learn(6000)
    assert model.predict(np.zeros(3), deterministic=True)[0] == pytest.approx(17, abs=0.7)


def test_cnn_policy_searches_its_convolutions_and_saves_without_a_pickle(tmp_path):
    env = Probe(spaces.Box(0, 255, (36, 36, 3), np.uint8), length=2, reward=lambda _, action: float(action))
    options = {"features_extractor_kwargs": {"features_dim": 8}}
    model = CEM("CnnPolicy", env, pop_size=4, policy_kwargs=options, seed=0)
    before = model.policy.features_extractor.cnn[0].weight.clone()
    model.learn(40).save(tmp_path / "model")
    assert not th.equal(model.policy.features_extractor.cnn[0].weight, before)
    assert CEM.load(tmp_path / "model").predict(env.observe(), deterministic=True)[0] == 1


class Pretrained(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 2)
        self.layer = th.nn.Linear(3, 2).requires_grad_(False)

    def forward(self, observations):
        return self.layer(observations)


def test_frozen_weights_stay_as_they_are():
    env = Probe(reward=lambda _, action: float(action))
    model = CEM("MlpPolicy", env, pop_size=6, policy_kwargs={"features_extractor_class": Pretrained}, seed=0)
    before = model.policy.features_extractor.layer.weight.clone()
    assert th.equal(model.learn(90).policy.features_extractor.layer.weight, before)
    assert model.policy.net[0].weight.any()


def test_memory_stays_near_one_copy_of_the_population():
    env = make_vec_env("CartPole-v1", 1000, env_kwargs={"max_episode_steps": 10})
    model = CEM("MlpPolicy", env, pop_size=2000, policy_kwargs={"net_arch": [143]}).learn(1000)
    tracemalloc.start()
    model.learn(60_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model._n_updates == 3 and peak < 2.5 * 2000 * model.std.nbytes


@pytest.mark.parametrize(
    "settings",
    [
        {"pop_size": 1},
        {"pop_size": 2.5},
        {"pop_size": 10**30},
        {"pop_size": 100_000, "policy_kwargs": {"net_arch": [1000]}},
        {"n_top": 99},
        {"initial_std": 0},
        {"extra_noise_std": float("nan")},
        {"noise_multiplier": 1.5},
        {"n_eval_episodes": 0},
        {"zero_policy": "no"},
        {"averaged_share": 2},
        {"initial_horizon": 0},
        {"max_pop_size": 8},
        {"weight_decay": -1},
        {"n_workers": 10**6},
        {"start_method": "forkserver"},
        {"seed": -1},
    ],
    ids=str,
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        CEM("MlpPolicy", gym.make("CartPole-v1"), **settings)


@pytest.mark.skipif(sys.platform != "linux", reason="The stand-in is laid out as a Linux build.")
def test_trains_to_the_end_on_an_open_unity_env(tmp_path):
    with closing(UnityVecEnv(build(tmp_path, size=3))) as env:
        model = CEM("MlpPolicy", env, pop_size=6, seed=0).learn(300)
    assert model.num_timesteps == 300 and model._n_updates > 1
