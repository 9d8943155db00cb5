"""What differs on Windows and macOS, as far as Linux can imitate it."""

import errno
import io
import os
import random
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest

from sb3_arena.cli import main
from sb3_arena.common import files
from sb3_arena.common.files import FileInUseError, atomic_write
from sb3_arena.common.processes import is_dead_pipe, start_child
from sb3_arena.common.shell import shell_command
from sb3_arena.zoo import Config, load_agent, resume, train


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(files, "_PAUSES", (0, 0, 0))


def hold_open(monkeypatch, name, n_tries):
    """Refuse so many tries to replace the file, as Windows does while a program has it open."""
    replace, left = os.replace, [n_tries]

    def refusing(source, target):
        if os.path.basename(target) == name and left[0]:
            left[0] -= 1
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", refusing)


def test_a_file_that_is_held_open_is_waited_for(windows, monkeypatch, tmp_path):
    path = tmp_path / "table.csv"
    hold_open(monkeypatch, path.name, 3)
    with atomic_write(path) as file:
        file.write(b"first")
    hold_open(monkeypatch, path.name, 4)
    with pytest.raises(FileInUseError, match="holds it open"), atomic_write(path) as file:
        file.write(b"second")
    assert path.read_bytes() == b"first"
    assert list(tmp_path.iterdir()) == [path]


def test_a_run_outlasts_programs_that_hold_its_files_open(monkeypatch, tmp_path):
    config = Config("cem", "CartPole-v1", {"n_timesteps": 300, "n_envs": 4, "pop_size": 4, "n_top": 2})
    flags = {"seed": 0, "log_folder": tmp_path, "verbose": 0, "eval_freq": 100, "eval_episodes": 1}
    # Torch and numba must not take this for Windows.
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(files, "_PAUSES", ())
    hold_open(monkeypatch, "evaluations.npz", 1)
    hold_open(monkeypatch, "CartPole-v1.zip", 1)
    with pytest.warns(UserWarning, match="The run goes on"), pytest.raises(FileInUseError) as caught:
        train(config, **flags)
    assert "--resume" in caught.value.__notes__[-1]
    result = resume(tmp_path / "cem" / "CartPole-v1_1")
    assert (result.steps, load_agent(result.folder / "CartPole-v1.zip").model.num_timesteps) == (0, 300)


def test_a_name_that_the_console_cannot_show_does_not_end_a_command(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    flags = ["train", "--algo", "cem", "--env", "CartPole-v1", "-n", "100", "--eval-episodes", "1", "-f"]
    assert main([*flags, str(tmp_path / "\u5b9f\u9a13")]) == 0
    assert rb"\u5b9f" in sys.stdout.buffer.getvalue()


@pytest.mark.skipif(sys.platform == "win32", reason="asks for a POSIX process group")
def test_a_child_is_in_a_process_group_of_its_own():
    with start_child(["cat"], stdin=subprocess.PIPE) as child:
        assert os.getpgid(child.pid) == child.pid


def test_windows_is_asked_for_a_process_group_in_its_own_way(windows, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda command, **options: options)
    assert start_child(["game.exe"], cwd=".") == {"creationflags": 0x200, "cwd": "."}


def test_a_dead_pipe_is_told_from_a_full_disk():
    assert all(map(is_dead_pipe, [EOFError(), BrokenPipeError(), OSError(errno.EINVAL, "Invalid argument")]))
    assert not is_dead_pipe(OSError(errno.ENOSPC, "No space left on device"))


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"logs\cem\CartPole-v1_1", r"logs\cem\CartPole-v1_1"),
        (r"C:\My runs\it's", '"C:\\My runs\\it\'s"'),
        ("R&D\\", '"R&D\\\\"'),
        ('name:"a>b"', '"name:""a>b"""'),
        ("%PATH%", '""^%"PATH"^%""'),
        ("net_arch:[8,8]", '"net_arch:[8,8]"'),
        ("", '""'),
    ],
)
def test_commands_are_quoted_for_cmd(windows, word, quoted):
    assert shell_command(["sb3-arena", word]) == f"sb3-arena {quoted}"


@pytest.mark.skipif(sys.platform == "win32", reason="reads them as a POSIX shell does")
def test_commands_are_quoted_for_a_posix_shell():
    rng = random.Random(0)
    words = ["".join(rng.choices("a '\"$&\\%`", k=rng.randrange(6))) for _ in range(100)]
    assert shlex.split(shell_command(words)) == words
