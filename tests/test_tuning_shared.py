"""Separate commands on one study. Set SB3_ARENA_TEST_POSTGRES to a database's URL, with a password, to test on it."""

import multiprocessing
import os
import signal
import socket
import sys
import time
import uuid
from pathlib import Path

import optuna
import psutil
import pytest
from sqlalchemy import make_url

from sb3_arena.cli import main
from sb3_arena.tuning.database import parse_url
from sb3_arena.zoo.runs.workers import start_method
from tests.tuning_envs import DIAL, HANG_FILE
from tests.zoo_helpers import cli, in_empty_folder  # noqa: F401

pytestmark = pytest.mark.usefixtures("in_empty_folder")

POSTGRES = os.environ.get("SB3_ARENA_TEST_POSTGRES")
needs_postgres = pytest.mark.skipif(not POSTGRES, reason="SB3_ARENA_TEST_POSTGRES names no server")
FLAGS = (
    f"tune --algo cem --env {DIAL} -conf plain.yml --space space.yml "
    "--n-seeds 1 --eval-episodes 1 --n-final-seeds 2 --n-finalists 1"
)


def command(flags, log, hangs):
    os.environ[HANG_FILE] = "hanging" if hangs else ""
    sys.stdout = sys.stderr = open(log, "w", buffering=1)  # noqa: SIM115
    sys.exit(main(f"{FLAGS} {flags}".split()))


@pytest.fixture
def start():
    """Starts the command in a process of its own. With `hangs`, its first trial never ends."""
    Path("plain.yml").write_text("{n_timesteps: 8, n_envs: 1, pop_size: 2, n_top: 1}")
    Path("space.yml").write_text("env_kwargs.level: {low: 1, high: 10}")
    started = []

    def run(flags, hangs=False):
        log = f"{len(started)}.log"
        started.append(multiprocessing.get_context(start_method(1)).Process(None, command, log, (flags, log, hangs)))
        started[-1].start()
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.join()


def output_of(process):
    wait_for(lambda: not process.is_alive())
    return Path(process.name).read_text()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def hanging_worker():
    wait_for(lambda: Path("hanging").exists() and Path("hanging").read_text())
    return psutil.Process(int(Path("hanging").read_text()))


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@needs_postgres
def test_commands_share_a_postgresql_study_and_outlive_one_that_is_killed(start):
    name = f"test-{uuid.uuid4().hex}"
    flags = f"--storage {POSTGRES} --study-name {name} --n-trials 16 --lost-after 3"
    doomed = start(f"{flags} -f doomed", hangs=True)
    worker = hanging_worker()
    survivors = [start(f"{flags} -f machine{number}") for number in (1, 2)]
    url = parse_url(POSTGRES).render_as_string(hide_password=False)
    study = optuna.load_study(study_name=name, storage=url)
    wait_for(lambda: sum(trial.state.is_finished() for trial in study.get_trials(deepcopy=False)) == 15)
    before = study.trials
    assert before[0].state.name == "RUNNING"
    doomed.kill()
    outputs = [output_of(process) for process in (doomed, *survivors)]
    assert [process.exitcode for process in survivors] == [0, 0], outputs
    wait_for(lambda: has_ended(worker))

    lost, *others, retry = study.trials
    assert others == before[1:] and len({trial.params["env_kwargs.level"] for trial in before}) == 16
    assert lost.state.name == "FAIL" and retry.value is not None
    assert retry.params == lost.params and retry.system_attrs["retry_history"] == [0]
    assert len({path.read_text() for path in Path().glob("machine?/studies/*/best.yml")}) == 1
    fresh = optuna.load_study(study_name=f"{name}, fresh seeds", storage=url)
    assert [trial.state.name for trial in fresh.trials] == ["COMPLETE"] * 8

    password = make_url(POSTGRES).password
    assert not any(password in text for text in outputs)
    assert not any(password.encode() in path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert password not in repr([study.user_attrs, study.trials])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_the_same_command_takes_up_the_trial_that_was_cut_off(start, cli, number):  # noqa: F811
    stopped = start("--n-trials 3", hangs=True)
    worker = hanging_worker()
    if number == signal.SIGINT:  # A console sends Ctrl-C to the workers too, and on Windows they cannot leave it.
        worker.send_signal(number)
    os.kill(stopped.pid, number)
    output = output_of(stopped)
    wait_for(lambda: has_ended(worker))
    cli(f"{FLAGS} --n-trials 3 --lost-after 3")
    trials = optuna.load_study(study_name="cem-Dial-v0", storage="sqlite:///logs/studies/cem-Dial-v0/study.db").trials
    if number != signal.SIGKILL:
        assert stopped.exitcode == 130 and "The same command carries on" in output
        assert [trial.state.name for trial in trials] == ["COMPLETE"] * 3
    else:
        assert [trial.state.name for trial in trials] == ["FAIL"] + ["COMPLETE"] * 3
        assert [trial.params for trial in trials].count(trials[0].params) == 2


def test_a_second_signal_ends_a_command_whose_worker_is_deaf(start, monkeypatch):
    monkeypatch.setattr("sb3_arena.zoo.runs.workers._SECONDS_TO_EXIT", 600)
    stopped = start("--env-kwargs fault:deaf", hangs=True)
    worker = hanging_worker()
    stopped.terminate()
    study = optuna.load_study(study_name="cem-Dial-v0", storage="sqlite:///logs/studies/cem-Dial-v0/study.db")
    wait_for(lambda: study.trials[0].state.name == "WAITING")
    time.sleep(0.5)  # Until it waits for the worker.
    stopped.terminate()
    assert "The same command carries on" in output_of(stopped)
    wait_for(lambda: has_ended(worker))


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:{{hunter2}}@127.0.0.1:{port}/db",
        "postgres://me@127.0.0.1:{port}/db?password=hunter2",
        "postgresql://me:x@hunter2@127.0.0.1:{port}/db",
        "postgresql://me:hunter2/db",
        "postgresql:/me:hunter2@127.0.0.1:{port}/db",
        "postgrsql://me:hunter2@127.0.0.1:{port}/db",
    ],
)
def test_no_error_shows_the_password(cli, url):  # noqa: F811
    with socket.socket() as refusing:  # Bound but not listening.
        refusing.bind(("127.0.0.1", 0))
        output = cli(f"tune --algo cem --env CartPole-v1 --storage {url.format(port=refusing.getsockname()[1])}", 1)
    assert "--storage" in output.err and "hunter2" not in output.out + output.err
    assert not list(Path().iterdir())


@needs_postgres
def test_a_wrong_password_is_named_but_not_shown(cli):  # noqa: F811
    url = make_url(POSTGRES).set(password="hunter2").render_as_string(hide_password=False)
    error = cli(f"tune --algo cem --env CartPole-v1 --storage {url}", 1).err
    assert "password authentication failed" in error and "hunter2" not in error
