import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
import yaml
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

from sb3_arena import CEM
from sb3_arena.cem.policies import MlpPolicy
from sb3_arena.cli import main
from sb3_arena.zoo import Config, Experiment, load_agent, resume, train
from sb3_arena.zoo.results.records import read_episodes
from sb3_arena.zoo.runs.evaluation import evaluate
from sb3_arena.zoo.runs.run_folder import RunFolder, find_run
from tests.zoo_helpers import Counter, weights

pytest_plugins = ["tests.zoo_helpers"]
pytestmark = [pytest.mark.filterwarnings("ignore:No .* ended"), pytest.mark.usefixtures("in_empty_folder")]

RUN = Path("logs/cem/CartPole-v1_1")
CEM_RUN = "train --algo cem --env CartPole-v1 --seed 0"
SMALL_PPO = "train --algo ppo --env CartPole-v1 --seed 0 -params n_envs:2 n_steps:32 batch_size:64 n_epochs:1"


class StopAt(BaseCallback):
    def __init__(self, step: int):
        super().__init__()
        self.step = step

    def _on_step(self):
        return self.num_timesteps < self.step


class OwnPolicy(MlpPolicy):
    pass


def test_train_then_evaluate(cli):
    output = cli(CEM_RUN)
    assert f"Model: {RUN / 'CartPole-v1.zip'}" in output.out
    assert "\r" not in output.out + output.err
    files = {path.relative_to(RUN).as_posix() for path in RUN.rglob("*.*")} - {".lock"}
    settings = {f"CartPole-v1/{name}" for name in ("config.yml", "args.yml", "command.txt")}
    assert (
        files == {"CartPole-v1.zip", "best_model.zip", "checkpoint.zip", "0.monitor.csv", "evaluations.npz"} | settings
    )
    report = json.loads(cli("evaluate --algo cem --env CartPole-v1 --json").out)
    assert len(report["scores"]) == 100
    assert report["mean"] == np.mean(report["scores"]) >= 475


def test_the_saved_config_and_seed_repeat_a_run_however_often_it_is_evaluated(cli):
    cli("train --algo cem --env CartPole-v1 -n 3e3 --eval-freq -1 -params pop_size:8 policy:MlpPolicy")
    seed = yaml.safe_load((RUN / "CartPole-v1/args.yml").read_text())["seed"]
    cli(f"train --algo cem --env CartPole-v1 -conf {RUN}/CartPole-v1/config.yml --seed {seed} --eval-freq 500")
    first, second = (CEM.load(f"logs/cem/CartPole-v1_{number}/CartPole-v1") for number in (1, 2))
    assert first.pop_size == 8
    assert th.equal(weights(first), weights(second))


