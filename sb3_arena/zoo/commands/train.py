"""``sb3-arena train``."""

from argparse import ArgumentParser, Namespace

from sb3_arena import zoo
from sb3_arena.common.cores import passive_threads
from sb3_arena.zoo.commands.flags import CONFIG_FLAGS, COUNT, PAIRS, SWITCH, add_config_flags, config_from
from sb3_arena.zoo.runs.options import Options


def add_flags(parser: ArgumentParser) -> None:
    add_config_flags(parser)
    add = parser.add_argument_group("where to start and stop").add_argument
    add("--seed", nargs="+", help="several make a run each, side by side (default: a random one)", **COUNT)
    add("--resume", nargs="+", metavar="RUN", help="runs, or a folder's unfinished runs; -n then sets a new total")
    add("-i", "--trained-agent", metavar="MODEL", help="start a new run from this model")
    add("--target-score", type=float, metavar="SCORE", help="stop once an evaluation reaches it")
    solved = "stop once the last 100 training episodes average it (default: the env's own threshold)"
    add("--until-solved", nargs="?", type=float, const=True, metavar="SCORE", help=solved)

    add = parser.add_argument_group("evaluating and saving (frequencies are in timesteps; -1 is never)").add_argument
    add("-f", "--log-folder", metavar="FOLDER", help="default: logs")
    add("--eval-freq", help="default: 20 times in a run, or fewer if they are dear", **COUNT)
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
    add("--n-jobs", help="how many of several runs train at once (default: enough to fill the cores)", **COUNT)
    add("--num-threads", help="for torch, and the cores for CEM's workers (default: all)", **COUNT)


def run(args: Namespace) -> None:
    from sb3_arena.zoo.configs.expressions import parse_pairs
    from sb3_arena.zoo.runs.run_folder import holds_runs

    flags = {key: value for key, value in vars(args).items() if key in Options.__dataclass_fields__}
    if "eval_env_kwargs" in flags:
        flags["eval_env_kwargs"] = parse_pairs(flags["eval_env_kwargs"])
    n_jobs = getattr(args, "n_jobs", None)
    if "resume" not in args:
        seeds = flags.pop("seed", [-1])
        for seed in seeds:
            Options(seed=seed, **flags)  # It refuses a bad flag before torch is imported.
        if len(seeds) == 1:
            config = config_from(args)
            zoo.train(config, seed=seeds[0], **flags)
        else:
            with passive_threads():
                config = config_from(args)
                zoo.train_seeds(config, seeds, n_jobs, **flags)
    elif given := [key for key in CONFIG_FLAGS if key in args and key != "n_timesteps"]:
        flag = given[0].replace("_", "-")
        raise ValueError(f"A resumed run keeps its config, so leave out --{flag}, or start a new run from it with -i.")
    elif len(args.resume) == 1 and not holds_runs(args.resume[0]):
        zoo.resume(args.resume[0], getattr(args, "n_timesteps", None), **flags)
    else:
        with passive_threads():
            zoo.resume_runs(args.resume, getattr(args, "n_timesteps", None), n_jobs, **flags)
