"""enjoy, monitor files and the progress display."""

import csv
import io
import re
import sys
from pathlib import Path

import pytest

from sb3_arena.zoo import Config, train
from sb3_arena.zoo.results.records import read_episodes
from sb3_arena.zoo.runs import progress, run_folder
from sb3_arena.zoo.runs.monitor_file import read_monitor_file

pytest_plugins = ["tests.zoo_helpers"]
pytestmark = [pytest.mark.filterwarnings("ignore:No .* ended"), pytest.mark.usefixtures("in_empty_folder")]

TENNIS = Config("maddpg", "sb3_arena/Tennis-v0", {"n_timesteps": 200, "learning_starts": 150, "batch_size": 8})
PONG = Config("reinforce", "sb3_arena/Pong-v0", {"n_timesteps": 150, "policy": "PongPolicy", "n_episodes": 1})
CARTPOLE = Config("cem", "CartPole-v1", {"n_timesteps": 1000, "pop_size": 6})
PENDULUM = Config("cem", "Pendulum-v1", {"n_timesteps": 1000, "pop_size": 4, "env_kwargs": {"max_episode_steps": 20}})


def trained(config, seed=0):
    return train(config, seed=seed, eval_freq=-1, verbose=0).folder


@pytest.mark.parametrize("config", [CARTPOLE, PONG, TENNIS], ids=lambda config: config.env_id)
def test_enjoy_writes_a_moving_gif_and_mp4(cli, config):
    image, ffmpeg = pytest.importorskip("PIL.Image"), pytest.importorskip("imageio_ffmpeg")
    trained(config)
    cli("enjoy -n 60 -o out/agent.gif --scale 0.5")
    with image.open("out/agent.gif") as gif:
        assert gif.n_frames >= 8  # Equal frames would be merged.
    cli("enjoy -n 24 -o agent.mp4")
    _, *frames = ffmpeg.read_frames("agent.mp4")
    assert len(frames) == 24
    assert frames[0] != frames[-1]


def test_enjoy_shows_a_window_or_only_scores(cli, monkeypatch):
    import pygame

    trained(PENDULUM)
    scores = cli("enjoy --no-render --episodes 2").out
    assert re.fullmatch(r"(Episode \d: score -[\d.]+ in 20 steps\n){2}", scores)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    shown = []
    monkeypatch.setattr(
        pygame.display, "flip", lambda: shown.append(pygame.surfarray.array3d(pygame.display.get_surface()))
    )
    assert cli("enjoy --episodes 2 --fps 1000").out == scores
    assert len(shown) == 39
    assert (shown[0] != shown[10]).any()
    monkeypatch.setattr(pygame.event, "get", lambda: [pygame.event.Event(pygame.QUIT)])
    cli("enjoy")
    assert ".mp4 or .gif" in cli("enjoy -o agent.avi", 1).err


@pytest.mark.parametrize(
    ("env_id", "episodes", "least"),
    [("CartPole-v1", 10, 475), ("ALE/Pong-v5", 1, 10), ("sb3_arena/Pong-v0", 2, 19), ("sb3_arena/Tennis-v0", 10, 2)],
)
def test_the_shipped_agents_play_well(cli, env_id, episodes, least):
    printed = cli(f"evaluate --pretrained --env {env_id} --episodes {episodes}").out
    assert float(re.search(r"Score: (\S+)", printed)[1]) >= least


