import csv
import math
import re
import runpy
import shlex
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import optuna
import pytest
import torch as th
from optuna.trial import TrialState
from stable_baselines3 import A2C

from sb3_arena import make_vec_env
from sb3_arena.tuning import Objective, PruningCallback, report, study, tune
from sb3_arena.tuning.migration import settings_of_old_study, upgraded
from sb3_arena.tuning.plots import importances
from sb3_arena.tuning.report import Measurement
from sb3_arena.tuning.scoring import Scoring, TrialRunner
from sb3_arena.tuning.search import pruning_thresholds
from sb3_arena.tuning.workers import TrialWorkers
from sb3_arena.zoo import Config, Experiment, load_config
from sb3_arena.zoo.runs import workers
from tests.tuning_envs import DIAL
from tests.zoo_helpers import cli, in_empty_folder  # noqa: F401

pytestmark = pytest.mark.usefixtures("in_empty_folder")

LEVELS = {"env_kwargs.level": {"low": 1, "high": 10}}
QUICK = {"n_timesteps": 40, "n_seeds": 2, "n_final_seeds": 2, "n_finalists": 1, "eval_episodes": 1, "verbose": 0}
SMALL = {"n_envs": 1, "pop_size": 2, "n_top": 1, "n_eval_episodes": 1}
STOPS_EARLY = "{'stable_baselines3.common.callbacks.StopTrainingOnRewardThreshold':{'reward_threshold':9}}"
SCORE = Scoring.of("score", None, 1, 4)
SCRIPTS = Path(__file__).parent.parent / "tuning"


@pytest.fixture(autouse=True)
def no_plots(request, monkeypatch):
    if "plots" not in request.node.name:
        monkeypatch.setattr(report, "draw_plots", lambda *_: None)
    monkeypatch.setattr(study, "usable_cores", lambda: 2)


@pytest.fixture(autouse=True)
def starting_config(in_empty_folder):  # noqa: F811
    Path("plain.yml").write_text("default: {n_timesteps: 40}")


def tune_dial(space=LEVELS, **settings):
    return tune("cem", DIAL, **{**QUICK, "space": space, "conf_file": "plain.yml", "hyperparams": SMALL, **settings})


def in_state(result, state):
    return result.study.get_trials(states=[state])


def dial(**env_kwargs):
    return Config("cem", DIAL, {"n_timesteps": 40, **SMALL, "env_kwargs": env_kwargs})


def test_a_study_finds_the_best_prunes_the_hopeless_and_writes_its_files_and_plots():
    result = tune_dial(n_trials=20, n_startup_trials=5)
    assert result.config.env_kwargs["level"] == max(
        t.user_attrs["values"]["env_kwargs.level"] for t in result.study.trials
    )
    assert result.best.mean == pytest.approx(result.config.env_kwargs["level"]) and result.best.mean > 9
    assert result.start.mean == 0
    assert [each.seeds for each in (result.finalists[1], result.best)] == [[500, 501], [1000, 1001]]
    assert all([run["seed"] for run in t.user_attrs["runs"]] == [0, 1] for t in in_state(result, TrialState.COMPLETE))
    pruned = in_state(result, TrialState.PRUNED)
    assert pruned and all([run["steps"] for run in trial.user_attrs["runs"]] == [10] for trial in pruned)

    rows = list(csv.DictReader((result.folder / "trials.csv").open()))
    assert [float(row["env_kwargs.level"]) for row in rows] == pytest.approx([t.value for t in result.study.trials])
    assert all((result.folder / name).read_bytes()[1:4] == b"PNG" for name in ("history.png", "importance.png"))
    stored = optuna.load_study(study_name="cem-Dial-v0", storage=f"sqlite:///{result.folder}/study.db")
    assert stored.best_trial.number == result.best.trial.number
    assert stored.user_attrs["sb3_arena"]["format_version"] == 3


def test_the_value_of_a_lucky_winner_comes_down_on_fresh_seeds():
    space = {"env_kwargs.level": {"low": 0.001, "high": 0.002}}
    result = tune_dial(space, env_kwargs={"luck": 1.0}, n_trials=20, n_seeds=1, n_final_seeds=8, pruner="none")
    low, high = result.best.interval
    assert low < 0 < high < result.study.best_value


