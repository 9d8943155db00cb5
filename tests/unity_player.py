"""A stand-in for a Unity build: a process that calls Python over gRPC on loopback, in either protocol.

`build(folder, **settings)` writes an executable that starts it. See `Settings` for what it can play and get wrong.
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
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy as np

from sb3_arena.envs.unity import api4_messages as api4
from sb3_arena.envs.unity import import_mlagents

ENGINE_CHANNEL = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
PARAMETERS_CHANNEL = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400")
ENGINE_SETTINGS = {2: ("time_scale", "<f"), 3: ("target_frame_rate", "<i"), 4: ("capture_frame_rate", "<i")}


@dataclass
class Settings:
    protocol: str = "1.5.0"  # Or "API-4". Any other is announced and not spoken.
    game: str = "echo"  # Or "tennis", or the path of a .demo file.
    size: int = 2  # Courts of Tennis, or agents of Echo.
    shuffle: bool = False  # Report agents in a new order each time.
    new_ids: bool = False  # Give an agent a new id for each episode.
    canned: bool = False  # Repeat messages made beforehand, to take no time of its own.
    # Echo's.
    n_continuous: int = 2
    branches: list = field(default_factory=list)
    camera: str = ""  # "png", "gray" or "floats".
    channels_first: bool = False
    bystander: bool = False  # Add an agent of another behaviour.
    scene_length: int = 0  # API-4: steps until the whole scene is done.
    # Faults.
    fault: str = ""  # "crash", "hang", "stop" or "nan", on the reply numbered `fault_at`; 0 is before connecting.
    fault_at: int = 0
    deaf: bool = False  # Stay on after the goodbye, along with a child process.


def build(folder, name="Game", **settings):
    path = Path(folder, f"{name}.x86_64")
    command = [sys.executable, __file__, json.dumps(asdict(Settings(**settings))), f"{path}.diary"]
    path.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    path.chmod(0o755)
    return path


def diary(path):
    """What each launch of a build has heard, in the order of their start."""
    launches = {}
    for line in Path(f"{path}.diary").read_text().splitlines():
        entry = json.loads(line)
        launches.setdefault(entry["pid"], {}).update(entry)
    return list(launches.values())


class Record(NamedTuple):
    team: str
    agent: int
    vector: np.ndarray
    reward: float = 0.0
    done: bool = False
    timed_out: bool = False


class Tennis:
    """The Udacity game. As there, only a fault serves again: a reset or a timeout leaves the ball where it is."""

    def __init__(self, settings, rng):
        from sb3_arena.envs.tennis import physics

        self.physics, self.rng, self.n = physics, rng, settings.size
        self.teams = ["TennisBrain"] * 2 if settings.protocol == "API-4" else ["Tennis?team=0", "Tennis?team=1"]
        self.bodies = physics.serve(rng, self.n)
        self.last_hits = np.full(self.n, physics.NOBODY, np.int8)
        self.frames = np.zeros((self.n, 2, 24), np.float32)
        self.steps = np.zeros(self.n, int)

    def restart(self, courts, faults):
        served = self.physics.serve(self.rng, len(courts))
        served[~faults, 2] = self.bodies[courts[~faults], 2]
        frames = np.zeros((len(courts), 2, 24), np.float32)
        self.physics.observe(served, frames)
        self.bodies[courts], self.frames[courts], self.steps[courts] = served, frames, 0
        self.last_hits[courts[faults]] = self.physics.NOBODY

    def records(self, courts, rewards, done=False, timed_out=None):
        return [
            Record(team, 2 * court + seat, self.frames[court, seat].copy(), rewards[court, seat], done, done and late)
            for court, late in zip(courts, itertools.repeat(False) if timed_out is None else timed_out, strict=False)
            for seat, team in enumerate(self.teams)
        ]

    def reset(self):
        self.restart(np.arange(self.n), np.zeros(self.n, bool))
        return self.records(range(self.n), np.zeros((self.n, 2)))

    def step(self, actions):
        actions = np.array([actions[agent] for agent in range(2 * self.n)], np.float32).reshape(self.n, 2, 2)
        rewards, faults = self.physics.step(self.bodies, self.last_hits, actions)
        self.physics.observe(self.bodies, self.frames)
        self.steps += 1
        over = np.flatnonzero(faults | (self.steps >= self.physics.MAX_STEPS))
        endings = self.records(over.tolist(), rewards, True, (~faults[over]).tolist())
        if len(over):
            self.restart(over, faults[over])
            rewards[over] = 0
        return endings + self.records(range(self.n), rewards)


class Echo:
    """Agent `i` sees (i, its step, a random number, its last action) and earns i + 1 a step for i + 2 steps.

    Odd agents time out.
    """

    def __init__(self, settings, rng):
        self.rng, self.settings = rng, settings
        self.n_actions = settings.n_continuous + len(settings.branches)
        self.steps = [0] * settings.size

    def record(self, agent, action=None, *outcome):
        vector = [agent, self.steps[agent], self.rng.random(), *(action or [0] * self.n_actions)]
        return Record("Echo?team=0", agent, np.array(vector), *outcome)

    def bystanders(self):
        return [Record("Bystander?team=0", self.settings.size, np.zeros(2))] * self.settings.bystander

    def reset(self):
        self.steps = [0] * self.settings.size
        return [self.record(agent) for agent in range(self.settings.size)] + self.bystanders()

    def step(self, actions):
        records = self.bystanders()
        for agent in range(self.settings.size):
            self.steps[agent] += 1
            done = self.steps[agent] == agent + 2
            records.append(self.record(agent, actions[agent], agent + 1.0, done, done and agent % 2 == 1))
            if done:
                self.steps[agent] = 0
                records.append(self.record(agent))
        return records


def picture_of(vector):
    """(36, 40, 3) bytes, in which the order of the axes shows."""
    picture = np.zeros((36, 40, 3), np.uint8)
    picture[1, 2] = 30 * (vector[0] + 1), 30 * vector[1], 255
    return picture


def png_of(vector):
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(picture_of(vector)).save(file, "png")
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
        return self.ids.pop(record.agent) if record.done and self.settings.new_ids else self.ids[record.agent]

    def vector_of(self, record):
        is_broken = self.settings.fault == "nan" and self.n_replies >= self.settings.fault_at
        return (record.vector * np.nan if is_broken else record.vector).tolist()

    def play(self):
        seed = self.shake_hands()
        self.note(seed=seed)
        self.order_rng = np.random.default_rng(seed)
        command = self.exchange(self.Message())
        game = {"echo": Echo, "tennis": Tennis}[self.settings.game](self.settings, np.random.default_rng(seed))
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
        greeting = {"communication_version": self.settings.protocol, "capabilities": {"baseRLCapabilities": True}}
        reply = self.exchange(self.Message(unity_output={"rl_initialization_output": greeting}))
        assert reply.rl_initialization_input.communication_version.startswith("1.")
        assert reply.rl_initialization_input.capabilities.baseRLCapabilities
        return reply.rl_initialization_input.seed

    def read_command(self, command):
        assert command.HasField("rl_input")
        data, command.rl_input.side_channel = command.rl_input.side_channel, b""
        while data:
            channel, (length,) = uuid.UUID(bytes_le=data[:16]), struct.unpack_from("<i", data, 16)
            body, data = data[20 : 20 + length], data[20 + length :]
            (first,) = struct.unpack_from("<i", body)
            if channel == ENGINE_CHANNEL:
                name, code = ENGINE_SETTINGS[first]
                self.note(**{name: struct.unpack_from(code, body, 4)[0]})
            elif channel == PARAMETERS_CHANNEL:
                self.note(**{body[4 : 4 + first].decode(): struct.unpack_from("<f", body, 8 + first)[0]})
        return "reset" if command.rl_input.command == 1 else "step"

    def actions(self, command):
        return {
            agent: [*action.continuous_actions, *action.discrete_actions]
            for team, agents in self.waiting.items()
            for agent, action in zip(agents, command.rl_input.agent_actions[team].value, strict=True)
        }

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
        settings = self.settings
        if record.team not in self.announced:
            self.announced.add(record.team)
            spec = {
                "num_continuous_actions": settings.n_continuous,
                "num_discrete_actions": len(settings.branches),
                "discrete_branch_sizes": settings.branches,
            }
            output.rl_initialization_output.brain_parameters.add(brain_name=record.team, action_spec=spec)
        info = output.rl_output.agentInfos[record.team].value.add(
            id=agent_id, reward=record.reward, done=record.done, max_step_reached=record.timed_out
        )
        if settings.branches and record.agent == 1:
            info.action_mask.extend([True] + [False] * (sum(settings.branches) - 1))
        if settings.camera:
            self.add_camera(info.observations.add(name="CameraSensor"), record.vector)
        info.observations.add(shape=[len(record.vector)], float_data={"data": self.vector_of(record)})
        if not record.done:
            self.waiting.setdefault(record.team, []).append(record.agent)

    def add_camera(self, sensor, vector):
        axes = (2, 0, 1) if self.settings.channels_first else (0, 1, 2)
        sensor.shape.extend((36, 40, 1 if self.settings.camera == "gray" else 3)[axis] for axis in axes)
        sensor.dimension_properties.extend((2, 2, 1)[axis] for axis in axes)
        if self.settings.camera == "floats":
            sensor.float_data.data.extend((picture_of(vector).transpose(axes) / 255).ravel().tolist())
        else:
            sensor.compression_type, sensor.compressed_data = 1, png_of(vector)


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
        settings, is_tennis = self.settings, self.settings.game == "tennis"
        self.brain = "TennisBrain" if is_tennis else "Echo"
        brain = {
            "name": self.brain,
            "brain_type": 2,
            "observation_size": 8 if is_tennis else 3 + settings.n_continuous + len(settings.branches),
            "n_stacked": 3 if is_tennis else 1,
            "observation_type": 1,
            "action_size": settings.n_continuous or settings.branches[0],
            "action_type": int(settings.n_continuous > 0),
            "cameras": [{"width": 40, "height": 36, "gray": settings.camera == "gray"}] * bool(settings.camera),
        }
        parameters = {"pairs": [] if is_tennis else [{"key": "gravity", "value": 9.81}]}
        greeting = {"name": "Academy", "version": settings.protocol, "brains": [brain], "parameters": parameters}
        return self.exchange(self.Message(unity_output={"greeting": greeting})).welcome.seed

    def read_command(self, command):
        assert command.HasField("step")
        if command.step.command != 1:
            assert self.scene_steps < (self.settings.scene_length or np.inf), "The scene is done and needs a reset."
            return "step"
        assert command.step.HasField("parameters")  # Unity reads them without looking.
        self.note(is_training=command.step.is_training, **{p.key: p.value for p in command.step.parameters.pairs})
        self.scene_steps = -1
        return "reset"

    def actions(self, command):
        (brain,) = command.step.brains
        assert brain.key == self.brain
        return {agent: action.values[:] for agent, action in zip(self.waiting, brain.value.actions, strict=True)}

    def messages(self, records):
        """An agent that is done has been reset: its ending comes with the next episode's first observation."""
        endings = {record.agent: record for record in records if record.done}
        decisions = [record for record in records if not record.done]
        decisions = self.shuffled(decisions) if self.n_replies > 2 else decisions
        self.scene_steps += 1
        message = self.Message()
        message.unity_output.step.global_done = self.scene_steps == self.settings.scene_length > 0
        agents = message.unity_output.step.brains.add(key=self.brain).value.agents
        for record in decisions:
            outcome = endings.get(record.agent, record)
            agents.add(
                id=9000 - 14 * record.agent,  # Object handles, in no useful order.
                vector=self.vector_of(record),
                pictures=[png_of(record.vector)] if self.settings.camera else [],
                reward=outcome.reward,
                done=outcome.done,
                max_step_reached=outcome.timed_out,
            )
        self.waiting = [record.agent for record in decisions]
        yield message


if __name__ == "__main__":
    chosen = Settings(**json.loads(sys.argv[1]))
    kind = Api4Player if chosen.protocol.startswith("API") else DemoPlayer if ".demo" in chosen.game else CurrentPlayer
    kind(chosen, sys.argv[2], sys.argv[3:]).play()
