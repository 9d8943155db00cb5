"""compare and plot."""

import csv
import html
import io
import math
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from sb3_arena.common.statistics import bootstrap_interval, interquartile_mean
from sb3_arena.zoo import Config, compare, evaluate, plot, resume, train
from sb3_arena.zoo.configs.yaml_file import read_yaml
from sb3_arena.zoo.results.curves import Curve, mean_and_interval, smooth
from sb3_arena.zoo.results.groups import group_seeds
from sb3_arena.zoo.results.records import as_numbers
from sb3_arena.zoo.results.tables import Column, as_csv, as_latex, as_markdown, as_plain_text, printable
from sb3_arena.zoo.runs.run_folder import RunFolder, runs_under, select_runs

pytest_plugins = ["tests.zoo_helpers"]
pytestmark = [pytest.mark.filterwarnings("ignore:No .* ended"), pytest.mark.usefixtures("in_empty_folder")]

TESTS = Path(__file__).parent
CARTPOLE = Config("cem", "CartPole-v1", {"n_timesteps": 300, "n_envs": 4, "pop_size": 4, "n_top": 2})


def write_evaluations(path, steps, scores, **more):
    columns = {name: np.array(x, float)[:, None] for name, x in {"results": scores, **more}.items()}
    np.savez(path / "evaluations.npz", timesteps=steps, ep_lengths=np.ones((len(steps), 1)), **columns)


def recorded(algo="cem", env="Maze-v0", seed=0, scores=(1, 2), columns=None, folder="logs", metrics=None, **config):
    """A run with no model. An episode ends every 10 steps and 2 seconds, and each is followed by an evaluation."""
    run = RunFolder.create(folder, algo, env)
    run.write_settings(config, {"algo": algo, "env": env, "seed": seed})
    steps, columns = 10 * np.arange(1, len(scores) + 1), columns or {}
    rows = zip([-score for score in scores], [10] * len(scores), steps / 5, steps, *columns.values(), strict=True)
    with run.episodes.open("w", newline="") as file:
        csv.writer(file).writerows([["r", "l", "t", "timesteps", *columns], *rows])
    if scores:
        write_evaluations(run.path, steps, scores, **{f"metrics/{key}": x for key, x in (metrics or {}).items()})
    return run.path


def legend(figure):
    return [text.get_text() for text in figure.legends[0].texts]


def points(axes, number=0):
    return axes.lines[number].get_xydata().tolist()


@pytest.fixture
def drawn():
    pytest.importorskip("matplotlib")
    yield plot
    from matplotlib import pyplot

    pyplot.close("all")


def test_statistics_by_hand():
    assert interquartile_mean(np.array([100.0, 1, 2, 3, 4, 5, 6, -50])) == 3.5
    assert interquartile_mean(np.array([1.0, 2, 6])) == 3
    # The mean of a resample of 50 zeros and 50 ones is binomial.
    assert bootstrap_interval(np.arange(100.0) % 2) == pytest.approx([0.40, 0.60], abs=0.011)
    assert bootstrap_interval(np.array([0.1, 0.1, 0.7])).tolist() == pytest.approx([0.1, 0.7])


def test_smoothing_and_bands_by_hand():
    curve = smooth(np.array([1, 2, 2, 4]), np.array([2.0, 4, 6, 10]), window=2)
    assert (curve.x.tolist(), curve.y.tolist()) == ([1, 2, 4], [2, 5, 8])
    curves = [Curve(np.array([0, end]), np.array([level, level])) for end, level in [(10, 20), (20, 500), (30, 500)]]
    mean, (low, high) = mean_and_interval(curves)
    assert (mean.x[-1], mean.y[0], low[0], high[0]) == (10, 340, 20, 500)


def test_runs_that_differ_in_a_setting_are_never_one_group():
    recorded(seed=0, n_timesteps=1e3, n_workers=2), recorded(seed=1, n_timesteps=1000)
    repeated = recorded(seed=2, n_timesteps=1000)
    again = recorded(seed=2, n_timesteps=1000)
    recorded(n_timesteps=2000), recorded(n_timesteps=1000, policy_kwargs={"net_arch": [8, 8]})
    recorded("ppo", gamma=0.5, env_kwargs={"size": 3})
    recorded("dqn"), recorded("dqn", folder="after")
    groups = group_seeds(select_runs(["logs", "aft*/*"]), left_out := {})
    assert [(group.algo, group.setting, list(group.runs)) for group in groups] == [
        ("cem", "n_timesteps=1000", [0, 1, 2]),
        ("cem", "n_timesteps=2000", [0]),
        ("cem", "n_timesteps=1000 policy_kwargs.net_arch=[8,8]", [0]),
        ("dqn", "folder=logs", [0]),
        ("dqn", "folder=after", [0]),
        ("ppo", "env_kwargs.size=3", [0]),
    ]
    assert left_out == {repeated: f"{again} has the same settings and seed."}