@pytest.mark.parametrize(
    "flags",
    [
        "--algo cem --env Pendulum-v1 -n 4000 -params pop_size:4 n_top:2 n_envs:4",
        "--algo reinforce --env CartPole-v1 -n 1500 --target-score 40 --n-evaluations 10",
        "--algo maddpg --env sb3_arena/Tennis-v0 -n 120 -params learning_starts:100 --eval-episodes 3",
        "--algo a2c --env CartPole-v1 -n 100 -params n_envs:2 --space space.yml",
    ],
)
def test_train_replays_the_winner_and_any_trial(cli, flags):  # noqa: F811
    Path("space.yml").write_text("learning_rate: [0.01, lin_0.003]")
    command = f"tune {flags} -conf plain.yml --n-trials 2 --n-seeds 1 --n-final-seeds 2 --n-finalists 1"
    for output in cli(command).out, cli(f"{command} --trial-id 1").out:
        claim, replay = re.search(r"which (?:scores|reaches the target in) (\S+?)(?: steps)?:\n(.*)", output).groups()
        trained = cli(" ".join(shlex.split(replay)[1:])).out
        assert f"Score: {claim} " in trained or f"target of 40. Trained for {claim} steps" in trained


def test_a_run_plays_as_many_episodes_as_its_noise_needs_and_the_report_says_so(capsys):
    def run(noise):
        return TrialRunner(dial(level=10.0, noise=noise), Scoring.of("score", None, None, 1)).run([0]).runs[0]

    steady, noisy = run(0.0), run(2.0)
    assert steady["margin"] == 0 and 2 * steady["episodes"] < noisy["episodes"]
    assert noisy["margin"] < 0.25 and noisy["score"] == pytest.approx(10, abs=0.4)

    settings = {"env_kwargs": {"noise": 2.0}, "eval_episodes": None, "n_evaluations": 1, "n_seeds": 1, "verbose": 1}
    result = tune_dial({"env_kwargs.level": [10]}, **settings)
    output, (low, high) = capsys.readouterr().out, (noisy["score"] + side * noisy["margin"] for side in (-1, 1))
    assert f"Trial 0: {noisy['score']:.2f} ({low:.2f} to {high:.2f})" in output
    assert f"on {sum(run['episodes'] for run in result.best.runs):,} episodes" in output
    assert "--eval-episodes" not in output


def test_a_study_of_format_1_carries_on_with_its_own_config_and_space(cli, monkeypatch):  # noqa: F811
    """It holds eight complete trials, one lost and waiting for its retry, and one whose command was killed."""
    shutil.unpack_archive(Path(__file__).parent / "format_1" / "study.zip")
    monkeypatch.setattr("sb3_arena.tuning.space.SHIPPED", {"cem": Path("another default.yml")})
    url = "sqlite:///logs/studies/cem-CartPole-v1/study.db"
    stored = optuna.load_study(study_name="cem-CartPole-v1", storage=url)
    before, definition = stored.trials, stored.user_attrs
    command = "tune --algo cem --env CartPole-v1 -n 1000 --n-seeds 2 --n-final-seeds 2 --n-finalists 2 --n-trials 11"
    assert "Carrying on from 8 finished trials" in cli(command).out
    after = stored.trials
    assert after[:9] == before[:9] and stored.user_attrs == definition
    assert [trial.state.name for trial in after[9:]] == ["FAIL", "COMPLETE", "COMPLETE", "COMPLETE"]
    assert [trial.params for trial in after[10:12]] == [trial.params for trial in before[8:10]]
    assert after[12].distributions == before[0].distributions
    # The old runs on fresh seeds cover only one of the two finalists, so all are measured again.
    n_runs = {each.study_name: each.n_trials for each in optuna.get_all_study_summaries(url)}
    assert n_runs["cem-CartPole-v1 on fresh seeds"] == 6 <= n_runs["cem-CartPole-v1, fresh seeds since format 3"]
    assert "trial_6.yml" in cli(f"{command} --trial-id 6").out
    assert "config.n_timesteps was 1000" in cli(f"{command} -n 2000", 1).err


def test_an_atari_study_of_format_1_keeps_the_frames_that_its_trials_skipped():
    config = {"n_timesteps": 10, "env_wrapper": ["stable_baselines3.common.atari_wrappers.MaxAndSkipEnv"]}
    definition = {"format_version": 1, "algo": "dqn", "env": "ALE/Pong-v5", "config": config, "objective": "score"}
    assert upgraded(definition)["config"] == {**config, "env_kwargs": {"frameskip": 4}}


