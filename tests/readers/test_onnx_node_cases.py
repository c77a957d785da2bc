"""ONNX's own test cases, for every operator that the reader lists."""

import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.backend.test.loader import load_model_tests
from readers.model_tools import evaluate, saved

import tightmax as tm
from tightmax.readers.onnx.interpreter import supported_names
from tightmax.readers.onnx.support import ON_CONSTANTS_ONLY, OPSETS

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
# Documented limits, by the words of their messages. Any other refusal fails the test.
LIMITS = (
    "element type",
    "training mode",
    "is empty",
    "empty tensor",
    "of MaxPool is not supported",
    "the reduction",
    "holds -inf",
    "NaN or infinite",
)
# These act on constants only, so their cases run with every input fixed.
ON_CONSTANTS = ON_CONSTANTS_ONLY | {"Range"}
# Their cases have sequences as inputs or outputs; test_onnx.py covers them.
SEQUENCES = {"SequenceAt", "SplitToSequence"}
# Their cases come so near the logarithm's pole that ranges are wide.
AT_THE_EDGE = {"Log1p", "Pow"}
# It counts the overhang of a last window as padding. onnxruntime and PyTorch do not.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# onnxruntime leaves dilations out of automatic padding, so its model is not the one in the file.
REFUSED = {f"test_averagepool_1d_dilations_same_{side}" for side in ("upper", "lower")}
# Cases that are run again at each earlier version of an operator.
EARLIER = 4
# Larger inputs get interval arithmetic alone, to save time.
SMALL = 256


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        everything = load_model_tests(kind="node")
    by_operator = defaultdict(list)
    for case in everything:
        model = case.model
        values = [*model.graph.input, *model.graph.output]
        if len(model.graph.node) == 1 and all(x.type.HasField("tensor_type") for x in values):
            by_operator[model.graph.node[0].op_type].append(case)
    return by_operator


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, TensorProto) else np.asarray(x)


def prepared(case, opset):
    """The case's model at `opset`, its inputs, and the name of the one to perturb."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.opset_import[0].version, model.ir_version = opset, 10
    graph = model.graph
    inputs = {x.name: as_array(v) for x, v in zip(graph.input, case.data_sets[0][0], strict=True)}
    if graph.node[0].op_type in ("Cast", "CastLike"):
        inputs = {
            name: np.where(np.isfinite(x), x, 0).astype(x.dtype) for name, x in inputs.items()
        }
    if (
        graph.node[0].op_type not in ON_CONSTANTS
        and graph.output[0].type.tensor_type.elem_type in FLOATS
    ):
        for x in graph.input:
            if x.type.tensor_type.elem_type in FLOATS and np.isfinite(inputs[x.name]).all():
                return model, inputs, x.name
    graph.input.append(helper.make_tensor_value_info("unused", TensorProto.FLOAT, [1]))
    return model, inputs | {"unused": np.zeros(1, np.float32)}, "unused"


def enclosures(net, x, thoroughly):
    """Pairs of a radius, and bounds on the outputs within it of `x`."""
    yield 0, tm.bounds(net, tm.Box(x, x), effort=int(thoroughly and x.size <= SMALL))
    if thoroughly and x.size <= SMALL // 4:
        yield 0.01, tm.bounds(net, tm.Box(x - 0.01, x + 0.01), effort=1)


def check(case, opset, folder, by_runtime):
    """How many outputs were checked."""
    model, inputs, name = prepared(case, opset)
    path, checked = saved(model, folder), 0
    for position, expected in enumerate(case.data_sets[0][1]):
        try:
            net = tm.load(path, inputs, perturb=name, output=position)
        except tm.InputError as error:
            allowed = ("own output has shape",) if case.name in REFUSED else LIMITS
            assert any(words in str(error) for words in allowed), f"{case.name}: {error}"
            continue
        x = inputs[name]
        expected = (net.original(x) if by_runtime else as_array(expected)).astype(np.float64)
        value = evaluate(net, x).numpy()
        assert value.shape == expected.shape, case.name
        real = np.isfinite(expected)
        value, expected = value[real], expected[real]
        # The last term is for expected values that underflowed.
        slack = case.atol + case.rtol * np.abs(expected) + 1e-45
        if net.dtype == np.float16:  # The expected values were rounded at every step.
            slack = slack + 2e-3 * np.abs(expected).max()
        elif by_runtime:
            slack = slack + 1e-6
        assert (np.abs(value - expected) <= slack + 1e-15).all(), case.name
        for radius, box in enclosures(net, x, thoroughly=not by_runtime):
            lower, upper = np.asarray(box.lower)[real], np.asarray(box.upper)[real]
            assert ((lower <= expected + slack) & (upper >= expected - slack)).all(), case.name
            if not radius and model.graph.node[0].op_type not in AT_THE_EDGE:
                assert (upper - lower <= 1e-6 * (1 + np.abs(expected))).all(), case.name
        checked += 1
    return checked


def is_valid(case, opset):
    model = prepared(case, opset)[0]
    try:
        onnx.checker.check_model(model, full_check=True)
    except onnx.checker.ValidationError, onnx.shape_inference.InferenceError:
        return False
    return True


@pytest.mark.parametrize("operator", sorted(supported_names() - SEQUENCES))
def test_cases_match_and_are_enclosed(operator, cases, tmp_path):
    versions = {
        max(schema.since_version, OPSETS[0])
        for schema in onnx.defs.get_all_schemas_with_history()
        if schema.name == operator and schema.domain == ""
    }
    checked = 0
    for case in cases[operator]:
        own = max(case.model.opset_import[0].version, OPSETS[0])
        checked += check(case, own, tmp_path, by_runtime=case.name == DISPUTED)
    # An earlier version can mean something else, so there the runtime says what is expected.
    for opset in sorted(versions)[:-1]:
        for case in [case for case in cases[operator] if is_valid(case, opset)][:EARLIER]:
            check(case, opset, tmp_path, by_runtime=True)
    assert checked
