import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch as th

from sb3_arena.zoo import Config, load_agent, resume, train
from sb3_arena.zoo.results.curves import read_episodes
from sb3_arena.zoo.runs.run_folder import RunFolder
from tests.zoo_helpers import SignalAt, weights

pytest_plugins = ["tests.zoo_helpers"]
pytestmark = [
    pytest.mark.filterwarnings("ignore:No .* ended"),
    pytest.mark.usefixtures("in_empty_folder"),
    pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals"),
]

ROOT = Path(__file__).parent.parent
RUN = Path("logs/cem/CartPole-v1_1")
CEM = Config("cem", "CartPole-v1", {"n_timesteps": 2000, "n_envs": 4, "pop_size": 6})
SHORT_EPISODES = {"env_kwargs": {"max_episode_steps": 30}}
WRAPPED = {"normalize": True, "frame_stack": 2, "learning_rate": "lin_0.01"}
CASES = [
    CEM,
    Config("reinforce", "Pendulum-v1", {"n_timesteps": 600, "n_envs": 3, **SHORT_EPISODES, **WRAPPED}),
    Config("reinforce", "sb3_arena/Pong-v0", {"n_timesteps": 600, "n_envs": 2, "policy": "PongPolicy"}).overlay(
        {"n_episodes": 1, "policy_kwargs.hidden_units": 8, "env_kwargs": {"sticky_actions": 0.25, "n_processes": 1}}
    ),
    Config("maddpg", "sb3_arena/Tennis-v0", {"n_timesteps": 600, "n_envs": 2, "learning_starts": 50}).overlay(
        {"policy_kwargs.net_arch": [8, 8], "batch_size": 8, "buffer_size": 200, "learning_rate": "lin_0.01"}
    ),
]


def python(code, *words, **kwargs):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen([sys.executable, "-c", code, *map(str, words)], env=environment, text=True, **kwargs)


def assert_same_run(first, second):
    assert th.equal(weights(load_agent(first).model), weights(load_agent(second).model))
    for column in "reward", "length", "steps":
        assert read_episodes(first)[column].tolist() == read_episodes(second)[column].tolist()


