"""Runs the original ONNX model, to check the graph and to replay counterexamples."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime

from tightmax.errors import InputError
from tightmax.readers.loaded import first_line


class Runtime:
    """onnxruntime, or ONNX's reference evaluator for a type or opset that onnxruntime lacks."""

    def __init__(
        self, model: bytes, fixed: Mapping[str, np.ndarray], source: str, output: str
    ) -> None:
        self._fixed, self._source, self._output = fixed, source, output
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        # Its fusions would change the model's rounding, and take longer than they save here.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session: Any
        try:
            self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no narrower base.
            self._session = _reference(model, first_line(error))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        try:
            with warnings.catch_warnings(action="ignore"):
                return self._session.run([self._output], {**self._fixed, self._source: x})[0]
        except Exception as error:
            raise InputError(f"the model does not run: {first_line(error)}") from error


def _reference(model: bytes, refusal: str) -> Any:
    import onnx
    from onnx.reference import ReferenceEvaluator

    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        return ReferenceEvaluator(onnx.load_from_string(model))
    except Exception as error:
        raise InputError(f"onnxruntime refuses the model: {refusal}") from error
