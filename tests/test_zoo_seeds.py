"""Several runs side by side, and the steps at which a run is evaluated."""

import shlex
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th

from sb3_arena.common import cores
from sb3_arena.common.threads import torch_threads
from sb3_arena.zoo import Config, Experiment, load_agent, resume, train, train_seeds
from sb3_arena.zoo.results.records import read_episodes
from sb3_arena.zoo.runs import training
from sb3_arena.zoo.runs.history import read_history
from sb3_arena.zoo.runs.run_folder import runs_under
from tests.zoo_helpers import Counter, weights

pytest_plugins = ["tests.zoo_helpers"]
pytestmark = [pytest.mark.usefixtures("in_empty_folder"), pytest.mark.filterwarnings("error:No generation ended")]

FLAGS = "train --algo cem --env CartPole-v1 -n 1000 --eval-freq -1"


def assert_same_weights(folder, result):
    with load_agent(folder) as agent:
        assert th.equal(weights(agent.model), weights(result.model))


def with_callback(name, **arguments):
    Path("config.yml").write_text(
        f"default: {{n_envs: 2, pop_size: 4, callback: [tests.zoo_helpers.{name}: {arguments}]}}"
    )
    return f"{FLAGS} -conf config.yml"


def test_each_seed_gets_a_folder_and_the_weights_that_it_gets_alone(cli):
    output = cli(f"{FLAGS} --seed 5 3 4 --n-jobs 2 -params pop_size:6 -tb board").out
    runs = runs_under("logs")
    assert [run.read_arguments()["seed"] for run in runs] == [5, 3, 4]
    assert len(list(Path("board/CartPole-v1").iterdir())) == 3
    for run, seed in zip(runs, [5, 3, 4], strict=True):
        assert f"{run.path}: seed {seed}, 1,0" in output
        assert_same_weights(run.path, train(training.read_config(run), seed=seed, log_folder="alone", verbose=0))


def test_cems_workers_do_not_change_the_weights(monkeypatch):
    monkeypatch.setattr(training, "usable_cores", lambda: 3)
    config = Config(
        "cem", "CartPole-v1", {"n_timesteps": 600, "pop_size": 6, "env_wrapper": "tests.zoo_helpers.Doubled"}
    )
    together = train_seeds(config, [0, 1], n_jobs=2, verbose=0, eval_freq=-1)
    alone = train(config, seed=1, verbose=0, eval_freq=-1)
    assert [training.read_config(run).values["n_workers"] for run in runs_under("logs")] == [2, 2, 3]
    assert_same_weights(together[1].folder, alone)


def test_new_interpreters_get_the_users_env_and_torchs_threads():
    """Workers start so on Windows and macOS. PPO's first weights depend on the number of threads."""
    gym.register("Unknown-v0", Counter, disable_env_checker=True)
    config = Config("ppo", "Unknown-v0", {"n_timesteps": 64, "n_steps": 64, "n_epochs": 1})
    with torch_threads(2):
        together = train_seeds(config, [0, 1], n_jobs=1, verbose=0)
        assert_same_weights(together[1].folder, train(config, seed=1, verbose=0))
    assert together[0].evaluation.mean == 5


@pytest.mark.parametrize("printed", [True, False])
def test_one_ctrl_c_stops_them_all_and_one_command_carries_them_on(cli, printed):
    command = with_callback("CtrlC", step=500)
    advice = cli(f"{command} --seed 1 0 2 --n-jobs 2", 130).err.partition("Carry on with: ")[2]
    runs = runs_under("logs")
    assert shlex.split(advice) == ["sb3-arena", "train", "--resume", *(str(run.path) for run in runs)]
    assert [run.checkpoint.exists() for run in runs] == [True, True, False]
    Path("no more").touch()
    cli(advice.removeprefix("sb3-arena") if printed else "train --resume logs")
    for run in runs:
        seed = run.read_arguments()["seed"]
        assert_same_weights(run.path, train(training.read_config(run), seed=seed, log_folder="alone", verbose=0))
    assert "have finished" in cli("train --resume logs", 1).err


