"""What a run recorded while it trained, as two tables with the same columns: its episodes and its evaluations."""

import re
from functools import cached_property
from pathlib import Path

import numpy as np

from sb3_arena.common.teams import AGENT, TEAM
from sb3_arena.zoo.runs.history import read_history
from sb3_arena.zoo.runs.monitor_file import read_monitor_file
from sb3_arena.zoo.runs.run_folder import RunFolder

#: The columns `steps`, `time`, `reward` and `length`, and one under `INFO` for each keyword, team and agent.
Table = dict[str, np.ndarray]
INFO = "info/"
#: The metrics that stand for several.
FAMILIES = {"teams": TEAM, "agents": AGENT}

_WORDS = {"": np.nan, "none": np.nan, "true": 1.0, "false": 0.0}
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


def read_episodes(folder: Path) -> Table:
    """A run's training episodes in the order in which they ended, counted in `episodes`. Keywords are still text."""
    files = [read_monitor_file(path) for path in sorted(folder.glob("*monitor.csv"))]
    first_start = min((header["t_start"] for header, _ in files), default=0.0)
    for header, columns in files:
        columns["t"] = columns["t"] + (header["t_start"] - first_start)
    parts = [columns for _, columns in files if len(columns["t"])] or [dict.fromkeys("rlt", np.empty(0))]
    names = [name for name in parts[0] if all(name in part for part in parts)]
    table = {name: np.concatenate([part[name] for part in parts]) for name in names}
    order = np.argsort(table["t"], kind="stable") if len(parts) > 1 else slice(None)
    reward, length, time = (table.pop(name)[order] for name in "rlt")
    return {
        "reward": reward,
        "length": length,
        "steps": table.pop("timesteps")[order] if "timesteps" in table else length.cumsum(),  # SB3's files lack it.
        "episodes": np.arange(1, len(time) + 1),
        "time": time,
        **{INFO + name: column[order] for name, column in table.items()},
    }


def as_numbers(column: np.ndarray, name: str) -> np.ndarray:
    """A keyword's cells as numbers. True is 1, and an empty cell is NaN."""
    if column.dtype != object:
        return column
    texts = set(column)
    with_comma = {text for text in texts if "," in text}
    # A comma is a decimal one, unless it may as well part thousands.
    is_decimal = not any("." in text for text in texts) and not all(map(_THOUSANDS.fullmatch, with_comma))
    numbers = {}
    for text in texts:
        word = text.strip("[] ").lower()
        try:
            numbers[text] = _WORDS[word] if word in _WORDS else float(word.replace(",", ".") if is_decimal else word)
        except ValueError:
            raise ValueError(f"{name} must hold plain numbers, and the monitor file has {text!r:.60}.") from None
    return np.array([numbers[text] for text in column], float)


def column_of(metric: str) -> str:
    """A keyword that is called `reward` or `length` is asked for as `info/reward` or `info/length`."""
    return metric if metric in ("reward", "length") or metric.startswith(INFO) else INFO + metric


def family_in(table: Table, family: str) -> list[str]:
    """The columns of the teams, or of the agents."""
    return [name for name in table if name.startswith(INFO + FAMILIES[family])]


class Records:
    """Reads each of a run's two files when it is first needed."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run

    @cached_property
    def episodes(self) -> Table:
        return read_episodes(self.run.path)

    @cached_property
    def evaluations(self) -> Table:
        """Each entry is an evaluation's mean, or NaN if that was not recorded."""
        history = dict(sorted(read_history(self.run.evaluations).items()))
        names = {"results": "reward", "ep_lengths": "length", "seconds": "time", "successes": INFO + "is_success"}
        table = {"steps": np.array(list(history))} | dict.fromkeys(("time", "reward"), np.full(len(history), np.nan))
        for name in next(iter(history.values()), ()):
            if name in names or name.startswith("metrics/"):
                column = names.get(name) or INFO + name.removeprefix("metrics/")
                table[column] = np.array([row[name].mean() for row in history.values()])
        if len(teams := family_in(table, "teams")) > 1:  # Before they had scores of their own, rivals were summed.
            table["reward"] = np.where(np.isnan(table[teams[0]]), np.nan, table["reward"])
        return table

    def has_rivals(self, table: Table) -> bool:
        """Whether the env is a game of several teams. A model that plays one of them is evaluated as that one alone."""
        n_teams = len(family_in(table, "teams"))
        return n_teams > 1 or (n_teams == 1 and len(family_in(self.episodes, "teams")) > 1)

    def axis(self, table: Table, name: str) -> np.ndarray:
        """The `steps`, `episodes` or `time` of each row. What evaluations lack is read off the episodes around them."""
        if name in table and not np.isnan(table[name]).any():
            return table[name]
        known = table.get(name, np.full(len(table["steps"]), np.nan))
        return np.where(np.isnan(known), self.at_steps(table["steps"], name), known)

    def at_steps(self, steps: np.ndarray, name: str) -> np.ndarray:
        """The episodes' `time`, or their count, at those steps. It is NaN if no episode has ended."""
        episodes = self.episodes
        if not len(episodes["steps"]):
            return np.full(len(steps), np.nan)
        return np.interp(steps, np.r_[0, episodes["steps"]], np.r_[0, episodes[name]])
