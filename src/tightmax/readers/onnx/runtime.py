"""Runs the original ONNX model, to check the graph and to replay counterexamples."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime

from tightmax.errors import InputError
from tightmax.readers.loaded import first_line


class Runtime:
    """One output of a model as a function of one input. The session starts on the first call."""

    def __init__(
        self, model: bytes, fixed: Mapping[str, np.ndarray], source: str, output: str
    ) -> None:
        self._model, self._fixed, self._source, self._output = model, fixed, source, output
        self._session: Any = None

    def _start(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        # Its fusions would change the model's rounding, and take longer than they save here.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return onnxruntime.InferenceSession(self._model, options, ["CPUExecutionProvider"])

    def __call__(self, x: np.ndarray) -> np.ndarray:
        try:
            if self._session is None:
                self._session, self._model = self._start(), b""
            return self._session.run([self._output], {**self._fixed, self._source: x})[0]
        except Exception as error:  # The runtimes' errors share no narrower base.
            raise InputError(f"the model does not run: {first_line(error)}") from error


class ReferenceRuntime(Runtime):
    """ONNX's own evaluator, which is slow but has the types and opsets that onnxruntime lacks."""

    def _start(self) -> Any:
        import onnx
        from onnx.reference import ReferenceEvaluator

        onnx.shape_inference.infer_shapes(self._model, check_type=True, strict_mode=True)
        return ReferenceEvaluator(onnx.load_from_string(self._model))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):
            return super().__call__(x)