def test_an_old_study_of_a_game_keeps_its_config_file_and_its_way_of_scoring():
    game, config = "pettingzoo:tests.toy_games", {"n_timesteps": 40}
    stored = {"format_version": 2, "algo": "maddpg", "env": game, "config": config, "objective": "score"}
    definition = upgraded({**stored, "eval_episodes": None})
    settings = settings_of_old_study(definition, Path(), {"conf_file": "plain.yml", "hyperparams": None})
    assert load_config("maddpg", game, settings["conf_file"], settings["hyperparams"]).values == definition["config"]
    with Experiment(Config("maddpg", game, definition["config"])) as experiment:
        experiment.build()
        result = experiment.evaluate(1)
    assert not result.sides and result.mean == sum(result.means("agent/").values()) > 0  # As its old trials scored.


def test_ctrl_c_reaches_the_caller_even_after_the_last_run(monkeypatch):
    measure = study.Study._measure

    def interrupted(self, workers, trials, stage):
        measured = measure(self, workers, trials, stage)
        if stage == 2:
            signal.raise_signal(signal.SIGINT)
        return measured

    monkeypatch.setattr(study.Study, "_measure", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tune_dial(n_trials=1)


def test_what_a_run_counts_as():
    def value(objective, target, **env_kwargs):
        return TrialRunner(dial(**env_kwargs), Scoring.of(objective, target, 1, 4)).run([0, 1]).value

    assert value("score", None, level=3.0) == 3
    assert value("steps", 2, level=3.0) == 10
    assert value("episodes", 2, level=3.0) == 5
    stock = Config("a2c", DIAL, {"n_timesteps": 48, "n_envs": 2, "env_kwargs": {"level": 3.0}})
    assert TrialRunner(stock, Scoring.of("episodes", 2, 1, 4)).run([0]).value == 6
    assert value("steps", 2, level=0.0) == value("episodes", 2, level=0.0) == 40 * 2.5
    assert value("steps", 2, fault="nan") == 40 * 3
    assert value("score", None, fault="nan") == -math.inf


def test_a_metric_can_be_minimised():
    result = tune_dial(objective="fuel", direction="minimize", n_trials=14, n_startup_trials=5)
    level = result.config.env_kwargs["level"]
    assert level == pytest.approx(4, abs=1) and result.best.mean == pytest.approx(abs(level - 4))
    assert result.start.mean == 4 and in_state(result, TrialState.PRUNED)
    assert "The best by final fuel" in (result.folder / "report.txt").read_text()
    with pytest.raises(ValueError, match="direction was"):
        tune_dial(objective="fuel")


def test_a_users_objective_keeps_the_seeds_and_the_report(cli):  # noqa: F811
    Path("space.yml").write_text("env_kwargs.level: [1, 3, 9, 20]")
    flags = "-conf plain.yml --space space.yml --n-seeds 2 --n-final-seeds 2 --eval-episodes 1 -params n_envs:1"
    out = cli(f"tune --algo cem --env {DIAL} {flags} --objective tests.tuning_envs:thrift").out
    assert "level: 3" in Path("logs/studies/cem-Dial-v0/best.yml").read_text()
    for text in "1 diverged", "On seeds 1000 to 1001", "starting config: 3.00 (3.00 to 3.00)", "which scores 3.00":
        assert text in out
    assert Scoring.of(lambda *_: th.ones(1, requires_grad=True) * 2).value(None, None) == 2
    with pytest.raises(ValueError, match="must return a number"):
        Scoring.of(lambda *_: None).value(None, None)


def test_a_trial_among_rivals_is_worth_its_weakest_side():
    config = Config("reinforce", "pettingzoo:tests.toy_games", {"n_timesteps": 60, "n_envs": 1, "n_episodes": 3})
    with Experiment(config, 0) as experiment:
        experiment.learn()
        result = experiment.final_evaluation(2)
    assert TrialRunner(config, Scoring.of("score", None, 2)).run([0]).value == result.mean
    assert result.mean == min(side.leads.mean() for side in result.sides.values())
    assert TrialRunner(config, Scoring.of("team/red", None, 2)).run([0]).value == result.sides["red"].evaluation.mean


def test_a_command_that_waits_for_another_sleeps_and_prints_for_cmd_exe(monkeypatch):
    monkeypatch.setattr(workers, "wait", lambda *_: [])  # As on Windows, when no worker is busy.
    objective = Objective("cem", DIAL, space=LEVELS, conf_file="plain.yml", hyperparams=SMALL)
    with TrialWorkers(1, objective, []) as idle:
        start = time.monotonic()
        assert not list(idle.outcomes(0.05)) and time.monotonic() - start >= 0.04
    monkeypatch.setattr("sys.platform", "win32")
    assert '-conf "My runs/best.yml" ' in report._replay(objective, objective.config, Path("My runs/best.yml"), [], [])


def test_a_study_of_format_2_carries_on(cli):  # noqa: F811
    shutil.unpack_archive(Path(__file__).parent / "format_2" / "study.zip")
    stored = optuna.load_study(study_name="cem-CartPole-v1", storage="sqlite:///logs/studies/cem-CartPole-v1/study.db")
    before = stored.trials
    flags = "-n 1000 --n-seeds 1 --n-final-seeds 2 --n-finalists 1 --target-score 20 --n-evaluations 2 --n-trials 3"
    as_it_ended = cli(f"tune --algo cem --env CartPole-v1 {flags} --n-trials 2").out
    assert as_it_ended.count("Keeping an earlier release's runs") == 2 and "Running" not in as_it_ended
    assert "Train it with:" in as_it_ended
    assert "Carrying on from 2 finished trials" in cli(f"tune --algo cem --env CartPole-v1 {flags}").out
    assert stored.trials[:2] == before and stored.trials[2].distributions == before[0].distributions


def test_a_race_to_a_target_stops_once_it_is_lost():
    outcome = TrialRunner(dial(), Scoring.of("steps", 2, 1, 4), thresholds={40: 15}).run([0, 1])
    assert outcome.pruned and [run["steps"] for run in outcome.runs] == [20]


@pytest.mark.parametrize(("pruner", "threshold"), [("leaders", 4), ("median", 5), ("halving", 3), ("none", None)])
def test_pruning_thresholds(pruner, threshold):
    complete = [optuna.create_trial(value=x, intermediate_values={10: x}) for x in range(2, 9)]
    pruned = [optuna.create_trial(state=TrialState.PRUNED, intermediate_values={10: 0}) for _ in range(4)]
    assert pruning_thresholds(complete + pruned, SCORE, pruner).get(10) == threshold
    assert pruning_thresholds(complete[:4] + pruned, SCORE, pruner) == {}


def test_the_starting_config_stays_unless_it_is_clearly_beaten():
    start, close, clear = (Measurement(None, [], x, []) for x in ([1, 2, 3], [0, 4, 3], [2, 3, 4.5]))
    assert study.choose([start, close], SCORE) is start
    assert study.choose([start, close, clear], SCORE) is clear
    assert start.interval == pytest.approx((2 - 4.303 / 3**0.5, 2 + 4.303 / 3**0.5))
    result = tune_dial({"env_kwargs.level": [-1, -2]})
    assert result.best.trial is None and "env_kwargs" not in (result.folder / "best.yml").read_text()


def test_importance_goes_to_the_param_that_decides_the_order():
    own = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    own.optimize(lambda trial: trial.suggest_float("a", 0, 1) + 0 * trial.suggest_float("b", 0, 1), 60)
    assert importances(sorted(own.trials, key=lambda trial: trial.value))["a"] > 0.8


def test_divergence_scores_badly_and_a_bug_fails_with_its_traceback(capsys):
    result = tune_dial({"env_kwargs.fault": ["nan", "bug", "=none"]})
    by_fault = {trial.params["env_kwargs.fault"]: trial for trial in result.study.trials}
    assert len(result.study.trials) == 3
    assert by_fault["nan"].state == TrialState.COMPLETE and by_fault["nan"].value == -math.inf
    assert by_fault["bug"].state == TrialState.FAIL
    for text in by_fault["bug"].user_attrs["error"], capsys.readouterr().err:
        assert "Traceback" in text and "tuning_envs.py" in text and "a bug in the env" in text
    assert ",'=none" in (result.folder / "trials.csv").read_text()


def test_a_combination_past_a_limit_fails_in_one_line(capsys):
    space = {"pop_size": [2, 1000], "n_eval_episodes": [1, 10**6]}
    result = tune_dial(space, hyperparams={"n_envs": 1})
    (failed,) = (trial for trial in result.study.trials if trial.state == TrialState.FAIL)
    assert failed.params == {"pop_size": 1000, "n_eval_episodes": 10**6}
    assert "the limit is" in failed.user_attrs["error"] and "Traceback" not in capsys.readouterr().err


@pytest.mark.parametrize(("fault", "message"), [("bug", "All 5 trials failed"), ("nan", "None of the 8 trials")])
def test_a_study_with_no_score_exits_with_an_error(cli, fault, message):  # noqa: F811
    assert (
        message
        in cli(f"tune --algo cem --env {DIAL} -conf plain.yml -n 40 --n-trials 8 --env-kwargs fault:{fault}", 1).err
    )
    assert not list(Path().rglob("best.yml"))


def test_jobs_are_processes_of_one_thread_and_repeat_nothing(tmp_path):
    env_kwargs = {"fault": "tell threads", "marker": str(tmp_path / "pids")}
    (tmp_path / "pids").mkdir()
    space = {"env_kwargs.level": [1, 2, 3], "initial_std": [1, 2]}
    result = tune_dial(space, env_kwargs=env_kwargs, n_jobs=8, n_timesteps=4, n_seeds=1, pruner="none")
    assert len({tuple(trial.params.values()) for trial in result.study.trials}) == len(result.study.trials) == 6
    assert [path.read_text() for path in (tmp_path / "pids").iterdir()] == ["1", "1"]


def test_workers_can_be_spawned(monkeypatch):
    monkeypatch.setattr(workers, "start_method", lambda _: "spawn")
    assert tune_dial({"env_kwargs.level": [4]}, objective=lambda model, result: 2 * result.mean).best.mean == 8


def test_a_killed_workers_trial_is_run_again(tmp_path, capsys):
    space = {"env_kwargs.fault": ["die once", "die", ""]}
    result = tune_dial(space, env_kwargs={"marker": str(tmp_path / "died")})
    states = {fault: [] for fault in space["env_kwargs.fault"]}
    for trial in result.study.trials:
        states[trial.params["env_kwargs.fault"]].append(trial.state.name)
    assert states == {"die once": ["FAIL", "COMPLETE"], "die": ["FAIL"] * 3, "": ["COMPLETE"]}
    assert "exit code -9. It is given up" in capsys.readouterr().err


def test_a_resumed_study_goes_on_as_if_it_had_never_stopped():
    whole = tune_dial(n_trials=6, n_startup_trials=2, study_name="whole")
    first = tune_dial(n_trials=3, n_startup_trials=2).study.trials
    resumed = tune_dial(n_trials=6, n_startup_trials=2)
    assert resumed.study.trials[:3] == first
    assert [trial.params for trial in resumed.study.trials] == [trial.params for trial in whole.study.trials]

    def counts():
        return [each.n_trials for each in optuna.get_all_study_summaries(f"sqlite:///{resumed.folder}/study.db")]

    before = counts()
    assert tune_dial(n_trials=6).best == resumed.best and counts() == before


def test_a_changed_study_is_refused_with_each_change_named():
    result = tune_dial(n_trials=1)
    with pytest.raises(ValueError) as refusal:
        tune_dial({"env_kwargs.level": {"low": 1, "high": 20}}, n_timesteps=60, target_score=3)
    for change in "space.env_kwargs.level.high was 10.0 and is now 20.0", "config.n_timesteps was 40", "objective was":
        assert change in str(refusal.value)
    files = {"conf_file": result.folder / "start.yml", "space": result.folder / "space.yml"}
    assert len(tune_dial(n_trials=2, hyperparams=None, n_timesteps=None, **files).study.trials) == 2

    result.study.set_user_attr("sb3_arena", {"format_version": 99})
    with pytest.raises(ValueError, match="Upgrade sb3_arena"):
        tune_dial()
    optuna.create_study(study_name="mine", storage="sqlite:///mine.db").optimize(lambda trial: 0, 1)
    with pytest.raises(ValueError, match="not made by `tune`"):
        tune_dial(study_name="mine", storage="mine.db")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--n-trials 0", "--n-trials must be"),
        ("--n-jobs 0", "--n-jobs"),
        ("--objective episodes", "--target-score"),
        ("--objective score --target-score 3", "goes with"),
        ("--objective step", "Did you mean --objective steps"),
        ("--objective fuel", "Unknown metric 'fuel'"),
        ("--objective tests.tuning_envs:thrifti", "Did you mean 'thrift'"),
        ("--objective envs/mine.py:thrift", "as in mine:thrift"),
        ("--objective math:sqrt", "must take two arguments"),
        ("--objective l --target-score 3", "goes with"),
        ("--direction minimize", "can only maximize score"),
        ("--study-name ../up", "--study-name"),
        ("--storage journal.log", "--storage must be"),
        ("--trial-id 3", "no study cem-CartPole-v1"),
        ("--eval-episodes 1e30", "the limit is"),
        ("--n-evaluations 1e30", "the limit is"),
        ("--n-seeds 1e30", "the limit is"),
        ("--n-final-seeds 1e30", "the limit is"),
        ("--lost-after 1e30", "the limit is"),
        (f"-params callback:{STOPS_EARLY}", "use --target-score"),
        ("--space pop", "Unknown space 'pop'"),
        ("--space missing.yml", "Cannot read missing.yml"),
        ("-params pop_sise:3", "Did you mean 'pop_size'"),
    ],
)
def test_bad_flags_leave_nothing_behind(cli, flags, message):  # noqa: F811
    assert message in cli(f"tune --algo cem --env CartPole-v1 {flags}", 1).err
    assert not Path("logs").exists()


