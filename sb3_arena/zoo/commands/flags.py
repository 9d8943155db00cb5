"""The flags that several commands share: those that describe a config, pick runs, or pick a trained agent."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_arena import zoo
from sb3_arena.common.checks import check_sizes
from sb3_arena.zoo.commands.startup import preload
from sb3_arena.zoo.configs.algorithms import ALGORITHMS, check_algorithm

if TYPE_CHECKING:
    from sb3_arena.zoo.configs.config import Config
    from sb3_arena.zoo.runs.agent_base import Agent


def whole_number(text: str) -> int:
    """Also takes ``1e5`` and ``100_000``."""
    with suppress(ValueError):
        if float(text).is_integer():
            return int(float(text))
    raise ArgumentTypeError(
        f"{text!r} is not a whole number. Write one as 100000 or 1e5, and put spaces between several seeds."
    )


PAIRS: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "KEY:VALUE"}
NAMES: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
COUNT: dict[str, Any] = {"type": whole_number, "metavar": "N"}
SWITCH: dict[str, Any] = {"action": "store_true"}
CONFIG_FLAGS = ("algo", "env", "conf_file", "hyperparams", "env_kwargs", "n_timesteps")


def add_config_flags(parser: ArgumentParser) -> None:
    """The flags that ``config_from`` turns into a config."""
    add = parser.add_argument_group("what to train").add_argument
    add("--algo", type=str.lower, help=", ".join(ALGORITHMS))
    add("--env", help="a Gymnasium id, module:Id-v0, envpool:ID, unity:PATH or pettingzoo:MODULE")
    add("-conf", "--conf-file", metavar="FILE", help="a YAML config (default: the algorithm's own)")
    add("-params", "--hyperparams", help="settings that replace the config's, as in gamma:0.9", **PAIRS)
    add("-n", "--n-timesteps", type=whole_number, metavar="N", help="steps to train (default: the config's)")
    add("--env-kwargs", help="arguments for the env, added to the config's env_kwargs", **PAIRS)
    add("--gym-packages", nargs="+", action="extend", metavar="MODULE", help="modules that register envs")


def read_config_flags(args: Namespace) -> dict[str, Any]:
    """Those of ``add_config_flags``, parsed, and checked as far as they can be without the seconds torch takes."""
    from sb3_arena.zoo.configs.expressions import parse_pairs
    from sb3_arena.zoo.configs.yaml_file import read_yaml

    flags: dict[str, Any] = {key: getattr(args, key, None) for key in CONFIG_FLAGS}
    if not flags["algo"] or not flags["env"]:
        raise ValueError(f"Say what to {args.command}, as in: --algo cem --env CartPole-v1")
    check_algorithm(flags["algo"])
    flags.update({key: parse_pairs(flags[key]) for key in ("hyperparams", "env_kwargs")})
    path = Path(flags["conf_file"] or "")
    sections = read_yaml(path) if path.suffix in (".yml", ".yaml") and path.is_file() else {}
    section = sections.get(flags["env"], sections.get("default", sections))
    check_sizes((section if isinstance(section, dict) else {}) | flags["hyperparams"])
    return flags


def config_from(args: Namespace) -> "Config":
    """The checked config that the flags describe."""
    from sb3_arena.zoo.configs.classes import import_packages

    algo, env_id, conf_file, changes, env_changes, n_timesteps = read_config_flags(args).values()
    if n_timesteps not in (None, -1):
        changes["n_timesteps"] = n_timesteps
    import_packages(getattr(args, "gym_packages", None) or [])
    preload("sb3_arena.zoo.runs.training")
    return zoo.load_config(algo, env_id, conf_file, changes, env_changes, until_solved="until_solved" in args)


def add_runs_flags(parser: ArgumentParser) -> None:
    """The flags that ``chosen_runs`` reads."""
    add = parser.add_argument_group("which runs").add_argument
    add("folders", nargs="*", metavar="FOLDER", help="runs, or folders of runs (default: logs)")
    add("-f", "--exp-folder", metavar="FOLDER", help="more folders, given as in rl_zoo3", **NAMES)
    add("-a", "--algo", type=str.lower, help="only these algorithms", **NAMES)
    add("-e", "--env", help="only these envs", **NAMES)


def chosen_runs(args: Namespace) -> dict[str, Any]:
    """The arguments by which `compare` and `plot` pick their runs."""
    return {"folders": [*args.folders, *args.exp_folder] or "logs", "algos": args.algo, "env_ids": args.env}


def add_agent_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("which model (default: the final one of the latest run)")
    add = group.add_argument
    add("run", nargs="?", metavar="RUN", help="a run folder, or any model file")
    add(
        "--algo",
        type=str.lower,
        help="the latest run of this algorithm; with RUN, refuse any other; a lone file of SB3's needs it",
    )
    add("--env", help="the latest run on this env; with RUN, play on this env instead of the run's own")
    add("-f", "--folder", default="logs", help="where to look (default: logs)")
    add("--exp-id", default=0, help="the number that ends the run's folder name", **COUNT)
    add("--pretrained", help="look among the agents that come with the package", **SWITCH)
    add("--gym-packages", metavar="MODULE", help="modules that register envs", **NAMES)
    add("--env-kwargs", help="arguments for the env, added to the run's", **PAIRS)
    add = group.add_mutually_exclusive_group().add_argument
    add("--load-best", help="the model with the best evaluation", **SWITCH)
    add("--load-checkpoint", help="the model that --save-freq kept at this step", **COUNT)
    add("--load-last-checkpoint", help="the latest that --save-freq kept, or else the checkpoint", **SWITCH)
    add = parser.add_argument_group("for a model file outside a run").add_argument
    add("-conf", "--conf-file", metavar="FILE", help="a config with the wrappers that it was trained with")
    add("--vec-normalize", metavar="FILE", help="what VecNormalize.save wrote, for one of SB3's models")
    add("--allow-pickle", help="run its author's own classes and functions: only for a file that you trust", **SWITCH)


def open_agent(args: Namespace, **options: Any) -> tuple[Path, "Agent"]:
    """The model file that the flags pick, and its agent."""
    from sb3_arena.zoo.configs.classes import import_packages
    from sb3_arena.zoo.configs.expressions import parse_pairs
    from sb3_arena.zoo.runs.run_folder import PRETRAINED, RunFolder, find_run

    if args.run and args.pretrained:
        raise ValueError("Give either a run or --pretrained. Pick a pretrained agent with --env.")
    if args.run and args.exp_id:
        raise ValueError("Give either a run or --exp-id, which picks one.")
    picks = args.load_best, args.load_checkpoint, args.load_last_checkpoint
    if args.run and (
        Path(args.run).suffix == ".zip" or (not Path(args.run).is_dir() and Path(f"{args.run}.zip").is_file())
    ):
        if picks != (False, None, False):
            raise ValueError(f"{args.run} is a model already. Name its folder, or leave out the --load flag.")
        run = None
    elif args.run:
        run = RunFolder.open(args.run)
    else:
        run = find_run(PRETRAINED if args.pretrained else args.folder, args.algo, args.env, args.exp_id)
    import_packages(args.gym_packages)
    preload("sb3_arena.zoo.runs.agent")
    path = run.pick_model(*picks) if run else Path(args.run)
    print(f"Model: {path}", file=sys.stderr)
    options.update({key: getattr(args, key) for key in ("conf_file", "vec_normalize", "allow_pickle")})
    return path, zoo.load_agent(path, args.env, parse_pairs(args.env_kwargs), algo=args.algo, **options)