def test_log_folders_inside_the_one_named_are_drawn_too(drawn):
    recorded(), recorded(folder="logs/before")
    assert len(legend(drawn())) == 2


def test_builds_of_one_name_are_never_one_group():
    envs = ["unity:one_arm/Reacher.x86_64", "unity:twenty_arms/Reacher.x86_64"]
    recorded(env=envs[0]), recorded(env=envs[1]), recorded(env=envs[1], seed=1)
    groups = group_seeds(select_runs("logs"), left_out := {})
    assert [(group.setting, len(group.runs)) for group in groups] == [
        (f"env_id={envs[0]}", 1),
        (f"env_id={envs[1]}", 2),
    ]
    assert not left_out


def test_an_algorithm_keeps_its_colour_and_the_default_is_its_evaluations(drawn):
    recorded("cem", scores=(1, 2)), recorded("cem", seed=1, scores=(3, 4, 9)), recorded("ppo")
    recorded("ppo", "Other-v0")
    figure = drawn()
    maze, other = figure.axes
    assert legend(figure) == ["CEM (2 seeds)", "PPO"]
    assert (points(maze), points(maze, 1)) == ([[10, 2], [20, 3]], [[20, 4], [30, 9]])
    band = maze.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == (1, 4)
    alone = drawn(algos="ppo", env_ids="Maze-v0").axes[0]
    assert maze.lines[2].get_color() == other.lines[0].get_color() == alone.lines[0].get_color()
    assert maze.lines[0].get_color() != other.lines[0].get_color()
    assert points(drawn(algos="ppo", x_axis="time").axes[0]) == [[2, 1], [4, 2]]
    assert points(drawn(algos="ppo", x_axis="episodes", y_axis="reward", window=2).axes[0]) == [[1, -1], [2, -1.5]]
    assert len(legend(drawn(each=True))) == 4


def test_a_plot_takes_its_looks_from_the_user(drawn, cli):
    recorded(), recorded("ppo")
    texts = {"title": r"$\frac{$", "xlabel": "Tries", "ylabel": "<b>", "labels": ["_ours", "theirs"]}
    figure = drawn("logs", "out/a.svg", **texts, xlim=(1, 50), ylim=(-1, 5), size=(6, 3), log_x=True)
    (axes,) = figure.axes
    assert [axes.get_title(), axes.get_xlabel(), axes.get_ylabel(), legend(figure)] == list(texts.values())
    assert (axes.get_xlim(), axes.get_ylim(), figure.get_size_inches().tolist()) == ((1, 50), (-1, 5), [6, 3])
    assert "<svg" in Path("out/a.svg").read_text() and "<b>" not in Path("out/a.svg").read_text()
    cli("plot -o a.PDF --ylim -5 5")
    assert Path("a.PDF").read_bytes().startswith(b"%PDF")
    cli("plot logs -o a.png --size 4 3 --dpi 50")
    assert Path("a.png").read_bytes()[16:24] == bytes([0, 0, 0, 200, 0, 0, 0, 150])


def test_any_keyword_is_plotted_and_a_run_without_it_is_named(drawn):
    recorded(columns={"time": [5, ""], "won": [True, False], "note": ["a", "b"]}, metrics={"won": [0.25, np.nan]})
    other = recorded("ppo")
    for metric, expected in ("time", [[10, 5]]), ("won", [[10, 1], [20, 0]]), ("eval/won", [[10, 0.25]]):
        with pytest.warns(UserWarning, match=f"Left out {re.escape(str(other))}: Unknown metric"):
            assert points(drawn(y_axis=metric).axes[0]) == expected
    with pytest.raises(ValueError, match="note must hold plain numbers"):
        drawn(y_axis="note", algos="cem")


def test_a_comma_in_a_keyword_is_read_only_where_it_is_unambiguous():
    assert as_numbers(np.array(["0,5", "1,500", "TRUE"], object), "x").tolist() == [0.5, 1.5, 1]
    for cells in ["1,500", "7"], ["0,5", "0.5"]:
        with pytest.raises(ValueError, match="plain numbers"):
            as_numbers(np.array(cells, object), "x")


