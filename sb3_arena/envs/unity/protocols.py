"""The two protocols: API 1.x of ML-Agents Release 1 and later, and API-4 of the Udacity builds.

Import this after `import_mlagents()`.
"""

import math
import warnings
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
from sb3_arena.envs.unity.scene import (
    Actions,
    Batch,
    Behavior,
    Report,
    Scene,
    behavior_of,
    channels_first,
    has_channels_last,
)

_CAPABILITIES = (
    "baseRLCapabilities",
    "concatenatedPngObservations",
    "compressedChannelMapping",
    "hybridActions",
    "variableLengthObservation",
    "multiAgentGroups",
)
#: Unity's packages 1.0.x turn away trainers that are newer than they are. Each of them accepts this one.
_TRAINER_OF_PACKAGE_1_0 = "0.16.1"
#: Told nothing, a build may take the whole screen. The first is the size that Unity's trainer asks for.
_TRAINING_WINDOW, _WATCHING_WINDOW = (84, 84), (1280, 720)
#: Unity's networks take no smaller picture, so a smaller sensor is a board or a grid.
_SMALLEST_CAMERA_SIDE = 15


def connect(player: Player, seed: int, time_scale: float, num_areas: int = 1) -> Scene:
    """Wait for the player's greeting, and answer in its protocol."""
    call = player.next_call()
    is_current = player.server.service == SERVICE
    # Every protocol has its version in the same field.
    version = api4.Message.FromString(call).unity_output.greeting.version
    if is_current and version.startswith("1."):
        greeting = UnityMessageProto.FromString(call).unity_output.rl_initialization_output
        return CurrentScene(player, seed, time_scale, num_areas, greeting)
    if not is_current and version == "API-4":
        if num_areas > 1:
            raise ValueError("num_areas does not apply to a build that speaks API-4. Run more players instead.")
        return Api4Scene(player, seed, time_scale, api4.Message.FromString(call).unity_output.greeting)
    raise player.failure(
        f"speaks protocol {version!r}, and we speak 1.x and API-4", "Rebuild it with ML-Agents Release 1 or later."
    )


def _stack(rows: Sequence[Sequence[float]], shape: tuple[int, ...]) -> np.ndarray:
    size = math.prod(shape)
    if (sizes := set(map(len, rows))) != {size}:
        raise UnityError(f"Expected {size} values in each observation, not {sorted(sizes)}. Give all agents one size.")
    return np.fromiter(chain.from_iterable(rows), np.float32, len(rows) * size).reshape(len(rows), *shape)


def _picture(png: bytes, shape: tuple[int, ...], channel_mapping: Sequence[int] = ()) -> np.ndarray:
    picture = process_pixels(png, shape[0], list(channel_mapping)).transpose(2, 0, 1)
    if picture.shape != shape:
        raise UnityError(f"Expected pictures of shape {shape}, not {picture.shape}. Give all agents one size.")
    return picture


