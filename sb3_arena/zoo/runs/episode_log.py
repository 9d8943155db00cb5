"""A run's monitor file, kept in step with the model that the run carries on from."""

import csv
import io
import json
import time
from pathlib import Path

from sb3_arena.common.files import atomic_write, set_aside
from sb3_arena.common.monitor import EpisodeMonitor
from sb3_arena.zoo.runs.monitor_file import read_monitor_file


def open_log(monitor: EpisodeMonitor, path: Path, timesteps: int) -> None:
    """Have the monitor add to the file, less the episodes after `timesteps`, which the run will play again."""
    if path.exists():
        try:
            seconds = _rewind(path, timesteps, monitor.columns)
            monitor.t_start = min(monitor.t_start, time.time() - seconds)
        except ValueError as error:
            set_aside(path, error)
    monitor.write_to(path)


def _rewind(path: Path, timesteps: int, keywords: tuple[str, ...]) -> float:
    """Write the file anew, in our own form whatever has saved it since. Returns the time of its last episode."""
    header, columns = read_monitor_file(path)
    if "timesteps" not in columns:
        raise ValueError(f"{path} has lost its column of timesteps.")
    kept, names = columns["timesteps"] <= timesteps, ["r", "l", "t", "timesteps", *keywords]
    cells = [columns[name][kept].tolist() if name in columns else [""] * kept.sum() for name in names]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([names, *zip(*cells, strict=True)])
    with atomic_write(path) as file:
        file.write(f"#{json.dumps(header)}\n{text.getvalue()}".encode())
    return float(columns["t"][kept].max(initial=0))
