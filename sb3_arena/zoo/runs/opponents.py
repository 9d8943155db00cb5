"""Playing one side of a game against fixed opponents, and judging a model by all its sides."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_arena.common.checks import check_choice
from sb3_arena.common.multi_agent import roster_of
from sb3_arena.common.roster import Roster
from sb3_arena.common.scores import AGENT, TEAM
from sb3_arena.common.seeding import derive_seed
from sb3_arena.common.vec_wrapper import layers
from sb3_arena.envs.players import Opposed, RandomPlayer, as_player
from sb3_arena.zoo.runs.evaluation import Evaluation, Side, evaluate

#: As an opponent: the model itself plays the other teams too.
SELF = "self"
# Random play is measured on about this many steps, within these numbers of matches.
_RANDOM_STEPS, _RANDOM_MATCHES = 3000, (10, 400)


def rivals_in(env: VecEnv) -> Roster | None:
    """The roster of the game under the env's wrappers, if it has several teams."""
    game = env.unwrapped
    return roster if game.has_attr("roster") and (roster := roster_of(game)).has_rivals else None


def teams_to_play(env: VecEnv, team: str | None, opponent: Any) -> list[str]:
    """That team, or else all. It is empty for an env without rivals, where neither may be chosen."""
    roster = rivals_in(env)
    if roster is None:
        if team is not None or opponent is not None:
            if env.has_attr("game_roster"):
                raise ValueError("This SelfPlay env has its opponent. Leave out team and opponent, or pass the game.")
            raise ValueError(
                "This env has no rival teams, so leave out --team and --opponent. "
                "A PettingZoo game can be given teams with --env-kwargs \"teams:dict(red='agent_0', blue='agent_1')\"."
            )
        return []
    if team is not None:
        check_choice("team", team, roster.teams)
    return list(roster.teams) if team is None else [team]


@contextmanager
def facing(env: VecEnv, team: str | None, opponent: Any, seed: int | None, deterministic: bool) -> Iterator[None]:
    """For a while, let the opponent move every team but one. It sits under all wrappers, which the model still needs.

    :param env: a monitored game.
    :param team: the model's. None leaves the env as it is.
    :param opponent: what `as_player` takes, an `Agent`, or `SELF`. None is "random".
    :param seed: for the opponent's chance.
    :param deterministic: for an opponent that is a model.
    """
    if team is None or (isinstance(opponent, str) and opponent == SELF):
        yield
        return
    *_, holder, game = layers(env)
    roster, rng = roster_of(game), np.random.default_rng(derive_seed(seed, "opponent"))
    if hasattr(opponent, "as_player"):
        player = opponent.as_player(roster, rng, deterministic)
    else:
        player = as_player("random" if opponent is None else opponent, roster, rng, deterministic)
    holder.venv = Opposed(game, player, ~np.isin(np.arange(len(roster)), roster.teams[team]))
    try:
        yield
    finally:
        holder.venv = game


def random_play(monitored_game: VecEnv) -> Evaluation:
    """How each team fares when all play at random. The matches are always the same, so that scores can be compared."""
    player = RandomPlayer(roster_of(monitored_game), np.random.default_rng(0))
    fewest, most = _RANDOM_MATCHES
    first = evaluate(player, monitored_game, fewest, seed=0, stop_if_endless=True)
    n_more = min(int(_RANDOM_STEPS / max(first.lengths.mean(), 1)), most) - fewest
    return first + evaluate(player, monitored_game, n_more, seed=1) if n_more > 0 else first


def judge(play_as: Callable[[str], Evaluation], teams: list[str], roster: Roster, random: Evaluation) -> Evaluation:
    """Score each team in turn. The whole is worth as much as the team that has the least lead over random play.

    :param play_as: scores the model as one team.
    :param teams: those to play.
    :param roster: tells their agents.
    :param random: as `random_play` gives.
    """
    sides = {team: Side(play_as(team), random.metrics[TEAM + team]) for team in teams}
    weakest = min(sides.values(), key=lambda side: side.leads.mean())
    own = {team: [TEAM + team, *(f"{AGENT}{roster.names[i]}" for i in roster.teams[team])] for team in teams}
    return Evaluation(
        weakest.leads,
        weakest.evaluation.lengths,
        weakest.evaluation.n_cut,
        weakest.evaluation.successes,
        _metrics_of(sides, own),
        sides,
    )


def _metrics_of(sides: Mapping[str, Side], own: Mapping[str, list[str]]) -> dict[str, np.ndarray]:
    """A team's and an agent's scores from the matches in which the model played them, and other metrics from all."""
    parts: dict[str, list[np.ndarray]] = {}
    for team, side in sides.items():
        for name, values in side.evaluation.metrics.items():
            if name in own[team] or not name.startswith((TEAM, AGENT)):
                parts.setdefault(name, []).append(values)
    return {name: np.concatenate(values) for name, values in parts.items()}