@pytest.mark.parametrize("n_envs", [1, 64])
def test_frequencies_are_in_timesteps(cli, n_envs):
    cli(f"{CEM_RUN} -n 2560 --eval-freq 640 --save-freq 1280 --eval-episodes 3 -params n_envs:{n_envs}")
    evaluations = np.load(RUN / "evaluations.npz")
    assert evaluations["timesteps"].tolist() == [640, 1280, 1920, 2560]
    assert evaluations["results"].shape == evaluations["ep_lengths"].shape == (4, 3)
    assert json.loads(cli(f"evaluate {RUN} --load-checkpoint 1280 --episodes 1 --json").out)["timesteps"] == 1280
    assert "It has: [1280, 2560]" in cli(f"evaluate {RUN} --load-checkpoint 7", 1).err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Did you mean 'train'?"),
        ("train --algo cem", "Say what to train"),
        ("train --algo cem --env CartPol-v1", "Did you mean 'CartPole-v1'?"),
        ("train --algo pppo --env CartPole-v1", "Did you mean 'ppo'?"),
        ("train --algo cem --env no_such_module:Env-v0", "No module named 'no_such_module'"),
        ("train --algo sac --env CartPole-v1", "Discrete(2) was provided"),
        (f"{CEM_RUN} --eval-frq 5", "Did you mean '--eval-freq'?"),
        (f"{CEM_RUN} -params popsize:3", "Did you mean 'pop_size'?"),
        (f"{CEM_RUN} -params pop_size:1", "at least 2"),
        (f"{CEM_RUN} -conf missing.yml", "Cannot read missing.yml"),
        (f"{CEM_RUN} -conf cemm", "Did you mean 'cem'?"),
        (f"{CEM_RUN} -n 0", "at least 1"),
        (f"{CEM_RUN} --eval-episodes 0", "at least 1"),
        (f"{CEM_RUN} --eval-env-kwargs max_episode_step:3", "Did you mean 'max_episode_steps'?"),
        (f"{CEM_RUN} --device gpu", "Cannot use the device 'gpu'"),
        (f"{CEM_RUN} -i missing.zip", "no model file missing.zip"),
        (f"{CEM_RUN} -params callback:StopTrainingOnMaxEpisodes", "max_episodes"),
        (f"{CEM_RUN} -params env_wrapper:TimeLimit", "max_episode_steps"),
        (f"{CEM_RUN} -params n_envs:1e30", "the limit is"),
        (f"{CEM_RUN} --eval-episodes 1e30", "the limit is"),
        (f"{CEM_RUN} --n-eval-envs 1e30", "the limit is"),
        (f"{CEM_RUN} --num-threads 1e9", "the limit is"),
        (f"{CEM_RUN} --vec-env subprok", "Did you mean 'subproc'?"),
        ("train --algo reinforce --env CartPole-v1 -params gradient_steps:1e12", "the limit is"),
        ("train --algo cem --env my_file.py", "module:Name-v0"),
        ("train --resume missing", "no run folder missing"),
        ("evaluate", "no runs in logs"),
    ],
)
def test_a_mistake_gets_one_line_and_makes_no_folder(cli, command, message):
    error = cli(command, 2 if any(word in command for word in ("trian", "frq", "subprok")) else 1).err
    assert message in error
    assert error.count("\n") == 1
    assert not list(Path().iterdir())


def test_env_kwargs_reach_evaluation_and_scores_are_taken_before_wrappers(cli):
    Path("config.yml").write_text(
        f"Counter-v0:\n  n_timesteps: 999\n  env_kwargs: {{length: '7'}}\n  env_wrapper: tests.zoo_helpers.Doubled\n"
        f"  frame_stack: 2\n  callback:\n    - {__name__}.StopAt:\n        step: 2e2\n  policy: {__name__}.OwnPolicy\n"
    )
    command = "train --algo cem --env tests.zoo_helpers:Counter-v0 -conf config.yml"
    assert "Trained for 200 steps" in cli(command).out
    assert "Score: 7.00" in cli("evaluate --episodes 2").out
    assert "Score: 9.00" in cli("evaluate --episodes 2 --env-kwargs length:9").out
    assert "Score: 21.00" in cli(f"{command} --eval-env-kwargs reward:3").out
    assert load_agent("logs/cem/Counter-v0_1").model.observation_space.shape == (2,)


@pytest.mark.parametrize("algo", ["a2c", "dqn", "sac", "td3", "ars", "ppo_lstm"])
def test_stock_algorithms_train_resume_and_evaluate(cli, algo):
    if algo in ("ars", "ppo_lstm"):
        pytest.importorskip("sb3_contrib")
    off_policy = "learning_starts: 50\nbuffer_size: 200\nbatch_size: 8\n"
    extra = {
        "a2c": "normalize: true\n",
        "td3": off_policy + "noise_type: ornstein-uhlenbeck\nnoise_std: 0.1\n",
        "ars": "n_delta: 1\n",
        "ppo_lstm": "n_steps: 20\nbatch_size: 20\nn_epochs: 1\n",
    }.get(algo, off_policy)
    Path("config.yml").write_text(f"learning_rate: lin_1e-3\npolicy_kwargs: dict(net_arch=[4])\n{extra}")
    env_id = "CartPole-v1" if algo == "dqn" else "Pendulum-v1"
    cli(f"train --algo {algo} --env {env_id} -conf config.yml -n 60 --env-kwargs max_episode_steps:10")
    run = find_run("logs").path
    cli(f"train --resume {run} -n 80")
    assert 0 <= load_agent(run).model._current_progress_remaining <= 0.25
    assert json.loads(cli("evaluate --episodes 2 --json").out)["timesteps"] == 80


