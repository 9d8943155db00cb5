"""The two protocols: API 1.x of ML-Agents Release 1 and later, and API-4 of the Udacity builds.

Import this after `import_mlagents()`.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import mlagents_envs
import numpy as np
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.rpc_utils import behavior_spec_from_proto, process_pixels
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.side_channel_manager import SideChannelManager

from sb3_arena.common.checks import check_choice, check_finite
from sb3_arena.envs.unity import api4_messages as api4
from sb3_arena.envs.unity.errors import UnityError
from sb3_arena.envs.unity.player import SERVICE, Player
from sb3_arena.envs.unity.scene import Actions, Batch, Behavior, Report, Scene, channels_first, has_channels_last

_CAPABILITIES = (
    "baseRLCapabilities",
    "concatenatedPngObservations",
    "compressedChannelMapping",
    "hybridActions",
    "variableLengthObservation",
    "multiAgentGroups",
)


def connect(player: Player, seed: int, time_scale: float) -> Scene:
    """Wait for the player's greeting, and answer in its protocol."""
    call = player.next_call()
    is_current = player.server.service == SERVICE
    # Every protocol has its version in the same field.
    version = api4.Message.FromString(call).unity_output.greeting.version
    if is_current and version.startswith("1."):
        return CurrentScene(player, seed, time_scale)
    if not is_current and version == "API-4":
        return Api4Scene(player, seed, time_scale, api4.Message.FromString(call).unity_output.greeting)
    raise player.failure(
        f"speaks protocol {version!r}, and we speak 1.x and API-4", "Rebuild it with ML-Agents Release 1 or later."
    )


def _stack(rows: Sequence[Sequence[float]], shape: tuple[int, ...], source: str) -> np.ndarray:
    size = math.prod(shape)
    if (sizes := set(map(len, rows))) != {size}:
        raise UnityError(f"Expected {size} values in each of {source}, not {sorted(sizes)}. Give all agents one size.")
    values = np.fromiter(chain.from_iterable(rows), np.float32, len(rows) * size)
    check_finite(source, values)
    return values.reshape(-1, *shape)


def _rewards(values: list[float]) -> np.ndarray:
    check_finite("Unity's rewards", sum(values))
    return np.array(values, np.float32)


def _picture(png: bytes, shape: tuple[int, ...], channel_mapping: Sequence[int] = ()) -> np.ndarray:
    picture = process_pixels(png, shape[0], list(channel_mapping)).transpose(2, 0, 1)
    if picture.shape != shape:
        raise UnityError(f"Expected pictures of shape {shape}, not {picture.shape}. Give all agents one size.")
    return picture


