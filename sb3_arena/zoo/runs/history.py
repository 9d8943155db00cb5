"""``evaluations.npz``: a row for each evaluation of a run, in the form that SB3's ``EvalCallback`` writes.

All rows have one length. Where an evaluation played more episodes than that, each entry is the mean of an equal share
of them, so that a row's mean is still its score. ``n_episodes`` says how many there were. Each of the evaluations'
metrics has an array ``metrics/NAME`` of the same form.
"""

import zipfile
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sb3_arena.common.files import atomic_write

if TYPE_CHECKING:
    from sb3_arena.zoo.runs.evaluation import Evaluation

#: For each timestep, its entry of each of the file's other arrays.
History = dict[int, dict[str, np.ndarray]]

_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    LookupError,
    TypeError,
    ValueError,
    NotImplementedError,
    MemoryError,
)


def read_history(path: Path) -> History:
    """Empty if there is no such file."""
    if not path.exists():
        return {}
    try:
        with path.open("rb") as opened, np.load(opened) as file:
            columns = {name: file[name].astype(float) for name in ("results", "ep_lengths", *file)}
        timesteps = columns.pop("timesteps").astype(int)
        count, width = columns["results"].shape
        columns.setdefault("n_episodes", np.full(count, width))
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return dict(zip(map(int, timesteps), rows, strict=True))
    except _DAMAGE as error:
        raise ValueError(f"{path} is cut short or damaged. Use another copy, or remove it.") from error


def add_to_history(history: History, timesteps: int, evaluation: "Evaluation", width: int) -> None:
    """Add a row, of that `width` if it is the first."""
    width = next((len(row["results"]) for row in history.values()), width)
    columns = {"results": evaluation.scores, "ep_lengths": evaluation.lengths, "successes": evaluation.successes}
    columns.update((f"metrics/{name}", values) for name, values in evaluation.metrics.items())
    row = {name: _shares(values, width) for name, values in columns.items() if len(values)}
    history[timesteps] = {**row, "n_episodes": np.array(len(evaluation.scores))}


def _shares(values: np.ndarray, width: int) -> np.ndarray:
    """The means of `width` equal shares. A value that two shares meet in counts in both, in proportion."""
    return np.repeat(values, width // np.gcd(len(values), width)).reshape(width, -1).mean(1)


def write_history(path: Path, history: History) -> None:
    rows = history.values()
    # An env may mention success only when there is one.
    blanks = {
        name: np.full(np.shape(x), 0 if name == "successes" else np.nan) for row in rows for name, x in row.items()
    }
    columns = {name: np.array([row.get(name, blank) for row in rows]) for name, blank in blanks.items()}
    columns["n_episodes"] = columns["n_episodes"].astype(int)
    with atomic_write(path) as file:
        np.savez(file, timesteps=list(history), **columns)  # type: ignore[arg-type]
