"""Runs ONNX itself: the original model, and single nodes on constants."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime

from tightmax.errors import InputError
from tightmax.readers.loaded import first_line
from tightmax.readers.onnx.proto import Message


class Session:
    """A model on onnxruntime, which starts on the first call.

    Where that cannot run it, ONNX's own slow evaluator stands in. `optimised` turns on
    the graph optimisations that are onnxruntime's default, and which change the model's rounding.
    """

    def __init__(self, model: bytes, optimised: bool = False) -> None:
        self._model, self._optimised = model, optimised
        self._runtime: Any = None

    def run(self, inputs: Mapping[str, np.ndarray]) -> list[Any]:
        """Whichever runtime gives the first answer gives all later ones."""
        failures = []
        for start in [lambda: self._runtime] if self._runtime else [self._start, self._reference]:
            try:
                runtime = start()
                outputs = runtime.run(None, inputs)
            except Exception as error:  # The runtimes' errors share no narrower base.
                failures.append(error)
            else:
                self._runtime = runtime
                return outputs
        raise InputError(f"the model does not run: {first_line(failures[0])}") from failures[0]

    def _start(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        if not self._optimised:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return onnxruntime.InferenceSession(self._model, options, ["CPUExecutionProvider"])

    def _reference(self) -> Any:
        return _Reference(self._model)


class _Reference:
    def __init__(self, model: bytes) -> None:
        from onnx.reference import ReferenceEvaluator  # slow, and seldom needed

        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        self._evaluator = ReferenceEvaluator(onnx.load_from_string(model))

    def run(self, outputs: None, inputs: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):
            return self._evaluator.run(outputs, inputs)


class NodeRunner:
    """Computes nodes of one model on arrays. Nodes that differ only in shapes share a session."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._sessions: dict[bytes, Session] = {}

    def __call__(
        self, node: Message, attributes: Sequence[Message], arrays: Sequence[np.ndarray | None]
    ) -> list[Any]:
        """An array for each input, with None for an omitted one, and likewise for each output."""
        if node.op_type in ("Div", "Mod"):
            _check_quotient(*arrays)
        model = onnx.ModelProto(ir_version=10)
        model.opset_import.add(version=self._opset)
        alone = model.graph.node.add(op_type=node.op_type, attribute=attributes)
        alone.input.extend("" if x is None else f"x{i}" for i, x in enumerate(arrays))
        alone.output.extend(name and f"y{i}" for i, name in enumerate(node.output))
        inputs = {name: x for name, x in zip(alone.input, arrays, strict=True) if x is not None}
        for name, x in inputs.items():
            code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
            model.graph.input.add(name=name).type.tensor_type.elem_type = code
        for name in filter(None, alone.output):
            model.graph.output.add(name=name)
        key = model.SerializeToString()
        results = iter(self._sessions.setdefault(key, Session(key)).run(inputs))
        return [next(results) if name else None for name in node.output]


def _check_quotient(a: Any, b: Any) -> None:
    """onnxruntime would end the process."""
    if a.dtype.kind == "i" and ((a == np.iinfo(a.dtype).min) & (b == -1)).any():
        raise InputError("it divides the least integer by -1, which overflows")
