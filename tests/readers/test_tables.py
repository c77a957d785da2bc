import re

import numpy as np
import pytest

from tightmax.errors import InputError
from tightmax.readers.tables import Instance, read_data, read_instances


def written(folder, text):
    path = folder / "table.csv"
    path.write_bytes(text.encode())
    return path


@pytest.mark.parametrize(
    "text",
    [
        "a.onnx,p 1.vnnlib,0.5\nb.onnx,q.vnnlib\n",
        '\ufeffonnx,vnnlib,timeout\r\n"a.onnx", p 1.vnnlib ,0.5\r\n\r\nb.onnx,q.vnnlib,\r\n,,\r\n',
        "sep=;\nMy list;;\na.onnx;p 1.vnnlib;0,5\n# left out\nb.onnx;q.vnnlib",
        "0,1,2\na.onnx,p 1.vnnlib,0.5\nb.onnx,q.vnnlib,\n",
        "# c.onnx,r.vnnlib\na.onnx,p 1.vnnlib,0.5\nb.onnx,q.vnnlib\n",
        "a.onnx\tp 1.vnnlib\t5e-1\nb.onnx\tq.vnnlib\t\n",
    ],
)
def test_instances_as_people_save_them(tmp_path, text):
    assert read_instances(written(tmp_path, text)) == [
        Instance("a.onnx", "p 1.vnnlib", 0.5, tmp_path),
        Instance("b.onnx", "q.vnnlib", None, tmp_path),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.onnx,p.vnnlib,1\nb.onnx\n", "line 2: expected model,property,timeout"),
        ("a.onnx,p.vnnlib,soon\n", "line 1: the timeout 'soon'"),
        ("a.onnx,p.vnnlib,-1\n", "line 1: the timeout '-1'"),
        ("a.onnx;p.vnnlib;1,000\n", "line 1: '1,000' is ambiguous"),
        ("a.onnx;p.vnnlib;0,5\nb.onnx;p.vnnlib;1.200\n", "line 2: '1.200' is ambiguous"),
        ("property,model\np.vnnlib,a.onnx\n", "line 1: the order is"),
        ("model,property,timeout\n", "lists no instances"),
    ],
)
def test_bad_instances(tmp_path, text, message):
    with pytest.raises(InputError, match=f"table.csv.*{message}"):
        read_instances(written(tmp_path, text))


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("1,0.5,2\n0,0.25,-1\n", None),
        ("a,b,Label\n0.5,2,1\n0.25,-1,0\n", None),
        (",y,0,1\n0,1,0.5,2\n1,0,0.25,-1\n", None),
        ("Digits\n\nlabel;a;b\n1;0,5;2\n0;0,25;-1\n", None),
        ("0.5,2,1\n0.25,-1,0\n", "last"),
        ("```csv\n1,0.5,2\n0,0.25,−1\n```\n", None),
        ("a,digit,b\n0.5,1,2\n0.25,0,-1\n", "digit"),
        ("x,y,class\n0.5,2,1\n0.25,-1,0\n", None),
        ("x1,x2,y\n0.5,2,1\n0.25,-1,0\n", None),
        ("x,z,y\n0.5,2,1\n0.25,-1,0\n", "y"),
        ("0,1,2\n0.5,2,1\n0.25,-1,0\n", "2"),
        (",0,1,2\n0,0.5,2,1\n1,0.25,-1,0\n", "last"),
        ("Unnamed: 0,x,y,target\n0,0.5,2,1\n1,0.25,-1,0\n", None),
        ('"","X","Y","Class"\n"1",0.5,2,"1"\n"2",0.25,-1,"0"\n', None),
        ("# x,y,label\n5e-01,2e+00,1e+00\n2.5e-01,-1e+00,0e+00\n", None),
        ("\n# Two points\n# a,b,label\n0.5,2,1\n0.25,-1,0\n", None),
        ("# a,b,label\nlabel,a,b\n1,0.5,2\n0,0.25,-1\n", None),
        ("# Two points, by hand, 2027\n1,0.5,2\n0,0.25,-1\n", None),
        ("# 2e+00,1e+00,1e+00\n1,0.5,2\n0,0.25,-1\n", None),
        ("# Two points, by hand\n1,0.5,2\n0,0.25,-1\n", None),
        ("#;x;y;class\n1;0,5;2;1\n2;0,25;−1,0;0\n", None),
    ],
)
def test_csv_data_as_people_save_it(tmp_path, text, column):
    x, y = read_data(written(tmp_path, text), column)
    assert (x.tolist(), y.tolist()) == ([[0.5, 2], [0.25, -1]], [1, 0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3\n0,2\n", "line 2: 2 values, but expected 3"),
        ("1,,3\n0,2,1\n", "line 1, column 2: '' is not a finite number"),
        ("1,2,3\n0,nan,1\n", "line 2, column 2: 'nan'"),
        ("0.5,2,1\n0.25,1,0\n", "line 1: the label 0.5 is not a class number"),
        ("0,2,1\n0,3,0\n", "could be the first column or the last"),
        ("a,b,c\n1,2,3\n", "no column is headed label"),
        ("x,y,species\n1,0,3\n", "no column is headed label or target or class"),
        ("y,z,species\n1,0,3\n", "no column is headed label or target or class"),
        ("across,y,kind\n1,0,3\n", "no column is headed label or target or class"),
        ("0,1,0\n" + "1,0.5,2\n" * 6, "line 1: this could be an input, or a header"),
        ("3.0,0.0,2.0,4.0\n1,0.5,2,3\n", "line 1: this could be an input, or a header"),
        ("# a,b,digit\n1,0,3\n", "no column is headed label"),
        ("class,age,target\n1,30,0\n", "the labels could be under class or target"),
        ("label,a,Label\n1,30,0\n", "the labels could be under label or label"),
        ("0,1,2\n1,0.5,2\n", "line 1: this could be an input, or a header"),
        ("1;2;3\n1;0,5;2\n", "line 1: this could be an input, or a header"),
        ("0,0,1,2\n1,0.5,2,3\n", "line 1: this could be an input, or a header"),
        ("0,1,2,0\n1,0.5,2,3\n", "line 1: this could be an input, or a header"),
        ("a,label\n1,0\n#N/A,1\n", "line 3, column 1: '#N/A'"),
        ("a,label\n#DIV/0!,1\n1,0\n", "line 2, column 1: '#DIV/0!'"),
    ],
)
def test_bad_csv_data(tmp_path, text, message):
    with pytest.raises(InputError, match=f"table.csv.*{re.escape(message)}"):
        read_data(written(tmp_path, text))