class CurrentScene(Scene):
    def __init__(self, player: Player, seed: int, time_scale: float) -> None:
        self.player = player
        self.behaviors = {}
        self._channels_last: dict[str, list[bool]] = {}
        self._waiting: dict[str, Batch] = {}
        engine, self._parameters = EngineConfigurationChannel(), EnvironmentParametersChannel()
        engine.set_configuration_parameters(time_scale=time_scale)
        if time_scale > 1:
            # As Unity's trainer does: frames come as fast as they can, and each covers the same game time.
            engine.set_configuration_parameters(target_frame_rate=-1, capture_frame_rate=60)
        self._side_channels = SideChannelManager([engine, self._parameters])
        welcome = {
            "seed": seed,
            "communication_version": "1.5.0",
            "package_version": mlagents_envs.__version__,
            "capabilities": dict.fromkeys(_CAPABILITIES, True),
            "num_areas": 1,
        }
        player.send(UnityMessageProto(unity_input={"rl_initialization_input": welcome}))
        player.receive(UnityMessageProto)

    def send_reset(self) -> None:
        self._send(UnityMessageProto(unity_input={"rl_input": {"command": "RESET"}}))

    def send_actions(self, actions: Actions) -> None:
        message = UnityMessageProto()
        by_behavior = message.unity_input.rl_input.agent_actions
        for name, batch in self._waiting.items():
            add = by_behavior[name].value.add
            n_continuous = self.behaviors[name].n_continuous
            for row in _action_rows(actions.get(name), self.behaviors[name], len(batch.ids)):
                # Before API 1.3 there was only the first field.
                choices = map(int, row[n_continuous:])
                add(vector_actions_deprecated=row, continuous_actions=row[:n_continuous], discrete_actions=choices)
        self._send(message)

    def _send(self, message: Any) -> None:
        message.unity_input.rl_input.side_channel = bytes(self._side_channels.generate_side_channel_messages())
        self.player.send(message)

    def receive(self) -> Report:
        output = self.player.receive(UnityMessageProto)
        by_behavior = output.rl_output.agentInfos
        for brain in output.rl_initialization_output.brain_parameters:
            if agents := by_behavior[brain.brain_name].value:
                self._add_behavior(brain, agents[0])
        report = Report({}, {})
        for name in self.behaviors:
            agents = list(by_behavior[name].value)
            if ended := [agent for agent in agents if agent.done]:
                report.endings[name] = self._batch(name, ended, [agent.max_step_reached for agent in ended])
                agents = [agent for agent in agents if not agent.done]
            if agents:
                report.decisions[name] = self._batch(name, agents, ())
        self._waiting = report.decisions
        return report

    def _add_behavior(self, brain: Any, agent: Any) -> None:
        sensors, actuators = behavior_spec_from_proto(brain, agent)
        last = [has_channels_last(sensor.shape, sensor.dimension_property) for sensor in sensors]
        shapes = tuple(channels_first(sensor.shape, is_last) for sensor, is_last in zip(sensors, last, strict=True))
        self._channels_last[brain.brain_name] = last
        self.behaviors[brain.brain_name] = Behavior(shapes, actuators.continuous_size, actuators.discrete_branches)
        self.has_camera |= any("camera" in sensor.name.lower() and len(sensor.shape) == 3 for sensor in sensors)

    def _batch(self, name: str, agents: list[Any], interrupted: Sequence[bool]) -> Batch:
        shapes, _, branches = self.behaviors[name]
        observations = []
        for sensor, (shape, channels_last) in enumerate(zip(shapes, self._channels_last[name], strict=True)):
            readings = [agent.observations[sensor] for agent in agents]
            if readings[0].compression_type:
                pictures = [_picture(png.compressed_data, shape, png.compressed_channel_mapping) for png in readings]
                observations.append(np.stack(pictures))
            else:
                rows = [reading.float_data.data[:] for reading in readings]
                values = _stack(rows, (*shape[1:], shape[0]) if channels_last else shape, "Unity's observations")
                observations.append(values.transpose(0, 3, 1, 2) if channels_last else values)
        forbidden = None
        if branches:
            forbidden = np.zeros((len(agents), sum(branches)), bool)
            for row, agent in enumerate(agents):
                if mask := agent.action_mask:
                    forbidden[row] = mask[:]
        rewards = _rewards([agent.reward + agent.group_reward for agent in agents])
        ids, groups = [agent.id for agent in agents], [agent.group_id for agent in agents]
        return Batch(ids, observations, rewards, groups, interrupted, forbidden)

    def set_parameters(self, parameters: Mapping[str, float]) -> None:
        for name, value in parameters.items():
            self._parameters.set_float_parameter(name, value)

    def close(self) -> None:
        self.player.close()


