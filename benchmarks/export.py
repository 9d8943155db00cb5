"""How long an export takes, from Python and from the command."""

import io
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from stable_baselines3 import TD3

from benchmarks.harness import FIRST_SEED, table
from sb3_arena.zoo import export

ENV_ID = "MountainCarContinuous-v0"
WIDTHS = 64, 640
FORMATS = "unity", "onnx", "udacity"


def cpu_seconds(action: Callable[[], object]) -> float:
    """The median of three calls, after one that pays for the imports."""
    times = []
    for _ in range(4):
        start = time.process_time()
        action()
        times.append(time.process_time() - start)
    return float(np.median(times[1:]))


def command_seconds(*arguments: Any) -> float:
    start = sum(os.times()[2:4])
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return sum(os.times()[2:4]) - start


def torch_export(model: TD3, dynamo: bool) -> None:
    with warnings.catch_warnings(action="ignore"):
        file: Any = None if dynamo else io.BytesIO()
        th.onnx.export(model.actor, (th.zeros(1, 2),), file, dynamo=dynamo, verbose=False)


def speed() -> str:
    th.set_num_threads(1)
    columns, header = [], ["Export"]
    for width in WIDTHS:
        model = TD3("MlpPolicy", ENV_ID, buffer_size=1, policy_kwargs={"net_arch": [width] * 2}, seed=FIRST_SEED)
        header.append(f"Two layers of {width}")
        with tempfile.TemporaryDirectory() as folder:
            model.save(path := Path(folder, "model.zip"))
            times = {
                f'`export(model, format="{name}")`': cpu_seconds(partial(export, model, folder, name, ENV_ID))
                for name in FORMATS
            }
            times["`torch.onnx.export`"] = cpu_seconds(partial(torch_export, model, True))
            times["`torch.onnx.export(dynamo=False)`"] = cpu_seconds(partial(torch_export, model, False))
            command = "-m", "sb3_arena", "export", path, "--algo", "td3", "--format", "unity"
            times["`sb3-arena export --format unity`"] = command_seconds(*command)
            times["A Python that only imports SB3"] = command_seconds("-c", "import stable_baselines3")
        columns.append([f"{seconds:.2f}" for seconds in times.values()])
    return f"""## Export

CPU seconds to export a TD3 model of {ENV_ID}. A function's figure is the median of three calls after a
first one, and a command's is one run, with Python's start. Our times include the checks on 200 observations. Torch's two
exporters write the bare actor, which Unity cannot load, and check nothing; the older one is the quickest here.

{table(header, zip(times, *columns, strict=True))}
"""
