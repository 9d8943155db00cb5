"""MADDPG's class defaults on the games of mpe2.

Training runs are kept in `results/mpe_runs.csv`, and only missing ones are made. Delete the file to measure all again.
"""

import time
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import torch as th

from benchmarks.harness import seeds, spread, table
from benchmarks.mpe_matches import AGILERL_RUNS, fingerprint, make_game, mean_returns
from benchmarks.records import Records
from sb3_arena import MADDPG
from sb3_arena.envs import PettingZooEnv

RUNS = Records("mpe_runs", "game steps local seed team", "against_random against_trained seconds")
SPEAKER, SPREAD, ADVERSARY = "simple_speaker_listener_v4", "simple_spread_v4", "simple_adversary_v3"
#: Each game with its steps and its number of seeds.
MAIN_RUNS = [
    (SPEAKER, 10_000, 5),
    (SPREAD, 10_000, 5),
    (ADVERSARY, 10_000, 5),
    ("simple_tag_v4", 30_000, 5),
    (ADVERSARY, 100_000, 1),
]
OTHER_GAMES = [
    "simple_v3",
    "simple_push_v3",
    "simple_reference_v3",
    "simple_crypto_v3",
    "simple_formation_v2",
    "simple_line_v2",
    "simple_world_comm_v3",
    "collect_treasure_v1",
]
SHORT, N_MATCHES, RACE_INTERVAL, RACE_STEPS = 10_000, 50, 2000, 100_000


def _team_scores(game: str, model: MADDPG | None = None, team: str | None = None) -> dict[str, float]:
    """With `model` playing one team, or all if none is named. All other agents play at random."""
    env = make_game(game)
    roster = PettingZooEnv(env).roster
    members = {name: [roster.names[index] for index in own] for name, own in roster.teams.items()}

    def act(observations: dict) -> dict:
        return model.predict({name: observations[name] for name in members.get(team, observations)})[0] if model else {}

    returns = mean_returns(env, act, N_MATCHES)
    return {name: sum(returns[agent] for agent in agents) for name, agents in members.items()}


def _runs(game: str, steps: int, n_seeds: int, local: Sequence[str] = ()) -> dict[str, list[dict[str, Any]]]:
    """Each team's rows, one for a seed. The teams in `local` have DDPG's critics, and 0 steps means random play."""
    th.set_num_threads(1)
    rows = {}
    for seed in seeds(n_seeds):
        key = {"game": game, "steps": steps, "local": "+".join(local) or "none", "seed": seed}
        if not RUNS.find(**key):
            start, model = time.process_time(), None
            if steps:
                critic = dict.fromkeys(local, "local")
                model = MADDPG("MlpPolicy", PettingZooEnv(make_game(game)), critic=critic, seed=seed).learn(steps)
            seconds, scores = time.process_time() - start, _team_scores(game, model)
            for team, score in scores.items():
                alone = _team_scores(game, model, team)[team] if model and len(scores) > 1 else score
                RUNS.put(**key, team=team, against_random=alone, against_trained=score, seconds=seconds)
        for row in RUNS.find(**key):
            rows.setdefault(row["team"], []).append(row)
    return rows


def _figure(rows: Sequence[dict[str, Any]], column: str, form: str = ".1f") -> str:
    return spread([row[column] for row in rows], form)


def _against_random(plan: Sequence[tuple[str, int, int]]) -> str:
    rows = []
    for game, steps, n_seeds in plan:
        for team, runs in _runs(game, steps, n_seeds).items():
            chance = _figure(_runs(game, 0, 1)[team], "against_random")
            figures = _figure(runs, "against_random"), _figure(runs, "seconds", ".0f")
            rows.append((f"`{game}`", f"`{team}`", f"{steps:,}", n_seeds, chance, *figures))
    return table(("Game", "Team", "Steps", "Seeds", "Random play", "MADDPG", "CPU seconds"), rows)


