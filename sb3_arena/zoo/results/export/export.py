"""`export`: open the model, build and check all of a format's files, and only then write them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import ObservationWrapper
from gymnasium.wrappers import FrameStackObservation, NormalizeObservation

from sb3_arena.common.algorithm import global_generators_kept
from sb3_arena.common.checks import check_number
from sb3_arena.common.files import atomic_write
from sb3_arena.zoo.results.export.files import Files
from sb3_arena.zoo.results.export.formats import read_output
from sb3_arena.zoo.results.export.onnx_graph import onnx_graph
from sb3_arena.zoo.results.export.state_dicts import state_dict_files
from sb3_arena.zoo.results.export.udacity import udacity_files
from sb3_arena.zoo.results.export.unity import unity_files
from sb3_arena.zoo.runs.agent import borrowed_agent
from sb3_arena.zoo.runs.agent_base import Agent


@dataclass(frozen=True)
class Export:
    """What `export` wrote. Printed, it is the command's report.

    :param files: their paths.
    :param notes: sentences on what was checked, and on anything that was left out.
    """

    files: list[Path]
    notes: list[str]

    def __str__(self) -> str:
        return "\n".join([*(f"Wrote {path}" for path in self.files), *self.notes])


def export(
    model: Any,
    output: str | os.PathLike[str] = ".",
    format: str | None = None,
    env: Any = None,
    *,
    scores: Sequence[float] | None = None,
    threshold: float | None = None,
    **options: Any,
) -> Export:
    """Write a model in a form that needs no sb3_arena. Nothing is written unless it passes its format's checks.

    :param model: a model of ours or SB3's, a saved ``.zip``, a run folder, or what `load_agent` gives.
    :param output: a folder, or an ``.onnx`` or ``.pth`` file. With several actors, each one's name is added to that.
    :param format: "onnx" for a graph of ``predict``, "unity" for a Behavior Parameters component, "pth" for a plain
        state dict, or "udacity" for the course's hand-in. None is "pth" for such a file, and otherwise "onnx".
    :param env: an id or an env, whose observations the export is checked on. None is the run's own env; a model from
        no run is then checked on random observations.
    :param scores: for "udacity", each training episode's, such as `StopWhenSolved.scores`. None reads the run's.
    :param threshold: for "udacity", the score that solves the task. None is the run's, or else the env's.
    :param options: for `load_agent`, such as ``algo="ppo"`` for one of SB3's files.
    """
    format, file = read_output(output, format)
    if format != "udacity" and (scores is not None or threshold is not None):
        raise ValueError("Scores and --threshold are for --format udacity.")
    if threshold is not None:
        check_number("--threshold", threshold)
    if scores is not None and (np.ndim(scores) != 1 or not np.isfinite(np.asarray(scores, float)).all()):
        raise ValueError("scores must be a list of finite numbers, one for each episode.")
    with borrowed_agent(model, env, **{"device": "cpu", **options}) as agent, global_generators_kept():
        _check_exportable(agent)
        policy, device = agent.model.policy, agent.model.policy.device
        try:
            policy.to("cpu").set_training_mode(False)
            files = _files(agent, format, file, Path(output), scores, threshold)
        finally:
            policy.to(device)
    for path, data in files.contents.items():
        with atomic_write(path) as opened:
            opened.write(data)
    return Export(list(files.contents), files.notes)


def _files(
    agent: Agent, format: str, file: Path | None, folder: Path, scores: Sequence[float] | None, threshold: float | None
) -> Files:
    if format == "unity":
        return unity_files(agent, file, folder)
    if format == "udacity":
        return udacity_files(agent, folder, scores, threshold)
    if format == "pth":
        return state_dict_files(agent, file or folder / "checkpoint_actor.pth")
    graph, difference = onnx_graph(agent)
    note = f"Under onnxruntime it matches predict to {difference:.1e}."
    return Files({file or folder / "policy.onnx": graph}, [note])


def _check_exportable(agent: Agent) -> None:
    if hasattr(agent.model.policy, "lstm_actor"):
        raise ValueError("A recurrent policy cannot be exported: its action depends on more than the observation.")
    # An export stands in for the normalising wrapper, so none outside that may change observations.
    kinds: list[Any] = [make.func for make in agent.config.env_wrappers] if agent.config else []
    if NormalizeObservation in kinds:
        outer = kinds[kinds.index(NormalizeObservation) + 1 :]
        changes_them = any(issubclass(kind, ObservationWrapper | FrameStackObservation) for kind in outer)
        if changes_them or any("observations/" in name for name in agent.statistics()):
            raise ValueError(
                "An export cannot hold NormalizeObservation's statistics while another wrapper changes observations "
                "after it. Train with it as the last such wrapper, or with `normalize` in its place."
            )
