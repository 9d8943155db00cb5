"""A stand-in for a Unity build: a process that calls Python over gRPC on loopback, in either protocol.

`build(folder, **settings)` writes an executable that starts it. See `Settings` for what it can play and get wrong.
It does what Unity's C# does with each message, and exits where a real scene would go wrong without a word.
"""

import io
import itertools
import json
import os
import shlex
import struct
import subprocess
import sys
import time
import uuid
from collections import defaultdict
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import grpc
import numpy as np

from sb3_arena.envs.unity import api4_messages as api4
from sb3_arena.envs.unity import import_mlagents
from tests.unity_games import GAMES

ENGINE_CHANNEL = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
PARAMETERS_CHANNEL = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400")
ENGINE_SETTINGS = {
    0: ("window", "<ii"),
    2: ("time_scale", "<f"),
    3: ("target_frame_rate", "<i"),
    4: ("capture_frame_rate", "<i"),
}


@dataclass
class Settings:
    protocol: str = (
        "1.5.0"  # Or "API-4", or "1.0.0" as Unity's package 1.0.8 speaks it. Any other is announced and not spoken.
    )
    game: str = "echo"  # Or another of `GAMES`, or the path of a .demo file.
    size: int = 2  # Areas, or agents that play alone. `num_areas` multiplies it.
    shuffle: bool = False  # Report agents in a new order each time.
    new_ids: bool = False  # Give an agent a new id for each episode.
    canned: bool = False  # Repeat messages made beforehand, to take no time of its own.
    # Echo's.
    n_continuous: int = 2
    branches: list = field(default_factory=list)
    camera: str = ""  # "png", "gray" or "floats". API-4 sends JPEG.
    channels_first: bool = False
    bystander: bool = False  # Add an agent of another behaviour.
    scene_length: int = 0  # API-4: steps until the whole scene is done.
    # Faults.
    fault: str = ""  # "crash", "hang", "stop", "nan" or "nan reward".
    fault_at: int = 0  # The number of the reply; 0 is before connecting.
    deaf: bool = False  # Stay on after the goodbye, along with a child process.


