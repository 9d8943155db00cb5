"""Actors of any depth as plain state dicts."""

from pathlib import Path

import numpy as np
import torch as th

from sb3_arena.zoo.results.export.files import Files, saved_state_dicts
from sb3_arena.zoo.results.export.layers import PlainNetwork, check_folding, layer_sizes, plain_actors, state_dict
from sb3_arena.zoo.runs.agent_base import Agent


def state_dict_files(agent: Agent, path: Path) -> Files:
    if (actors := plain_actors(agent)) is None:
        raise ValueError("This policy computes more than its dense layers tell. Export it with --format onnx.")
    check, contents = check_folding(agent, actors), saved_state_dicts(path, [*map(_with_input_entries, actors)])
    # A state dict loads just as well into a module with the wrong activation.
    notes = [
        f"{file.name} has {layer_sizes(actor.layers)}, and {actor.activation} follows each hidden layer."
        for file, actor in zip(contents, actors, strict=True)
    ]
    return Files(contents, [*notes, check])


def _with_input_entries(actor: PlainNetwork) -> dict[str, th.Tensor]:
    """The layers read raw inputs, so a module that drops the other entries, under `strict=False`, still plays."""
    mean, scale, clip, _ = actor.whole_scaling()
    with np.errstate(divide="ignore"):
        farthest = abs(mean) + clip / scale
    entries = {"input_mean": np.zeros_like(mean), "input_scale": np.ones_like(mean), "input_clip": farthest}
    return {name: th.tensor(values) for name, values in entries.items()} | state_dict(actor.folded())
