"""The ONNX files that Unity's Behavior Parameters components load, each checked before it is written."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_arena.common.action_parts import ActionParts
from sb3_arena.envs.players import ModelPlayer, takes_masks
from sb3_arena.envs.unity.description import UnityAgent
from sb3_arena.zoo.configs.classes import import_extra
from sb3_arena.zoo.results.export.files import Files, file_names, with_labels
from sb3_arena.zoo.results.export.samples import N_SAMPLES, as_parts, predict, random_masks, random_rows
from sb3_arena.zoo.results.export.tracing import Inputs, UntraceableError, checked_difference, record_graph, run_graph
from sb3_arena.zoo.results.export.unity_actors import Actor, UnityModule, find_actors, has_channels_last
from sb3_arena.zoo.results.export.unity_graph import finish_graph
from sb3_arena.zoo.results.export.unity_rules import MASKS, OPSETS, check_unity_model
from sb3_arena.zoo.runs.agent_base import Agent

#: That of Unity's own trainer.
_USUAL_OPSET = 9
# Where two options all but tie, rounding picks between them.
_MOST_OTHER_CHOICES = 0.01


def unity_files(agent: Agent, file: Path | None, folder: Path) -> Files:
    """One for each distinct actor: `file`, or if that is None, a file in `folder` that is named after its behaviour."""
    import_extra("onnx", "export")
    actors, contents, notes = find_actors(agent), {}, []
    for actor, path in zip(actors, _paths(actors, file, folder), strict=True):
        inputs = _random_inputs(agent, actor)
        graph = _graph(actor, inputs)
        check_unity_model(graph, actor.agents[0])
        comparison = _compare(run_graph(graph, inputs), *_expected_actions(agent, actor, inputs), inputs.get(MASKS))
        contents[path] = graph
        notes.append(f"{path.name} is for {_described(actor)}. It keeps Unity's rules, and {comparison}.")
    return Files(contents, notes)


def _paths(actors: list[Actor], file: Path | None, folder: Path) -> list[Path]:
    labels = [_label(actor, actors) for actor in actors]
    if file is None and all(actor.agents[0].name for actor in actors):
        return [folder / f"{stem}.onnx" for stem in file_names(labels)]
    return with_labels(file or folder / "unity_policy.onnx", labels)


def _label(actor: Actor, actors: list[Actor]) -> str:
    """The plainest that tells it from the others: its behaviour, that and its team, or its name in the roster."""
    own = actor.agents[0]
    namesakes = [other.agents[0] for other in actors if other is not actor and other.agents[0].name == own.name]
    if not own.name or any(other.team == own.team for other in namesakes):
        return actor.label
    return f"{own.name}_{own.team}" if namesakes else own.name


def _described(actor: Actor) -> str:
    if names := dict.fromkeys(name for agent in actor.agents for name in (agent.name, *agent.other_names) if name):
        return " and ".join(names)
    agent = actor.agents[0]
    return (
        f"an agent with one sensor of shape {list(agent.sensor_shapes[0])}, {agent.n_continuous} continuous actions "
        f"and the discrete branches {list(agent.branches)}"
    )


def _graph(actor: Actor, inputs: Inputs) -> bytes:
    module = UnityModule(actor).eval()
    try:
        model = record_graph(module, inputs, module.output_names, _USUAL_OPSET)
    except UntraceableError:
        model = record_graph(module, inputs, module.output_names, OPSETS[-1])
    return finish_graph(model, actor.agents[0]).SerializeToString()


def _random_inputs(agent: Agent, actor: Actor) -> Inputs:
    """Readings and masks as Unity would feed them."""
    rng, own = np.random.default_rng(0), actor.agents[0]
    rows = random_rows(agent, rng)
    if actor.roster and rows.shape[1] == actor.roster.observation_slices[-1].stop:
        rows = rows[:, actor.roster.observation_slices[actor.position]]
    inputs = {f"obs_{i}": np.zeros((N_SAMPLES, *shape), np.float32) for i, shape in enumerate(own.sensor_shapes)}
    for sensor in (sensor for part in own.parts.values() for sensor in part):
        values, rows = np.split(rows, [math.prod(own.sensor_shapes[sensor])], 1)
        if sensor in own.byte_sensors:
            values = values.clip(0, 255).round() / 255
        inputs[f"obs_{sensor}"][:] = values.reshape(N_SAMPLES, *own.sensor_shapes[sensor])
    if own.branches:
        inputs[MASKS] = random_masks(own.branches, rng).astype(np.float32)
    return inputs


def _expected_actions(agent: Agent, actor: Actor, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
    """The continuous values and the choices that the env would get from `predict`, by the way that it goes in play."""
    own, masks = actor.agents[0], inputs[MASKS] > 0 if MASKS in inputs else None
    parts = own.observe([inputs[f"obs_{sensor}"] for sensor in range(len(own.sensor_shapes))])
    parts = [part.transpose(0, 2, 3, 1) for part in parts] if has_channels_last(actor) else parts
    rows = np.hstack([part.reshape(N_SAMPLES, -1) for part in parts], dtype=np.float32)
    space: Any = agent.model.action_space
    if actor.roster is not None and len(actor.roster) > 1:
        actions, are_choices = _in_match(agent, actor, rows, masks), actor.roster.is_discrete
    else:
        are_choices = not isinstance(space, spaces.Box)
        actions = predict(agent, _as_observations(rows, own, agent), masks if are_choices else None)
        actions = (actions - getattr(space, "start", 0)).reshape(N_SAMPLES, -1)
    if are_choices:
        return actions[:, :0], actions
    values, scores = np.split(actions, [own.n_continuous], 1)
    if not own.branches:
        return values, scores
    return values, ActionParts(spaces.MultiDiscrete([*own.branches])).best_choices(scores, masks)


def _as_observations(rows: np.ndarray, own: UnityAgent, agent: Agent) -> Any:
    """In Unity's own shapes where they are known, as SB3 may have transposed the model's."""
    space = agent.model.observation_space
    is_flattened = isinstance(space, spaces.Box) and len(space.shape) != 3
    parts = as_parts(rows, space if is_flattened or not own.name else own.observation_space)
    return parts.get("", parts)


def _in_match(agent: Agent, actor: Actor, rows: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    roster, position = actor.roster, actor.position
    assert roster is not None
    joint = np.zeros((N_SAMPLES, *roster.observation_space.shape), roster.observation_space.dtype)
    joint.reshape(N_SAMPLES, -1)[:, roster.observation_slices[position]] = rows
    joint_masks, acting = np.ones((N_SAMPLES, roster.n_options), bool), np.zeros((N_SAMPLES, len(roster)), bool)
    acting[:, position] = True
    if masks is not None and roster.n_options and takes_masks(agent.model):
        joint_masks[:, roster.mask_slices[position]] = masks
    player = ModelPlayer(roster, agent.model, np.random.default_rng(0), True, agent.outer_statistics())
    return player.act(joint, joint_masks, acting).reshape(N_SAMPLES, -1)[:, roster.action_slices[position]]


def _compare(outputs: dict[str, np.ndarray], values: np.ndarray, choices: np.ndarray, masks: np.ndarray | None) -> str:
    """Refuse a graph that does not act as the model does. Returns how alike they are, in words."""
    findings = []
    if values.size:
        difference = checked_difference(outputs["deterministic_continuous_actions"], values)
        findings.append(f"its continuous actions match predict's to {difference:.1e}")
    if masks is not None:
        sizes = outputs["discrete_action_output_shape"].ravel().astype(int)

        def is_allowed(chosen: np.ndarray) -> np.ndarray:
            return np.take_along_axis(masks, chosen.astype(int) + np.cumsum(sizes) - sizes, 1) > 0

        found = outputs["deterministic_discrete_actions"]
        if not (is_allowed(found).all() and is_allowed(outputs["discrete_actions"]).all()):
            raise UntraceableError("the graph takes actions that the masks forbid")
        # A model that knows no masks may choose what is forbidden. The graph then takes its next best option.
        are_same = (found == choices)[is_allowed(choices)]
        if 1 - are_same.mean() > _MOST_OTHER_CHOICES:
            raise UntraceableError(f"{1 - are_same.mean():.0%} of the graph's choices differ from predict's")
        findings.append(f"{are_same.sum()} of {len(are_same)} of its choices are predict's")
    return " and ".join(findings)
