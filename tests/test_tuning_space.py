import optuna
import pytest
import torch as th

from sb3_arena.tuning import Objective, load_space
from sb3_arena.tuning.space import SHIPPED
from sb3_arena.zoo import Config


def space_of(text, tmp_path, algo="cem", values=None):
    (tmp_path / "space.yml").write_text(text)
    return load_space(Config(algo, "CartPole-v1", values), tmp_path / "space.yml")


@pytest.mark.parametrize(
    ("algo", "env_id"),
    [
        ("cem", "CartPole-v1"),
        ("cem", "Pendulum-v1"),
        ("reinforce", "CartPole-v1"),
        ("reinforce", "Acrobot-v1"),
        ("reinforce", "sb3_arena/Pong-v0"),
        ("reinforce", "ALE/Pong-v5"),
        ("maddpg", "sb3_arena/Tennis-v0"),
        ("ppo", "Pendulum-v1"),
    ],
)
def test_every_key_of_a_default_space_suits_its_task_and_gives_valid_configs(algo, env_id):
    objective = Objective(algo, env_id, hyperparams={"n_envs": 1})
    assert set(objective.left_out) <= {"n_envs"}
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for _ in range(20):
        trial = study.ask()
        values = objective.space.suggest(trial)
        assert values == objective.space.values(trial.params)
        assert trial.distributions == objective.space.distributions
        assert values.get("n_top", 1) <= values.get("pop_size", 1)
        objective.config.overlay(values)


def test_the_type_of_the_key_decides_between_whole_numbers_and_fractions(tmp_path):
    space = space_of("gamma: {low: 0, high: 1}\nn_steps: {low: 1e1, high: '1e2', step: 10}", tmp_path, "ppo")
    assert space.distributions == {
        "gamma": optuna.distributions.FloatDistribution(0, 1),
        "n_steps": optuna.distributions.IntDistribution(10, 100, step=10),
    }


def test_params_become_values(tmp_path):
    text = """
default:
  pop_size: [1]
CartPole-v1:
  pop_size: [10, 20, 20]
  n_top: {low: 0.01, high: 0.5, times: pop_size}
  initial_std: {low: 0.1, high: 10, log: true}
  noise_multiplier: {low: 0.999, high: 0.9999}
  policy_kwargs:
    net_arch: [[], [8, 8]]
"""
    space = space_of(text, tmp_path)
    params = {"pop_size": 20, "n_top/pop_size": 0.26, "initial_std": 1.23456, "noise_multiplier": 0.99912345}
    assert space.values({**params, "policy_kwargs.net_arch": "[8, 8]"}) == {
        "pop_size": 20,
        "n_top": 5,
        "initial_std": 1.23,
        "noise_multiplier": 0.999123,
        "policy_kwargs.net_arch": [8, 8],
    }
    assert space.dimensions["pop_size"] == [10, 20]
    assert load_space(space.config, space.dimensions).dimensions == space.dimensions


