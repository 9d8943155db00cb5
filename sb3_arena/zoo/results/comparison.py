"""The result of `compare`, and its forms as a table."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from sb3_arena.common.files import atomic_write
from sb3_arena.zoo.results.groups import LeftOut
from sb3_arena.zoo.results.tables import Column, as_csv, as_latex, as_markdown, as_plain_text, printable

SCORE, LEAD = "score", "lead"
_NOTHING = "-"
_FEW_SEEDS = 10


@dataclass(frozen=True)
class ComparisonRow:
    """One algorithm with one setting on one env, over its seeds.

    :param env: the env's id.
    :param algo: the algorithm's name, as for ``--algo``.
    :param setting: what sets these runs apart from the algorithm's others, such as "gamma=0.9". It may be empty.
    :param metric: what was measured: "score" or another metric. With rivals, "team/NAME" is that team's score against
        random play, and "lead" is the weakest team's lead over random play.
    :param seeds: the number of runs.
    :param mean: the mean of the runs' scores, each of which is the mean of that run's episodes.
    :param ci_low: the lower end of the mean's 95% bootstrap interval. None for a single seed.
    :param ci_high: its upper end.
    :param iqm: the interquartile mean of the runs' scores.
    :param steps: the timesteps that the runs trained for, as a median.
    :param seconds: the time that they took without their evaluations, as a median. None if it was not recorded.
    :param target: the score to reach, if there is one.
    :param reached: how many runs had an evaluation that reached it. None with no target, or no evaluations.
    :param steps_to_target: the median timesteps to the first such evaluation. None unless over half reached it.
    :param seconds_to_target: the median time to it, likewise.
    :param scores: each run's score, under its folder.
    """

    env: str
    algo: str
    setting: str
    metric: str
    seeds: int
    mean: float
    ci_low: float | None
    ci_high: float | None
    iqm: float
    steps: int
    seconds: float | None
    target: float | None
    reached: int | None
    steps_to_target: int | None
    seconds_to_target: float | None
    scores: dict[Path, float]


@dataclass(frozen=True)
class Comparison:
    """What `compare` gives. Print it to see the table, or use ``pandas.DataFrame(comparison.rows)``.

    :param rows: one for each env, algorithm, setting and metric.
    :param left_out: for each run that is in no row, the reason.
    :param n_episodes: how many episodes each run played.
    """

    rows: list[ComparisonRow]
    left_out: LeftOut
    n_episodes: int

    def __str__(self) -> str:
        on_env, tables = defaultdict(list), []
        for row in self.rows:
            on_env[row.env].append(row)
        for env, rows in on_env.items():
            tables.append(f"{printable(env)}\n{as_plain_text(_columns(rows)[1:])}")
        return "\n\n".join([*tables, "\n".join(self._notes())])

    def _notes(self) -> list[str]:
        notes = [f"Episodes a run: {self.n_episodes:,}. Mean, interval and IQM are over seeds; costs are medians."]
        if any(row.metric == LEAD for row in self.rows):
            notes.append("Each team played random opponents. The lead is the weakest team's, in standard deviations.")
        if any(row.seeds < _FEW_SEEDS for row in self.rows):
            notes.append(f"With under {_FEW_SEEDS} seeds, an interval tends to be too narrow.")
        return notes

    def to_csv(self) -> str:
        """The rows' fields but ``scores``, with numbers unrounded."""
        names = [name for name in ComparisonRow.__dataclass_fields__ if name != "scores"]
        return as_csv(names, ([getattr(row, name) for name in names] for row in self.rows))

    def to_markdown(self) -> str:
        """The table in Markdown."""
        return as_markdown(_columns(self.rows))

    _repr_markdown_ = to_markdown

    def to_latex(self) -> str:
        """The table as a LaTeX ``tabular``, which needs no package."""
        return as_latex(_columns(self.rows))

    def write(self, path: str | Path) -> None:
        """Write the table to a file.

        :param path: ends in ``.csv``, ``.md`` or ``.tex``.
        """
        check_table_file(path)
        suffix = Path(path).suffix.lower()
        text = _WRITERS[suffix](self)
        with atomic_write(path) as file:  # Without a byte order mark, Excel does not read a file as UTF-8.
            file.write(text.encode("utf-8-sig" if suffix == ".csv" and not text.isascii() else "utf-8"))


_WRITERS = {".csv": Comparison.to_csv, ".md": Comparison.to_markdown, ".tex": Comparison.to_latex}


def check_table_file(path: str | Path) -> None:
    if Path(path).suffix.lower() not in _WRITERS:
        raise ValueError(f"Cannot tell what kind of table {path} is. End its name with .csv, .md or .tex.")
    if Path(path).name.lower().endswith("monitor.csv"):
        raise ValueError(f"{path} would be taken for a run's monitor file, or replace one. Choose another name.")


def _columns(rows: list[ComparisonRow]) -> list[Column]:
    """Those that say something of at least one row."""
    largest: dict[tuple[str, str], float] = defaultdict(float)
    for row in rows:
        largest[row.env, row.metric] = max(largest[row.env, row.metric], abs(row.mean))
    cells = [_cells(row, _decimals(largest[row.env, row.metric])) for row in rows]
    return [
        Column(heading, [own[heading] or (SCORE if heading == "Metric" else _NOTHING) for own in cells], number < 4)
        for number, heading in enumerate(cells[0])
        if any(own[heading] for own in cells)
    ]


def _decimals(largest: float) -> int:
    """As many as give the largest of some scores four digits."""
    return max(3 - math.floor(math.log10(largest)), 0) if largest else 0


def _cells(row: ComparisonRow, decimals: int) -> dict[str, str]:
    def number(value: float | None, decimals: int = decimals) -> str:
        return "" if value is None else f"{value:z,.{decimals}f}"

    return {
        "Env": row.env,
        "Algorithm": row.algo,
        "Setting": row.setting,
        "Metric": "" if row.metric == SCORE else row.metric,
        "Seeds": number(row.seeds, 0),
        "Mean": number(row.mean),
        "95% interval": "" if row.ci_low is None else f"{number(row.ci_low)} to {number(row.ci_high)}",
        "IQM": number(row.iqm),
        "Steps": number(row.steps, 0),
        "Seconds": number(row.seconds, 1),
        "Target": "" if row.target is None else f"{row.target:,g}",
        "Reached": "" if row.reached is None else f"{row.reached} of {row.seeds}",
        "Steps to target": number(row.steps_to_target, 0),
        "Seconds to target": number(row.seconds_to_target, 1),
    }