def games() -> str:
    return "\n\n".join(
        [
            "## MADDPG: the MPE games",
            "The class defaults, on mpe2's games with their default arguments, so actions are discrete. All teams train "
            f"together. Each team then plays {N_MATCHES} fresh matches against rivals that act at random, and its score is "
            "the sum of its agents' returns. Figures are medians and ranges. The defaults were chosen on these games:",
            _against_random(MAIN_RUNS),
            "They were not chosen on these:",
            _against_random([(game, SHORT // 2, 1) for game in OTHER_GAMES]),
        ]
    )


def critics() -> str:
    n_seeds, names = 3, {False: "MADDPG", True: "DDPG"}
    talking = [
        (name, _figure(_runs(SPEAKER, SHORT, n_seeds, ["team"] * is_local)["team"], "against_trained"))
        for is_local, name in names.items()
    ]
    deceiving = []
    for agents, adversary in product(names, repeat=2):
        runs = _runs(ADVERSARY, SHORT, n_seeds, ["agent"] * agents + ["adversary"] * adversary)
        figures = [_figure(runs[team], "against_trained") for team in ("agent", "adversary")]
        deceiving.append((names[agents], names[adversary], *figures))
    return "\n\n".join(
        [
            "## MADDPG against DDPG",
            'A small form of the comparison in the MADDPG paper. DDPG here is `critic="local"`, and all else is the '
            f"class defaults. Runs have {SHORT:,} steps, far fewer than the paper's. Scores are over {N_MATCHES} fresh "
            f"matches between the teams that trained together, as the median and range of {n_seeds} seeds.",
            table((f"`{SPEAKER}`", "Score"), talking),
            table((f"`{ADVERSARY}`: the agents", "The adversary", "Agents' score", "Adversary's score"), deceiving),
        ]
    )


def _seconds_to_reach(game: str, goal: float, seed: int) -> float:
    start, seconds = time.process_time(), 0.0
    model = MADDPG("MlpPolicy", PettingZooEnv(make_game(game, continuous_actions=True)), seed=seed)
    while model.num_timesteps < RACE_STEPS:
        model.learn(RACE_INTERVAL, reset_num_timesteps=False)
        seconds += time.process_time() - start
        returns = mean_returns(make_game(game, continuous_actions=True), lambda seen: model.predict(seen)[0])
        if sum(returns.values()) >= goal:
            return seconds
        start = time.process_time()
    return np.inf


def race() -> str:
    th.set_num_threads(1)
    rows = []
    for game in sorted({run["game"] for run in AGILERL_RUNS.find()}):
        runs = AGILERL_RUNS.find(game=game)
        if runs[-1]["physics"] != fingerprint(game):
            raise ValueError(f"AgileRL played another version of {game}. Run benchmarks.agilerl_peer again.")
        chance = sum(mean_returns(make_game(game, continuous_actions=True), lambda _: {}).values())
        best, last = max(run["score"] for run in runs), runs[-1]
        ours = [_seconds_to_reach(game, best, seed) for seed in seeds(3)]
        figures = f"{chance:.1f}", f"{last['seconds']:.0f}", f"{last['steps']:,}", f"{best:.1f}"
        rows.append((f"`{game}`", *figures, spread(ours, ".1f")))
    header = "Game", "Random play", "AgileRL: seconds", "Its steps", "Its best score", "MADDPG: seconds to that score"
    return "\n\n".join(
        [
            "## MADDPG against AgileRL",
            "Both play mpe2's own games with continuous actions, and time is in CPU seconds on one core. AgileRL 2.58 "
            "runs MATD3 once, with the settings of its speaker-listener tutorial: a population of four on eight parallel "
            "envs. That tutorial is written for far longer runs, and in these it stayed near random play. Its best agent is scored after each generation, and "
            f"MADDPG, with the class defaults, every {RACE_INTERVAL:,} steps. A score is the agents' summed return over "
            "the same 100 matches, played off the clock. Ours is the median and range of 3 seeds. AgileRL's runs are "
            "kept in `benchmarks/results/`, and `benchmarks/agilerl_peer.py` says how to repeat them.",
            table(header, rows),
        ]
    )


def _costs(n_agents: int, n_steps: int = 24) -> tuple[int, float, float, float]:
    """The values in a joint observation; and the milliseconds of the game's step, of a training step and of an update."""

    def milliseconds(work: Any, units: int) -> float:
        start = time.process_time()
        work()
        return (time.process_time() - start) * 1000 / units

    game = make_game(SPREAD, N=n_agents)
    model = MADDPG("MlpPolicy", PettingZooEnv(game), learning_starts=4, seed=0).learn(12)
    return (
        int(np.prod(model.observation_space.shape)),
        milliseconds(lambda: mean_returns(make_game(SPREAD, N=n_agents), lambda _: {}, 1), game.unwrapped.max_cycles),
        milliseconds(lambda: model.learn(n_steps), n_steps),
        milliseconds(lambda: model.train(n_steps, model.batch_size), n_steps),
    )


def agents() -> str:
    th.set_num_threads(1)
    rows = [(n, f"{size:,}", *(f"{ms:.1f}" for ms in times)) for n in (3, 10, 30) for size, *times in [_costs(n)]]
    return "\n\n".join(
        [
            "## MADDPG: from 3 to 30 agents",
            f"CPU milliseconds on `{SPREAD}` with the class defaults. Each agent sees all the others, so a match's "
            "observation grows with the square of their number. A training step includes the game's step and a quarter "
            "of an update.",
            table(("Agents", "Observed values", "The game's step", "A training step", "One update"), rows),
        ]
    )
