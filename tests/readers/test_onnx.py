"""ONNX files: inputs, opsets, types, and files that are broken or past a limit."""

import gzip
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from readers.model_tools import assert_matches_original, evaluate, interval, node, onnx_model, saved

import tightmax as tm
from tightmax.graph.builder import values
from tightmax.readers.onnx import interpreter, proto

RANDOM = np.random.default_rng(0)


def classifier(**settings):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Tanh", ["h"], ["y"])]
    return onnx_model(nodes, {"x": ["batch", 4]}, {"w": RANDOM.normal(size=(4, 300))}, **settings)


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE])
def test_element_types_gzip_and_dynamic_axes(dtype, tmp_path):
    (tmp_path / "m.onnx.gz").write_bytes(gzip.compress(classifier(dtype=dtype).SerializeToString()))
    net = tm.load(tmp_path / "m.onnx")
    assert (net.input_shape, net.dtype) == ((1, 4), helper.tensor_dtype_to_np_dtype(dtype))
    assert_matches_original(net, 1e-2 if dtype == TensorProto.FLOAT16 else 1e-5)
    assert tm.load(tmp_path / "m.onnx.gz", np.zeros((3, 4))).output_shape == (3, 300)
    with pytest.raises(tm.InputError, match=r"m.onnx.gz.*\['any', 4\].*\[3, 5\]"):
        tm.load(tmp_path / "m.onnx", np.zeros((3, 5)))


# Early opsets, whose attributes later became inputs or changed their meaning.
@pytest.mark.parametrize(
    ("opset", "kind", "attributes"),
    [
        (7, "Softmax", {}),
        (11, "Softmax", {"axis": -2}),
        (12, "LogSoftmax", {"axis": 0}),
        (13, "Softmax", {"axis": 1}),
        (7, "Clip", {"min": -0.5}),
        (10, "Clip", {"min": -0.5, "max": 0.25}),
        (9, "Slice", {"starts": [1, -3], "ends": [99, -1], "axes": [1, 3]}),
        (10, "Pad", {"pads": [0, 0, 1, 0, 0, 0, 2, 1], "value": 1.5}),
        (10, "Pad", {"pads": [0, 0, 1, 0, 0, 0, 2, 1], "mode": "reflect"}),
        (11, "Squeeze", {"axes": [0]}),
        (11, "Unsqueeze", {"axes": [-1, 1]}),
        (11, "Split", {"split": [3], "axis": 2}),
        (10, "Dropout", {"ratio": 0.5}),
        (12, "ReduceSum", {"axes": [1, 3], "keepdims": 0}),
        (17, "ReduceMean", {"axes": [-1]}),
        (17, "ReduceMax", {"axes": [2], "keepdims": 0}),
        (17, "ReduceLogSumExp", {"axes": [1, 2]}),
    ],
)
def test_early_opsets(opset, kind, attributes, tmp_path):
    model = onnx_model([node(kind, ["x"], ["y"], **attributes)], {"x": [1, 2, 3, 4]}, opset=opset)
    assert_matches_original(tm.load(saved(model, tmp_path)))


def test_keras_style_shape_arithmetic_with_channels_last(tmp_path):
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Gather", ["shape", "lead"], ["rows"]),
        node("ReduceProd", ["rows"], ["count"]),
        node("Concat", ["count", "rest"], ["target"], axis=0),
        node("Reshape", ["x", "target"], ["flat"]),
        node("Einsum", ["flat", "w"], ["y"], equation="ab,bcd->adc"),
    ]
    weights = {"lead": [0, 1], "rest": [-1], "w": RANDOM.normal(size=(6, 2, 5))}
    net = tm.load(saved(onnx_model(nodes, {"x": [None, 4, 3, 2]}, weights), tmp_path))
    assert net.output_shape == (4, 5, 2)
    assert_matches_original(net)


def test_functions_and_sequences(tmp_path):
    leak = node("LeakyRelu", ["a"], ["b"])
    leak.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    leak.attribute[0].ref_attr_name = "slope"
    nodes = [
        node("SplitToSequence", ["x"], ["rows"], keepdims=0),
        node("SequenceAt", ["rows", "last"], ["row"]),
        node("Leak", ["row"], ["y"], domain="local", slope=0.5),
    ]
    model = onnx_model(nodes, {"x": [2, 2]}, {"last": -1})
    model.functions.append(
        helper.make_function("local", "Leak", ["a"], ["b"], [leak], model.opset_import, ["slope"])
    )
    model.opset_import.append(helper.make_opsetid("local", 1))
    assert evaluate(tm.load(saved(model, tmp_path)), [[0, 0], [-2, 3]]).tolist() == [-1, 3]
    model.functions[0].node[0].CopyFrom(node("Leak", ["a"], ["b"], domain="local"))
    with pytest.raises(tm.InputError, match="nest deeper") as caught:
        tm.load(saved(model, tmp_path))
    assert len(str(caught.value)) < 2000


@pytest.mark.parametrize(
    ("nodes", "lower", "upper"),
    [
        ([node("MatMul", ["v", "x"], ["y"])], -2, 1),
        ([node("Sub", ["high", "x"], ["y"])], -0.25, 0.75),
        ([node("Max", ["x", "low"], ["h"]), node("Min", ["h", "high"], ["y"])], 0.5, 0.75),
        ([node("Clip", ["x", "low", "high"], ["y"])], 0.5, 0.75),
        ([node("Clip", ["x", "least", "high"], ["y"])], 0, 0.75),
    ],
)
def test_exact_ranges(nodes, lower, upper, tmp_path):
    weights = {"v": [1.0, -2.0], "low": 0.5, "high": 0.75, "least": np.finfo(np.float32).min}
    box = interval(tm.load(saved(onnx_model(nodes, {"x": [2, 3]}, weights), tmp_path)), 0, 1)
    assert ((lower - 1e-12 <= box.lower) & (box.lower <= lower)).all()
    assert ((upper <= box.upper) & (box.upper <= upper + 1e-12)).all()


