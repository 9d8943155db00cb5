"""The ``sb3-arena`` command. Torch and SB3 are imported only once a command runs, so that ``--help`` is quick."""

import argparse
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from sb3_arena import __version__
from sb3_arena.common.checks import unknown_name
from sb3_arena.common.errors import is_refusal
from sb3_arena.tuning import command as tuning
from sb3_arena.zoo.commands import compare, export, play, plot, train
from sb3_arena.zoo.commands.flags import SWITCH, add_config_flags, whole_number


class _Parser(argparse.ArgumentParser):
    """Refuses in one line, with the nearest valid name."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"allow_abbrev": False, **kwargs})

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        namespace, extra = super().parse_known_args(args, namespace)
        if flag := next((word for word in extra if word.startswith("-")), None):
            flags = re.findall(r"(?:^  |, )(--?[a-zA-Z][\w-]*)", self.format_help(), re.MULTILINE)
            self.error(str(unknown_name("flag", flag.partition("=")[0], flags)))
        return namespace, extra

    def error(self, message: str) -> NoReturn:
        if choice := re.fullmatch(r"argument (?:\S*/)?-*(\S+): invalid choice: '(.*)' \(choose from (.*)\)", message):
            kind = choice[1].lower().replace("-", " ")
            message = str(unknown_name(kind, choice[2], re.findall(r"[\w-]+", choice[3])))
        self.exit(2, f"{self.prog}: error: {message}\n")


def _launch_zoo(args: argparse.Namespace) -> None:
    from sb3_arena.rl_zoo import launch

    launch(args.script, args.arguments)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="sb3-arena", description="Train, compare and watch reinforcement learning agents.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str, run: Any, **kwargs: Any) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary, usage="%(prog)s [options]", **kwargs)
        subparser.add_argument("--traceback", default=False, help="show where an error arose", **SWITCH)
        subparser.set_defaults(run_command=run)
        return subparser

    # Flags that train is not given stay unset, so that a resumed run keeps its own.
    train.add_flags(command("train", "train agents, or resume runs", train.run, argument_default=argparse.SUPPRESS))
    play.add_evaluate_flags(command("evaluate", "score a trained agent on fresh episodes", play.evaluate))
    play.add_enjoy_flags(command("enjoy", "watch an agent, or record it", play.enjoy))
    compare.add_flags(command("compare", "evaluate runs, and make a table of their results over seeds", compare.run))
    plot.add_flags(command("plot", "draw learning curves", plot.run))
    tuner = command("tune", "search for better settings", tuning.run, argument_default=argparse.SUPPRESS)
    add_config_flags(tuner)
    tuning.add_flags(tuner, whole_number)
    export.add_flags(
        command("export", "write an agent for onnxruntime, Unity, plain torch or Udacity's course", export.run)
    )
    launcher = command("zoo", "run one of rl_zoo3's own scripts with our algorithms in it", _launch_zoo)
    launcher.add_argument("script", help="train, enjoy, plot_train, all_plots or plot_from_file")
    launcher.add_argument("arguments", nargs=argparse.REMAINDER, help="that script's own flags")
    return parser


def _report(command: str, kind: str, message: object) -> None:
    print(f"sb3-arena {command}: {kind}:", re.sub(r"\s*\n\s*", " ", str(message)), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 2
    if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows, a pipe or a file cannot take every letter of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # A user's own envs and wrappers, as under `python -m`.
    try:
        with warnings.catch_warnings():
            if not args.traceback:
                warnings.showwarning = lambda message, *_, **__: _report(args.command, "warning", message)
            return args.run_command(args) or 0
    except KeyboardInterrupt as stop:
        print(str(stop) or "Interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        if args.traceback or not is_refusal(error):
            raise
        notes = [note for note in getattr(error, "__notes__", []) if "\n" not in note]  # Not a worker's traceback.
        _report(args.command, "error", ". ".join([str(error).rstrip("."), *notes]) if notes else error)
        return 1