class CurrentScene(Scene):
    """A player that speaks API 1.x."""

    def __init__(self, player: Player, seed: int, time_scale: float, num_areas: int, greeting: Any) -> None:
        super().__init__()
        self.player = player
        self._channels_last: dict[str, list[bool]] = {}
        engine, self._parameters = EngineConfigurationChannel(), EnvironmentParametersChannel()
        width, height = _TRAINING_WINDOW if time_scale > 1 else _WATCHING_WINDOW
        engine.set_configuration_parameters(width=width, height=height, time_scale=time_scale)
        if time_scale > 1:
            # As Unity's trainer does: frames come as fast as they can, and each covers the same game time.
            engine.set_configuration_parameters(target_frame_rate=-1, capture_frame_rate=60)
        self._side_channels = SideChannelManager([engine, self._parameters])
        is_package_1_0 = greeting.package_version.startswith("1.0.")
        welcome = {
            "seed": seed,
            "communication_version": "1.5.0",
            "package_version": _TRAINER_OF_PACKAGE_1_0 if is_package_1_0 else mlagents_envs.__version__,
            "capabilities": dict.fromkeys(_CAPABILITIES, True),
            "num_areas": num_areas,
        }
        player.send(UnityMessageProto(unity_input={"rl_initialization_input": welcome}))
        player.receive(UnityMessageProto)

    def send_reset(self) -> None:
        self._send(UnityMessageProto(unity_input={"rl_input": {"command": "RESET"}}))

    def _send_actions(self, actions: Actions) -> None:
        message = UnityMessageProto()
        by_behavior = message.unity_input.rl_input.agent_actions
        for name, rows in actions.items():
            add = by_behavior[name].value.add
            n_continuous = self.behaviors[name].n_continuous
            for row in rows.tolist():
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
        self.waiting = report.decisions
        return report

    def _add_behavior(self, brain: Any, agent: Any) -> None:
        sensors, actuators = behavior_spec_from_proto(brain, agent)
        last = [has_channels_last(sensor.shape, sensor.dimension_property) for sensor in sensors]
        shapes = tuple(channels_first(sensor.shape, is_last) for sensor, is_last in zip(sensors, last, strict=True))
        self._channels_last[brain.brain_name] = last
        self.behaviors[brain.brain_name] = behavior_of(shapes, actuators)
        # A camera can have any name, or none.
        self.cameras[brain.brain_name] = [
            index
            for index, (sensor, shape) in enumerate(zip(sensors, shapes, strict=True))
            if len(shape) == 3 and min(shape[1:]) >= _SMALLEST_CAMERA_SIDE and "grid" not in sensor.name.lower()
        ]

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
                values = _stack(rows, (*shape[1:], shape[0]) if channels_last else shape)
                check_finite("Unity's observations", values)
                observations.append(values.transpose(0, 3, 1, 2) if channels_last else values)
        forbidden = None
        if branches:
            forbidden = np.zeros((len(agents), sum(branches)), bool)
            for row, agent in enumerate(agents):
                if mask := agent.action_mask:
                    forbidden[row] = mask[:]
        rewards = [agent.reward + agent.group_reward for agent in agents]
        check_finite("Unity's rewards", sum(rewards))
        ids, groups = [agent.id for agent in agents], [agent.group_id for agent in agents]
        return Batch(ids, observations, np.array(rewards, np.float32), groups, interrupted, forbidden)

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
        super().__init__()
        self.player = player
        self._brains = {brain.name: brain for brain in greeting.brains if brain.brain_type == api4.EXTERNAL}
        self._parameter_names = [pair.key for pair in greeting.parameters.pairs]
        self._parameters: dict[str, float] = {}
        self._is_training = time_scale > 1
        self._numbers: dict[int, int] = {}
        if not self._brains:
            raise player.failure("has no brain that Python can control", "Set a brain's type to External and rebuild.")
        self.cameras = {name: list(range(len(brain.cameras))) for name, brain in self._brains.items()}
        player.send(api4.Message(unity_input={"welcome": {"seed": seed}}))
        player.receive(api4.Message)
        self.send_reset()  # Unity takes the first for the end of the handshake, and ignores its parameters.
        self.receive()

    def idle(self, name: str) -> np.ndarray:
        """In these scenes option 0 is a move. One that is out of range is none."""
        return super().idle(name) - bool(self.behaviors[name].branches)

    def send_reset(self) -> None:
        pairs = [{"key": name, "value": value} for name, value in self._parameters.items()]
        step = {"command": api4.RESET, "is_training": self._is_training, "parameters": {"pairs": pairs}}
        self.player.send(api4.Message(unity_input={"step": step}))

    def _send_actions(self, actions: Actions) -> None:
        message = api4.Message()
        message.unity_input.step.SetInParent()
        for name, rows in actions.items():
            add = message.unity_input.step.brains.add(key=name).value.actions.add
            for row in rows.tolist():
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
        self.waiting = report.decisions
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
            rewards = _without_nan(np.array([agent.reward for agent in agents], np.float32), "rewards")
            if ended := [row for row, agent in enumerate(agents) if agent.done or step.global_done]:
                # Never `interrupted`: with no final observation there is nothing to bootstrap from.
                ended_ids = [ids[row] for row in ended]
                report.endings[name] = Batch(ended_ids, [], rewards[ended], [0] * len(ended), [False] * len(ended))
                rewards[ended] = 0
            observations = [
                np.stack([_picture(agent.pictures[sensor], shape) for agent in agents])
                if len(shape) == 3
                else _without_nan(_stack([agent.vector[:] for agent in agents], shape), "observations")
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


def _without_nan(values: np.ndarray, what: str) -> np.ndarray:
    """Udacity's Crawler sends NaN now and then. Unity's next client turned that into 0, and so do we."""
    if not math.isfinite(np.vdot(values, values)):
        values[np.isnan(values)] = 0
        check_finite(f"Unity's {what}", values)
        warnings.warn(f"Unity sent NaN among its {what}, which counts as 0.", stacklevel=1)
    return values
