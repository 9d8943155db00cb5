"""What each command does with its flags. Heavy modules are imported inside the command that needs them."""

import json
import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_arena import zoo
from sb3_arena.common.checks import check_count, check_sizes
from sb3_arena.zoo.runs.options import MAX_EPISODES, Options

if TYPE_CHECKING:
    from sb3_arena.zoo.configs.config import Config
    from sb3_arena.zoo.runs.experiment import Experiment

EXPORT_FILES = {"onnx": "policy.onnx", "pth": "checkpoint_actor.pth"}
_CONFIG_FLAGS = ("algo", "env", "conf_file", "hyperparams", "env_kwargs", "n_timesteps")


def read_config_flags(args: Namespace) -> dict[str, Any]:
    """Those of ``cli.add_config_flags``, parsed, and checked as far as they can be without the seconds torch takes."""
    from sb3_arena.zoo.configs.algorithms import check_algorithm
    from sb3_arena.zoo.configs.expressions import parse_pairs
    from sb3_arena.zoo.configs.yaml_file import read_yaml

    flags: dict[str, Any] = {key: getattr(args, key, None) for key in _CONFIG_FLAGS}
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
    return zoo.load_config(algo, env_id, conf_file, changes, env_changes)


def train(args: Namespace) -> None:
    from sb3_arena.zoo.configs.expressions import parse_pairs

    flags = {key: value for key, value in vars(args).items() if key in Options.__dataclass_fields__}
    if "eval_env_kwargs" in flags:
        flags["eval_env_kwargs"] = parse_pairs(flags["eval_env_kwargs"])
    if "resume" not in args:
        Options(**flags)  # It refuses a bad flag before torch is imported.
        config = config_from(args)
        zoo.train(config, **flags)
    elif given := [key for key in _CONFIG_FLAGS if key in args and key != "n_timesteps"]:
        flag = given[0].replace("_", "-")
        raise ValueError(f"A resumed run keeps its config, so leave out --{flag}, or start a new run from it with -i.")
    else:
        zoo.resume(args.resume, getattr(args, "n_timesteps", None), **flags)


def _open_agent(args: Namespace, **options: Any) -> tuple[Path, "Experiment"]:
    """The model file that the flags pick, and its experiment."""
    from sb3_arena.zoo.configs.classes import import_packages
    from sb3_arena.zoo.configs.expressions import parse_pairs
    from sb3_arena.zoo.runs.run_folder import PRETRAINED, RunFolder, find_run

    if args.run and args.pretrained:
        raise ValueError("Give either a run or --pretrained. Pick a pretrained agent with --env.")
    if args.run and args.exp_id:
        raise ValueError("Give either a run or --exp-id, which picks one.")
    picks = args.load_best, args.load_checkpoint, args.load_last_checkpoint
    if args.run and Path(args.run).suffix == ".zip":
        if picks != (False, None, False):
            raise ValueError(f"{args.run} is a model already. Name its folder, or leave out the --load flag.")
        path = Path(args.run)
    elif args.run:
        path = RunFolder.open(args.run).pick_model(*picks)
    else:
        path = find_run(PRETRAINED if args.pretrained else args.folder, args.algo, args.env, args.exp_id).pick_model(
            *picks
        )
    import_packages(args.gym_packages)
    print(f"Model: {path}", file=sys.stderr)
    return path, zoo.load_agent(path, args.env, parse_pairs(args.env_kwargs), algo=args.algo, **options)


def evaluate(args: Namespace) -> None:
    check_count("--episodes", args.episodes, most=MAX_EPISODES)
    path, agent = _open_agent(args, seed=args.seed, device=args.device, n_eval_envs=args.n_envs)
    limit = {} if args.max_episode_steps is None else {"max_episode_steps": args.max_episode_steps}
    with agent:
        result = agent.evaluate(args.episodes, deterministic=args.deterministic, **limit)
    report = {
        "model": str(path),
        "algo": agent.config.algo,
        "env": agent.config.env_id,
        "timesteps": int(agent.model.num_timesteps),
        "seed": args.seed,
        "episodes": args.episodes,
        "mean": result.mean,
        "std": result.std,
        "margin": result.margin if args.episodes > 1 else None,
        "success_rate": result.success_rate,
        "n_cut": result.n_cut,
        "scores": result.scores.tolist(),
        "lengths": result.lengths.tolist(),
    }
    print(json.dumps(report) if args.json else f"Score: {result}\nMean length: {result.lengths.mean():.1f}")


def enjoy(args: Namespace) -> None:
    from sb3_arena.zoo.results.enjoy import enjoy

    if args.output:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # Or envs that draw with pygame look for a screen.
    watching = None if args.no_render else "rgb_array" if args.output else "human"
    _, agent = _open_agent(args, seed=args.seed, device=args.device, watching=watching)
    with agent:
        limits = args.episodes, args.n_timesteps
        enjoy(agent, args.output, *limits, args.deterministic, not args.no_render, args.fps, args.scale)


def plot(args: Namespace) -> None:
    from sb3_arena.zoo.results.plot import plot
    from sb3_arena.zoo.runs.run_folder import select_runs

    runs = select_runs([*args.folders, *args.exp_folder] or ["logs"], args.algo or [], args.env or [])
    plot(runs, args.output, args.x_axis, args.y_axis, args.window, args.each)


def export(args: Namespace) -> None:
    from sb3_arena.zoo.results.export import export_actors, export_onnx

    suffix = Path(args.output or "").suffix.lower().removeprefix(".")
    suffix = "pth" if suffix == "pt" else suffix
    names_a_file = suffix in EXPORT_FILES
    kind = args.format or (suffix if names_a_file else "onnx")
    if names_a_file and suffix != kind:
        raise ValueError(f"--format {kind} cannot be written to {args.output}. End its name with .{kind}.")
    path, agent = _open_agent(args, device="cpu")
    output = Path(args.output or ("." if args.pretrained else path.parent))
    file = output if names_a_file else output / EXPORT_FILES[kind]
    with agent:
        if kind == "pth":
            print("Wrote", *export_actors(agent, file))
        else:
            difference = export_onnx(agent, file)
            print(f"Wrote {file}. Under onnxruntime it matches predict to {difference:.1e}.")