def test_each_model_keeps_its_own_normalisation(cli):
    cli(f"{SMALL_PPO} normalize:true gamma:0.9 -n 128 --save-freq 64")
    run = Path("logs/ppo/CartPole-v1_1")
    for steps in 64, 128:
        with load_agent(run / f"rl_model_{steps}_steps.zip") as agent:
            env = agent.evaluation_env(1)
            assert (round(env.obs_rms.count), env.training, env.norm_reward) == (steps + 2, False, False)
    assert PPO.load(run / "best_model").num_timesteps == 128
    assert pickle.loads((run / "CartPole-v1/vecnormalize.pkl").read_bytes()).gamma == 0.9


@pytest.mark.parametrize("command", [f"{CEM_RUN} -params n_envs:2", f"{SMALL_PPO} learning_rate:lin_0.1"])
def test_continuing_from_a_model_keeps_its_counter(cli, command):
    cli(f"{command} -n 128 --eval-freq -1")
    cli(f"{command} -n 128 --eval-freq -1 -i {find_run('logs').final_model}")
    run = find_run("logs")
    assert (run.path.name, load_agent(run.path).model.num_timesteps) == ("CartPole-v1_2", 256)


@pytest.mark.parametrize(
    ("algo", "n_envs", "kept"), [("maddpg", 2, 80), ("maddpg", 1, 80), ("sac", 2, 80), ("sac", 1, 40)]
)
def test_continuing_from_a_model_keeps_its_replay(algo, n_envs, kept):
    config = Config(algo, "sb3_arena/Tennis-v0", {"n_timesteps": 40, "n_envs": 2, "buffer_size": 200})
    first = train(config, eval_freq=-1, verbose=0).folder
    buffer = train(config.overlay({"n_envs": n_envs}), trained_agent=first, eval_freq=-1, verbose=0).model.replay_buffer
    assert (buffer.n_added if algo == "maddpg" else buffer.size() * n_envs) == kept


def test_training_stops_at_the_target_score(cli):
    assert "Reached the target of 400" in cli(f"{CEM_RUN} -n 1e6 --target-score 400 --eval-freq 2000").out
    assert load_agent(RUN).model.num_timesteps < 50_000
    assert "Trained for 0 steps" in cli(f"train --resume {RUN}").out
    cli(f"train --resume {RUN} -n 50000 --eval-freq -1")
    assert load_agent(RUN).model.num_timesteps >= 50_000


def test_a_run_from_a_model_records_what_the_model_keeps(cli):
    cli(f"{CEM_RUN} -n 1000 --eval-freq -1 -params n_envs:2 n_eval_episodes:2 policy_kwargs:dict(net_arch=[5])")
    cli(f"{CEM_RUN} -n 1000 --eval-freq -1 -params n_envs:2 initial_std:3 -i {RUN}")
    assert "keeps its policy" in cli(f"{CEM_RUN} -params policy_kwargs.net_arch:[8] -i {RUN}", 1).err
    run = find_run("logs").path
    agent = load_agent(run)
    for name, value in {"n_eval_episodes": 2, "initial_std": 3, "policy_kwargs": {"net_arch": [5]}}.items():
        assert agent.config.values[name] == getattr(agent.model, name) == value
    steps = read_episodes(run)["steps"]
    assert steps[0] > 1000 and steps[-1] <= 2000


def test_a_run_can_start_from_a_model_outside_any_run_folder(cli):
    cli(f"{CEM_RUN} -n 500 --eval-freq -1 -params n_envs:2")
    find_run("logs").final_model.rename("agent.zip")
    cli(f"{CEM_RUN} -n 500 --eval-freq -1 -params n_envs:2 -i agent.zip")
    assert load_agent(find_run("logs").path).model.num_timesteps == 1000


def test_a_model_that_does_not_fit_the_run_gets_one_line(cli):
    cli(f"{CEM_RUN} -n 500 --eval-freq -1 -params frame_stack:2 n_envs:2")
    error = cli(f"{CEM_RUN} -i {RUN}", 1).err
    assert "spaces do not match" in error and error.count("\n") == 1


def test_only_the_checkpoint_holds_reinforces_episodes(cli):
    cli("train --algo reinforce --env CartPole-v1 -n 300 --eval-freq -1")
    run = find_run("logs")
    assert len(load_agent(run.checkpoint).model.store.steps) > 100
    assert len(load_agent(run.final_model).model.store.steps) == 0
    cli(f"train --algo reinforce --env CartPole-v1 -n 300 --eval-freq -1 -i {run.final_model}")
    assert len(load_agent(find_run("logs").checkpoint).model.store.steps) > 50


