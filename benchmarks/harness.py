"""What the benchmarks share. A benchmark is a function that returns its section of the page as Markdown."""

import multiprocessing
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "benchmarks.md"
IMAGES = ROOT / "docs" / "images"

# Settings are tuned on seeds below 1000 only.
FIRST_SEED = 3000


def seeds(count: int) -> range:
    return range(FIRST_SEED, FIRST_SEED + count)


def seconds(action: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def process_seconds(arguments: Sequence[str], repeats: int, **variables: str) -> float:
    """The time of a new Python process with these arguments and further environment variables."""
    call, environment = [sys.executable, *arguments], {**os.environ, **variables}
    return seconds(lambda: subprocess.run(call, check=True, capture_output=True, env=environment), repeats)


def spread(values: Sequence[float], form: str = ",.0f") -> str:
    """The median and, of several values, their range."""
    median = f"{np.median(values):{form}}"
    return median if len(values) == 1 else f"{median} ({min(values):{form}} to {max(values):{form}})"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def peak_megabytes() -> float:
    """This process's largest resident size so far. Unlike getrusage's, it does not start from the parent's."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def ratio_interval(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """The ratio of two medians, with its 95% bootstrap interval."""
    rng = np.random.default_rng(0)
    top, bottom = (np.median(rng.choice(x, (10_000, len(x))), axis=1) for x in (numerators, denominators))
    low, high = np.quantile(top / bottom, [0.025, 0.975])
    return f"{np.median(numerators) / np.median(denominators):.2f}x ({low:.2f} to {high:.2f})"


def in_processes(function: Callable[..., Any], calls: Iterable[Sequence[Any]], workers: int = 2) -> list[Any]:
    """Run `function(*call)` for each call in fresh processes, `workers` at a time."""
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        return [future.result() for future in [pool.submit(function, *call) for call in calls]]


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    libraries = ", ".join(f"{name} {version(name)}" for name in ("stable_baselines3", "torch", "numpy", "numba"))
    processor = model[1] if model else platform.processor()
    return f"{os.cpu_count()} cores of {processor}, no GPU; Python {platform.python_version()}, {libraries}"


def write_section(name: str, text: str, order: Sequence[str]) -> None:
    """Replace one section of the page and keep the others."""
    parts = re.split(r"^<!-- (\S+) -->$", PAGE.read_text() if PAGE.exists() else "", flags=re.MULTILINE)
    sections = {**dict(zip(parts[1::2], parts[2::2], strict=True)), name: text}
    head = (
        "# Benchmarks\n\n"
        "`python -m benchmarks NAME` measures one section and rewrites it, and `--help` lists the names. "
        "`python tasks.py benchmarks` does them all, which takes hours. "
        "Peers are timed on the same cores. Settings were tuned on seeds below 1000, and are measured on seeds from 3000."
        f"\n\nHardware: {hardware()}.\n"
    )
    PAGE.write_text(head + "".join(f"\n<!-- {key} -->\n{sections[key].strip()}\n" for key in order if key in sections))
