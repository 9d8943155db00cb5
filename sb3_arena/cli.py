"""The ``sb3-arena`` command. Torch and SB3 are imported only once a command runs, so that ``--help`` is quick."""

import argparse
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
from sb3_arena.zoo import commands
from sb3_arena.zoo.configs.algorithms import ALGORITHMS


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


def whole_number(text: str) -> int:
    """Also takes ``1e5`` and ``100_000``."""
    if not float(text).is_integer():
        raise argparse.ArgumentTypeError(f"{text} is not a whole number")
    return int(float(text))


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that ``commands.config_from`` turns into a config."""
    add = parser.add_argument_group("what to train").add_argument
    add("--algo", type=str.lower, help=", ".join(ALGORITHMS))
    add("--env", help="a Gymnasium id, module:Id-v0, envpool:ID, unity:PATH or pettingzoo:MODULE")
    add("-conf", "--conf-file", metavar="FILE", help="a YAML config (default: the algorithm's own)")
    add("-params", "--hyperparams", help="values to lay over the config", **_PAIRS)
    add("-n", "--n-timesteps", type=whole_number, metavar="N", help="the budget (default: the config's)")
    add("--env-kwargs", help="laid over the config's env_kwargs", **_PAIRS)
    add("--gym-packages", nargs="+", action="extend", metavar="MODULE", help="modules that register envs")


_PAIRS: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "KEY:VALUE"}
_COUNT: dict[str, Any] = {"type": whole_number, "metavar": "N"}
_SWITCH: dict[str, Any] = {"action": "store_true"}


def _add_train(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    add = parser.add_argument_group("where to start and stop").add_argument
    add("--seed", help="default: a random one, which is recorded", **_COUNT)
    add("--resume", metavar="RUN", help="carry on in this run folder; -n then sets a new total")
    add("-i", "--trained-agent", metavar="MODEL", help="start a new run from this model")
    add("--target-score", type=float, metavar="SCORE", help="stop once an evaluation reaches it")

    add = parser.add_argument_group("evaluating and saving (frequencies are in timesteps; -1 is never)").add_argument
    add("-f", "--log-folder", metavar="FOLDER", help="default: logs")
    add("--eval-freq", help="default: up to 20 times, within 5%% of the run's time", **_COUNT)
    add("--eval-episodes", help="default: as many as the noise needs, within 5%% of the steps", **_COUNT)
    add("--n-eval-envs", help="default: as many as pay off", **_COUNT)
    add("--eval-env-kwargs", help="laid over env_kwargs for evaluation", **_PAIRS)
    add("--save-freq", help="keep numbered models (default: never)", **_COUNT)
    add("--checkpoint-seconds", type=float, metavar="S", help="between checkpoints for --resume (default: 30)")
    add("--save-replay-buffer", help="also write replay_buffer.pkl at the end", **_SWITCH)

    add = parser.add_argument_group("output").add_argument
    add("--verbose", help="0: nothing, 1: progress and result (default), 2: SB3's tables", **_COUNT)
    add("-P", "--progress", help="show progress at any --verbose", **_SWITCH)
    add("-tb", "--tensorboard-log", metavar="FOLDER")
    add("--log-interval", help="as the algorithm's learn() counts it; -2 is never", **_COUNT)
    add("--track", help="log to Weights & Biases", **_SWITCH)
    add("--wandb-project-name", metavar="NAME")
    add("--wandb-entity", metavar="NAME")

    add = parser.add_argument_group("hardware").add_argument
    add("--vec-env", choices=["dummy", "subproc"], help="subproc: a process for each env")
    add("--device", help="auto (default), cpu or cuda")
    add("--num-threads", help="for torch, and the cores for CEM's workers (default: all)", **_COUNT)


def _add_agent_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("which model (default: the final one of the latest run)")
    add = group.add_argument
    add("run", nargs="?", metavar="RUN", help="a run folder, or a model file in one")
    add("--algo", type=str.lower, help="the latest run of this algorithm; with RUN, refuse any other")
    add("--env", help="the latest run on this env; with RUN, play on this env instead of the run's own")
    add("-f", "--folder", default="logs", help="where to look (default: logs)")
    add("--exp-id", default=0, help="the run's number", **_COUNT)
    add("--pretrained", help="look among the agents that come with the package", **_SWITCH)
    add("--gym-packages", nargs="+", action="extend", default=[], metavar="MODULE", help="modules that register envs")
    add("--env-kwargs", help="laid over the run's", **_PAIRS)
    add = group.add_mutually_exclusive_group().add_argument
    add("--load-best", help="the model with the best evaluation", **_SWITCH)
    add("--load-checkpoint", help="the model that --save-freq kept at this step", **_COUNT)
    add("--load-last-checkpoint", **_SWITCH)


def _add_play_flags(parser: argparse.ArgumentParser) -> None:
    _add_agent_flags(parser)
    parser.add_argument("--seed", default=0, help="picks the episodes (default: 0)", **_COUNT)
    parser.add_argument("--device", default="auto")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--deterministic", action="store_const", const=True, help="the default, except on Atari and MiniGrid ids")
    add("--stochastic", action="store_const", const=False, dest="deterministic", help="sample the actions")


def _add_evaluate(parser: argparse.ArgumentParser) -> None:
    _add_play_flags(parser)
    add = parser.add_argument
    add("--episodes", "--eval-episodes", default=100, help="default: 100", **_COUNT)
    add("--n-envs", "--n-eval-envs", help="default: as many as pay off", **_COUNT)
    add("--max-episode-steps", help="cut longer episodes short (default: 30000)", **_COUNT)
    add("--json", help="print the result, with every episode, as JSON", **_SWITCH)


def _add_enjoy(parser: argparse.ArgumentParser) -> None:
    _add_play_flags(parser)
    add = parser.add_argument
    add("--episodes", help="default: 1, or in a window until it is closed", **_COUNT)
    add("-n", "--n-timesteps", help="stop after this many steps", **_COUNT)
    add("--fps", type=float, help="steps a second (default: the env's own pace)")
    add("--scale", type=float, help="of the picture, such as 0.5 or 2")
    add = parser.add_mutually_exclusive_group().add_argument
    add("-o", "--output", metavar="FILE", help="write an .mp4 or .gif instead of opening a window")
    add("--no-render", help="only print the scores", **_SWITCH)


def _add_plot(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="*", metavar="FOLDER", help="runs, or folders of runs (default: logs)")
    add("-f", "--exp-folder", nargs="+", action="extend", default=[], metavar="FOLDER", help="the same")
    add("-a", "--algo", nargs="+", type=str.lower, help="only these algorithms")
    add("-e", "--env", nargs="+", help="only these envs")
    add("-x", "--x-axis", choices=["steps", "episodes", "time"], default="steps")
    add("-y", "--y-axis", choices=["reward", "length", "eval"], default="reward")
    add("-w", "--window", help="episodes to average over (default: up to 100)", **_COUNT)
    add("--each", help="a line for each run, instead of a mean over seeds", **_SWITCH)
    add("-o", "--output", metavar="FILE", help="a .png, .svg or .pdf (default: a window, or else curves.png)")


def _add_export(parser: argparse.ArgumentParser) -> None:
    _add_agent_flags(parser)
    add = parser.add_argument
    add("--format", choices=commands.EXPORT_FILES, help="policy.onnx (default) or checkpoint_actor.pth")
    add("-o", "--output", metavar="PATH", help="a .onnx or .pth file, or a folder (default: the run's)")


def _launch_zoo(args: argparse.Namespace) -> None:
    from sb3_arena.rl_zoo import launch

    launch(args.script, args.arguments)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="sb3-arena", description="Train, score and watch reinforcement learning agents.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str, run: Any, **kwargs: Any) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary, usage="%(prog)s [options]", **kwargs)
        subparser.add_argument("--traceback", default=False, help="show where an error arose", **_SWITCH)
        subparser.set_defaults(run_command=run)
        return subparser

    # Flags that train is not given stay unset, so that a resumed run keeps its own.
    _add_train(command("train", "train from a config", commands.train, argument_default=argparse.SUPPRESS))
    _add_evaluate(command("evaluate", "score a trained agent on fresh episodes", commands.evaluate))
    _add_enjoy(command("enjoy", "watch an agent, or record it", commands.enjoy))
    _add_plot(command("plot", "draw learning curves", commands.plot))
    tuner = command("tune", "search for better settings", tuning.run, argument_default=argparse.SUPPRESS)
    add_config_flags(tuner)
    tuning.add_flags(tuner, whole_number)
    _add_export(command("export", "write an agent as ONNX or as a plain state dict", commands.export))
    launcher = command("zoo", "run one of rl_zoo3's own scripts with our algorithms in it", _launch_zoo)
    launcher.add_argument("script", help="train, enjoy, plot_train, all_plots or plot_from_file")
    launcher.add_argument("arguments", nargs=argparse.REMAINDER, help="for that script")
    return parser


def _report(command: str, kind: str, message: object) -> None:
    print(f"sb3-arena {command}: {kind}:", re.sub(r"\s*\n\s*", " ", str(message)), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 2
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