def test_the_objective_serves_a_plain_study():
    objective = Objective("cem", DIAL, space=LEVELS, conf_file="plain.yml", hyperparams=SMALL, eval_episodes=1)
    own = optuna.create_study(direction=objective.direction, sampler=optuna.samplers.RandomSampler(0))
    own.optimize(objective, 15)
    assert objective.config_of(own.best_trial).env_kwargs["level"] == pytest.approx(own.best_value)
    assert {t.user_attrs["runs"][-1]["steps"] for t in own.get_trials(states=[TrialState.PRUNED])} == {10}
    with pytest.raises(ValueError, match="direction='maximize'"):
        optuna.create_study().optimize(objective, 1)


@pytest.mark.parametrize(("level", "state", "steps"), [(1.0, "PRUNED", 12), (3.0, "COMPLETE", 40)])
def test_the_pruning_callback_stops_any_model_at_once(level, state, steps):
    model = A2C("MlpPolicy", make_vec_env(DIAL, 4), device="cpu")

    def objective(trial):
        callback = PruningCallback(trial, make_vec_env(DIAL, env_kwargs={"level": level}), eval_freq=10)
        model.learn(40, callback)
        return callback.evaluate()

    own = optuna.create_study(direction="maximize", pruner=optuna.pruners.ThresholdPruner(lower=2))
    own.optimize(objective, 1)
    assert (own.trials[0].state.name, own.trials[0].value, model.num_timesteps) == (state, level, steps)