def test_rivals_get_a_panel_each(drawn):
    sides = {"team/red": [1, 2], "team/blue": [3, 4], "agent/r": [5, 6], "agent/b": [7, 8]}
    recorded(columns=sides, metrics={name: [10 * x for x in values] for name, values in sides.items()})
    for metric, last in (None, [20, 40]), ("reward", [2, 4]), ("agents", [6, 8]), ("eval/agent/b", [80]), ("eval", [2]):
        assert [points(axes)[-1][1] for axes in drawn(y_axis=metric).axes] == last
    assert [axes.get_title() for axes in drawn().axes] == ["Team: red", "Team: blue"]
    assert "lead" in drawn(y_axis="eval").axes[0].get_ylabel()


def test_runs_with_nothing_to_draw_are_named(drawn, cli):
    good, empty, damaged = recorded(), recorded(seed=1, scores=()), recorded(seed=2)
    (damaged / "evaluations.npz").write_bytes(b"PK")
    with pytest.warns(UserWarning) as caught:
        drawn()
    assert [str(warning.message).split(": ")[0] for warning in caught] == [f"Left out {empty}", f"Left out {damaged}"]
    (good / "evaluations.npz").unlink()
    assert drawn(good).axes[0].get_ylabel() == "Training score"
    assert "No evaluation has finished" in cli(f"plot {good} -y eval", 1).err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("plot -y lenght", "Did you mean 'length'"),
        ("plot -o a.gif", ".svg or .pdf"),
        ("plot --labels a b", "needs 1, not 2, for: CEM"),
        ("plot --ylim 5 1", "high end of --ylim"),
        ("plot --log-x --xlim 0 5", "low end of --xlim"),
        ("plot --size 1920 1080", "in inches"),
        ("plot --size 99 99", "pixels"),
        ("compare -o a.xlsx", ".csv, .md or .tex"),
        ("compare --episodes 0", "--episodes must be"),
        ("compare --target nan", "--target must be"),
        ("compare -a ppo", "No run matches"),
        ("compare nowhere", "no runs in nowhere"),
        ("compare", "has not finished. Carry on with: sb3-arena train --resume"),
    ],
)
def test_a_mistake_gets_one_line(drawn, cli, command, message):
    recorded()
    error = cli(command, 1).err
    assert message in error and error.count("\n") == 1


def test_compare_gives_each_setting_a_row_with_its_costs(cli):
    runs = [train(CARTPOLE, seed=seed, verbose=0, eval_freq=-1).folder for seed in range(3)]
    other = train(CARTPOLE.overlay({"n_top": 1}), seed=0, verbose=0, eval_freq=-1).folder
    for run, scores, seconds in zip(runs, [(475, 0, 0), (0, 480, 500), (0, 0, 474)], (1, 2, 30), strict=True):
        write_evaluations(run, [100, 200, 300], scores, seconds=seconds * np.arange(1, 4))
    unfinished = recorded(env="CartPole-v1")
    with pytest.warns(UserWarning, match="has not finished"):
        comparison = compare(n_episodes=7)
    row, lone = comparison.rows
    scores = [evaluate(run, n_episodes=7, seed=seed).mean for seed, run in enumerate(runs)]
    assert row.scores == dict(zip(runs, scores, strict=True)) and len(set(scores)) > 1
    assert (row.mean, row.ci_low, row.ci_high) == pytest.approx((np.mean(scores), min(scores), max(scores)))
    assert (row.setting, row.seeds, row.steps, row.seconds) == ("n_top=2", 3, 300, 6)
    assert (row.target, row.reached, row.steps_to_target, row.seconds_to_target) == (475, 2, 200, 4)
    assert (lone.setting, list(lone.scores), lone.ci_low, lone.reached) == ("n_top=1", [other], None, None)
    assert 0 < lone.seconds < math.inf and list(comparison.left_out) == [unfinished]

    shutil.rmtree(unfinished)
    assert compare(n_episodes=7, n_jobs=2).rows == comparison.rows
    assert "has no best_model.zip" in cli(f"compare {other} --load-best", 1).err
    printed = cli("compare --episodes 7 --target 490 -o t.csv -o t.md -o out/t.tex").out
    assert re.search(r"\ncem +n_top=2 +3 .* 300 +6\.0 +490 +1 of 3\n", printed)
    first, second = csv.DictReader(Path("t.csv").read_text().splitlines())
    assert (float(first["mean"]), first["reached"], first["steps_to_target"]) == (row.mean, "1", "")
    assert second["setting"] == "n_top=1"
    assert r"| CartPole-v1 | cem | n\_top=2 | 3 |" in Path("t.md").read_text()
    assert r"CartPole-v1 & cem & n\_top=2 & 3 &" in Path("out/t.tex").read_text()


