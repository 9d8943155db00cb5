"""`sb3-arena tune`. Torch and Optuna are imported only once it runs."""

import argparse
import sys
from collections.abc import Callable

from sb3_arena.tuning.options import DIRECTIONS, PRUNERS, SAMPLERS
from sb3_arena.zoo.commands.flags import read_config_flags
from sb3_arena.zoo.commands.startup import preload


def add_flags(parser: argparse.ArgumentParser, whole_number: Callable[[str], int]) -> None:
    count: dict = {"type": whole_number, "metavar": "N"}
    add = parser.add_argument_group("what to search for (a resumed study must keep these)").add_argument
    add("--space", metavar="FILE", help="a YAML file or a shipped space's name (default: --algo's), less -params' keys")
    add("--objective", metavar="NAME", help="score (default), steps, episodes, a metric, or your own MODULE:FUNCTION")
    add("--direction", choices=DIRECTIONS, help="for a metric or a function (default: maximize)")
    add("--target-score", type=float, metavar="SCORE", help="makes steps the default objective")
    add("--n-seeds", help="training runs in a trial (default: 3)", **count)
    add("--seed", help="the first of their seeds (default: 0)", **count)
    add("--eval-episodes", help="default: as many as the noise needs", **count)
    add("--n-evaluations", help="in a run (default: 4, or 50 with a target)", **count)

    add = parser.add_argument_group("how to search").add_argument
    add("--n-trials", "--max-total-trials", help="in the whole study, over all commands (default: 50)", **count)
    add("--timeout", type=float, metavar="S", help="start no trial after this many seconds")
    add("--n-jobs", help="processes, at most one for each core; -1 is all (default: 1)", **count)
    add("--sampler", choices=SAMPLERS, help="default: tpe")
    add("--pruner", choices=PRUNERS, help="default: leaders")
    add("--n-startup-trials", help="random trials before tpe takes over (default: 10)", **count)
    add("--n-finalists", help="trials to run again on fresh seeds (default: 3)", **count)
    add("--n-final-seeds", help="to choose among those, and as many to measure the winner (default: 10)", **count)
    add("--device", help="auto (default), cpu or cuda")

    add = parser.add_argument_group("where the study is kept").add_argument
    add("-f", "--log-folder", metavar="FOLDER", help="default: logs; the files go in studies/NAME under it")
    add("--study-name", metavar="NAME", help="default: ALGO-ENV")
    add(
        "--storage", metavar="URL", help="postgresql://USER@HOST/DATABASE to share it (default: study.db in its folder)"
    )
    add("--lost-after", type=whole_number, metavar="S", help="run a silent command's trials again (default: 20)")
    add("--trial-id", help="only write this trial's config, and show how to replay it", **count)
    add("--verbose", help="0: only errors, 1: each trial and the result (default)", **count)


def run(args: argparse.Namespace) -> int:
    settings = {key: value for key, value in vars(args).items() if key not in ("command", "run_command", "traceback")}
    settings.update(read_config_flags(args))
    preload("sb3_arena.tuning.study")
    from sb3_arena.tuning.study import open_study

    algo, env_id, trial_id = (settings.pop(key, None) for key in ("algo", "env", "trial_id"))
    try:
        with open_study(algo, env_id, trial_id is not None, **settings) as study:
            if trial_id is None:
                study.run()
            else:
                study.export_trial(trial_id)
    except KeyboardInterrupt:
        print("Stopped. The same command carries on.", file=sys.stderr)
        return 130
    return 0
