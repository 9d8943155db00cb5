"""Models from Python, in the commands and in the functions behind them."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image
from stable_baselines3 import A2C
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_arena import CEM, REINFORCE, make_vec_env
from sb3_arena.zoo import Config, enjoy, evaluate, load_agent, train
from sb3_arena.zoo.runs import evaluation
from tests.zoo_helpers import Counter

pytest_plugins = ["tests.zoo_helpers"]
pytestmark = pytest.mark.usefixtures("in_empty_folder")
PENDULUM = "Pendulum-v1"
STEPS = {"a2c": 40, "reinforce": 800}


def scores_of(cli, command):
    return json.loads(cli(f"evaluate {command} --episodes 4 --json").out)["scores"]


def test_our_file_needs_only_an_env_and_scores_as_its_model_does(cli):
    model = REINFORCE("MlpPolicy", "CartPole-v1", learning_rate=lambda left: 0.01 * left, seed=0)
    model.save("mine")
    assert "--env CartPole-v1" in cli("evaluate mine.zip", 1).err
    expected = evaluate(model, "CartPole-v1", 4).scores.tolist()
    assert (
        scores_of(cli, "mine --env CartPole-v1") == evaluate("mine.zip", "CartPole-v1", 4).scores.tolist() == expected
    )
    assert "not cem" in cli("evaluate mine.zip --env CartPole-v1 --algo cem", 1).err
    assert "Use its own env" in cli("evaluate mine.zip --env Acrobot-v1", 1).err
    assert len(evaluate(model, gym.make("CartPole-v1"), 3).scores) == 3


def test_no_file_is_unpickled_without_the_users_word(cli, monkeypatch):
    class Mine(CEM.policy_aliases["MlpPolicy"]):
        pass

    CEM(Mine, "CartPole-v1").save("own_class")
    A2C("MlpPolicy", "CartPole-v1").save("stock")
    with monkeypatch.context() as patch:
        for name in "pickle.loads", "cloudpickle.loads":
            patch.setattr(name, lambda *_: pytest.fail("unpickled"))
        assert "--allow-pickle" in cli("evaluate own_class.zip --env CartPole-v1", 1).err
        assert "--algo ppo" in cli("evaluate stock.zip --env CartPole-v1", 1).err
        assert "--algo ppo" in cli("evaluate stock.zip --env CartPole-v1 --algo cem", 1).err
        assert "not ppo" in cli("evaluate own_class.zip --env CartPole-v1 --algo ppo", 1).err
        assert "--opponent-algo ppo" in cli("evaluate --pretrained --env CartPole-v1 --opponent stock.zip", 1).err
    assert scores_of(cli, "own_class.zip --env CartPole-v1 --allow-pickle")
    assert scores_of(cli, "stock.zip --env CartPole-v1 --algo a2c")
    Path("notes.zip").write_text("no zip")
    assert "Use another copy" in cli("evaluate notes.zip --env CartPole-v1", 1).err


@pytest.mark.parametrize("algorithm", [A2C, REINFORCE])
def test_a_model_gets_the_normalisation_that_it_was_trained_with(cli, algorithm):
    env = VecNormalize(make_vec_env(PENDULUM, 4, seed=0), clip_obs=1.5)
    model = algorithm("MlpPolicy", env, seed=0, **({"n_episodes": 4} if algorithm is REINFORCE else {})).learn(
        STEPS[algorithm.__name__.lower()]
    )
    model.save("model")
    env.save("stats.pkl")
    env.training = False
    expected = pytest.approx(evaluation.evaluate(model, env, 4).scores, rel=1e-4)
    assert evaluation.evaluate(model, env.venv, 4).scores != expected
    assert evaluate(model, PENDULUM, 4).scores == expected
    assert evaluate(model, env, 4).scores == expected
    flags = f"model.zip --env {PENDULUM} --algo {algorithm.__name__}"
    if algorithm is A2C:
        assert "--vec-normalize" in cli(f"evaluate {flags}", 1).err
        assert "VecNormalize.save" in cli(f"evaluate {flags} --vec-normalize model.zip", 1).err
        flags += " --vec-normalize stats.pkl"
    assert scores_of(cli, flags) == expected


@pytest.mark.parametrize("algo", ["a2c", "reinforce"])
def test_a_model_that_left_its_run_plays_as_it_did_there(cli, algo):
    config = Config(algo, PENDULUM, {"n_timesteps": STEPS[algo], "n_envs": 4, "normalize": True})
    config = config.overlay({"n_episodes": 4} if algo == "reinforce" else {})
    run = train(config, seed=0, eval_freq=-1, verbose=0).folder
    shutil.copy(run / f"{PENDULUM}.zip", "copy.zip")
    expected = pytest.approx(scores_of(cli, run), rel=1e-4)
    assert scores_of(cli, f"copy.zip --env {PENDULUM} --algo {algo}") == expected
    assert evaluate(run, make_vec_env(PENDULUM, 4), 4).scores == expected
    statistics = load_agent("copy.zip", algo=algo).wrapper_statistics()
    assert np.array_equal(statistics.means[""], load_agent(run).wrapper_statistics().means[""])


def test_a_config_gives_a_lone_file_its_wrappers(cli):
    env = VecFrameStack(make_vec_env(PENDULUM, 4), 2)
    model = A2C("MlpPolicy", env, seed=0)
    model.save("stacked")
    Path("stack.yml").write_text("frame_stack: 2")
    flags = f"stacked.zip --env {PENDULUM} --algo a2c"
    assert "wrappers" in cli(f"evaluate {flags}", 1).err
    assert scores_of(cli, f"{flags} -conf stack.yml") == evaluate(model, env, 4).scores.tolist()


def test_enjoy_records_a_model_and_its_file(cli):
    model = CEM("MlpPolicy", "CartPole-v1", seed=0)
    model.save("mine")
    enjoy(model, "CartPole-v1", "object.gif", n_timesteps=4, scale=0.2)
    cli("enjoy mine.zip --env CartPole-v1 -o file.gif -n 4 --scale 0.2")
    assert Path("object.gif").read_bytes() == Path("file.gif").read_bytes()
    with Image.open("file.gif") as picture:
        assert picture.size == (120, 80)
    with pytest.raises(ValueError, match="render_mode"):
        enjoy(model, gym.make("CartPole-v1"), "none.gif")


class Meter(Counter):
    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"distance": np.float32(2 * self.steps), "fuel": 7, "weather": "fine"}


gym.register("Meter-v0", Meter, disable_env_checker=True)


def test_any_number_in_the_last_info_can_be_evaluated(cli):
    values = {"n_timesteps": 20, "monitor_kwargs": {"info_keywords": ["distance", "weather"]}}
    result = train(Config("a2c", "Meter-v0", values), eval_episodes=2, verbose=0)
    assert result.evaluation.means() == {"distance": 10}
    assert np.load(result.folder / "evaluations.npz")["metrics/distance"][-1].tolist() == [10, 10]
    assert json.loads(cli("evaluate --episodes 2 --metric fuel --json").out)["metrics"] == {"distance": 10, "fuel": 7}
    assert "Mean distance: 6" in cli("evaluate --episodes 2 --max-episode-steps 3").out
    assert "Did you mean 'fuel'" in cli("evaluate --episodes 2 --metric fuels", 1).err
    assert "must be a number" in cli("evaluate --episodes 2 --metric weather", 1).err


def test_a_slip_in_a_name_is_told_after_one_episode_at_most():
    env = make_vec_env("Meter-v0")
    model = CEM("MlpPolicy", env)
    with pytest.raises(ValueError, match="Did you mean 'fuel'"):
        evaluate(model, env, 50, metrics=["fuels"])
    assert env.n_episodes == 1
    with pytest.raises(ValueError, match="Did you mean 'n_episodes'"):
        evaluate(model, env, n_eval_episodes=5)
    with pytest.raises(ValueError, match="has its env already"):
        evaluate(load_agent(model, env), "CartPole-v1")


def test_playing_on_the_training_env_leaves_its_statistics_alone():
    env = VecNormalize(make_vec_env("Meter-v0"))
    model = A2C("MlpPolicy", env).learn(5)
    before = env.obs_rms.count, env.ret_rms.count
    evaluate(model, env, 2)
    assert (env.obs_rms.count, env.ret_rms.count) == before and env.training


def test_only_envs_that_are_known_to_bear_it_get_more_copies():
    def copies(model, env=None, **options):
        with load_agent(model, env, **options) as agent:
            return agent.evaluation_env(100).num_envs

    lake, own = CEM("MlpPolicy", "FrozenLake-v1"), CEM("MlpPolicy", "Meter-v0")
    assert (copies(lake, "FrozenLake-v1"), copies(own, "Meter-v0"), copies(own, "Meter-v0", n_eval_envs=4)) == (
        10,
        1,
        4,
    )
    assert copies(CEM("MlpPolicy", make_vec_env("Meter-v0", 5)), "Meter-v0") == 5
    run = train(Config("a2c", "Meter-v0", {"n_timesteps": 10, "n_envs": 2}), eval_freq=-1, verbose=0).folder
    assert copies(run) == 2
    arguments = run / "Meter-v0" / "args.yml"
    arguments.write_text(arguments.read_text().replace("dummy", "subproc"))
    assert copies(run) == 1
