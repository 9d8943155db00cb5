"""Makes mlagents-envs 0.28.0, the last release that installs on Python 3.11, work on a current protobuf."""

import ast
import re
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

_MESSAGES = "mlagents_envs.communicator_objects"


@cache
def import_mlagents() -> None:
    """Call this once before importing from `mlagents_envs`, whose generated modules fail on protobuf above 3.20.

    It builds those modules anew from the message descriptions that they hold. No file is changed.
    """
    try:
        import grpc  # noqa: F401
        from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

        package = import_module(_MESSAGES)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'Unity needs {error.name}, which comes with an extra: pip install "sb3_arena[unity]"', name=error.name
        ) from None
    pool = descriptor_pool.DescriptorPool()
    folder = Path(package.__path__[0])

    @cache
    def build(stem: str) -> None:
        source = (folder / f"{stem}_pb2.py").read_text(encoding="utf-8")
        (literal,) = re.findall(r"serialized_pb=_b\(('.*')\)", source)
        description = ast.literal_eval(literal).encode("latin1")
        for dependency in descriptor_pb2.FileDescriptorProto.FromString(description).dependency:
            build(Path(dependency).stem)
        file = pool.AddSerializedFile(description)
        module: Any = ModuleType(f"{_MESSAGES}.{stem}_pb2")
        module.DESCRIPTOR = file
        for enum in file.enum_types_by_name.values():
            vars(module).update((value.name, value.number) for value in enum.values)
        for name, message in file.message_types_by_name.items():
            setattr(module, name, message_factory.GetMessageClass(message))
            getattr(module, name).__module__ = module.__name__  # mlagents_envs pickles its messages.
        setattr(package, f"{stem}_pb2", sys.modules.setdefault(module.__name__, module))

    for path in folder.glob("*_pb2.py"):
        build(path.stem.removesuffix("_pb2"))
