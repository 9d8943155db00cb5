"""``sb3-arena evaluate`` and ``sb3-arena enjoy``."""

import json
import os
from argparse import ArgumentParser, Namespace

from sb3_arena.common.checks import check_count
from sb3_arena.zoo.commands.flags import COUNT, SWITCH, add_agent_flags, open_agent
from sb3_arena.zoo.runs.options import MAX_EPISODES


def _add_play_flags(parser: ArgumentParser) -> None:
    add_agent_flags(parser)
    parser.add_argument("--seed", default=0, help="picks the episodes (default: 0)", **COUNT)
    parser.add_argument("--device", default="auto")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--deterministic", action="store_const", const=True, help="the default, except on Atari and MiniGrid ids")
    add("--stochastic", action="store_const", const=False, dest="deterministic", help="sample the actions")


def add_evaluate_flags(parser: ArgumentParser) -> None:
    _add_play_flags(parser)
    add = parser.add_argument
    add("--episodes", "--eval-episodes", default=100, help="default: 100", **COUNT)
    add("--n-envs", "--n-eval-envs", help="default: as many as pay off", **COUNT)
    add("--max-episode-steps", help="cut longer episodes short (default: 30000)", **COUNT)
    add("--json", help="print the result, with every episode, as JSON", **SWITCH)


def evaluate(args: Namespace) -> None:
    check_count("--episodes", args.episodes, most=MAX_EPISODES)
    path, agent = open_agent(args, seed=args.seed, device=args.device, n_eval_envs=args.n_envs)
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


def add_enjoy_flags(parser: ArgumentParser) -> None:
    _add_play_flags(parser)
    add = parser.add_argument
    add("--episodes", help="default: 1, or in a window until it is closed", **COUNT)
    add("-n", "--n-timesteps", help="stop after this many steps", **COUNT)
    add("--fps", type=float, help="steps a second (default: the env's own pace)")
    add("--scale", type=float, help="of the picture, such as 0.5 or 2")
    add = parser.add_mutually_exclusive_group().add_argument
    add("-o", "--output", metavar="FILE", help="write an .mp4 or .gif instead of opening a window")
    add("--no-render", help="only print the scores", **SWITCH)


def enjoy(args: Namespace) -> None:
    from sb3_arena.zoo.results.enjoy import enjoy

    if args.output:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # Or envs that draw with pygame look for a screen.
    watching = None if args.no_render else "rgb_array" if args.output else "human"
    _, agent = open_agent(args, seed=args.seed, device=args.device, watching=watching)
    with agent:
        limits = args.episodes, args.n_timesteps
        enjoy(agent, args.output, *limits, args.deterministic, not args.no_render, args.fps, args.scale)