def build(folder, name="Game", **settings):
    path = Path(folder, f"{name}.x86_64")
    command = [sys.executable, "-m", "tests.unity_player", json.dumps(asdict(Settings(**settings))), f"{path}.diary"]
    root = shlex.quote(str(Path(__file__).parents[1]))
    path.write_text(f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH":{root} exec {shlex.join(command)} "$@"\n')
    path.chmod(0o755)
    return path


def diary(path):
    """What each launch of a build has heard, in the order of their start."""
    launches = {}
    for line in Path(f"{path}.diary").read_text().splitlines():
        entry = json.loads(line)
        launches.setdefault(entry["pid"], {}).update(entry)
    return list(launches.values())


def play_raw(path, policy, n_episodes, seed=0):
    """Play a build as Unity does with a model of its own, with no env in between. Returns each behaviour's scores.

    `policy(behavior, sensors, masks)` gets an array for each sensor, with channels first, and masks that are true
    where allowed. It returns the continuous and the discrete actions, each with a row for each agent, or None.
    """
    import_mlagents()
    from sb3_arena.envs.unity.player import Player
    from sb3_arena.envs.unity.protocols import connect

    scores, totals = defaultdict(list), {}
    with closing(connect(Player(path, [], 0, 60), seed, 20)) as scene:
        scene.send_reset()
        while sum(map(len, scores.values())) < n_episodes:
            report, actions = scene.receive(), {}
            for name, batch in report.endings.items():
                ended = zip(batch.ids, batch.rewards.tolist(), strict=True)
                scores[name.partition("?")[0]] += [totals.pop(i) + reward for i, reward in ended if i in totals]
            for name, batch in report.decisions.items():
                for agent, reward in zip(batch.ids, batch.rewards.tolist(), strict=True):
                    totals[agent] = totals[agent] + reward if agent in totals else 0.0
                masks = None if batch.forbidden is None else ~batch.forbidden
                parts = policy(name.partition("?")[0], batch.observations, masks)
                actions[name] = np.hstack([part for part in parts if part is not None])
            scene.send_actions(actions)
    return dict(scores)


def compressed(picture, file_format):
    """Unity packs channels in threes, and sends such files end to end."""
    from PIL import Image

    file, values = io.BytesIO(), np.rint(picture * 255).astype(np.uint8)
    for first in range(0, values.shape[2], 3):
        Image.fromarray(values[..., first : first + 3]).save(file, file_format)
    return file.getvalue()


def read_demo(path):
    """Returns the metadata, the brain and the records of a recording made by Unity."""
    import_mlagents()
    from google.protobuf.proto import parse_length_prefixed
    from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
    from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
    from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto

    file = io.BytesIO(Path(path).read_bytes())
    metadata = parse_length_prefixed(DemonstrationMetaProto, file)
    file.seek(33)
    brain = parse_length_prefixed(BrainParametersProto, file)
    records = [parse_length_prefixed(AgentInfoActionPairProto, file) for _ in range(metadata.number_steps)]
    return metadata, brain, records


class Player:
    """What the protocols share: the line, the diary, the faults and the loop."""

    def __init__(self, settings, diary_path, arguments):
        self.settings, self.diary_path = settings, diary_path
        self.n_replies = 0
        self.ids, self.next_id = {}, itertools.count()
        self.has_graphics = "-nographics" not in arguments
        self.note(arguments=arguments, folder=os.getcwd())
        if settings.deaf:
            self.note(child=subprocess.Popen(["sleep", "600"]).pid)
        self.commit_fault()
        channel = grpc.insecure_channel(f"localhost:{arguments[arguments.index(self.port_flag) + 1]}")
        self.call = channel.unary_unary(f"/communicator_objects.{self.service}/Exchange")

    def note(self, **entry):
        with open(self.diary_path, "a") as file:
            file.write(json.dumps({"pid": os.getpid(), **entry}) + "\n")

    def commit_fault(self):
        if self.n_replies == self.settings.fault_at:
            if self.settings.fault == "crash":
                sys.exit("NullReferenceException in the stand-in")
            if self.settings.fault == "hang":
                self.note(hanging=True)
                time.sleep(600)
            if self.settings.fault == "stop":
                self.call(self.Message(header={"status": 400}).SerializeToString())
                sys.exit()

    def exchange(self, message):
        message.header.status = 200
        return self.exchange_bytes(message.SerializeToString())

    def exchange_bytes(self, call):
        reply = self.Message.FromString(self.call(call, wait_for_ready=self.n_replies == 0))
        if reply.header.status != 200:
            self.note(heard_goodbye=True)
            time.sleep(600 * self.settings.deaf)
            os._exit(0)
        self.n_replies += 1
        self.commit_fault()
        return reply.unity_input

    def id_of(self, record):
        if record.agent not in self.ids:
            self.ids[record.agent] = next(self.next_id)
        is_last = record.switched_off or (record.done and self.settings.new_ids)
        return self.ids.pop(record.agent) if is_last else self.ids[record.agent]

    def spoiled(self, values, fault):
        return values * np.nan if self.settings.fault == fault and self.n_replies >= self.settings.fault_at else values

    def seen(self, picture):
        """With no graphics a camera gives plain grey."""
        return picture if self.has_graphics or not self.settings.camera else np.full(picture.shape, 205 / 255)

    def make_game(self, seed=0, n_areas=1):
        settings = replace(self.settings, size=self.settings.size * n_areas)
        return GAMES[settings.game](settings, np.random.default_rng(seed))

    def play(self):
        seed, n_areas = self.shake_hands()
        self.note(seed=seed)
        self.order_rng = np.random.default_rng(seed)
        command = self.exchange(self.Message())
        self.game = game = self.make_game(seed, n_areas)
        while True:
            records = game.reset() if self.read_command(command) == "reset" else game.step(self.actions(command))
            if self.settings.canned:
                self.repeat(game, records)
            for message in self.messages(records):
                command = self.exchange(message)
                if self.read_command(command) == "reset":
                    break

    def repeat(self, game, records):
        rng, calls = np.random.default_rng(0), []
        for _ in range(100):
            for message in self.messages(records):
                message.header.status = 200
                calls.append(message.SerializeToString())
            records = game.step(rng.uniform(-1, 1, (2 * game.n, 2)))
        for call in itertools.chain(calls, itertools.cycle(calls[1:])):
            self.exchange_bytes(call)

    def shuffled(self, items):
        return [items[i] for i in self.order_rng.permutation(len(items))] if self.settings.shuffle else items


class CurrentPlayer(Player):
    port_flag, service = "--mlagents-port", "UnityToExternalProto"

    def __init__(self, *arguments):
        import_mlagents()
        from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

        self.Message, self.announced, self.waiting = UnityMessageProto, set(), {}
        super().__init__(*arguments)

    def shake_hands(self):
        self.is_old = self.settings.protocol == "1.0.0"
        greeting = {
            "communication_version": self.settings.protocol,
            "package_version": "1.0.8" if self.is_old else "3.0.0" if self.settings.channels_first else "2.0.1",
            "capabilities": {"baseRLCapabilities": True},
        }
        reply = self.exchange(self.Message(unity_output={"rl_initialization_output": greeting})).rl_initialization_input
        assert reply.communication_version.startswith("1.") and reply.capabilities.baseRLCapabilities
        assert not self.is_old or int(reply.package_version.split(".")[1]) <= 25, "The trainer is too new."
        return reply.seed, reply.num_areas

    def read_command(self, command):
        assert command.HasField("rl_input")
        data, command.rl_input.side_channel = command.rl_input.side_channel, b""
        while data:
            channel, (length,) = uuid.UUID(bytes_le=data[:16]), struct.unpack_from("<i", data, 16)
            body, data = data[20 : 20 + length], data[20 + length :]
            (first,) = struct.unpack_from("<i", body)
            if channel == ENGINE_CHANNEL:
                name, code = ENGINE_SETTINGS[first]
                self.note(**{name: struct.unpack_from(code, body, 4)[-1]})
            elif channel == PARAMETERS_CHANNEL:
                self.note(**{body[4 : 4 + first].decode(): struct.unpack_from("<f", body, 8 + first)[0]})
        return "reset" if command.rl_input.command == 1 else "step"

    def actions(self, command):
        actions = {}
        for behavior, records in self.waiting.items():
            n_continuous, branches = self.game.actuators
            for record, action in zip(records, command.rl_input.agent_actions[behavior].value, strict=True):
                own = [*action.continuous_actions, *action.discrete_actions]
                actions[record.agent] = own = action.vector_actions_deprecated[:] if self.is_old else own
                options = itertools.accumulate(branches, initial=0)
                for choice, size, first in zip(own[n_continuous:], branches, options, strict=False):
                    assert 0 <= choice < size, "IndexOutOfRangeException"
                    assert not (record.forbidden and record.forbidden[first + int(choice)]), "A masked action."
        return actions

    def messages(self, records):
        """Episodes end on any of a step's five ticks, and only on the last do agents also ask for decisions."""
        numbered = [(self.id_of(record), record) for record in sorted(records, key=lambda record: not record.done)]
        endings = [pair for pair in numbered if pair[1].done]
        decisions = numbered[len(endings) :]
        for group in [endings, decisions] if endings and self.order_rng.random() < 0.8 else [numbered]:
            message, self.waiting = self.Message(), {}
            for agent_id, record in self.shuffled(group):
                self.add(message.unity_output, agent_id, record)
            yield message

    def add(self, output, agent_id, record):
        if record.behavior not in self.announced:
            self.announced.add(record.behavior)
            n_continuous, branches = self.game.actuators
            brain = output.rl_initialization_output.brain_parameters.add(brain_name=record.behavior)
            if self.is_old:
                brain.vector_action_size_deprecated.extend(branches or [n_continuous])
                brain.vector_action_space_type_deprecated = int(not branches)
            else:
                brain.action_spec.num_continuous_actions = n_continuous
                brain.action_spec.num_discrete_actions = len(branches)
                brain.action_spec.discrete_branch_sizes.extend(branches)
        info = output.rl_output.agentInfos[record.behavior].value.add(
            id=agent_id,
            reward=self.spoiled(record.reward, "nan reward"),
            done=record.done,
            max_step_reached=record.timed_out,
            group_id=record.group,
            group_reward=record.group_reward,
            action_mask=map(bool, record.forbidden),
        )
        for values in record.sensors:
            if values.ndim == 3:
                self.add_picture(info.observations.add(), self.seen(values))
            else:
                info.observations.add(shape=values.shape, float_data={"data": self.spoiled(values, "nan").tolist()})
        if not record.done:
            self.waiting.setdefault(record.behavior, []).append(record)

    def add_picture(self, sensor, picture):
        camera = self.settings.camera
        axes = (2, 0, 1) if self.settings.channels_first else (0, 1, 2)
        shape = (*picture.shape[:2], 1 if camera == "gray" else picture.shape[2])
        sensor.shape.extend(shape[axis] for axis in axes)
        if not self.is_old:
            sensor.name = "Eye" if camera else "GridSensor"
            sensor.dimension_properties.extend((2, 2, 1)[axis] for axis in axes)
        if camera == "floats" or picture.shape[2] % 3:
            sensor.float_data.data.extend(picture.transpose(axes).ravel().tolist())
        else:
            sensor.compression_type, sensor.compressed_data = 1, compressed(picture, "png")


class DemoPlayer(CurrentPlayer):
    """Sends a recording's own bytes, one record a message, whatever the actions."""

    def play(self):
        _, brain, records = read_demo(self.settings.game)
        self.shake_hands()
        self.exchange(self.Message())
        for number, record in enumerate(records):
            message = self.Message()
            if number == 0:
                message.unity_output.rl_initialization_output.brain_parameters.append(brain)
            message.unity_output.rl_output.agentInfos[brain.brain_name].value.append(record.agent_info)
            self.exchange(message)


class Api4Player(Player):
    port_flag, service, Message = "--port", "UnityToExternal", api4.Message

    def shake_hands(self):
        game, brains = self.make_game(), {}
        for record in game.reset():
            n_continuous, branches = game.actuators
            n_stacked = 3 if self.settings.game == "tennis" else 1
            brains[record.behavior] = {
                "name": record.behavior,
                "brain_type": 2,
                "observation_size": len(record.sensors[-1]) // n_stacked,
                "n_stacked": n_stacked,
                "observation_type": 1,
                "action_size": n_continuous or branches[0],
                "action_type": int(n_continuous > 0),
                "cameras": [{"width": 40, "height": 36, "gray": self.settings.camera == "gray"}]
                * len(record.sensors[1:]),
            }
        greeting = {"name": "Academy", "version": self.settings.protocol, "brains": brains.values()}
        greeting["parameters"] = {"pairs": [{"key": name, "value": 1} for name in game.parameters]}
        return self.exchange(self.Message(unity_output={"greeting": greeting})).welcome.seed, 1

    def read_command(self, command):
        assert command.HasField("step")
        if command.step.command != 1:
            assert self.scene_steps < (self.settings.scene_length or np.inf), "The scene is done and needs a reset."
            return "step"
        assert command.step.HasField("parameters")  # Unity reads them without looking.
        if self.n_replies > 2:  # The first reset ends the handshake, and its settings are lost.
            self.note(is_training=command.step.is_training, **{p.key: p.value for p in command.step.parameters.pairs})
        self.scene_steps = -1
        return "reset"

    def actions(self, command):
        actions = {}
        for brain in command.step.brains:
            pairs = zip(self.waiting.pop(brain.key), brain.value.actions, strict=True)
            actions.update((agent, action.values[:]) for agent, action in pairs)
        assert not self.waiting
        return actions

    def messages(self, records):
        """An agent that is done has been reset: its ending comes with the next episode's first observation."""
        endings = {record.agent: record for record in records if record.done}
        decisions = [record for record in records if not record.done]
        decisions = self.shuffled(decisions) if self.n_replies > 2 else decisions
        self.scene_steps += 1
        message, self.waiting, brains = self.Message(), defaultdict(list), {}
        message.unity_output.step.global_done = self.scene_steps == self.settings.scene_length > 0
        for record in decisions:
            if record.behavior not in brains:
                brains[record.behavior] = message.unity_output.step.brains.add(key=record.behavior)
            outcome = endings.get(record.agent, record)
            brains[record.behavior].value.agents.add(
                id=9000 - 14 * record.agent,  # Object handles, in no useful order.
                vector=self.spoiled(record.sensors[-1], "nan").tolist(),
                pictures=[compressed(self.seen(picture), "jpeg") for picture in record.sensors[:-1]],
                reward=self.spoiled(outcome.reward, "nan reward"),
                done=outcome.done,
                max_step_reached=outcome.timed_out,
            )
            self.waiting[record.behavior].append(record.agent)
        if self.settings.bystander:
            self.note(bystander_did=next(r.sensors[0] for r in decisions if r.behavior == "Bystander").tolist())
        yield message


if __name__ == "__main__":
    chosen = Settings(**json.loads(sys.argv[1]))
    kind = Api4Player if chosen.protocol.startswith("API") else DemoPlayer if ".demo" in chosen.game else CurrentPlayer
    kind(chosen, sys.argv[2], sys.argv[3:]).play()