def test_compare_measures_any_metric_and_names_a_run_that_it_cannot_evaluate():
    bits = train(Config("reinforce", "Bits-v0", {"n_timesteps": 20}), seed=0, verbose=0, eval_episodes=4).folder
    other = train(CARTPOLE, seed=0, verbose=0, eval_freq=-1).folder
    with pytest.warns(UserWarning, match=f"Left out {re.escape(str(other))}: Unknown metric 'is_success'"):
        success, length = compare(n_episodes=8, target=0, metrics=["is_success", "length"]).rows
    result = evaluate(bits, n_episodes=8)
    assert (success.mean, success.reached) == (result.success_rate, 1)
    assert (length.mean, length.target) == (result.lengths.mean(), None)


def test_compare_never_sums_rivals():
    pytest.importorskip("mpe2")
    values = {"n_timesteps": 40, "env_kwargs": {"max_cycles": 2}}
    config = Config("reinforce", "pettingzoo:mpe2.simple_tag_v4", values)
    run = train(config, seed=0, verbose=0, eval_freq=-1).folder
    result = evaluate(run, n_episodes=3)
    assert {row.metric: (row.mean, row.target) for row in compare(run, 3, target=1).rows} == {
        "team/adversary": (result.sides["adversary"].evaluation.mean, None),
        "team/agent": (result.sides["agent"].evaluation.mean, None),
        "lead": (result.mean, 1),
    }


@pytest.mark.parametrize("version", [1, 2])
def test_runs_of_earlier_formats_are_plotted_and_compared(drawn, version):
    shutil.unpack_archive(TESTS / f"format_{version}/runs.zip", "logs")
    n_runs = len(runs_under("logs"))
    assert len(legend(drawn(x_axis="time"))) == n_runs
    rows = compare(n_episodes=2, target=-1e6).rows
    assert len(rows) == n_runs and all(0 < row.seconds_to_target <= row.seconds for row in rows)

    # The defaults have changed, so the same config is not the same setting, even once the old run is resumed.
    (old,) = runs_under("logs/reinforce")
    config = Config("reinforce", old.read_arguments()["env"], read_yaml(old.settings / "config.yml"))
    train(config, seed=99, verbose=0, eval_freq=-1), resume(old.path, verbose=0)
    assert [group.setting for group in group_seeds(runs_under("logs/reinforce"), {})] == [f"format={version}", ""]


HOSTILE = [
    "=1+1",
    " @SUM(A1)",
    "-2+3",
    "a;=b",
    "a\n=b",
    "x|y",
    "<script>",
    "[a](b)",
    r"\input{x} 5% $",
    "\x1b[2J",
    "www.a.b",
]


def hostile_texts():
    rng = random.Random(0)
    return [*HOSTILE, *("".join(rng.choices('a\\|*_`[]<>&#$%{}~^=;"!:-', k=6)) for _ in range(100))]


def test_text_is_no_formula_in_a_spreadsheet():
    text = as_csv(["text", "number"], [[each, -1.5] for each in hostile_texts()])
    _, *rows = csv.reader(io.StringIO(text))
    assert [(cell.replace("'", ""), x) for cell, x in rows] == [(printable(each), "-1.5") for each in hostile_texts()]
    for delimiter in ",;":
        cells = [cell for row in csv.reader(io.StringIO(text), delimiter=delimiter) for cell in row]
        assert [cell for cell in cells if re.match(r"\s*[-=+@]", cell) and cell != "-1.5"] == []


def test_text_is_no_markup():
    columns = [Column("Text", hostile_texts(), is_text=True), Column("N", ["-1"] * len(hostile_texts()))]
    assert "\x1b" not in as_plain_text(columns)
    rows = as_latex(columns).splitlines()[4:-2]
    assert rows[8] == r"\textbackslash{}input\{x\} 5\% \$ & $-$1 \\"
    for row in rows:
        rest = re.sub(r"\\[#$%&_{}]|\\text\w+\{(\\char34)?\}|\{[][*`]?\}", "", row.removesuffix(r" & $-$1 \\"))
        assert not set(rest) & set("\\#$%&_{}^~[*")
    page = pytest.importorskip("markdown").markdown(as_markdown(columns), extensions=["tables"])
    cells = re.findall(r"<td>([^<]*)</td>", page)
    assert [html.unescape(cell) for cell in cells] == [printable(each).strip() for each in hostile_texts()]
