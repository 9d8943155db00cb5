"""What a Behavior Parameters component asks of an ONNX file, from version 2 of Unity's ML-Agents package on.

The rules are those of the package's `SentisModelParamLoader` and `TensorNames`, and of Sentis's manual.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sb3_arena.envs.unity.description import UnityAgent
from sb3_arena.zoo.configs.classes import import_extra

VERSION_NUMBER = 3
OPSETS = range(7, 16)
MASKS = "action_masks"
_OPERATOR_NAMES = """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Bernoulli Cast CastLike
    Ceil Celu Clip Compress Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DepthToSpace Div Dropout
    Einsum Elu Equal Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gemm GlobalAveragePool GlobalMaxPool
    Greater GreaterOrEqual Hardmax HardSigmoid HardSwish Identity InstanceNormalization IsInf IsNaN LeakyRelu Less
    LessOrEqual Log LogSoftmax LRN LSTM MatMul Max MaxPool Mean Min Mod Mul Multinomial Neg NonMaxSuppression NonZero
    Not OneHot Or Pad Pow PRelu RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceL1
    ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu
    Reshape Resize RoiAlign Round Scatter ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh Size Slice
    Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose Trilu
    Unsqueeze Upsample Where Xor
"""
OPERATORS = frozenset(_OPERATOR_NAMES.split())

#: A tensor's type and shape, with None for an axis that is free.
_Form = tuple[str, tuple[int | None, ...]]


def check_unity_model(model: str | os.PathLike[str] | bytes, agent: UnityAgent | None = None) -> None:
    """Raise a ValueError that lists each of Unity's rules that an ONNX model breaks.

    :param model: the file, or its bytes.
    :param agent: also require a fit with this agent's sensors and actions, as `unity_agents` gives them.
    """
    onnx = import_extra("onnx", "export")
    name, data = ("The graph", model) if isinstance(model, bytes) else (str(model), Path(model).read_bytes())
    try:
        onnx.checker.check_model(data, full_check=True)
    except (ValueError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ValueError(f"{name} is no valid ONNX model: {str(error).strip():.200}") from error
    parsed = onnx.load_from_string(data)
    if faults := [*_engine_faults(parsed, onnx), *_interface_faults(parsed.graph, onnx, agent)]:
        raise ValueError(f"{name} breaks Unity's rules: {'; '.join(faults)}.")


def _engine_faults(model: Any, onnx: Any) -> Iterator[str]:
    """What Sentis, which runs the model, cannot take."""
    for opset in model.opset_import:
        if not opset.domain and opset.version not in OPSETS:
            yield f"its opset is {opset.version}, and Sentis takes {OPSETS[0]} to {OPSETS[-1]}"
    nodes = model.graph.node
    if unknown := sorted({node.op_type for node in nodes if node.domain or node.op_type not in OPERATORS}):
        yield f"Sentis has no operator {', '.join(unknown)}"
    attributes = [attribute for node in nodes for attribute in node.attribute]
    types = {tensor.data_type for tensor in (*model.graph.initializer, *(attribute.t for attribute in attributes))}
    types |= {attribute.i for attribute in attributes if attribute.name in ("to", "dtype")}
    if onnx.TensorProto.DOUBLE in types:
        yield "it computes in float64"


def _interface_faults(graph: Any, onnx: Any, agent: UnityAgent | None) -> Iterator[str]:
    """What ML-Agents, which feeds the model and reads it, cannot take."""
    weights = {tensor.name for tensor in graph.initializer}
    inputs = {value.name: _form(value, onnx) for value in graph.input if value.name not in weights}
    outputs = {value.name: _form(value, onnx) for value in graph.output}
    constants = {name: value for name in outputs if (value := _constant(name, graph, onnx)) is not None}

    memory = constants.get("memory_size", np.zeros(1)).ravel()
    n_continuous = int(constants.get("continuous_action_output_shape", np.zeros(1)).sum())
    branches = tuple(constants.get("discrete_action_output_shape", np.zeros(0)).ravel().astype(int).tolist())
    sensors = [shape[1:] for name, (_, shape) in inputs.items() if name.startswith("obs_")]
    if agent is not None:
        if (n_continuous, branches) != (agent.n_continuous, tuple(agent.branches)):
            yield (
                f"it has {n_continuous} continuous actions and the branches {list(branches)}, "
                f"and the agent has {agent.n_continuous} and {list(agent.branches)}"
            )
        shapes: list[Any] = list(agent.sensor_shapes)
    else:
        shapes = [inputs.get(f"obs_{index}", ("", (None, 0)))[1][1:] for index in range(max(len(sensors), 1))]

    wanted_inputs: dict[str, _Form] = {f"obs_{i}": ("float32", (None, *shape)) for i, shape in enumerate(shapes)}
    wanted_outputs: dict[str, _Form] = {"version_number": ("float32", (1,)), "memory_size": ("float32", (1,))}
    if n_continuous or "continuous_actions" in outputs:
        wanted_outputs["continuous_action_output_shape"] = "float32", (1,)
        for name in "continuous_actions", "deterministic_continuous_actions":
            wanted_outputs[name] = "float32", (None, n_continuous)
    if branches or "discrete_actions" in outputs:
        wanted_inputs[MASKS] = "float32", (None, sum(branches))
        wanted_outputs["discrete_action_output_shape"] = "float32", (1, len(branches))
        for name in "discrete_actions", "deterministic_discrete_actions":
            wanted_outputs[name] = "int64", (None, len(branches))
    if memory.any():
        wanted_inputs["recurrent_in"] = wanted_outputs["recurrent_out"] = "float32", (None, 1, int(memory[0]))

    yield from _differences("input", inputs, wanted_inputs)
    yield from _differences("output", outputs, wanted_outputs)
    yield from (f"Unity cannot feed the input {name}" for name in inputs if name not in wanted_inputs)
    for shape in sensors:
        if None in shape or not 1 <= len(shape) <= 3:
            yield f"a sensor needs one to three fixed sizes, not {_shown(shape)}"
    for name, (_, shape) in wanted_outputs.items():
        if name in outputs and shape[0] == 1 and name not in constants:
            yield f"the output {name} is not a constant"
    if (version := constants.get("version_number")) is not None and version.tolist() != [VERSION_NUMBER]:
        yield f"version_number is {version.tolist()}, not [{VERSION_NUMBER}]"
    if not n_continuous and not math.prod(branches or [0]):
        yield "it declares no actions"


def _differences(kind: str, found: dict[str, _Form], wanted: dict[str, _Form]) -> Iterator[str]:
    for name, (dtype, shape) in wanted.items():
        if name not in found:
            yield f"the {kind} {name} is missing"
        elif found[name] != (dtype, shape):
            yield f"the {kind} {name} is {found[name][0]} {_shown(found[name][1])}, not {dtype} {_shown(shape)}"


def _shown(shape: tuple[int | None, ...]) -> str:
    return f"[{', '.join('any' if size is None else str(size) for size in shape)}]"


def _form(value: Any, onnx: Any) -> _Form:
    tensor = value.type.tensor_type
    shape = tuple(axis.dim_value if axis.HasField("dim_value") else None for axis in tensor.shape.dim)
    return onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, shape


def _constant(name: str, graph: Any, onnx: Any) -> np.ndarray | None:
    """The value of a tensor that is stored in the graph, or merely renamed from one that is."""
    for tensor in graph.initializer:
        if tensor.name == name:
            return onnx.numpy_helper.to_array(tensor)
    node = next((node for node in graph.node if name in node.output), None)
    if node is not None and node.op_type == "Constant" and node.attribute[0].name == "value":
        return onnx.numpy_helper.to_array(node.attribute[0].t)
    return _constant(node.input[0], graph, onnx) if node is not None and node.op_type == "Identity" else None