def test_a_resumed_run_logs_to_the_same_tensorboard_folder(cli):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    assert "ep_rew_mean" in cli(f"{CEM_RUN} -n 1000 -tb boards --verbose 2 -params n_envs:4").out
    cli(f"train --resume {RUN} -n 2000")
    (folder,) = Path("boards/CartPole-v1").iterdir()
    events = accumulator.EventAccumulator(str(folder)).Reload().Scalars("eval/mean_reward")
    assert [event.step for event in events] == [1000, 2000]


def test_runs_started_at_once_never_share_a_folder():
    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(lambda _: RunFolder.create("logs", "cem", "a/B-v0").path.name, range(64)))
    assert sorted(runs) == sorted(f"a-B-v0_{number}" for number in range(1, 65))


@pytest.mark.parametrize("algo", ["cem", "a2c"])
def test_nan_from_the_env_stops_training_and_saves_no_model(algo):
    with pytest.raises(FloatingPointError, match="rewards"):
        train(Config(algo, "Counter-v0", {"env_kwargs": {"reward": float("inf")}}), verbose=0)
    assert not list(Path().rglob("*.zip"))


def test_enjoy_stops_after_an_episode_of_one_step(cli):
    cli("train --algo reinforce --env Counter-v0 --env-kwargs length:1 -n 5 --verbose 0 --eval-freq -1")
    assert cli("enjoy --no-render").out == "Episode 1: score 1.00 in 1 steps\n"


def test_episodes_that_never_end_are_evaluated_once(cli, monkeypatch):
    monkeypatch.setattr("sb3_arena.zoo.runs.agent_base.evaluate", partial(evaluate, max_episode_steps=50))
    assert (
        "Score: 50.00 over 1 episode (1 cut"
        in cli("train --algo reinforce --env Counter-v0 --env-kwargs length:0 -n 5").out
    )
    assert "-y eval" in cli("plot -o curves.png", 1).err


def test_ars_stops_when_a_callback_says_so():
    pytest.importorskip("sb3_contrib")
    with Experiment(Config("ars", "CartPole-v1")) as experiment:
        assert experiment.learn(StopAt(25)).num_timesteps == 25


