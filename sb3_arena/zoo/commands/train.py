"""``sb3-arena train``."""

from argparse import ArgumentParser, Namespace

from sb3_arena import zoo
from sb3_arena.common.cores import passive_threads
from sb3_arena.zoo.commands.flags import CONFIG_FLAGS, COUNT, PAIRS, SWITCH, add_config_flags, config_from
from sb3_arena.zoo.commands.startup import preload
from sb3_arena.zoo.runs.options import Options


def add_flags(parser: ArgumentParser) -> None:
    add_config_flags(parser)
    add = parser.add_argument_group("where to start and stop").add_argument
    add("--seed", nargs="+", help="several seeds train side by side, a run each (default: a random seed)", **COUNT)
    add(
        "--resume",
        nargs="+",
        metavar="RUN",
        help="carry on these runs, or a folder's unfinished ones, to a total of -n",
    )
    add("-i", "--trained-agent", metavar="MODEL", help="start a new run from this model")
    add("--target-score", type=float, metavar="SCORE", help="stop once an evaluation reaches it")
    solved = "stop once the last 100 training episodes average it (default: the env's own threshold)"
    add("--until-solved", nargs="?", type=float, const=True, metavar="SCORE", help=solved)

    add = parser.add_argument_group("evaluating and saving (frequencies are in timesteps; -1 is never)").add_argument
    add("-f", "--log-folder", metavar="FOLDER", help="where the run's folder is made (default: logs)")
    add("--eval-freq", help="between evaluations (default: 20 in a run, or fewer if they are costly)", **COUNT)
    add("--eval-episodes", help="in each evaluation (default: enough for 2%% precision, in 5%% of the steps)", **COUNT)
    add("--n-eval-envs", help="parallel envs for evaluation (default: as many as make it quicker)", **COUNT)
    add("--eval-env-kwargs", help="arguments of the env that differ in evaluation", **PAIRS)
    add("--save-freq", help="between the numbered models that are kept (default: never)", **COUNT)
    add("--checkpoint-seconds", type=float, metavar="S", help="between checkpoints for --resume (default: 30)")
    add("--save-replay-buffer", help="also write replay_buffer.pkl at the end", **SWITCH)

    add = parser.add_argument_group("output").add_argument
    add("--verbose", help="0: nothing, 1: progress and result (default), 2: SB3's tables", **COUNT)
    add("-P", "--progress", help="show progress at any --verbose", **SWITCH)
    add("-tb", "--tensorboard-log", metavar="FOLDER", help="write metrics for TensorBoard there")
    add("--log-interval", help="between metrics, as the algorithm's learn() counts it; -2 is never", **COUNT)
    add("--track", help="log to Weights & Biases", **SWITCH)
    add("--wandb-project-name", metavar="NAME", help="the project there (default: sb3)")
    add("--wandb-entity", metavar="NAME", help="the user or team there (default: your account's)")

    add = parser.add_argument_group("hardware").add_argument
    add(
        "--vec-env",
        choices=["dummy", "subproc"],
        help="all parallel envs in this process (default), or each in its own",
    )
    add("--device", help="auto (default), cpu or cuda")
    add("--n-jobs", help="how many of several runs train at once (default: enough to fill the cores)", **COUNT)
    add("--num-threads", help="torch's threads, and the most workers that CEM gets (default: all cores)", **COUNT)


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
        preload("sb3_arena.zoo.runs.training")
        zoo.resume(args.resume[0], getattr(args, "n_timesteps", None), **flags)
    else:
        with passive_threads():
            preload("sb3_arena.zoo.runs.several")
            zoo.resume_runs(args.resume, getattr(args, "n_timesteps", None), n_jobs, **flags)
