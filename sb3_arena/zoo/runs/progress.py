"""Showing how far training is: a bar in a terminal, and a plain line now and then in a pipe or a file."""

import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 10.0


class Progress:
    """Writes to standard error, so that standard output holds only results."""

    def __init__(self, total: int, done: int, show: bool) -> None:
        self.total, self.initial = total, done
        self.start = self.last_line = time.monotonic()
        self.writes_lines = show and not sys.stderr.isatty()
        self.bar = tqdm(
            total=total,
            initial=done,
            disable=not show or self.writes_lines,
            unit=" steps",
            unit_scale=True,
            dynamic_ncols=True,
            smoothing=0.05,
            bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}, {rate_noinv_fmt}, {remaining} left",
        )

    def update(self, done: int, metrics: dict[str, float], *remarks: str) -> None:
        now, done = time.monotonic(), min(done, self.total)
        scores = ", ".join([*remarks, *(f"{name} {value:.4g}" for name, value in metrics.items())])
        self.bar.set_postfix_str(scores, refresh=False)
        self.bar.update(done - self.bar.n)
        if self.writes_lines and now - self.last_line >= _SECONDS_BETWEEN_LINES and done > self.initial:
            self.last_line = now
            rate = (done - self.initial) / (now - self.start)
            left = tqdm.format_interval((self.total - done) / rate)
            parts = [f"{done:,}/{self.total:,} steps", scores, f"{rate:,.0f} steps/s", f"{left} left"]
            print(", ".join(filter(None, parts)), file=sys.stderr, flush=True)

    def close(self) -> None:
        self.bar.close()


class Standing(NamedTuple):
    """How far a run in a worker is."""

    steps_made: int
    steps_left: int
    metrics: dict[str, float]


Report = Callable[[Standing], None]


class Relay:
    """Takes the place of `Progress` in a worker, whose parent shows that of all its runs."""

    def __init__(self, total: int, done: int, report: Report) -> None:
        self.total, self.initial, self.report = total, done, report

    def update(self, done: int, metrics: dict[str, float]) -> None:
        self.report(Standing(done - self.initial, max(self.total - done, 0), metrics))

    def close(self) -> None:
        pass
