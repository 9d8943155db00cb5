import importlib.util
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch import nn

from sb3_arena.zoo import Config, Experiment, load_config
from sb3_arena.zoo.configs.algorithms import config_file
from sb3_arena.zoo.configs.env_ids import folder_name
from sb3_arena.zoo.configs.expressions import expand, parse_pairs
from sb3_arena.zoo.configs.yaml_file import parse_yaml, read_yaml, write_yaml

CLEAN = """\
CartPole-v1:
  n_timesteps: 100000
  learning_rate: 0.001
  normalize: true
  policy_kwargs:
    net_arch: [64, 64]
"""
VALUES = {"n_timesteps": 100_000, "learning_rate": 0.001, "normalize": True, "policy_kwargs": {"net_arch": [64, 64]}}


@pytest.fixture
def load(tmp_path):
    def load(text, algo="ppo", env_id="CartPole-v1", **kwargs):
        (tmp_path / "config.yml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(algo, env_id, tmp_path / "config.yml", **kwargs)

    return load


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("  ", "\t"),
        CLEAN.replace(": ", ":\t"),
        "---\n" + CLEAN.replace("\n", "  # why\n"),
        *(
            CLEAN.replace("100000", n)
            for n in ["1e5", "1E+5", "100_000", "'100000'", '"1e5"', "!!float 1e5", "0100000"]
        ),
        *(CLEAN.replace("0.001", rate) for rate in ["1e-3", "'1e-3'", ".001", "+1.e-3"]),
        *(CLEAN.replace("true", word) for word in ["True", "yes", "'true'"]),
        CLEAN.replace("[64, 64]", "['64', 6.4e1]"),
        CLEAN.replace("\n    net_arch: [64, 64]", ' "dict(net_arch=(64, 64))"'),
        CLEAN.replace("CartPole-v1:", "base: &base") + "CartPole-v1:\n  <<: *base\n",
        CLEAN.replace("CartPole-v1", "default"),
        CLEAN.removeprefix("CartPole-v1:\n"),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(load, text):
    assert repr(load(text).values) == repr(VALUES)


def aliased_expression(times):
    return 's: &s "dict(a=[' + "1," * 4900 + '])"\nCartPole-v1:\n  callback: [' + "*s," * times + "]\n"


def alias_bomb(merge):
    first = "a0: &a0 {x: 1}\n"
    line = "a{1}: &a{1} {{<<: [{0}]}}\n" if merge else "a{1}: &a{1} [{0}]\n"
    return first + "".join(line.format(", ".join([f"*a{level}"] * 9), level + 1) for level in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("- a\n", "should hold `key: value`"),
        ("CartPole-v1:\n", "should hold indented"),
        (CLEAN + "  normalize: false\n", "line 7: the key 'normalize' is already on line 4"),
        (CLEAN + "\tgamma: 0.9\n", "line 7: indented with a tab"),
        (CLEAN + "gamma: 0.9\n", "gamma stands outside every section"),
        (CLEAN + "  gamma: [0.9\n", "line 8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("CartPole", "Cartpole"), "has a section for Cartpole-v1"),
        (CLEAN.replace("CartPole", "CartPol"), "Did you mean 'CartPol-v1'"),
        (CLEAN.replace("100000", "100,000"), "n_timesteps must be a whole number, got '100,000'"),
        (CLEAN.replace("100000", "1.5"), "n_timesteps must be a whole number"),
        (CLEAN.replace("0.001", "0,001"), "learning_rate must be a number or a schedule"),
        (CLEAN.replace("0.001", ""), "got nothing"),
        (CLEAN.replace("0.001", ".nan"), "learning_rate must be a number"),
        (CLEAN.replace("0.001", "!!python/object/apply:os.getpid []"), "not supported"),
        (alias_bomb(merge=False), "more than 50,000 values"),
        (alias_bomb(merge=True), "more than 50,000 values"),
        ("a: &a [*a]", "refers to the block"),
        ("a: " + "[" * 100, "more than 32 levels"),
        ("a: " + "[" * 5000, "nest"),
        ("a: [" + "1," * 60_000 + "]", "more than 50,000 values"),
        (CLEAN.replace("100000", "9" * 60_000 + "x"), "n_timesteps must be a whole number"),
        (CLEAN.replace("100000", "9" * 60_000), "n_timesteps must be a whole number"),
        (CLEAN + "  callback: " + "a." * 4000 + "b", "not the name of an importable module"),
        ("%TAG !a! b\n---\n" + CLEAN, "%TAG lines are not supported"),
        (aliased_expression(10_000), "more than 1,000,000 characters once its aliases"),
        (aliased_expression(20), "at most 50,000 values"),
        ("a0: &a0 1\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(40)), "more than 32 levels"),
        ("#" * 1_000_001, "larger than 1,000,000"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_broken_file_gets_one_line_with_the_cause(load, text, message):
    with pytest.raises(ValueError, match=message) as error:
        load(text)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("algo", "values", "message"),
    [
        ("ppo", {"learning_rat": 1}, "Did you mean 'learning_rate'"),
        ("cem", {"popsize": 1}, "Did you mean 'pop_size'"),
        ("cme", {}, "Did you mean 'cem'"),
        ("ppo", {"policy": "MLPPolicy"}, "Did you mean 'MlpPolicy'"),
        ("ppo", {"policy_kwargs": {"net_ach": [1]}}, "Did you mean 'net_arch'"),
        ("ppo", {"policy_kwargs": {"net_arch": [0]}}, "at least 1"),
        ("ppo", {"policy_kwargs": {"activation_fn": "nn.Relu"}}, "Did you mean 'nn.ReLU'"),
        ("ppo", {"normalize": {"norm_ob": False}}, "Did you mean 'norm_obs'"),
        ("ppo", {"env_kwargs": {"max_episode_step": 5}}, "Did you mean 'max_episode_steps'"),
        ("ppo", {"learning_rate": "cos_0.1"}, "a schedule such as lin_0.001"),
        ("ppo", {"learning_rate": "lin_-1"}, "at least 0"),
        ("ppo", {"gamma": "lin_0.9"}, "gamma must be a number"),
        ("ppo", {"gamma": 1.5}, "at most 1"),
        ("ppo", {"n_envs": 0}, "at least 1"),
        ("cem", {"n_envs": 1e30}, "n_envs is .*, and the limit is 16,384"),
        ("cem", {"pop_size": 1e9}, "the limit is 100,000"),
        ("dqn", {"buffer_size": 1e12}, "the limit is 1,000,000,000"),
        ("dqn", {"batch_size": 1e7}, "batch_size x the hidden units"),
        ("ppo", {"frame_stack": 1e6}, "the limit is 1,000"),
        ("ppo", {"vec_env_wrapper": {"VecFrameStack": {"n_stack": 1e6}}}, "the limit is 1,000"),
        ("ppo", {"n_envs": 1e4, "n_steps": 1e6}, "n_steps x n_envs makes 10,000,000,000 values"),
        ("ppo", {"env_wrapper": ["ClipReward"] * 101}, "the limit is 100"),
        ("sac", {"policy_kwargs": {"n_critics": 1e6}}, "the limit is 100"),
        ("cem", {"policy_kwargs": {"net_arch": [1e9]}}, "more than 100,000,000 weights"),
        ("ppo", {"policy_kwargs": {"net_arch": {"vf": [15_000, 15_000]}}}, "more than 100,000,000 weights"),
        ("ppo", {"policy_kwargs": {"net_arch": [1] * 101}}, "101 layers"),
        ("ppo", {"policy_kwargs": "dict(net_arch=dict(pi=[8], qf=[8]))"}, "net_arch key 'qf'"),
        ("sac", {"policy_kwargs": "dict(net_arch=dict(pi=[8], qf=[8], vf=[8]))"}, "net_arch key 'vf'"),
        ("ppo", {"policy_kwargs": "dict(net_arch=[8, dict(pi=[8])])"}, "net_arch must be"),
        ("ppo", {"n_envs": True}, "whole number"),
        ("ppo", {"policy": None}, "policy must be text, got nothing"),
        ("ppo", {"seed": 1}, "--seed"),
        ("ppo", {"noise_type": "normal"}, "Unknown ppo key"),
        ("td3", {"noise_type": "normal"}, "needs noise_std"),
        ("td3", {"noise_std": 0.1}, "needs noise_type"),
        ("td3", {"noise_type": "norml", "noise_std": 0.1}, "Did you mean 'normal'"),
        ("ppo", {"env_wrapper": "no_such_package.Wrapper"}, "No module named 'no_such_package'"),
        ("ppo", {"env_wrapper": [{"gym.wrappers.TimeLimit": None, "max_episode_steps": 5}]}, "indented below"),
    ],
)
def test_a_wrong_value_names_the_cause_and_the_nearest_name(algo, values, message):
    with pytest.raises(ValueError, match=message):
        Config(algo, "CartPole-v1", values)


@pytest.mark.parametrize(
    "values",
    [
        {"env_wrapper": [{"pathlib.Path": {}}]},
        {"callback": "os.getpid"},
        {"vec_env_wrapper": "gymnasium.wrappers.TimeLimit"},
        {"policy": "torch.nn.Linear"},
        {"policy_kwargs": "dict(activation_fn=os.getpid)"},
        {"policy_kwargs": "dict(net_arch=open('made', 'w'))"},
        {"policy_kwargs": "dict(net_arch=[1] * 2)"},
        {"policy_kwargs": "dict(**{'net_arch': [1]})"},
        {"env_kwargs": "dict(render_mode=os.sep)"},
        {"callback": "sb3_arena.__main__.Callback"},
    ],
)
def test_a_config_is_data_and_names_only_the_kind_of_class_that_fits(values, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"subclass of|never run|not the name of an importable"):
        Config("ppo", "CartPole-v1", values)
    assert not list(tmp_path.iterdir())


def test_names_schedules_and_tuples_become_objects():
    values = {
        "learning_rate": "lin_1e-3",
        "train_freq": [1, "episode"],
        "ent_coef": "0.5",
        "replay_buffer_class": "stable_baselines3.her.HerReplayBuffer",
        "policy_kwargs": {"activation_fn": "nn.Tanh", "optimizer_class": "RMSpropTFLike"},
    }
    arguments = Config("sac", "Pendulum-v1", values).arguments
    assert [arguments["learning_rate"](left) for left in (1, 0.5, 0)] == pytest.approx([1e-3, 5e-4, 0])
    assert (arguments["train_freq"], arguments["ent_coef"]) == ((1, "episode"), 0.5)
    assert arguments["replay_buffer_class"] is HerReplayBuffer
    assert arguments["policy_kwargs"] == {"activation_fn": nn.Tanh, "optimizer_class": RMSpropTFLike}


def test_an_overlay_reaches_into_mappings_and_leaves_the_original_alone():
    config = Config("ppo", "CartPole", {"policy_kwargs": "dict(net_arch=[8], ortho_init=False)"})
    changed = config.overlay({"policy_kwargs.net_arch": (4, 4), "gamma": 0.5})
    assert changed.arguments == {"policy_kwargs": {"net_arch": [4, 4], "ortho_init": False}, "gamma": 0.5}
    assert config.arguments == {"policy_kwargs": {"net_arch": [8], "ortho_init": False}}
    assert config.env_id == "CartPole-v1"


def test_an_overlay_drops_nothing():
    config = Config("ppo", "CartPole-v1", {"policy_kwargs": {"net_arch": [8]}})
    changed = config.overlay({"policy_kwargs.net_arch": [4], "policy_kwargs": "dict(ortho_init=False)"})
    assert changed.arguments == {"policy_kwargs": {"net_arch": [4], "ortho_init": False}}
    with pytest.raises(ValueError, match=r"would drop net_arch: \[8\]"):
        config.overlay({"policy_kwargs.net_arch.pi": [4]})


@pytest.mark.parametrize(
    ("net_arch", "actor", "critic"),
    [
        ("[]", [], []),
        ("None", [64, 64], [64, 64]),
        ("(8, 4)", [8, 4], [8, 4]),
        ("dict(pi=[8])", [8], []),
        ("dict(pi=[8], vf=[4, 2])", [8], [4, 2]),
        ("[dict(pi=[8], vf=[4, 2])]", [8], [4, 2]),
    ],
)
def test_net_arch_takes_each_of_sb3s_forms(net_arch, actor, critic):
    with Experiment(Config("a2c", "CartPole-v1", {"policy_kwargs": f"dict(net_arch={net_arch})"})) as experiment:
        networks = experiment.build().policy.mlp_extractor
    assert [layer.out_features for layer in networks.policy_net[::2]] == actor
    assert [layer.out_features for layer in networks.value_net[::2]] == critic


@pytest.mark.parametrize("algo", ["cem", "reinforce"])
def test_a_default_section_serves_dict_observations(algo):
    with Experiment(load_config(algo, "Blackjack-v1", hyperparams={"n_timesteps": 50})) as experiment:
        assert list(experiment.build().observation_space) == ["0", "1", "2"]


def frames_a_step(config):
    with Experiment(config) as experiment:
        env = experiment.training_env()
        env.reset()
        first, second = (env.step(np.array([0]))[3][0]["episode_frame_number"] for _ in range(2))
    return second - first


def test_atari_frames_are_skipped_once():
    config = Config("dqn", "ALE/Pong-v5", {"env_wrapper": "MaxAndSkipEnv"})
    assert frames_a_step(config) == 4
    assert config.values["env_kwargs"] == {"frameskip": 1}
    assert config.overlay({"env_wrapper": None}).env_kwargs == {}
    assert config.overlay({"env_wrapper": {"AtariWrapper": {"frame_skip": 1}}}).env_kwargs == {}
    assert config.overlay({"env_kwargs.frameskip": 2}).env_kwargs == {"frameskip": 2}
    assert Config("dqn", "CartPole-v1", {"env_wrapper": "MaxAndSkipEnv"}).env_kwargs == {}


@pytest.mark.parametrize("algo", ["a2c", "dqn", "ppo", "ppo_lstm", "qrdqn"])
def test_no_atari_section_of_the_zoo_skips_twice(algo):
    pytest.importorskip("sb3_contrib")
    assert importlib.util.find_spec("rl_zoo3") or pytest.skip("needs rl_zoo3")
    for env_id in "ALE/Pong-v5", "Pong-v4":
        assert load_config(algo, env_id).env_kwargs == {"frameskip": 1}


def test_a_run_that_was_trained_with_both_skips_keeps_them(load, tmp_path):
    (tmp_path / "args.yml").write_text("algo: dqn\n")
    assert load("env_wrapper: AtariWrapper\n", "dqn", "ALE/Pong-v5").env_kwargs == {"frameskip": 4}
    assert load("env_wrapper: AtariWrapper\n", "dqn", "Pong-v4").env_kwargs == {"frameskip": (2, 5)}


def test_a_section_for_another_version_is_named(load):
    old = "CartPole-v0:\n  n_timesteps: 5\n"
    with pytest.raises(ValueError, match="has a section for CartPole-v0, not for CartPole-v1"):
        load(old)
    assert "has a section for CartPole-v0" in load(old + "default:\n  n_timesteps: 6\n").source
    assert "has a section for CartPole-v1, not for CartPole-v0" in load_config("cem", "CartPole-v0").source
    assert "has a section" not in load_config("cem", "CartPole-v1").source
    if importlib.util.find_spec("rl_zoo3"):
        assert "ppo.yml has a section for Hopper-v4" in load_config("ppo", "envpool:Hopper-v5").source


def test_a_trained_model_refuses_only_a_policy_that_the_user_chose():
    with Experiment(Config("cem", "Pendulum-v1", {"policy_kwargs": {"net_arch": [3]}})) as experiment:
        model = experiment.build()
    load_config("cem", "Pendulum-v1").check_policy_of(model)
    load_config("cem", "Pendulum-v1", hyperparams={"policy_kwargs.net_arch": [3]}).check_policy_of(model)
    wider = load_config("cem", "Pendulum-v1", hyperparams={"policy_kwargs.net_arch": [4]})
    with pytest.raises(ValueError, match=r"net_arch is \[3\], and cannot become \[4\]"):
        wider.continuing(experiment.config.values).overlay({"n_timesteps": 5}).check_policy_of(model)


def test_command_line_pairs():
    words = ["a:MlpPolicy", "b:'MlpPolicy'", "c:1e-3", "d=True", "e:None", "f:(1,'episode')", "g:[8,8]", "h:x:y"]
    expected = ["MlpPolicy", "MlpPolicy", 1e-3, True, None, [1, "episode"], [8, 8], "x:y"]
    assert list(parse_pairs(words).values()) == expected
    for text in "dict(activation_fn=nn.ReLU)", "{'activation_fn':nn.ReLU}", "{activation_fn: nn.ReLU}":
        assert parse_pairs([f"policy_kwargs:{text}"]) == {"policy_kwargs": {"activation_fn": "nn.ReLU"}}
    with pytest.raises(ValueError, match="Expected key:value"):
        parse_pairs(["gamma:", "0.9"])


@pytest.mark.parametrize(
    ("env_id", "n_timesteps", "folder"),
    [
        ("CartPole-v1", 1, "CartPole-v1"),
        ("gymnasium.envs:CartPole-v1", 1, "CartPole-v1"),
        ("envpool:CartPole-v1", 1, "envpool-CartPole-v1"),
        ("envpool:Pong-v5", 4, "envpool-Pong-v5"),
        ("ALE/Pong-v5", 2, "ALE-Pong-v5"),
        ("unity:builds/Tennis.x86_64", 3, "unity-Tennis"),
        ("unity:builds/Other.exe", 4, "unity-Other"),
        ("sb3_arena/Tennis-v0", 4, "sb3_arena-Tennis-v0"),
    ],
)
def test_each_env_gets_its_section_and_folder(load, env_id, n_timesteps, folder):
    sections = ["CartPole-v1", "atari", "unity:Tennis", "default"]
    config = load("".join(f"{name}:\n  n_timesteps: {n}\n" for n, name in enumerate(sections, 1)), env_id=env_id)
    assert (config.n_timesteps, folder_name(config.env_id)) == (n_timesteps, folder)


def test_a_default_slot_count_starts_no_crowd_of_unity_players(load):
    with pytest.raises(ValueError, match="would start 256 Unity players"):
        load("default:\n  n_envs: 256\n", env_id="unity:Game")
    assert load("default:\n  n_envs: 256\n", env_id="unity:Game", hyperparams={"n_envs": 2}).n_envs == 2
    assert load_config("cem", "unity:Game").n_envs == 1


def test_written_values_read_back_the_same(tmp_path):
    rng = random.Random(0)
    texts = ["".join(rng.choices("019_.e-+:x é\t", k=rng.randint(0, 5))) for _ in range(1000)]
    data = {"texts": texts, "numbers": [1e-5, 1e22, 3, -0.5, float("inf"), True, None]}
    write_yaml(tmp_path / "data.yml", data)
    assert read_yaml(tmp_path / "data.yml") == yaml.safe_load((tmp_path / "data.yml").read_bytes()) == data
    assert parse_yaml("[1:30, 2024-01-02, 010]", "") == ["1:30", "2024-01-02", 10]


def test_every_shipped_section_is_valid():
    for path in config_file("cem").parent.glob("*.yml"):
        for section in read_yaml(path):
            stand_ins = {"default": "FrozenLake8x8-v1", "unity": "unity:Game", "pettingzoo": "pettingzoo:game"}
            if ":" in section or "-v" in section or section in stand_ins:
                env_id = stand_ins.get(section, section).removesuffix(" until solved")
                config = load_config(path.stem.split("_")[0], env_id, path.stem, until_solved="solved" in section)
                assert config.source.endswith(f"{path.name} [{section}]")


def test_every_entry_of_the_real_zoo_parses():
    pytest.importorskip("sb3_contrib")
    spec = importlib.util.find_spec("rl_zoo3") or pytest.skip("needs rl_zoo3")
    imported = "rl_zoo3" in sys.modules
    n_entries = 0
    for path in Path(spec.origin).parent.glob("hyperparams/*.yml"):
        for values in read_yaml(path).values():
            n_entries += 1
            values = expand(values)
            assert isinstance(values.get("policy_kwargs", {}), dict)
            if path.stem != "her":  # The zoo keeps this file for reference only.
                # Most of the envs, and some wrappers, are in packages that are not installed.
                if "stable_baselines3" not in str(values.get("env_wrapper")):
                    values.pop("env_wrapper", None)
                if (path.stem, values["policy"]) == ("ppo_lstm", "MlpPolicy"):  # RecurrentPPO has no such policy.
                    values["policy"] = "MlpLstmPolicy"
                assert Config(path.stem, "CartPole-v1", values).n_timesteps == values["n_timesteps"]
    assert n_entries >= 283
    assert ("rl_zoo3" in sys.modules) == imported


@pytest.mark.parametrize("name", ["maddpg_few_episodes", "maddpg_few_episodes.yml"])
def test_a_shipped_config_is_found_by_name(name):
    assert "maddpg_few_episodes.yml" in load_config("maddpg", "sb3_arena/Tennis-v0", name).source
