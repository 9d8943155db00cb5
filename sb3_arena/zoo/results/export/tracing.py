"""From a torch module to an ONNX graph whose batch axis is free, and from there to onnxruntime.

Torch has two exporters. The older one records a single call: it takes milliseconds, and it alone writes the opsets that
Unity reads. The newer one takes seconds, knows more operators, and can follow code that asks for a tensor's size.
"""

import io
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_arena.zoo.configs.classes import import_extra

Inputs = dict[str, np.ndarray]

#: Rounding is usually near 1e-6. A graph that is really wrong is off by far more than this.
MOST_ROUNDING = 1e-3
# What these turn into Python values are sizes that no batch changes.
_TRUSTED = {"torch", "stable_baselines3", "sb3_contrib", "sb3_arena"}


class UntraceableError(ValueError):
    """The policy's code has no graph."""

    def __init__(self, cause: object) -> None:
        first_line = str(cause).strip().partition("\n")[0]
        super().__init__(
            f"torch cannot turn this policy into a graph ({first_line:.200}). "
            "Its own code must keep to torch's common operations, with no numpy and no branch on a tensor."
        )


def record_graph(module: nn.Module, inputs: Inputs, outputs: Sequence[str], opset: int) -> Any:
    """The graph of one call, as an `onnx.ModelProto`."""
    onnx, file = import_extra("onnx", "export"), io.BytesIO()
    try:
        with warnings.catch_warnings(record=True, action="always") as caught, _unchecked_distributions():
            th.onnx.export(
                module,
                _examples(inputs),
                file,  # type: ignore[arg-type]
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_axes={name: {0: "batch"} for name in (*inputs, *outputs)},
                opset_version=opset,
                dynamo=False,
                # An unknown operator is then left in the graph. Otherwise torch would print the whole graph.
                operator_export_type=th.onnx.OperatorExportTypes.ONNX_FALLTHROUGH,
            )
        model = onnx.load_from_string(file.getvalue())
        for node in model.graph.node:
            if node.domain:
                raise UntraceableError(f"ONNX's opset {opset} has no {node.op_type}")
        onnx.checker.check_model(model, full_check=True)
    except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise UntraceableError(error) from error
    for warning in caught:
        # The value that left torch would be a constant of the graph.
        is_frozen = warning.category is th.jit.TracerWarning and "safely ignore" not in str(warning.message)
        if is_frozen and not _is_trusted(warning.filename):
            raise UntraceableError(f"line {warning.lineno} of {Path(warning.filename).name} reads a tensor in Python")
    return model


def _is_trusted(filename: str) -> bool:
    folders = [Path(module.__file__).parent for name in _TRUSTED if (module := sys.modules.get(name))]  # type: ignore[arg-type]
    return any(Path(filename).is_relative_to(folder) for folder in folders)


def analyse_graph(module: nn.Module, inputs: Inputs, outputs: Sequence[str]) -> Any:
    """The graph that torch's newer exporter finds, as an `onnx.ModelProto`."""
    import_extra("onnxscript", "export")
    batch = th.export.Dim("batch")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists optional packages that are not installed.
    try:
        with warnings.catch_warnings(action="ignore"), _unchecked_distributions():
            program: Any = th.onnx.export(
                module,
                _examples(inputs),
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_shapes=(tuple({0: batch} for _ in inputs),),
                dynamo=True,
                verbose=False,
            )
    except th.onnx.OnnxExporterError as error:
        raise UntraceableError(error.__cause__ or error) from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with the paths of this machine.
    return program.model_proto


def _examples(inputs: Inputs) -> tuple[th.Tensor, ...]:
    return tuple(th.tensor(rows[:2]) for rows in inputs.values())


@contextmanager
def _unchecked_distributions() -> Iterator[None]:
    """Their argument checks branch on values, which a graph cannot do."""
    th.distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        th.distributions.Distribution.set_default_validate_args(__debug__)  # Torch's default.


def run_graph(graph: bytes, inputs: Inputs) -> dict[str, np.ndarray]:
    """All outputs by name. An input that the graph has dropped, as having no effect, is not fed."""
    runtime = import_extra("onnxruntime", "export")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4  # Its errors are raised anyway.
    try:
        session = runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        results = session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})
    except Exception as error:  # Its errors share no base class.
        raise UntraceableError(error) from error
    return {each.name: result for each, result in zip(session.get_outputs(), results, strict=True)}


def checked_difference(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference between a graph's actions and `predict`'s, if it is no more than rounding."""
    difference = float(np.abs(found.astype(float) - expected).max()) if found.shape == expected.shape else np.inf
    if not difference <= MOST_ROUNDING * max(np.abs(expected).max(), 1):
        raise UntraceableError(f"the graph's actions differ from predict's by up to {difference:.1e}")
    return difference
