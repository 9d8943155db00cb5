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
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from sb3_arena.common.checks import MAX_DEPTH
from sb3_arena.common.labels import labelled, labels_of

Class = TypeVar("Class", bound=type)

#: Over all the spaces in a file, with discrete values counted as one-hot. A 1080p picture has 6 million.
MAX_SPACE_VALUES = 2**24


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
    "Tuple": (spaces.Tuple, lambda space: {"spaces": list(space.spaces)}, spaces.Tuple),
    "ConstantSchedule": (ConstantSchedule, vars, ConstantSchedule),
    "LinearSchedule": (LinearSchedule, vars, LinearSchedule),
    "FloatSchedule": (FloatSchedule, vars, FloatSchedule),
}
_CLASSES: dict[str, type] = {
    **{f"nn.{name}": getattr(th.nn, name) for name in [*th.nn.modules.activation.__all__, "Identity"]},
    **{f"optim.{name}": kind for name, kind in vars(th.optim).items() if isinstance(kind, type)},
    **{kind.__name__: kind for kind in (RMSpropTFLike, CombinedExtractor, FlattenExtractor, NatureCNN)},
}
# A few bytes can describe a space of any size. tag: its size, from its constructor's arguments
_SPACE_SIZES: dict[str, Callable[[dict[str, Any]], Any]] = {
    "Box": lambda arguments: np.prod(arguments["shape"], dtype=float),
    "Discrete": lambda arguments: arguments["n"],
    "MultiDiscrete": lambda arguments: np.sum(arguments["nvec"], dtype=float),
    "MultiBinary": lambda arguments: np.prod(arguments["n"], dtype=float),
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


class TooLargeError(ValueError):
    """A file holds something beyond our limits. The message completes "The file ..."."""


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
            labels = {"labels": labels_of(value)} if isinstance(value, spaces.Space) and labels_of(value) else {}
            return {"$": tag, "value": encode(arguments(value) | labels, tensors)}
    for tag, kind in _CLASSES.items():
        if value is kind:
            return {"$": "class", "value": tag}
    return {"$": "pickle", "value": base64.b64encode(cloudpickle.dumps(value)).decode()}


class Decoder:
    """Undoes `encode` for the values of one file, and holds them together to the limits.

    :param tensors: the arrays that `encode` moved out of the values.
    :param allow_pickle: accept a user's own functions and classes, which runs code from the file.
    """

    def __init__(self, tensors: dict[str, th.Tensor], allow_pickle: bool = False) -> None:
        self.tensors, self.allow_pickle = tensors, allow_pickle
        self.n_space_values = 0.0

    def decode(self, data: Any, depth: int = 0) -> Any:
        if not isinstance(data, list | dict):
            return data
        if depth > 3 * MAX_DEPTH:  # A tuple or a space takes three levels of JSON.
            raise TooLargeError(f"has values nested more than {MAX_DEPTH} levels deep, which is the limit")
        if isinstance(data, list):
            return [self.decode(item, depth + 1) for item in data]
        if "$" not in data:
            return {key: self.decode(item, depth + 1) for key, item in data.items()}
        return self._object(data["$"], self.decode(data["value"], depth + 1))

    def _object(self, tag: str, value: Any) -> Any:
        match tag:
            case "float":
                return float(value)
            case "dict":
                return dict(value)
            case "array":
                return self.tensors[value].numpy()
            case "tensor":
                return self.tensors[value]
            case "class":
                return _CLASSES[value]
            case "pickle":
                if not self.allow_pickle:
                    raise NeedsPickleError
                return cloudpickle.loads(base64.b64decode(value))
        if tag in _SPACE_SIZES:
            self.n_space_values += _SPACE_SIZES[tag](value)
            if not self.n_space_values <= MAX_SPACE_VALUES:
                raise TooLargeError(f"has spaces of more than {MAX_SPACE_VALUES:,} values, which is the limit")
        kind, _, construct = _OBJECTS[tag]
        labels = value.pop("labels", {}) if issubclass(kind, spaces.Space) else {}
        return labelled(construct(**value), **labels)