def test_the_search_on_pongs_stand_in_runs(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["pong_search", "centred", "{gamma: 0.9}", "--steps", "800", "--n-seeds", "1"])
    runpy.run_path(str(SCRIPTS / "pong_search.py"), run_name="__main__")
    assert re.fullmatch(r"\{'gamma': 0.9}, seed 0: -\d+\.\d\n", capsys.readouterr().out)


@pytest.mark.parametrize("script", sorted({*SCRIPTS.glob("*.py")} - {*SCRIPTS.glob("pong_*")}), ids=lambda x: x.name)
def test_the_scripts_run(script, monkeypatch, capsys):
    """With their own settings, but for a few steps."""

    def briefly(algo, env_id, **settings):
        short = {"n_trials": 1, "n_timesteps": 16, "n_seeds": 1, "n_final_seeds": 2, "n_jobs": 1, "eval_episodes": 1}
        few = {"hyperparams": {"n_envs": 1}, "env_kwargs": {"max_episode_steps": 4}, "n_evaluations": 1}
        if algo == "ppo":
            few["hyperparams"] |= {"n_steps": 8, "batch_size": 8}
        tune(algo, env_id, **settings | short | few | {"log_folder": algo})

    monkeypatch.setattr("sb3_arena.tuning.tune", briefly, raising=False)
    monkeypatch.setattr("sb3_arena.tuning.Objective", partial(Objective, n_timesteps=96), raising=False)
    monkeypatch.setattr(optuna.Study, "optimize", lambda self, score, n_trials: self.tell(t := self.ask(), score(t)))
    monkeypatch.setattr("sys.argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")
    assert re.search(r"Winner: |^Config\('cem'", capsys.readouterr().out)