@pytest.mark.parametrize(
    ("words", "answer"),
    [
        ("train --help", "--conf-file"),
        (f"{CEM_RUN} -conf huge.yml", "n_envs is 1e+30, and the limit"),
        ("tune --algo cem --env CartPole-v1 -params n_envs:20000", "n_envs is 20,000, and the limit"),
    ],
)
def test_help_and_absurd_sizes_wait_for_nothing_heavy(words, answer):
    Path("huge.yml").write_text("default: {n_envs: 1e30}")
    command = [sys.executable, "-X", "importtime", "-m", "sb3_arena", *words.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert answer in result.stdout + result.stderr
    assert not {"torch", "numba", "optuna"} & {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


@pytest.mark.filterwarnings("ignore:No .* ended")
def test_a_shorter_form_of_the_id_is_still_the_runs_own_env(cli):
    cli("train --algo cem --env gymnasium:CartPole-v1 -n 100 --env-kwargs max_episode_steps:3 --eval-freq -1")
    for env_id in "CartPole", "CartPole-v1":
        assert json.loads(cli(f"evaluate logs/cem/CartPole-v1_1 --env {env_id} --json").out)["mean"] == 3
    assert json.loads(cli("evaluate --env CartPole-v1 --json").out)["env"] == "gymnasium:CartPole-v1"
    assert "is a model already" in cli("evaluate logs/cem/CartPole-v1_1/CartPole-v1.zip --load-best", 1).err


def test_bad_evaluation_settings_are_refused_before_training(cli):
    error = cli("train --algo cem --env CartPole-v1 -n 100 --eval-env-kwargs max_episode_steps:-5", 1).err
    assert "max_episode_steps" in error
    assert not Path("logs").exists()


def test_a_bug_of_ours_keeps_its_traceback(cli, monkeypatch):
    # Numpy cannot make a noise of this shape, and says so with a ValueError from our own line.
    monkeypatch.setattr(Config, "action_noise", ("normal", np.ones(3)))
    with pytest.raises(ValueError, match=r"^could not broadcast"):
        cli("train --algo td3 --env Pendulum-v1")


def test_a_run_that_fails_as_it_starts_leaves_no_folder(monkeypatch):
    monkeypatch.setattr(Counter, "reset", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(Config("a2c", "Counter-v0"), verbose=0)
    assert not list(Path().iterdir())


def test_a_run_of_another_algorithm_than_asked_for_is_never_opened(cli, monkeypatch):
    cli(f"{SMALL_PPO} -n 64 --eval-freq -1 --verbose 0")
    monkeypatch.setattr(PPO, "load", None)
    for command in "evaluate", "enjoy", "export":
        assert "is a run of ppo, not cem" in cli(f"{command} logs/ppo/CartPole-v1_1 --algo cem", 1).err


@pytest.mark.parametrize(
    ("callback", "steps"),
    [
        ({"StopTrainingOnRewardThreshold": {"reward_threshold": 5}}, 10),
        ({"StopTrainingOnRewardThreshold": {"reward_threshold": 6}}, 100),
        ({"StopTrainingOnNoModelImprovement": {"max_no_improvement_evals": 2}}, 40),
    ],
)
def test_sb3s_stop_early_callbacks_follow_the_evaluations(callback, steps):
    config = Config("cem", "Counter-v0", {"n_timesteps": 100, "n_envs": 1, "callback": callback})
    assert train(config, eval_freq=10, eval_episodes=2, verbose=0).model.num_timesteps == steps
    with pytest.raises(ValueError, match="--eval-freq must be above 0"):
        train(config, eval_freq=-1)


@pytest.mark.parametrize("algo", ["cem", "reinforce"])
def test_a_dict_env_trains_from_the_default_config(cli, algo):
    assert "Score: " in cli(f"train --algo {algo} --env Bits-v0 -n 50 --eval-episodes 2").out


@pytest.mark.parametrize("vec_env_wrapper", [True, False])
@pytest.mark.parametrize("algo", ["reinforce", "a2c"])
def test_any_normalising_wrapper_is_played_frozen_at_its_training_statistics(algo, vec_env_wrapper):
    wrapper = {"vec_env_wrapper": "VecNormalize"} if vec_env_wrapper else {"env_wrapper": "NormalizeObservation"}
    config = Config(algo, "Counter-v0", {"n_timesteps": 200, "n_envs": 2, "frame_stack": 2, **wrapper})
    run = train(config, eval_freq=-1, verbose=0).folder
    # VecNormalize does not see the last observation of an episode.
    seen = np.arange(5 if vec_env_wrapper else 6)
    with load_agent(run) as agent:
        env = agent.evaluation_env(1)
        first = env.reset().copy()
        agent.evaluate(1)
        assert env.reset().tolist() == first.tolist()
    assert first[0, -1] == pytest.approx(-seen.mean() / seen.std(), abs=0.03)
    with Experiment(config) as experiment:
        experiment.load(run / "checkpoint.zip", for_training=True)
        assert experiment.env.reset()[0, -1] == pytest.approx(first[0, -1], abs=0.05)


@pytest.mark.parametrize("algo", ["sac", "maddpg"])
def test_off_policy_algorithms_train_with_normalize_and_frame_stack(algo):
    values = {"n_timesteps": 20, "learning_starts": 10, "batch_size": 4, "buffer_size": 50, "n_envs": 1}
    config = Config(algo, "Pendulum-v1", {**values, "normalize": True, "frame_stack": 2})
    result = train(config.overlay({"env_kwargs.max_episode_steps": 5}), seed=1, eval_episodes=2, verbose=0)
    assert result.model._n_updates > 0
    with load_agent(result.folder, seed=1) as agent:
        assert agent.final_evaluation(2).scores.tolist() == result.evaluation.scores.tolist()
        assert agent.statistics()["observations/"]["mean"].shape == (6,)


def test_only_watching_makes_an_env_draw():
    config = Config("cem", "FrozenLake-v1", {"n_timesteps": 10, "n_envs": 1})
    result = train(config, eval_freq=-1, verbose=0)
    assert result.model.env.render_mode is None
    with load_agent(result.folder, watching="rgb_array") as agent:
        env = agent.evaluation_env(1)
        env.reset()
        assert env.get_images()[0].ndim == 3
    with Experiment(config.overlay({"env_wrapper": "AddRenderObservation"})) as experiment:
        assert len(experiment.training_env().observation_space.shape) == 3


@pytest.mark.parametrize("algo", ["reinforce", "a2c"])
def test_normalised_integers_are_not_rounded(monkeypatch, algo):
    monkeypatch.setattr(Counter, "observation_space", gym.spaces.Box(0, 9, (1,), np.uint16))
    config = Config(algo, "Counter-v0", {"n_timesteps": 100, "n_envs": 1, "normalize": True, "frame_stack": 2})
    with monkeypatch.context() as as_in_the_zoo:
        as_in_the_zoo.setattr("sb3_arena.zoo.runs.wrapping._standardized", lambda space, _: space)
        run = train(config, eval_freq=-1, verbose=0).folder
    assert resume(run, 200).model.observation_space.dtype == np.float32
    with load_agent(run) as agent:
        assert agent.evaluation_env(1).reset()[0, -1] == pytest.approx(-(2**0.5), abs=0.03)


@pytest.mark.parametrize(
    ("env_id", "values", "n_workers"),
    [
        ("Counter-v0", {}, 2),
        ("Counter-v0", {"n_workers": 1}, 1),
        ("Counter-v0", {"normalize": True}, 1),
        ("Counter-v0", {"env_kwargs": {"length": 2}}, 1),
        ("Counter-v0", {"callback": {f"{__name__}.StopAt": {"step": 999}}}, 1),
        ("CartPole-v1", {}, 1),
    ],
)
def test_cem_gets_every_core_where_that_pays(monkeypatch, env_id, values, n_workers):
    monkeypatch.setattr("sb3_arena.zoo.runs.training.usable_cores", lambda: 2)
    values = {"n_timesteps": 50, "env_kwargs": {"length": 20} if env_id == "Counter-v0" else {}, **values}
    result = train(Config("cem", env_id, values), eval_episodes=1, verbose=0)
    assert result.model.n_workers == load_agent(result.folder).config.values.get("n_workers", 1) == n_workers
    if n_workers > 1:
        assert resume(result.folder, 100).model.n_workers == 2
        assert read_episodes(result.folder)["steps"].tolist() == list(range(20, 101, 20))
        assert CEM.load(result.folder / "Counter-v0.zip").n_workers == 1
        watched = Config("cem", env_id, {**values, "callback": {f"{__name__}.StopAt": {"step": 999}}})
        assert train(watched, trained_agent=result.folder, eval_episodes=1, verbose=0).model.n_workers == 1


@pytest.mark.filterwarnings("ignore:.*nothing is learned yet")
def test_a_picture_too_small_for_the_cnn_is_read_by_the_mlp(cli, monkeypatch):
    spec = gym.envs.registration.EnvSpec("FakePictures-v0", "stable_baselines3.common.envs:FakeImageEnv")
    monkeypatch.setitem(gym.registry, spec.id, spec)
    for side, name in (35, "MlpPolicy"), (36, "CnnPolicy"):
        config = Config("reinforce", spec.id, {"env_kwargs": {"screen_height": side, "screen_width": 40}})
        with Experiment(config) as experiment:
            assert type(experiment.build().policy).__name__ == name
    error = cli("train --algo cem --env FakePictures-v0 --env-kwargs screen_height:7 -params policy:CnnPolicy", 1).err
    assert "Cannot make cem" in error and not Path("logs").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only a forked worker has the patched env")
def test_a_bug_in_a_worker_keeps_its_traceback_and_a_refusal_is_one_line(cli, monkeypatch):
    command = "train --algo cem --env Counter-v0 -n 1e5 -params n_workers:2"
    error = cli(f"{command} monitor_kwargs.info_keywords:[height]", 1).err
    assert "height" in error and "File" not in error
    monkeypatch.setattr(Counter, "step", lambda *_: int("x"))
    with pytest.raises(ValueError, match="invalid literal"):
        cli(command)


@pytest.mark.parametrize("flag", ["--seed 0,1,2", "-n 100,000", "-n 100k", "-n 1.5", "-n inf"])
def test_a_mistyped_count_is_told_how_to_write_one(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(f"{CEM_RUN} {flag}".split())
    assert f"'{flag.split()[1]}' is not a whole number. Write one as 100000" in capsys.readouterr().err