def test_a_range_keeps_the_configs_schedule(tmp_path):
    space = space_of("learning_rate: {low: 1e-4, high: 0.1}", tmp_path, "reinforce", {"learning_rate": "lin_0.01"})
    assert space.values({"learning_rate": 0.05}) == {"learning_rate": "lin_0.05"}
    assert space.params_near(space.config.values.get) == {"learning_rate": 0.01}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("popsize: [8, 16]", "Did you mean 'pop_size'"),
        ("pop_size: 8", "use -params"),
        ("pop_size: []", "1 to 200 choices"),
        (f"pop_size: {list(range(2, 300))}", "1 to 200 choices"),
        ("pop_size: [big]", "whole number"),
        ("pop_size: {low: 4.5, high: 8}", "whole number"),
        ("pop_size: {low: 8, high: 4}", "high for pop_size must be a number above 8"),
        ("pop_size: {min: 4, max: 8}", "Choose from: high, log, low"),
        ("pop_size: {low: 4}", "high for pop_size"),
        ("initial_std: {low: 0, high: 1, log: true}", "low for initial_std must be a number above 0"),
        ("initial_std: {low: 0.1, high: .inf}", "high for initial_std"),
        ("initial_std: {low: 0.1, high: 1, step: 0.1, log: true}", "both log and step"),
        ("n_top: {low: 0.1, high: 1, times: n_top}", "not itself a factor"),
        ("n_timesteps: [10, 20]", "Set it with -n"),
        ("Pendulum-v1:\n  pop_size: [8]", "no section is for this env"),
        ("CartPole-v1:\n  pop_size: [8]\nn_top: [2]", "n_top stands outside every section"),
        ("CartPole-v1:\n  pop_size: [8]\npolicy_kwargs:\n  net_arch: [[8]]", "policy_kwargs stands outside"),
        ("policy_kwargs: [{}]\npolicy_kwargs.net_arch: [[8]]", "policy_kwargs would replace the value drawn"),
        ("policy_kwargs: {net_arch: [[4]]}\npolicy_kwargs.net_arch: [[8]]", "would replace the value drawn"),
        ("pop_size: {low: 4, high: 1e9}", "the limit is"),
        ("initial_std: {low: -1e308, high: 1e308}", "low for initial_std"),
        ("initial_std: {low: 1, high: 2, step: 1e-300}", "step for initial_std"),
        (f"env_kwargs: { {f'k{n}': [1] for n in range(51)} }", "the limit is 50"),
        ("CartPole-v1:\n", "should hold indented keys"),
    ],
)
def test_a_bad_space_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(ValueError, match=message) as refusal:
        space_of(text, tmp_path)
    assert "space.yml" in str(refusal.value)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"pop_size": {"low": 1, "high": 8}}, "does not suit pop_size.*at least 2"),
        ({"noise_multiplier": [0.9, 1.1]}, "does not suit noise_multiplier"),
        ({"n_top": {"low": 0.1, "high": 1, "times": "pop_sise"}}, "factor on pop_sise"),
    ],
)
def test_bounds_that_the_algorithm_refuses_are_caught_before_any_trial(space, message):
    with pytest.raises(ValueError, match=message):
        Objective("cem", "CartPole-v1", space=space)


@pytest.mark.parametrize("algo", ["reinforce", "maddpg"])
def test_the_first_trial_of_a_default_space_is_the_class_defaults(algo):
    objective = Objective(algo, "LunarLanderContinuous-v3")
    assert objective.start_params.keys() == objective.space.distributions.keys()
    assert "n_episodes" not in objective.space.dimensions  # Giving it changes another default.


def test_a_default_space_gives_way_to_the_users_choices(tmp_path, monkeypatch):
    (tmp_path / "cem.yml").write_text("{pop_size: [20], initial_std: [1, 2], policy_kwargs.net_arch: [[8]]}")
    monkeypatch.setitem(SHIPPED, "cem", tmp_path / "cem.yml")
    objective = Objective("cem", "CartPole-v1", hyperparams={"policy": "LinearPolicy", "pop_size": 40, "n_top": 10})
    assert list(objective.space.dimensions) == ["initial_std"]
    assert "fixes" in objective.left_out["pop_size"] and "net_arch" in objective.left_out["policy_kwargs.net_arch"]
    with pytest.raises(ValueError, match="no default search space"):
        load_space(Config("a2c", "CartPole-v1"))


def test_a_fixed_value_and_a_searched_one_are_both_obeyed_or_refused():
    fixed = {"policy_kwargs": "dict(activation_fn=nn.ReLU)"}
    objective = Objective("a2c", "CartPole-v1", hyperparams=fixed, space={"policy_kwargs.net_arch": [[8], [16]]})
    values = objective.space.values({"policy_kwargs.net_arch": "[16]"})
    policy_kwargs = objective.config.overlay(values).arguments["policy_kwargs"]
    assert policy_kwargs == {"activation_fn": th.nn.ReLU, "net_arch": [16]}
    with pytest.raises(ValueError, match=r"would replace the fixed policy_kwargs\.activation_fn"):
        Objective("a2c", "CartPole-v1", hyperparams=fixed, space={"policy_kwargs": [{"net_arch": [8]}]})


@pytest.mark.parametrize("name", ["ppo", "ppo.yml"])
def test_a_shipped_space_goes_by_its_name_unless_a_file_has_it(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = Config("ppo", "CartPole-v1")
    assert "clip_range" in load_space(config, name).dimensions
    (tmp_path / name).write_text("gamma: [0.9]")
    assert load_space(config, name).dimensions == {"gamma": [0.9]}


def test_an_error_from_a_bug_keeps_its_traceback(tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_arena.tuning.space.look_up", lambda *_: int("a bug"))
    with pytest.raises(ValueError, match="a bug") as error:
        space_of("pop_size: [8]", tmp_path)
    assert error.traceback[-1].name == "<lambda>"