def test_a_run_resumed_in_a_new_process_ends_with_the_same_weights_and_log(capsys):
    pairs = []
    for number, config in zip([signal.SIGINT, signal.SIGTERM] * 2, CASES, strict=True):
        stop = {f"{SignalAt.__module__}.SignalAt": {"step": config.n_timesteps // 2 + 7, "number": int(number)}}
        whole = train(config, seed=3, eval_freq=-1, verbose=0)
        stopped = train(config.overlay({"callback": stop}), seed=3, eval_freq=-1, verbose=0)
        assert stopped.signal == number
        assert f"sb3-arena train --resume {stopped.folder}" in capsys.readouterr().err
        assert not th.equal(weights(whole.model), weights(load_agent(stopped.folder).model))
        pairs.append((whole.folder, stopped.folder))
    code = (
        "import sys, sb3_arena.cli\nfor run in sys.argv[1:]: assert not sb3_arena.cli.main(['train', '--resume', run])"
    )
    assert python(code, *(stopped for _, stopped in pairs)).wait(120) == 0
    for pair in pairs:
        assert_same_run(*pair)


# Forking spares each of the 50 trainers its imports. They save at every 8th step, so many kills land in a save.
KILLER = """
import os, random, signal, sys, time
from sb3_arena import CEM
from sb3_arena.zoo import resume
run, delays = sys.argv[1], random.Random(0)
resume(run, 4000)
for _ in range(50):
    before = os.stat(run + "/checkpoint.zip").st_mtime_ns
    if (child := os.fork()) == 0:
        try:
            resume(run, 10**9, eval_freq=200, save_freq=32)
        finally:
            os._exit(1)
    while delays.random() < 0.999 and os.stat(run + "/checkpoint.zip").st_mtime_ns == before:
        time.sleep(0.0002)
    time.sleep(delays.uniform(0, 0.02))
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    CEM.load(run + "/checkpoint.zip")
"""


def test_fifty_kills_lose_nothing():
    config = CEM.overlay(SHORT_EPISODES)
    train(config, seed=0, verbose=0)
    assert python(KILLER, RUN).wait(300) == 0
    reached = load_agent(RUN / "checkpoint.zip").model.num_timesteps
    assert reached > 4000
    resume(RUN, reached + 400, save_freq=-1)
    assert_same_run(RUN, train(config.overlay({"n_timesteps": reached + 400}), seed=0, verbose=0).folder)
    assert (np.diff(np.load(RUN / "evaluations.npz")["timesteps"]) > 0).all()
    assert not list(RUN.rglob("*.partial"))


def test_a_run_killed_before_its_first_checkpoint_starts_again():
    whole = train(CEM, seed=0, verbose=0).folder
    killed = train(CEM, seed=0, verbose=0).folder
    for model in killed.glob("*.zip"):
        model.unlink()
    resume(killed)
    assert_same_run(whole, killed)


@pytest.mark.parametrize(("algo", "room"), [("cem", 100), ("cem", 5000), ("a2c", 5000)])
def test_a_full_disk_leaves_the_last_checkpoint(cli, algo, room):
    import resource

    run = train(Config(algo, "CartPole-v1", {"n_timesteps": 100}), seed=0).folder
    checkpoint = (run / "checkpoint.zip").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        error = cli(f"train --resume {run} -n 200", 1).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in error
    assert error.count("\n") == 1
    assert (run / "checkpoint.zip").read_bytes() == checkpoint
    assert resume(run, 200).model.num_timesteps == 200


def test_ctrl_c_that_also_ends_the_env_workers_leaves_a_checkpoint():
    words = [
        "train",
        "--algo",
        "cem",
        "--env",
        "CartPole-v1",
        "-n",
        "1e9",
        "--vec-env",
        "subproc",
        "-params",
        "n_envs:1",
    ]
    code = "import sys, sb3_arena.cli; sys.exit(sb3_arena.cli.main())"
    process = python(code, *words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True)
    try:
        while not (RUN.exists() and len(read_episodes(RUN)["reward"]) > 1):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        error = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert process.returncode == 130
    assert error.endswith(f"Carry on with: sb3-arena train --resume {RUN}\n")
    assert "Traceback" not in error
    assert load_agent(RUN).model.num_timesteps > 0


def test_an_env_with_no_state_carries_on_from_new_episodes():
    config = Config("dqn", "FrozenLake-v1", {"n_timesteps": 100, "buffer_size": 1000, "learning_starts": 500})
    first = train(config, seed=0, verbose=0)
    run, stored = first.folder, first.model.replay_buffer.next_observations[:100]
    before = read_episodes(run)["steps"].tolist()
    buffer = resume(run, 200).model.replay_buffer
    assert (buffer.size(), len(buffer.rewards)) == (200, 1000)
    assert stored.any() and (buffer.next_observations[:100] == stored).all()
    after = read_episodes(run)["steps"].tolist()
    assert after[: len(before)] == before
    assert 100 < after[len(before)] <= 200


def test_what_cannot_be_resumed_says_why(cli):
    train(CEM, seed=0, verbose=0)
    with RunFolder.open(RUN).locked():
        assert "another process" in cli(f"train --resume {RUN}", 1).err
    assert "leave out --hyperparams" in cli(f"train --resume {RUN} -params n_top:2", 1).err
    assert "--seed cannot change" in cli(f"train --resume {RUN} --seed 2", 1).err
    assert "2,000 steps already" in cli(f"train --resume {RUN} -n 100", 1).err
    assert f"Did you mean '{RUN}'" in cli(f"train --resume {RUN}1", 1).err
    (RUN / "checkpoint.zip").write_bytes((RUN / "checkpoint.zip").read_bytes()[:500])
    assert "cut short" in cli(f"train --resume {RUN}", 1).err
    (RUN / "checkpoint.zip").unlink()
    assert "has no checkpoint" in cli(f"train --resume {RUN}", 1).err
    (RUN / "CartPole-v1.zip").unlink()
    log = (RUN / "0.monitor.csv").read_text()
    assert f"-i {RUN}/best_model.zip" in cli(f"train --resume {RUN}", 1).err
    assert (RUN / "0.monitor.csv").read_text() == log
    arguments = RUN / "CartPole-v1/args.yml"
    arguments.write_text(arguments.read_text().replace("format_version: 1", "format_version: 99"))
    assert "Upgrade sb3_arena" in cli(f"evaluate {RUN} --load-best", 1).err


def test_an_edit_that_a_resumed_run_would_ignore_is_refused(cli):
    train(CEM.overlay({"initial_std": 0.5}), seed=0, verbose=0)
    config = RUN / "CartPole-v1/config.yml"
    config.write_text(config.read_text().replace("initial_std: 0.5", "initial_std: 2"))
    assert "initial_std was 0.5" in cli(f"train --resume {RUN} -n 3000", 1).err


def test_a_damaged_best_model_is_replaced():
    train(CEM, seed=0, verbose=0)
    (RUN / "best_model.zip").write_bytes(b"PK")
    resume(RUN, 2400)
    assert load_agent(RUN / "best_model.zip").model.num_timesteps == 2400


def test_an_unfinished_extension_is_played_from_its_checkpoint():
    stop = {f"{SignalAt.__module__}.SignalAt": {"step": 3000, "number": int(signal.SIGINT)}}
    train(CEM.overlay({"callback": stop}), seed=0, eval_freq=-1, verbose=0)
    resume(RUN, 4000)
    assert load_agent(RUN).model.num_timesteps == 3000
    resume(RUN)
    assert RunFolder.open(RUN).pick_model().name == "CartPole-v1.zip"
