"""``sb3-arena train``."""

from argparse import ArgumentParser, Namespace

from sb3_arena import zoo
from sb3_arena.zoo.commands.flags import CONFIG_FLAGS, COUNT, PAIRS, SWITCH, add_config_flags, config_from
from sb3_arena.zoo.runs.options import Options


def add_flags(parser: ArgumentParser) -> None:
    add_config_flags(parser)
    add = parser.add_argument_group("where to start and stop").add_argument
    add("--seed", help="default: a random one, which is recorded", **COUNT)
    add("--resume", metavar="RUN", help="carry on in this run folder; -n then sets a new total")
    add("-i", "--trained-agent", metavar="MODEL", help="start a new run from this model")
    add("--target-score", type=float, metavar="SCORE", help="stop once an evaluation reaches it")

    add = parser.add_argument_group("evaluating and saving (frequencies are in timesteps; -1 is never)").add_argument
    add("-f", "--log-folder", metavar="FOLDER", help="default: logs")
    add("--eval-freq", help="default: up to 20 times, within 5%% of the run's time", **COUNT)
    add("--eval-episodes", help="default: as many as the noise needs, within 5%% of the steps", **COUNT)
    add("--n-eval-envs", help="default: as many as pay off", **COUNT)
    add("--eval-env-kwargs", help="laid over env_kwargs for evaluation", **PAIRS)
    add("--save-freq", help="keep numbered models (default: never)", **COUNT)
    add("--checkpoint-seconds", type=float, metavar="S", help="between checkpoints for --resume (default: 30)")
    add("--save-replay-buffer", help="also write replay_buffer.pkl at the end", **SWITCH)

    add = parser.add_argument_group("output").add_argument
    add("--verbose", help="0: nothing, 1: progress and result (default), 2: SB3's tables", **COUNT)
    add("-P", "--progress", help="show progress at any --verbose", **SWITCH)
    add("-tb", "--tensorboard-log", metavar="FOLDER")
    add("--log-interval", help="as the algorithm's learn() counts it; -2 is never", **COUNT)
    add("--track", help="log to Weights & Biases", **SWITCH)
    add("--wandb-project-name", metavar="NAME")
    add("--wandb-entity", metavar="NAME")

    add = parser.add_argument_group("hardware").add_argument
    add("--vec-env", choices=["dummy", "subproc"], help="subproc: a process for each env")
    add("--device", help="auto (default), cpu or cuda")
    add("--num-threads", help="for torch, and the cores for CEM's workers (default: all)", **COUNT)


def run(args: Namespace) -> None:
    from sb3_arena.zoo.configs.expressions import parse_pairs

    flags = {key: value for key, value in vars(args).items() if key in Options.__dataclass_fields__}
    if "eval_env_kwargs" in flags:
        flags["eval_env_kwargs"] = parse_pairs(flags["eval_env_kwargs"])
    if "resume" not in args:
        Options(**flags)  # It refuses a bad flag before torch is imported.
        config = config_from(args)
        zoo.train(config, **flags)
    elif given := [key for key in CONFIG_FLAGS if key in args and key != "n_timesteps"]:
        flag = given[0].replace("_", "-")
        raise ValueError(f"A resumed run keeps its config, so leave out --{flag}, or start a new run from it with -i.")
    else:
        zoo.resume(args.resume, getattr(args, "n_timesteps", None), **flags)