def test_pretrained_agents_are_found_by_env(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(run_folder, "PRETRAINED", tmp_path / "shipped")
    for config in CARTPOLE, PENDULUM:
        train(config, log_folder=tmp_path / "shipped", verbose=0)
    assert "CartPole-v1.zip" in cli("enjoy --pretrained --env CartPole-v1 --no-render").err
    assert "Did you mean 'Pendulum-v1'" in cli("enjoy --pretrained --env Pendulum-v0", 1).err
    cli("export --pretrained --env CartPole-v1 --format pth")
    assert Path("checkpoint_actor.pth").is_file()


def test_monitor_files_of_several_envs_are_merged_by_time():
    Path("0.monitor.csv").write_text('#{"t_start": 101}\nr,l,t\n1,10,1\n3,30,3\n5,5')
    Path("1.monitor.csv").write_text('#{"t_start": 100}\r\nr,l,t\r\n2,20,3\r\n')
    Path("2.monitor.csv").write_text('#{"t_start": 100}\nr,l,t\n')
    episodes = {name: column.tolist() for name, column in read_episodes(Path()).items()}
    assert (episodes["reward"], episodes["steps"], episodes["time"]) == ([1, 2, 3], [10, 30, 60], [2, 3, 4])


MONITOR = """\
#{"t_start": 100.5, "env_id": "Maze-v0"}
r,l,t,timesteps,note
1.5,10,0.25,10,"a, b"
-3.0,20,0.5,30,c
2.0,5,0.75,30,d
0.0,100,1.25,130,e
"""


def resaved(order=range(6), delimiter=",", decimal=".", quoting=csv.QUOTE_MINIMAL):
    """As a spreadsheet writes it: the first line as cells too, every row padded, and Windows line ends."""
    header, *rows = csv.reader(MONITOR.splitlines())
    rows = [header, *([cell.replace(".", decimal) for cell in row] for row in rows), []]
    csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(
        (rows[number] + [""] * 7)[:7] for number in order
    )
    return text.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        MONITOR,
        "\ufeff" + MONITOR,
        MONITOR.strip(),
        "sep=,\nMy first run\n" + MONITOR,
        MONITOR + "7.0,9,1.5",
        MONITOR.replace("\n", "\r"),
        resaved(),
        resaved([0, 1, 2, 6, 3, 4, 5, 6]),
        resaved([0, 1, 4, 2, 5, 3]),
        resaved([3, 5, 2, 4, 0, 1]),
        resaved(delimiter=";", decimal=","),
        resaved(delimiter="\t"),
        resaved(decimal=",", quoting=csv.QUOTE_ALL),
    ],
    ids=range(13),
)
def test_a_monitor_file_reads_alike_after_a_spreadsheet(text):
    Path("0.monitor.csv").write_bytes(text.encode())
    header, columns = read_monitor_file(Path("0.monitor.csv"))
    assert header == {"t_start": 100.5, "env_id": "Maze-v0"}
    assert {name: column.tolist() for name, column in columns.items()} == {
        "r": [1.5, -3, 2, 0],
        "l": [10, 20, 5, 100],
        "t": [0.25, 0.5, 0.75, 1.25],
        "timesteps": [10, 30, 30, 130],
        "note": ["a, b", "c", "d", "e"],
    }


def test_a_row_cut_within_its_step_is_left_out():
    Path("0.monitor.csv").write_text('#{"t_start": 1}\nr,l,t,timesteps\n1,20,0.5,20\n2,100,1.5,12')
    assert read_episodes(Path())["steps"].tolist() == [20]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("1.5,", '"1,500",', "'1,500'"), (",130,", ",1.300,", "thousands separator"), ("r,l", "score,n", "columns r, l")],
)
def test_an_ambiguous_monitor_file_is_refused(old, new, message):
    Path("0.monitor.csv").write_text(MONITOR.replace(old, new))
    with pytest.raises(ValueError, match=rf"0\.monitor\.csv is damaged.*{message}"):
        read_episodes(Path())


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_progress_is_a_bar_in_a_terminal_and_lines_in_a_pipe(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    train(CARTPOLE)
    lines = capsys.readouterr().err.splitlines(keepends=True)
    assert re.fullmatch(r"1,000/1,000 steps, score [\d.]+, [\d,]+ steps/s, 00:00 left\n", lines[-1])
    monkeypatch.setattr(sys, "stderr", Terminal())
    train(CARTPOLE)
    assert re.search(r"\r100%\|.*score [\d.]+.* left", sys.stderr.getvalue())
