"""The scores of a match's teams and agents, as `team/NAME` and `agent/NAME` in an episode's record and in logs."""

import math
from collections.abc import Sequence
from contextlib import suppress
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_arena.common.multi_agent import roster_of
from sb3_arena.common.roster import Roster
from sb3_arena.common.teams import AGENT, TEAM

#: SB3's table cuts longer keys short, and stops the run if two then look alike.
_LONGEST_PRINTED_KEY = 30
_MOST_PRINTED_SCORES = 12


class MatchScores:
    """Takes the scores from the env's `info`. Where it gives only `agent_rewards`, they are summed here.

    :param roster: the agents.
    :param n_matches: the number of parallel envs.
    """

    def __init__(self, roster: Roster, n_matches: int) -> None:
        self.roster = roster
        self.columns = [*(f"{TEAM}{team}" for team in roster.teams), *(f"{AGENT}{name}" for name in roster.names)]
        self.totals = np.zeros((n_matches, len(roster)))
        self.env_keeps_totals = False

    @classmethod
    def of(cls, venv: VecEnv) -> "MatchScores | None":
        """None unless the env says that it has several agents."""
        for name in "game_roster", "roster":  # One side of a game, as in self-play, reports the whole game's scores.
            if venv.has_attr(name) and isinstance(roster := venv.get_attr(name, 0)[0], Roster):
                return cls(roster, venv.num_envs) if len(roster) > 1 else None
        with suppress(ValueError):  # An env may use the name `n_agents` and not keep our contract.
            if venv.has_attr("n_agents") and len(roster := roster_of(venv)) > 1:
                return cls(roster, venv.num_envs)
        return None

    def add(self, rewards: np.ndarray, infos: Sequence[dict[str, Any]]) -> None:
        """Note a step of all matches."""
        if not self.env_keeps_totals:
            for totals, reward, info in zip(self.totals, rewards, infos, strict=True):
                own = info.get("agent_rewards", ())
                totals += own if np.shape(own) == totals.shape else reward / len(totals)

    def record(self, match: int, info: dict[str, Any]) -> dict[str, float]:
        """The entries for the record of a match whose latest step gave this `info`."""
        roster, totals = self.roster, self.totals[match]
        if "agent_scores" in info:
            self.env_keeps_totals = True
            totals = np.array([info["agent_scores"].get(name, 0.0) for name in roster.names])
        teams = info.get("team_scores")
        if teams is None:
            has_own_rule = "match_score" in info and not roster.has_rivals
            sums = roster.scores(totals, "sum")["team_scores"]
            teams = dict.fromkeys(roster.teams, info["match_score"]) if has_own_rule else sums
        scores = [*(teams[team] for team in roster.teams), *totals.tolist()]
        record = {column: round(float(score), 6) for column, score in zip(self.columns, scores, strict=True)}
        # Rivals are never summed, so a match without a score of its own has the first team's.
        return {**record, "r": record[self.columns[0]]} if roster.has_rivals and "match_score" not in info else record


def with_agent_metrics(info: dict[str, Any]) -> dict[str, Any]:
    """The info, with each number in an agent's own info as `NAME/KEY`, and its mean over the agents as `KEY`."""
    own: dict[str, float] = {}
    by_key: dict[str, list[float]] = {}
    for agent, entries in info.get("agent_infos", {}).items():
        for key, value in entries.items() if isinstance(entries, dict) else ():
            if (number := as_number(value)) is not None:
                own[f"{agent}/{key}"] = number
                by_key.setdefault(key, []).append(number)
    return {**{key: fmean(numbers) for key, numbers in by_key.items()}, **own, **info}


def as_number(value: Any) -> float | None:
    """None for anything but one finite number."""
    value = value.item() if isinstance(value, np.ndarray | np.generic) and value.size == 1 else value
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


def log_scores(logger: Logger, episodes: Sequence[dict[str, Any]]) -> None:
    """Record the mean score of each team and agent of the latest episode, over these episodes' records."""
    keys = [key for key in episodes[-1] if key.startswith((TEAM, AGENT))] if episodes else []
    log_means(logger, {key: fmean([episode[key] for episode in episodes if key in episode]) for key in keys})


def log_means(logger: Logger, means: dict[str, float], prefix: str = "") -> None:
    """Record them all, but print only as many as suit a table."""
    for number, (key, mean) in enumerate(means.items()):
        is_printed = number < _MOST_PRINTED_SCORES and len(key) <= _LONGEST_PRINTED_KEY
        logger.record(prefix + key, mean, exclude=None if is_printed else ("stdout", "log"))


class ScoreLogger(Logger):
    """Adds the teams' and agents' scores whenever an algorithm logs its episodes, as SB3's know nothing of them.

    :param folder: as for SB3's `Logger`.
    :param output_formats: likewise.
    :param model: the algorithm that logs to it.
    """

    def __init__(self, folder: str | None, output_formats: list[KVWriter], model: BaseAlgorithm) -> None:
        super().__init__(folder, output_formats)
        self.model = model

    def dump(self, step: int = 0) -> None:
        if self.output_formats and "rollout/ep_rew_mean" in self.name_to_value:
            log_scores(self, self.model.ep_info_buffer or ())
        super().dump(step)
