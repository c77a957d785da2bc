"""Scores read the same however they were typed, pasted or saved."""

import math

import numpy as np
import pytest

from tightmax.errors import InputError
from tightmax.teaching.score_lists import parse_scores, read_scores

PLAIN = [
    "2 -1.5 -inf",
    "2,-1.5,-inf",
    "2, -1.5, -inf,",
    "+2.0 −1.5 −∞",
    "2;-1,5;-inf",
    "2\t-1.5\t-inf\n",
    "2\n-1.5\n\n-inf\n",
    "2,\n-1.5,\n-inf\n",
    "# a comment\nlogits\n2\n-1.5\n-inf",
    "[2, -1.5, float('-inf')]",
    "[2, -1.5, -float(inf)]",
    "(2, -1.5, -math.inf)",
    "x = [2,\n  -15e-1, -Infinity]",
    "[ 2.  -1.5 -inf]",
    "[np.float64(2.0), np.float32(-1.5), -np.inf]",
    "array([ 2. , -1.5, -inf], dtype=float32)",
    "tensor([[ 2.0000, -1.5000,    -inf]], device='cuda:0',\n grad_fn=<AddmmBackward0>)",
    "c(2, -1.5, -Inf)",
]
LABELLED = [
    "[red]=2 <b>=-1.5",
    "[red]: 2, <b>: -1.5",
    "{'[red]': 2, \"<b>\": np.float64(-1.5)}",
    r'{"[red]": 2, "\u003cb>": -1.5}',
    "name,rank,score\n[red],1,2\n<b>,2,-1.5",
    "[red],2\n<b>,-1.5",
    "[red] 2\n<b> -1.5",
    "[red]=2\n<b>=-1.5",
    "2\t[red]\n-1.5\t<b>",
    "My results\n\nclass;score\n[red];2\n<b>;-1,5\n;\n",
    ",label,logit\n0,[red],2\n1,<b>,-1.5",
    "[red],<b>\n2,-1.5",
]


@pytest.mark.parametrize("text", PLAIN)
def test_plain_scores(text):
    found = parse_scores(text)
    assert found.scores.tolist() == [2, -1.5, -math.inf] and found.labels is None


@pytest.mark.parametrize("text", LABELLED)
def test_labelled_scores(text):
    found = parse_scores(text)
    assert found.scores.tolist() == [2, -1.5] and found.labels == ("[red]", "<b>")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2 banana 1", "'banana' is not a number"),
        ("banana\n2\n1", "line 1: 'banana' is not a number"),
        ("a,2\nb,banana\nc,1", "line 2: 'banana' is not a number"),
        ("a,banana\nb,2", "'banana' is not a number"),
        ("[1, __import__('os')]", "is not a number"),
        ("1 nan", "'nan' is not a number"),
        ("1 1e999", "too large"),
        ("2,5 1,5", "'2,5' could be one number or two"),
        ("2,5\n1,5", "'2,5' could be one number or two"),
        ("1,000 2,000", "could be one number or two"),
        ("a,2\nb,1\nTotal,3", "sum of the rows above"),
        ("1,,2", "missing"),
        ("[[1, 2], [3, 4]]", "several rows"),
        ("tensor([1, 2, ..., 3])", "left out"),
        ("a=1 2", "no label"),
        ("[]", "no numbers"),
        ("label,score\n", "not a number"),
    ],
)
def test_bad_scores_are_named(text, message):
    with pytest.raises(InputError, match=message):
        parse_scores(text)


def test_npy_files_are_read_but_never_unpickled(tmp_path):
    path = tmp_path / "scores.npy"
    np.save(path, np.array([[2, 1]], np.float16))
    assert read_scores(path).scores.tolist() == [2, 1]
    np.save(path, np.array([{}], object))
    with pytest.raises(InputError, match="not an intact"):
        read_scores(path)
