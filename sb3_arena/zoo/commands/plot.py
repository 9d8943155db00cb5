"""``sb3-arena plot``."""

from argparse import ArgumentParser, Namespace

from sb3_arena import zoo
from sb3_arena.zoo.commands.flags import COUNT, SWITCH, add_runs_flags, chosen_runs

_Y_HELP = (
    "eval (the default); of training episodes: reward, length, teams, agents or a monitor keyword; "
    "or one of those after eval/, for the evaluations"
)
_OPTIONS = ("x_axis", "y_axis", "window", "each", "title", "xlabel", "ylabel", "labels", "xlim", "ylim", "log_x")


def add_flags(parser: ArgumentParser) -> None:
    add_runs_flags(parser)
    add = parser.add_argument_group("what to draw").add_argument
    add("-x", "--x-axis", choices=["steps", "episodes", "time"], default="steps", help="default: steps")
    add("-y", "--y-axis", metavar="METRIC", help=_Y_HELP)
    add("-w", "--window", help="values in the moving mean (default: one evaluation, or up to 100 episodes)", **COUNT)
    add("--each", help="a line for each run, instead of a mean over seeds", **SWITCH)

    add = parser.add_argument_group("how it looks").add_argument
    add("-o", "--output", metavar="FILE", help="a .png, .jpg, .svg or .pdf (default: a window, or else curves.png)")
    add("--title", metavar="TEXT", help="default: the env")
    add("--xlabel", metavar="TEXT", help="default: what -x shows")
    add("--ylabel", metavar="TEXT", help="default: what -y shows")
    add("-l", "--labels", nargs="+", metavar="TEXT", help="one for each entry of the legend, in its order")
    for axis in "xy":
        add(f"--{axis}lim", nargs=2, type=float, metavar=("LOW", "HIGH"), help=f"the range of {axis} (default: all)")
    add("--log-x", help="a logarithmic x axis, for runs of very different lengths", **SWITCH)
    add("--size", "--figsize", nargs=2, type=float, metavar=("WIDTH", "HEIGHT"), help="in inches (default: 8 by 4.5)")
    add("--font-size", "--fontsize", type=float, metavar="POINTS", help="default: 13, or less in small panels")
    add("--dpi", default=200, help="pixels an inch in a .png or .jpg (default: 200)", **COUNT)


def run(args: Namespace) -> None:
    options = {key: getattr(args, key) for key in (*_OPTIONS, "size", "font_size", "dpi")}
    zoo.plot(**chosen_runs(args), output=args.output, **options, show=not args.output)
    if args.output:
        print(f"Wrote {args.output}")
