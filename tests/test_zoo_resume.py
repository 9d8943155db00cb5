import csv
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch as th

from sb3_arena.zoo import Config, load_agent, resume, train
from sb3_arena.zoo.results.records import read_episodes
from sb3_arena.zoo.runs.run_folder import RunFolder, find_run
from tests.zoo_helpers import Counter, SignalAt, weights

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
    for number, config in zip([signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGINT], CASES, strict=True):
        stop = {f"{SignalAt.__module__}.SignalAt": {"step": config.n_timesteps // 2 + 7, "number": int(number)}}
        whole = train(config, seed=3, eval_freq=-1, verbose=0)
        with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit) as raised:
            train(config.overlay({"callback": stop}), seed=3, eval_freq=-1, verbose=0)
        stopped = find_run("logs").path
        assert f"sb3-arena train --resume {stopped}" in capsys.readouterr().err + str(raised.value)
        assert number == signal.SIGINT or raised.value.code == 128 + number
        assert not th.equal(weights(whole.model), weights(load_agent(stopped).model))
        pairs.append((whole.folder, stopped))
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


def test_ctrl_c_spares_the_env_workers_whose_statistics_the_checkpoint_needs():
    command = "train --algo cem --env CartPole-v1 -n 1e9 --vec-env subproc"
    words = [*command.split(), "-params", "n_envs:1", "env_wrapper:NormalizeObservation"]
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
    arguments = RUN / "CartPole-v1/args.yml"
    arguments.write_text(arguments.read_text().replace("format_version: 3", "format_version: 99"))
    assert "Upgrade sb3_arena" in cli(f"evaluate {RUN} --load-best", 1).err


def test_an_edit_that_a_resumed_run_would_ignore_is_refused(cli):
    train(CEM.overlay({"initial_std": 0.5}), seed=0, verbose=0)
    config = RUN / "CartPole-v1/config.yml"
    config.write_text(config.read_text().replace("initial_std: 0.5", "initial_std: 2"))
    assert "initial_std was 0.5" in cli(f"train --resume {RUN} -n 3000", 1).err


def test_a_damaged_best_model_is_replaced():
    train(CEM, seed=0, verbose=0)
    (RUN / "best_model.zip").write_bytes(b"PK")
    with pytest.warns(UserWarning, match="best_model.zip.damaged"):
        resume(RUN, 2400)
    assert load_agent(RUN / "best_model.zip").model.num_timesteps == 2400


def test_an_unfinished_extension_is_played_from_its_checkpoint():
    stop = {f"{SignalAt.__module__}.SignalAt": {"step": 3000, "number": int(signal.SIGINT)}}
    train(CEM.overlay({"callback": stop}), seed=0, eval_freq=-1, verbose=0)
    with pytest.raises(KeyboardInterrupt):
        resume(RUN, 4000)
    os.utime(RUN / "checkpoint.zip", (0, 0))
    assert load_agent(RUN).model.num_timesteps == 3000
    resume(RUN)
    assert RunFolder.open(RUN).pick_model().name == "CartPole-v1.zip"


def test_an_exception_in_the_env_leaves_a_checkpoint(cli, monkeypatch):
    steps, step = iter(range(77)), Counter.step

    def failing(self, action):
        if next(steps, None) is None:
            raise ConnectionResetError("The simulator went away")
        return step(self, action)

    with monkeypatch.context() as patch:
        patch.setattr(Counter, "step", failing)
        error = cli("train --algo cem --env Counter-v0 -n 100 -params n_envs:1", 1).err
    run = find_run("logs").path
    assert error.endswith(f"went away. Carry on with: sb3-arena train --resume {run}\n")
    assert load_agent(run).model.num_timesteps == 77
    assert resume(run).model.num_timesteps == 100
    assert read_episodes(run)["steps"].tolist() == [*range(5, 76, 5), *range(82, 100, 5)]


@pytest.mark.parametrize("left", ["best_model.zip", "rl_model_1000_steps.zip", "CartPole-v1.zip"])
def test_a_run_with_no_checkpoint_carries_on_from_its_latest_model(left):
    train(CEM, seed=0, save_freq=1000, verbose=0)
    for model in set(RUN.glob("*.zip")) - {RUN / left}:
        model.unlink()
    steps, before = load_agent(RUN).model.num_timesteps, read_episodes(RUN)["steps"]
    assert resume(RUN, 2400).model.num_timesteps == 2400
    after = read_episodes(RUN)
    assert after["steps"][after["steps"] <= steps].tolist() == before[before <= steps].tolist()
    assert (np.diff(after["time"]) >= 0).all()


@pytest.mark.parametrize("name", ["checkpoint.zip", "evaluations.npz", "0.monitor.csv"])
@pytest.mark.parametrize("content", [b"PK\x03\x04\n\n1", b"a,b\n1,2\n3"])
def test_a_damaged_file_is_set_aside(name, content):
    train(CEM.overlay({"n_timesteps": 100}), seed=0, eval_episodes=1, verbose=0)
    (RUN / name).write_bytes(content)
    with pytest.warns(UserWarning, match="Carrying on without it"):
        assert resume(RUN, 200).model.num_timesteps == 200
    assert (RUN / f"{name}.damaged").read_bytes() == content


def test_with_room_for_the_model_alone_the_model_is_saved(cli):
    import resource

    command = "train --algo dqn --env CartPole-v1 -n 3000 --eval-freq -1 --verbose 0 -params learning_starts:3000"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        error = cli(f"{command} n_envs:50 train_freq:1 policy_kwargs.net_arch:[2]").err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "no past experience" in error
    run = find_run("logs")
    assert load_agent(run.final_model).model.num_timesteps >= 3000
    assert resume(run.path, 4000).model.num_timesteps >= 4000


def saved_by_git_on_windows(text):
    return text.replace("\n", "\r\n")


def sorted_in_a_spreadsheet(text):
    header, names, *rows = csv.reader(text.splitlines())
    quoted = [";".join(f'"{cell.replace(chr(34), 2 * chr(34))}"' for cell in header)]
    return "\ufeff" + "\r\n".join(quoted + [";".join(row) for row in [names, *sorted(rows)]]) + "\r\n"


@pytest.mark.parametrize("change", [saved_by_git_on_windows, sorted_in_a_spreadsheet])
def test_a_copied_run_resumes_as_the_original_would(change):
    config = CEM.overlay(SHORT_EPISODES)
    whole = train(config, seed=0, eval_freq=-1, verbose=0).folder
    half = train(config.overlay({"n_timesteps": 1000}), seed=0, eval_freq=-1, verbose=0).folder
    copy = Path(shutil.copytree(half, "elsewhere"))
    shutil.copy(whole / "0.monitor.csv", copy)  # As if it had been killed long after its checkpoint.
    for path in [*copy.glob("*.csv"), *copy.rglob("*.yml")]:
        path.write_bytes((change if path.suffix == ".csv" else saved_by_git_on_windows)(path.read_text()).encode())
    resume(copy, 2000)
    assert_same_run(whole, copy)


def test_the_latest_run_is_known_without_file_dates():
    runs = [train(Config(algo, "Counter-v0", {"n_timesteps": 5}), eval_freq=-1, verbose=0) for algo in ("cem", "a2c")]
    for path in runs[1].folder.rglob("*"):
        os.utime(path, (0, 0))
    assert find_run("logs").path == runs[1].folder


@pytest.mark.parametrize("buffer", ["DictReplayBuffer", "HerReplayBuffer"])
def test_a_checkpoint_holds_only_the_filled_part_of_a_dict_buffer(buffer):
    values = {"n_timesteps": 40, "buffer_size": 100_000, "learning_starts": 500, "replay_buffer_class": buffer}
    first = train(Config("dqn", "Bits-v0", values), seed=0, eval_freq=-1, verbose=0)
    assert (first.folder / "checkpoint.zip").stat().st_size < 200_000
    before, after = first.model.replay_buffer, resume(first.folder, 80).model.replay_buffer
    assert (after.size(), len(after.observations["observation"])) == (80, 100_000)
    assert (after.observations["observation"][:40] == before.observations["observation"][:40]).all()


HUNG = """
import ctypes, gymnasium, sb3_arena.cli, tests.zoo_helpers
def hang(*_):
    print("stuck", flush=True)
    lock, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
    libc.pthread_mutex_lock(lock), libc.pthread_mutex_lock(lock)  # No signal ends this wait.
tests.zoo_helpers.Counter.step = hang
sb3_arena.cli.main("train --algo a2c --env Counter-v0 --verbose 0".split())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc's locks")
def test_a_second_sigterm_ends_a_run_that_hangs_in_compiled_code():
    with python(HUNG, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == "stuck\n"
            process.terminate()
            time.sleep(1.5)
            assert process.poll() is None
            process.terminate()
            assert process.wait(30) == 143
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("version", "algo"),
    [(1, "dqn"), (1, "ppo"), *((version, algo) for version in (1, 2) for algo in ("cem", "reinforce", "maddpg"))],
)
def test_a_run_folder_of_an_earlier_format_opens_and_resumes(version, algo):
    shutil.unpack_archive(ROOT / f"tests/format_{version}/runs.zip", "logs")
    run = find_run("logs", algo)
    before, evaluations = read_episodes(run.path), dict(np.load(run.evaluations))
    scores = evaluations["results"][-1]
    with load_agent(run.path) as agent:
        assert agent.final_evaluation(len(scores)).scores == pytest.approx(scores, rel=1e-4)
        steps = agent.model.num_timesteps
    assert resume(run.path, 2 * steps).model.num_timesteps == 2 * steps
    after = read_episodes(run.path)
    assert after["reward"][: len(before["reward"])].tolist() == before["reward"].tolist()
    assert len(after["reward"]) > len(before["reward"])
    assert np.load(run.evaluations)["results"][:2].tolist() == evaluations["results"].tolist()