class Api4Scene(Scene):
    """An agent that is `done` has been reset already, so its one record is both an ending and a first decision.

    Ids are Unity's object handles, which mean nothing to a user. Agents are numbered as they first report.
    """

    def __init__(self, player: Player, seed: int, time_scale: float, greeting: Any) -> None:
        self.player = player
        self.behaviors = {}
        self._brains = {brain.name: brain for brain in greeting.brains if brain.brain_type == api4.EXTERNAL}
        self._parameter_names = [pair.key for pair in greeting.parameters.pairs]
        self._parameters: dict[str, float] = {}
        self._is_training = time_scale > 1
        self._numbers: dict[int, int] = {}
        self._waiting: dict[str, Batch] = {}
        if not self._brains:
            raise player.failure("has no brain that Python can control", "Set a brain's type to External and rebuild.")
        self.has_camera = any(brain.cameras for brain in self._brains.values())
        player.send(api4.Message(unity_input={"welcome": {"seed": seed}}))
        player.receive(api4.Message)

    def send_reset(self) -> None:
        pairs = [{"key": name, "value": value} for name, value in self._parameters.items()]
        step = {"command": api4.RESET, "is_training": self._is_training, "parameters": {"pairs": pairs}}
        self.player.send(api4.Message(unity_input={"step": step}))

    def send_actions(self, actions: Actions) -> None:
        message = api4.Message()
        message.unity_input.step.SetInParent()
        for name, batch in self._waiting.items():
            add = message.unity_input.step.brains.add(key=name).value.actions.add
            for row in _action_rows(actions.get(name), self.behaviors[name], len(batch.ids)):
                add(values=row)
        self.player.send(message)

    def receive(self) -> Report:
        step = self.player.receive(api4.Message).step
        report = self._read(step)
        if step.global_done:  # The whole scene's episode is over, and it does not go on without a reset.
            self.send_reset()
            report = Report(self._read(self.player.receive(api4.Message).step).decisions, report.endings)
            for batch in report.decisions.values():
                batch.rewards[:] = 0
        self._waiting = report.decisions
        return report

    def _read(self, step: Any) -> Report:
        report = Report({}, {})
        for brain in step.brains:
            name, agents = brain.key, list(brain.value.agents)
            if not agents or name not in self._brains:
                continue
            if name not in self.behaviors:
                self._add_behavior(self._brains[name], agents[0])
            ids = [self._numbers.setdefault(agent.id, len(self._numbers)) for agent in agents]
            rewards = _rewards([agent.reward for agent in agents])
            if ended := [row for row, agent in enumerate(agents) if agent.done or step.global_done]:
                # Never `interrupted`: with no final observation there is nothing to bootstrap from.
                ended_ids = [ids[row] for row in ended]
                report.endings[name] = Batch(ended_ids, [], rewards[ended], [0] * len(ended), [False] * len(ended))
                rewards[ended] = 0
            observations = [
                np.stack([_picture(agent.pictures[sensor], shape) for agent in agents])
                if len(shape) == 3
                else _stack([agent.vector[:] for agent in agents], shape, "Unity's observations")
                for sensor, shape in enumerate(self.behaviors[name].sensor_shapes)
            ]
            report.decisions[name] = Batch(ids, observations, rewards, [0] * len(ids))
        return report

    def _add_behavior(self, brain: Any, agent: Any) -> None:
        shapes: list[tuple[int, ...]] = [(1 if eye.gray else 3, eye.height, eye.width) for eye in brain.cameras]
        if agent.vector:
            shapes.append((len(agent.vector),))
        actions = (brain.action_size, ()) if brain.action_type == api4.CONTINUOUS else (0, (brain.action_size,))
        self.behaviors[brain.name] = Behavior(tuple(shapes), *actions)

    def set_parameters(self, parameters: Mapping[str, float]) -> None:
        if parameters and not self._parameter_names:
            raise ValueError(f"This build has no environment parameters. Leave out {', '.join(parameters)}.")
        for name in parameters:
            check_choice("environment parameter", name, self._parameter_names)
        self._parameters.update(parameters)

    def close(self) -> None:
        self.player.close()


def _action_rows(actions: np.ndarray | None, behavior: Behavior, n_agents: int) -> list[list[float]]:
    return (
        [[0.0] * (behavior.n_continuous + len(behavior.branches))] * n_agents if actions is None else actions.tolist()
    )