def test_a_number_in_the_first_input_is_no_heading(tmp_path):
    with pytest.raises(InputError, match="no column is headed 2"):
        read_data(written(tmp_path, "1,0.5,2\n0,0.25,1\n"), "2")


def test_npz_keeps_shapes_and_precision(tmp_path):
    images = np.random.default_rng(0).random((3, 2, 2), dtype=np.float32)
    np.savez_compressed(tmp_path / "d.npz", x=images, y=[[2.0], [0.0], [1.0]])
    x, y = read_data(tmp_path / "d.npz")
    np.testing.assert_array_equal(x, images, strict=True)
    assert y.tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": [[1.0]], "y": [0]}, "named x and y, but found 'images', 'y'"),
        ({"x": np.array([{}], dtype=object), "y": [0]}, "numeric arrays"),
        ({"x": [[1.0], [2.0]], "y": np.eye(2)}, "one class number for each input"),
        ({"x": [[1.0], [np.nan]], "y": [0, 1]}, "input 1 has a NaN"),
        ({"x": [[1.0]], "y": [-1]}, "label -1"),
        ({"x": [[1.0]], "y": ["cat"]}, "y must be"),
    ],
)
def test_bad_npz(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(InputError, match=f"d.npz.*{message}"):
        read_data(tmp_path / "d.npz")


def test_damaged_npz_raises_only_our_own_error(tmp_path):
    path, rng, refused = tmp_path / "d.npz", np.random.default_rng(0), 0
    np.savez(path, x=np.ones((2, 2)), y=[0, 1])
    content = path.read_bytes()
    for at in range(len(content)):
        path.write_bytes(content[:at] + rng.bytes(1) + content[at + 1 :])
        try:
            assert read_data(path)[0].tolist() == [[1, 1], [1, 1]]
        except InputError:
            refused += 1
    assert refused
