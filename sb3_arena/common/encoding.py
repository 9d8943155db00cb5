"""Settings and training state as JSON and tensors, with no pickle and no module names.

Whatever JSON lacks becomes `{"$": tag, "value": ...}`. The tags are part of the file format: never rename one.
"""

import base64
import dataclasses
import math
import os
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

Class = TypeVar("Class", bound=type)


def _box_arguments(box: spaces.Box) -> dict[str, Any]:
    # An image has one pair of bounds, not thousands.
    low, high = (bound.flat[0] if (bound == bound.flat[0]).all() else bound.tolist() for bound in (box.low, box.high))
    return {"low": low, "high": high, "shape": box.shape, "dtype": box.dtype.name}


def _box(low: Any, high: Any, shape: tuple[int, ...], dtype: Any) -> spaces.Box:
    return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype)


def _integer_space_arguments(sizes: str) -> Callable[[Any], dict[str, Any]]:
    return lambda space: {
        sizes: getattr(space, sizes).tolist(),
        "start": space.start.tolist(),
        "dtype": space.dtype.name,
    }


def _generator(**state: Any) -> np.random.Generator:
    generator = np.random.default_rng()
    generator.bit_generator.state = state
    return generator


# tag: (type, its constructor's arguments, that constructor)
_OBJECTS: dict[str, tuple[type, Callable[[Any], dict[str, Any]], Callable[..., Any]]] = {
    "tuple": (tuple, lambda items: {"items": list(items)}, lambda items: tuple(items)),
    "deque": (deque, lambda items: {"iterable": list(items), "maxlen": items.maxlen}, deque),
    "generator": (np.random.Generator, lambda generator: generator.bit_generator.state, _generator),
    "Box": (spaces.Box, _box_arguments, _box),
    "Discrete": (spaces.Discrete, _integer_space_arguments("n"), spaces.Discrete),
    "MultiDiscrete": (spaces.MultiDiscrete, _integer_space_arguments("nvec"), spaces.MultiDiscrete),
    "MultiBinary": (spaces.MultiBinary, lambda space: {"n": space.n}, spaces.MultiBinary),
    "Dict": (spaces.Dict, lambda space: {"spaces": list(space.items())}, spaces.Dict),
    "ConstantSchedule": (ConstantSchedule, vars, ConstantSchedule),
    "LinearSchedule": (LinearSchedule, vars, LinearSchedule),
    "FloatSchedule": (FloatSchedule, vars, FloatSchedule),
}
_CLASSES: dict[str, type] = {
    **{f"nn.{name}": getattr(th.nn, name) for name in [*th.nn.modules.activation.__all__, "Identity"]},
    **{f"optim.{name}": kind for name, kind in vars(th.optim).items() if isinstance(kind, type)},
    "RMSpropTFLike": RMSpropTFLike,
}


def saved_as(tag: str) -> Callable[[Class], Class]:
    """Let one of our classes be named in a model file and, if it is a dataclass, its instances be stored there."""

    def register(kind: Class) -> Class:
        _CLASSES[tag] = kind
        if dataclasses.is_dataclass(kind):
            names = [field.name for field in dataclasses.fields(kind) if field.init]
            _OBJECTS[tag] = (kind, lambda item: {name: getattr(item, name) for name in names}, kind)
        return kind

    return register


class NeedsPickleError(ValueError):
    """The value holds a user's own function or class."""


def encode(value: Any, tensors: dict[str, th.Tensor]) -> Any:
    """Return `value` as plain JSON data, moving its arrays into `tensors`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, float) and not math.isfinite(value):
        return {"$": "float", "value": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [encode(item, tensors) for item in value]
    if isinstance(value, dict):
        if all(isinstance(key, str) and key != "$" for key in value):
            return {key: encode(item, tensors) for key, item in value.items()}
        return {"$": "dict", "value": encode([list(pair) for pair in value.items()], tensors)}
    if isinstance(value, np.ndarray | th.Tensor):
        key, is_array = str(len(tensors)), isinstance(value, np.ndarray)
        tensors[key] = th.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value.detach().cpu().clone()
        return {"$": "array" if is_array else "tensor", "value": key}
    for tag, (kind, arguments, _) in _OBJECTS.items():
        if type(value) is kind or (isinstance(value, spaces.Space) and isinstance(value, kind)):
            return {"$": tag, "value": encode(arguments(value), tensors)}
    for tag, kind in _CLASSES.items():
        if value is kind:
            return {"$": "class", "value": tag}
    return {"$": "pickle", "value": base64.b64encode(cloudpickle.dumps(value)).decode()}


def decode(data: Any, tensors: dict[str, th.Tensor], allow_pickle: bool = False) -> Any:
    """Undo `encode`."""
    if isinstance(data, list):
        return [decode(item, tensors, allow_pickle) for item in data]
    if not isinstance(data, dict):
        return data
    if "$" not in data:
        return {key: decode(item, tensors, allow_pickle) for key, item in data.items()}
    value = decode(data["value"], tensors, allow_pickle)
    match data["$"]:
        case "float":
            return float(value)
        case "dict":
            return dict(value)
        case "array":
            return tensors[value].numpy()
        case "tensor":
            return tensors[value]
        case "class":
            return _CLASSES[value]
        case "pickle":
            if not allow_pickle:
                raise NeedsPickleError
            return cloudpickle.loads(base64.b64decode(value))
        case tag:
            return _OBJECTS[tag][2](**value)
