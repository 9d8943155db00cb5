"""``sb3-arena evaluate`` and ``sb3-arena enjoy``."""

import json
import os
from argparse import ArgumentParser, Namespace
from typing import Any

from sb3_arena.common.checks import check_count
from sb3_arena.zoo.commands.flags import COUNT, SWITCH, add_agent_flags, open_agent
from sb3_arena.zoo.commands.startup import preload
from sb3_arena.zoo.runs.options import MAX_EPISODES


def _add_play_flags(parser: ArgumentParser) -> None:
    add_agent_flags(parser)
    parser.add_argument("--seed", default=0, help="picks the episodes (default: 0)", **COUNT)
    parser.add_argument("--device", default="auto", help="auto (default), cpu or cuda")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--deterministic", action="store_const", const=True, help="the default, except on Atari and MiniGrid ids")
    add("--stochastic", action="store_const", const=False, dest="deterministic", help="sample the actions")
    add = parser.add_argument_group("in a game with rival teams").add_argument
    add("--team", metavar="NAME", help="the one that the model plays (default: each)")
    add("--opponent", metavar="WHO", help="plays the others: random (default), self, a model file or a run folder")
    add("--opponent-algo", type=str.lower, metavar="ALGO", help="as --algo, for the opponent")


def _opponent(args: Namespace) -> Any:
    from sb3_arena.zoo.runs.agent import load_opponent

    return load_opponent(args.opponent, args.opponent_algo, args.allow_pickle)


def add_evaluate_flags(parser: ArgumentParser) -> None:
    _add_play_flags(parser)
    add = parser.add_argument
    add("--episodes", "--eval-episodes", default=100, help="default: 100", **COUNT)
    add("--n-envs", "--n-eval-envs", help="parallel envs; raise it to speed up an env of your own", **COUNT)
    add("--max-episode-steps", help="cut longer episodes short (default: 30000)", **COUNT)
    add("--metric", nargs="+", action="extend", default=[], metavar="KEY", help="also report these last-info entries")
    add("--json", help="print the result, with every episode, as JSON", **SWITCH)


def evaluate(args: Namespace) -> None:
    check_count("--episodes", args.episodes, most=MAX_EPISODES)
    for flag, count in ("--n-envs", args.n_envs), ("--max-episode-steps", args.max_episode_steps):
        check_count(flag, 1 if count is None else count)
    path, agent = open_agent(args, seed=args.seed, device=args.device, n_eval_envs=args.n_envs)
    from sb3_arena.zoo.results.evaluate import as_data, as_text

    choices = {"deterministic": args.deterministic, "team": args.team, "metrics": args.metric}
    if args.max_episode_steps is not None:
        choices["max_episode_steps"] = args.max_episode_steps
    with agent:
        result = agent.evaluate(args.episodes, opponent=_opponent(args), **choices)
    report = {
        "model": str(path),
        "algo": agent.algo,
        "env": agent.env_id,
        "timesteps": int(agent.model.num_timesteps),
        "seed": args.seed,
        "episodes": args.episodes,
        "team": args.team,
        "opponent": args.opponent or ("random" if args.team or result.sides else None),
    }
    print(json.dumps(report | as_data(result)) if args.json else as_text(result))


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
    preload("sb3_arena.zoo.results.enjoy")
    from sb3_arena.zoo.results.enjoy import enjoy, way_of_watching

    if args.output:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # Or envs that draw with pygame look for a screen.
    watching = way_of_watching(not args.no_render, args.output)
    _, agent = open_agent(args, seed=args.seed, device=args.device, watching=watching)
    choices = {key: getattr(args, key) for key in ("output", "n_timesteps", "deterministic", "team", "fps", "scale")}
    with agent:
        enjoy(agent, n_episodes=args.episodes, opponent=_opponent(args), render=not args.no_render, **choices)