def test_an_interrupted_resume_passes_its_flags_on_to_runs_that_had_not_started(cli):
    cli(f"{with_callback('CtrlC', step=1500)} --seed 0 1 --verbose 0")
    advice = cli("train --resume logs -n 2000 --until-solved 400 -P --n-jobs 1", 130).err.partition("Carry on with: ")[
        2
    ]
    Path("no more").touch()
    output = cli(advice.removeprefix("sb3-arena")).out
    assert [load_agent(run.path).model.num_timesteps for run in runs_under("logs")] == [2000, 2000]
    assert output.count("Not solved") == output.count("The threshold is 400") == 2


@pytest.mark.parametrize(("dies", "message"), [(False, "The robot is unplugged"), (True, "died with exit code 9")])
def test_a_seed_that_fails_does_not_stop_the_others(cli, dies, message):
    error = cli(f"{with_callback('FailsOnSeed', seed=0, dies=dies)} --seed 0 1 --n-jobs 1", 1).err
    assert f"{message}. Seed 0 failed" in error
    assert runs_under("logs")[-1].is_finished()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seed 1 2 1", "Seed 1 is given 2 times"),
        ("--seed 1 -1", "at least 0"),
        ("--seed 1 2 --n-jobs 0", "--n-jobs must be"),
        ("--seed 1 2 -params n_top:99", "cannot exceed pop_size"),
    ],
)
def test_bad_input_is_one_line_and_leaves_no_folder(cli, flags, message):
    (line,) = cli(f"{FLAGS} {flags}", 1).err.splitlines()
    assert message in line
    assert not Path("logs").exists()


@pytest.mark.parametrize(
    ("n_cores", "n_jobs", "size"), [(2, 2, 2), (2, 3, 3), (2, 4, 2), (2, 7, 2), (8, 3, 3), (4, 10, 5)]
)
def test_no_core_idles_through_a_last_round(monkeypatch, n_cores, n_jobs, size):
    monkeypatch.setattr(cores, "usable_cores", lambda: n_cores)
    assert cores.how_many_at_once(n_jobs) == size


def evaluated_at(result):
    return list(read_history(result.folder / "evaluations.npz"))


def test_the_clock_does_not_decide_when_a_run_is_evaluated(monkeypatch):
    config = Config(
        "cem", "Pendulum-v1", {"n_timesteps": 20_000, "n_envs": 50, "env_kwargs": {"max_episode_steps": 20}}
    )
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    assert evaluated_at(train(config, seed=0, verbose=0)) == list(range(1000, 20_001, 1000))


def test_recorded_seconds_leave_out_the_evaluations(monkeypatch):
    now, evaluate, hours = time.time, Experiment.periodic_evaluation, []
    monkeypatch.setattr(time, "time", lambda: now() + 3600 * len(hours))
    monkeypatch.setattr(Experiment, "periodic_evaluation", lambda *args: hours.append(1) or evaluate(*args))
    config = Config("reinforce", "Counter-v0", {"n_timesteps": 60, "n_episodes": 1})
    folder = train(config, eval_freq=20, eval_episodes=1, verbose=0).folder
    assert len(hours) == 2
    assert 0 < read_episodes(folder)["time"].max() <= np.load(folder / "evaluations.npz")["seconds"].max() < 3600


def test_dear_evaluations_are_spread_out_but_still_make_a_curve():
    config = Config("cem", "Counter-v0", {"n_timesteps": 20_000, "n_envs": 20, "env_kwargs": {"length": 50}})
    result = train(config, seed=0, verbose=0)
    assert evaluated_at(result) == [1000, 5000, 9000, 13_000, 17_000, 20_000]
    assert evaluated_at(resume(result.folder, 20_020, verbose=0))[-2:] == [20_000, 20_020]
