import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
import yaml
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_arena import CEM
from sb3_arena.cem.policies import MlpPolicy
from sb3_arena.zoo import Config, Experiment, evaluate, load_agent, train
from sb3_arena.zoo.results.curves import read_episodes
from sb3_arena.zoo.runs.evaluation import seeded_play
from sb3_arena.zoo.runs.run_folder import RunFolder, find_run
from tests.zoo_helpers import weights

pytest_plugins = ["tests.zoo_helpers"]
pytestmark = [pytest.mark.filterwarnings("ignore:No .* ended"), pytest.mark.usefixtures("in_empty_folder")]

RUN = Path("logs/cem/CartPole-v1_1")
CEM_RUN = "train --algo cem --env CartPole-v1 --seed 0"
SMALL_PPO = "train --algo ppo --env CartPole-v1 --seed 0 -params n_envs:2 n_steps:32 batch_size:64 n_epochs:1"


class Counter(gym.Env):
    """Pays `reward` on each of `length` steps."""

    observation_space = gym.spaces.Box(0, np.inf, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length: int = 5, reward: float = 1.0):
        self.length, self.reward = length, reward

    def reset(self, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.full(1, self.steps, np.float32), self.reward, self.steps == self.length, False, {}


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class StopAt(BaseCallback):
    def __init__(self, step: int):
        super().__init__()
        self.step = step

    def _on_step(self):
        return self.num_timesteps < self.step


class OwnPolicy(MlpPolicy):
    pass


gym.register("Counter-v0", Counter, disable_env_checker=True)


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
        ("train --resume missing", "no run folder missing"),
        ("evaluate", "no runs in logs"),
    ],
)
def test_a_mistake_gets_one_line_and_makes_no_folder(cli, command, message):
    error = cli(command, 2 if "trian" in command or "frq" in command else 1).err
    assert message in error
    assert error.count("\n") == 1
    assert not list(Path().iterdir())


def test_env_kwargs_reach_evaluation_and_scores_are_taken_before_wrappers(cli):
    Path("config.yml").write_text(
        f"Counter-v0:\n  n_timesteps: 999\n  env_kwargs: {{length: '7'}}\n  env_wrapper: {__name__}.Doubled\n"
        f"  frame_stack: 2\n  callback:\n    - {__name__}.StopAt:\n        step: 2e2\n  policy: {__name__}.OwnPolicy\n"
    )
    command = f"train --algo cem --env {__name__}:Counter-v0 -conf config.yml"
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
    cli(f"{CEM_RUN} -n 1000 --eval-freq -1 -params n_envs:2 n_eval_episodes:2 policy_kwargs.net_arch:[5]")
    cli(f"{CEM_RUN} -n 1000 --eval-freq -1 -params n_envs:2 initial_std:3 policy_kwargs.net_arch:[8] -i {RUN}")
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


class Idle:
    policy = None

    def predict(self, observations, *_):
        return np.zeros(len(observations), int), None


def counters(*lengths):
    return DummyVecEnv([lambda length=length: Monitor(Counter(length)) for length in lengths])


def test_evaluation_does_not_favour_short_episodes():
    assert sorted(evaluate(Idle(), counters(1, 10), 5).scores) == [1, 1, 1, 10, 10]


def test_evaluation_cuts_endless_episodes():
    result = evaluate(Idle(), counters(-1, 6), 4, max_episode_steps=6)
    assert (result.scores.tolist(), result.n_cut) == ([6, 6, 6, 6], 2)


def test_atari_is_scored_on_whole_fresh_games_and_not_on_lives():
    values = {"n_envs": 2, "env_wrapper": ["EpisodicLifeEnv", "FireResetEnv"], "env_kwargs": {"obs_type": "ram"}}
    with Experiment(Config("cem", "ALE/Breakout-v5", values)) as experiment:
        experiment.build()
        first, again = experiment.evaluate(2), experiment.evaluate(2)
    assert first.lengths.tolist() == again.lengths.tolist()
    assert first.lengths.min() > 100  # A life lasts about 25 steps, and a game has five.


def test_evaluation_has_its_own_episodes_and_repeats_them():
    with Experiment(Config("ppo", "Pendulum-v1", {"n_envs": 4, "env_kwargs": {"max_episode_steps": 3}})) as experiment:
        experiment.build()
        first, again, other = (experiment.evaluate(4, seed, deterministic=False).scores for seed in (0, 0, 1))
        assert first.tolist() == again.tolist()
        assert not set(first) & set(other)
        with seeded_play(experiment.model, experiment.evaluation_env(4), experiment.seed):
            assert not np.isin(experiment.evaluation_env(4).reset(), experiment.env.reset()).any()
    assert not list(Path().iterdir())


@pytest.mark.parametrize("algo", ["cem", "a2c"])
def test_nan_from_the_env_stops_training_and_saves_no_model(algo):
    with pytest.raises(FloatingPointError, match="rewards"):
        train(Config(algo, "Counter-v0", {"env_kwargs": {"reward": float("inf")}}), verbose=0)
    assert not list(Path().rglob("*.zip"))


def test_ars_stops_when_a_callback_says_so():
    pytest.importorskip("sb3_contrib")
    with Experiment(Config("ars", "CartPole-v1")) as experiment:
        assert experiment.learn(StopAt(25)).num_timesteps == 25


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "sb3_arena", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--conf-file" in result.stdout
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


def test_evaluation_refuses_an_env_with_no_monitor():
    with pytest.raises(ValueError, match="VecMonitor"):
        evaluate(Idle(), DummyVecEnv([Counter]), 1, max_episode_steps=20)
