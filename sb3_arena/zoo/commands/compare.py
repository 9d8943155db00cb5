"""``sb3-arena compare``."""

import sys
from argparse import ArgumentParser, Namespace

from sb3_arena import zoo
from sb3_arena.zoo.commands.flags import COUNT, NAMES, SWITCH, add_runs_flags, chosen_runs
from sb3_arena.zoo.commands.startup import preload


def add_flags(parser: ArgumentParser) -> None:
    add_runs_flags(parser)
    add = parser.add_argument_group("how to score them").add_argument
    add("--episodes", "--eval-episodes", default=100, help="that each run plays (default: 100)", **COUNT)
    target = "count the steps and seconds to this score (default: the env's own threshold)"
    add("--target", "--target-score", type=float, metavar="SCORE", help=target)
    add("--metric", metavar="KEY", help="instead of the score: length, teams, agents or keys of the last info", **NAMES)
    add("--load-best", help="each run's model with the best evaluation, instead of its final one", **SWITCH)
    add("--seed", default=0, help="added to each run's own seed, to pick its episodes (default: 0)", **COUNT)
    add("--n-jobs", help="how many runs are evaluated at once (default: one a core, if that pays)", **COUNT)
    add("--gym-packages", metavar="MODULE", help="modules that register envs", **NAMES)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--deterministic", action="store_const", const=True, help="the default, except on Atari and MiniGrid ids")
    add("--stochastic", action="store_const", const=False, dest="deterministic", help="sample the actions")
    output = "also write the table to a .csv, .md or .tex file; may be given again"
    parser.add_argument("-o", "--output", action="append", default=[], metavar="FILE", help=output)


def run(args: Namespace) -> None:
    from sb3_arena.zoo.configs.classes import import_packages
    from sb3_arena.zoo.results.comparison import check_table_file

    for path in args.output:
        check_table_file(path)
    import_packages(args.gym_packages)
    preload("sb3_arena.zoo.runs.agent")
    options = {key: getattr(args, key) for key in ("target", "load_best", "deterministic", "seed", "n_jobs")}
    comparison = zoo.compare(**chosen_runs(args), n_episodes=args.episodes, metrics=args.metric, **options)
    print(comparison)
    for path in args.output:
        comparison.write(path)
        print(f"Wrote {path}", file=sys.stderr)
