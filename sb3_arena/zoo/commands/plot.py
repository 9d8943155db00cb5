"""``sb3-arena plot``."""

from argparse import ArgumentParser, Namespace

from sb3_arena.zoo.commands.flags import COUNT, SWITCH


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="*", metavar="FOLDER", help="runs, or folders of runs (default: logs)")
    add("-f", "--exp-folder", nargs="+", action="extend", default=[], metavar="FOLDER", help="the same")
    add("-a", "--algo", nargs="+", type=str.lower, help="only these algorithms")
    add("-e", "--env", nargs="+", help="only these envs")
    add("-x", "--x-axis", choices=["steps", "episodes", "time"], default="steps")
    add("-y", "--y-axis", choices=["reward", "length", "eval"], default="reward")
    add("-w", "--window", help="episodes to average over (default: up to 100)", **COUNT)
    add("--each", help="a line for each run, instead of a mean over seeds", **SWITCH)
    add("-o", "--output", metavar="FILE", help="a .png, .svg or .pdf (default: a window, or else curves.png)")


def run(args: Namespace) -> None:
    from sb3_arena.zoo.results.plot import plot
    from sb3_arena.zoo.runs.run_folder import select_runs

    runs = select_runs([*args.folders, *args.exp_folder] or ["logs"], args.algo or [], args.env or [])
    plot(runs, args.output, args.x_axis, args.y_axis, args.window, args.each)
