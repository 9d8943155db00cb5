"""The messages of API-4, which ML-Agents 0.4 and so the Udacity builds speak. Fields that we never use are left out."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

STEP, RESET, QUIT = range(3)
CONTINUOUS = 1
EXTERNAL = 2

# Field number: "name type". Enums travel as int32, and a map as a list of (key, value) pairs.
_FIELDS = {
    "Message": {1: "header Header", 2: "unity_output Output", 3: "unity_input Input"},
    "Header": {1: "status int32"},
    "Output": {1: "step StepOutput", 2: "greeting Greeting"},
    "Input": {1: "step StepInput", 2: "welcome Welcome"},
    "Greeting": {1: "name string", 2: "version string", 5: "brains Brain[]", 6: "parameters Parameters"},
    "Welcome": {1: "seed int32"},
    "Brain": {
        1: "observation_size int32",
        2: "n_stacked int32",
        3: "action_size int32",
        4: "cameras Camera[]",
        6: "action_type int32",
        7: "observation_type int32",
        8: "name string",
        9: "brain_type int32",
    },
    "Camera": {1: "width int32", 2: "height int32", 3: "gray bool"},
    "Parameters": {1: "pairs Parameter[]"},
    "Parameter": {1: "key string", 2: "value float"},
    "StepInput": {1: "brains BrainActions[]", 2: "parameters Parameters", 3: "is_training bool", 4: "command int32"},
    "BrainActions": {1: "key string", 2: "value Actions"},
    "Actions": {1: "actions Action[]"},
    "Action": {1: "values float[]"},
    "StepOutput": {1: "global_done bool", 2: "brains BrainAgents[]"},
    "BrainAgents": {1: "key string", 2: "value Agents"},
    "Agents": {1: "agents Agent[]"},
    "Agent": {
        1: "vector float[]",
        2: "pictures bytes[]",
        7: "reward float",
        8: "done bool",
        9: "max_step_reached bool",
        10: "id int32",
    },
}


def _message_class() -> Any:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="api4.proto", package="api4", syntax="proto3")
    for message_name, fields in _FIELDS.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in fields.items():
            name, kind = declaration.removesuffix("[]").split()
            label = kinds.LABEL_REPEATED if declaration.endswith("[]") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=name, number=number, label=label)
            if kind in _FIELDS:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".api4.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("api4.Message"))


Message = _message_class()
