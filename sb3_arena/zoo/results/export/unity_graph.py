"""The last edits that make a traced graph one that Unity takes: no float64, and the declarations that it reads."""

from typing import Any

import numpy as np

from sb3_arena.envs.unity.description import UnityAgent
from sb3_arena.zoo.configs.classes import import_extra
from sb3_arena.zoo.results.export.unity_rules import MASKS, VERSION_NUMBER


def finish_graph(model: Any, agent: UnityAgent) -> Any:
    """Change an `onnx.ModelProto` in place, and return it."""
    onnx = import_extra("onnx", "export")
    _narrow_to_float32(model.graph, onnx)
    _declare(model.graph, agent, onnx)
    return model


def _narrow_to_float32(graph: Any, onnx: Any) -> None:
    """Standardising is done in float64, since an input may vary by no more than float32's rounding of its mean.

    Taking that mean away in two parts, its nearest float32 and then the rest, is as exact.
    """
    helper, double, single = onnx.helper, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT
    tensors = [(tensor.name, tensor) for tensor in graph.initializer]
    rests = {}
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype") and attribute.i == double:
                attribute.i = single
            tensors.append((node.output[0], attribute.t))
    for name, tensor in tensors:
        if tensor.data_type == double:
            values = onnx.numpy_helper.to_array(tensor)
            nearest = values.clip(np.finfo(np.float32).min, np.finfo(np.float32).max).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(nearest, tensor.name))
            rests[name] = values - nearest
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Sub" and (rest := rests.get(node.input[1])) is not None and rest.any():
            result = node.output[0]
            node.output[0] = f"{result}_nearly"
            graph.initializer.append(onnx.numpy_helper.from_array(rest.astype(np.float32), f"{result}_rest"))
            graph.node.insert(index + 1, helper.make_node("Sub", [node.output[0], f"{result}_rest"], [result]))
    del graph.value_info[:]


def _declare(graph: Any, agent: UnityAgent, onnx: Any) -> None:
    """Torch leaves out an input that has no effect, such as a sensor of size 0, and is vague about outputs' sizes."""
    helper, single = onnx.helper, onnx.TensorProto.FLOAT
    inputs = {f"obs_{sensor}": shape for sensor, shape in enumerate(agent.sensor_shapes)}
    constants: dict[str, Any] = {"version_number": [VERSION_NUMBER], "memory_size": [0]}
    kinds = {}
    if agent.n_continuous:
        constants["continuous_action_output_shape"] = [agent.n_continuous]
        kinds["continuous"] = single, agent.n_continuous
    if agent.branches:
        inputs[MASKS] = (sum(agent.branches),)
        constants["discrete_action_output_shape"] = [agent.branches]
        kinds["discrete"] = onnx.TensorProto.INT64, len(agent.branches)

    del graph.input[:], graph.output[:]
    graph.input.extend(helper.make_tensor_value_info(name, single, ["batch", *shape]) for name, shape in inputs.items())
    for name, value in constants.items():
        graph.initializer.append(onnx.numpy_helper.from_array(np.float32(value), f"{name}_value"))
        graph.node.append(helper.make_node("Identity", [f"{name}_value"], [name]))
        graph.output.append(helper.make_tensor_value_info(name, single, np.shape(value)))
    for kind, (dtype, size) in kinds.items():
        names = f"{kind}_actions", f"deterministic_{kind}_actions"
        graph.output.extend(helper.make_tensor_value_info(name, dtype, ["batch", size]) for name in names)