def test_one_message_lists_every_missing_operator(tmp_path):
    nodes = [
        node("Atan", ["x"], ["a"], name="first"),
        node("Atan", ["a"], ["b"]),
        node("Mine", ["b"], ["c"], domain="com.example"),
        node("Tan", ["c"], ["y"]),
        node("Asin", ["x"], ["unread"]),
    ]
    expected = r"operators: Atan \(node 'first' and 1 more\), Tan .*com.example.Mine \(node 'c'\)$"
    with pytest.raises(tm.UnsupportedError, match=expected):
        tm.load(saved(onnx_model(nodes, {"x": [2]}), tmp_path))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("MatMul", ["x", "w"], ["y"])], r"node 'y'.*\[2\] and \[3, 3\]"),
        ([node("Relu", ["ghost"], ["y"])], "node 'y'.*'ghost'"),
        ([node("Relu", ["x"], ["y"], novel=1)], "node 'y'.*novel"),
        ([node("Add", ["x", "nan"], ["y"])], "node 'y'.*NaN"),
        ([node("Floor", ["x"], ["y"])], "node 'y'.*perturbed input"),
        ([node("Expand", ["x", "huge"], ["y"])], "node 'y'.*limit"),
        ([node("Tile", ["w", "wide"], ["y"])], "node 'y'.*limit"),
        ([node("ConstantOfShape", ["huge"], ["y"])], "node 'y'.*limit"),
        ([node("Pad", ["x", "wide"], ["y"])], "node 'y'.*limit"),
    ],
)
def test_bad_nodes_are_named(nodes, message, tmp_path):
    weights = {"w": np.ones((3, 3)), "nan": np.nan, "huge": [2**40, 2], "wide": [2**30, 2**30]}
    with pytest.raises(tm.InputError, match=f"model.onnx: {message}"):
        tm.load(saved(onnx_model(nodes, {"x": [2]}, weights), tmp_path))


def test_fixed_inputs(tmp_path):
    path = saved(onnx_model([node("Sub", ["a", "b"], ["y"])], {"a": [1], "b": [1]}), tmp_path)
    with pytest.raises(tm.InputError, match=r"\['b'\] need fixed values"):
        tm.load(path)
    assert evaluate(tm.load(path, {"b": [2]}), [5]).item() == 3
    assert evaluate(tm.load(path, {"a": [2]}, perturb="b"), [5]).item() == -3


def test_every_truncation_and_damage_is_reported_as_bad_input(tmp_path):
    nodes = [node("Gemm", ["x", "w"], ["h"], transB=1), node("Softmax", ["h"], ["y"], axis=1)]
    data = onnx_model(nodes, {"x": [1, 2]}, {"w": np.eye(2)}).SerializeToString()
    path = tmp_path / "cut.onnx"
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(tm.InputError, match=r"cut\.onnx"):
            tm.load(path)
    for position in range(len(data)):
        path.write_bytes(data[:position] + RANDOM.bytes(1) + data[position + 1 :])
        try:
            assert_matches_original(tm.load(path), 1e-3)
        except tm.InputError as error:
            assert "cut.onnx" in str(error)


def test_limits(tmp_path, monkeypatch):
    path = saved(classifier(), tmp_path)
    for module, name in (
        (interpreter, "MAX_NODES"),
        (values, "MAX_TOTAL_ELEMENTS"),
        (proto, "MAX_BYTES"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(module, name, 1)
            with pytest.raises(tm.InputError, match="limit"):
                tm.load(path)
    for opset in (6, 99):
        with pytest.raises(tm.UnsupportedError, match=f"opset {opset}"):
            tm.load(saved(classifier(opset=opset), tmp_path))


def test_external_data_stays_in_the_folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    path = folder / "m.onnx"
    onnx.save(classifier(), path, save_as_external_data=True, location="weights")
    assert_matches_original(tm.load(path))
    (folder / "weights").rename(tmp_path / "weights")
    (folder / "link").symlink_to(tmp_path / "weights")
    (folder / "short").write_bytes(b"1234")
    outside = dict.fromkeys(["../weights", str(tmp_path / "weights"), "link"], "outside")
    for location, message in (outside | {"weights": "no file", "short": "lacks"}).items():
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(tm.InputError, match=f"m.onnx, external data of 'w'.*{message}"):
            tm.load(path)


def test_a_misread_graph_is_caught_but_rounding_is_not(tmp_path, monkeypatch):
    nodes = [node("Add", ["x", "big"], ["h"]), node("Sub", ["h", "big"], ["y"])]
    net = tm.load(saved(onnx_model(nodes, {"x": [3]}, {"big": 1e9}), tmp_path))
    assert evaluate(net, [1, 2, 3]).tolist() == [1, 2, 3]
    session = onnxruntime.InferenceSession

    def disagreeing(model, *options):
        return session(model.replace(b"Tanh", b"Relu"), *options)

    monkeypatch.setattr(onnxruntime, "InferenceSession", disagreeing)
    with pytest.raises(tm.UnsupportedError, match="differs from the model's own output"):
        tm.load(saved(classifier(), tmp_path))


def test_loading_imports_nothing_slow(tmp_path):
    script = (
        "import sys, tightmax; tightmax.load(sys.argv[1]);"
        "print(*{'onnx.reference', 'sympy', 'torch._dynamo', 'numba'} & set(sys.modules), end='')"
    )
    command = [sys.executable, "-c", script, saved(classifier(), tmp_path)]
    assert subprocess.run(command, capture_output=True, check=True).stdout == b""
