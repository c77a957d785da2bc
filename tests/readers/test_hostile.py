"""Small files that ask for a great deal of memory or time."""

import gzip
import re

import numpy as np
import pytest
from readers.model_tools import assert_matches_original, node, onnx_model, saved
from tiny_files import query

import tightmax as tm
from tightmax.readers import tables
from tightmax.readers.onnx.wire import has_more_fields
from tightmax.readers.vnnlib import parse_property


def count_fields(message):
    count = 0
    for field, value in message.ListFields():
        if field.message_type is not None:
            children = [value] if hasattr(value, "ListFields") else value
            count += sum(1 + count_fields(child) for child in children)
        else:
            count += 1 if isinstance(value, str | bytes | int | float) else len(value)
    return count


def test_fields_are_counted_at_every_depth():
    nodes = [node("LeakyRelu", ["x"], ["h"], alpha=0.5), node("MatMul", ["h", "w"], ["y"])]
    model = onnx_model(nodes, {"x": [1, 300]}, {"w": np.ones((300, 200))})
    data, count = model.SerializeToString(), count_fields(model)
    assert has_more_fields(data, model.DESCRIPTOR, count - 1)
    assert not has_more_fields(data, model.DESCRIPTOR, count)
    assert not has_more_fields(data[:1000], model.DESCRIPTOR, count)


def test_a_flood_of_empty_nodes_is_refused_before_it_is_parsed(tmp_path):
    model = onnx_model([node("Relu", ["x"], ["y"])], {"x": [1]})
    empty_node = type(model)(graph={"node": [{}]}).SerializeToString()  # messages merge
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString() + empty_node * 1_000_000)
    with pytest.raises(tm.InputError, match=r"model.onnx: .*limit of 2,000,000 fields"):
        tm.load(tmp_path / "model.onnx")


def test_nodes_that_the_output_does_not_need_are_never_run(tmp_path):
    nodes = [node("ConstantOfShape", ["huge"], ["other"]), node("Relu", ["x"], ["y"])]
    model = onnx_model(nodes, {"x": [2]}, {"huge": [2**30, 2**30]}, outputs=("y", "other"))
    assert_matches_original(tm.load(saved(model, tmp_path)))


@pytest.mark.parametrize(
    ("kind", "shapes"),
    [("MatMul", ([4000, 4000], [4000, 4000])), ("Conv", ([1, 1, 2000, 2000], [1, 1, 1000, 1000]))],
)
def test_a_product_of_legal_tensors_can_be_too_much_work(tmp_path, kind, shapes):
    nodes = [node("ConstantOfShape", ["shape"], ["w"]), node(kind, ["x", "w"], ["y"])]
    model = onnx_model(nodes, {"x": shapes[0]}, {"shape": shapes[1]})
    with pytest.raises(tm.InputError, match=rf"\({kind}\): .* multiplications in all"):
        tm.load(saved(model, tmp_path))


def test_terms_are_counted_across_assertions():
    small, large = (f"(assert (<= (+ Y_0 {'X_0 ' * count}) 1))" for count in (1, 499_968))
    assert parse_property(query([(0, 1)] * 50, 1, small * 10 + large)).cases
    with pytest.raises(tm.InputError, match="limit of 500,000 terms"):
        parse_property(query([(0, 1)], 1, small * 11 + large))


@pytest.mark.parametrize(
    ("text", "repeats", "message"),
    [
        (b"1,2,3\n" * 1000, 1001, "limit of 1,000,000 lines"),
        (b"," * 1_000_000 + b"\n", 100, "limit of 100,000,000 cells"),
        (b"1," * 2**19, 17, "line 1: the line is over the limit of 16 MB"),
        (b"1," * 2**19, 257, "the content is over the limit of 256 MB"),
    ],
    ids=["lines", "cells", "line", "content"],
)
def test_table_limits(tmp_path, text, repeats, message):
    (tmp_path / "d.csv").write_bytes(gzip.compress(text) * repeats)
    with pytest.raises(tm.InputError, match=re.escape(message)):
        tables.read_data(tmp_path / "d.csv")


def test_whole_numbers_count_as_the_floats_that_they_become(tmp_path):
    np.savez_compressed(tmp_path / "d.npz", x=np.zeros((1, 2**28), np.uint8), y=[0])
    with pytest.raises(tm.InputError, match="the arrays are over the limit of 2048 MB"):
        tables.read_data(tmp_path / "d.npz")
