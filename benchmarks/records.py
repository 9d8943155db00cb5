"""The suite's measurements, as CSV files that are kept in the repository."""

import ast
import csv
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock


class Records:
    """Rows of `keys` and `values`. A new row replaces the one with the same keys."""

    def __init__(self, name: str, keys: str, values: str) -> None:
        self.path = Path(__file__).parent / "results" / f"{name}.csv"
        self.keys, self.columns = keys.split(), [*keys.split(), *values.split()]

    def find(self, **wanted: Any) -> list[dict[str, Any]]:
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        rows = [{key: _parsed(text) for key, text in row.items()} for row in csv.DictReader(lines)]
        return [row for row in rows if wanted.items() <= row.items()]

    def put(self, **values: Any) -> None:
        new = {name: values[name] if name in self.keys else _rounded(values[name]) for name in self.columns}
        print(*new.values(), sep=", ", flush=True)
        with FileLock(Path(tempfile.gettempdir(), f"{self.path.name}.lock")):  # Each core may be measuring.
            rows = {tuple(row[key] for key in self.keys): row for row in [*self.find(), new]}
            with self.path.open("w", newline="") as file:
                writer = csv.DictWriter(file, self.columns, lineterminator="\n")
                writer.writeheader()
                writer.writerows(rows[key] for key in sorted(rows))


def _parsed(text: str) -> Any:
    with suppress(SyntaxError, ValueError):
        return ast.literal_eval(text) if text else None
    return text


def _rounded(value: Any) -> Any:
    return round(value, 3) if isinstance(value, float) else value


PEER_RUNS = Records("peer_runs", "env peer seed", "reached steps seconds score")
PEER_RATES = Records("peer_rates", "env peer", "steps_per_second way warm_up_steps")
OUR_RUNS = Records("our_runs", "env ours variant seed", "goal reached steps seconds score later_score")
