"""`explain` shows the library's numbers, and where floats fail."""

import io
import json
import math
import subprocess
import sys

import numpy as np
import pytest
from scipy.special import softmax

import tightmax as tm
from tightmax.cli import main
from tightmax.core import numbers
from tightmax.teaching.maps import MAP_NAMES


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        assert main(["explain", *map(str, arguments)]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in arguments else out

    return run


def outcomes(explanation, shift):
    return [str(trial.outcome) for trial in explanation.trials if trial.shift == shift]


def test_every_step_is_shown(run):
    lines = [line.split() for line in run(102, 101, 100, "--target", 1).splitlines()]
    assert [">", "1", "101", "-1", "0.3679", "0.2447"] in [line[:6] for line in lines]
    assert ["sum", "1.503", "1.0000"] in lines
    assert ["float32", "nan", "nan", "nan", "overflow:"] in [line[:5] for line in lines]
    assert any("1.408" in line for line in lines)


@pytest.mark.parametrize("shift", [-1e300, -800, 0, 3.5, 800])
def test_a_shift_changes_neither_probabilities_nor_odds(run, shift):
    found = run(-1, "-inf", 0.5, "--shift", shift, "--json")
    assert found["probabilities"] == pytest.approx(softmax([-1, -np.inf, 0.5]))
    assert found["odds"] == pytest.approx([math.exp(-1.5), 0, 1])
    assert "0.8176" in run(-1, "-inf", 0.5, "--shift", shift)


def test_bad_shifts_overflow_and_underflow():
    assert outcomes(tm.explain([102, 101, 100]), 0) == ["overflow", "overflow", "correct"]
    assert outcomes(tm.explain([2, 1], shift=200), 200) == ["underflow", "underflow", "correct"]
    assert outcomes(tm.explain([2049, 2048]), 2049) == ["inexact", "correct", "correct"]
    assert tm.explain([11, 11]).trials[0].cause.startswith("the sum")


@pytest.mark.parametrize("index", range(3))
def test_safe_shifts_end_where_the_trouble_starts(index):
    x, options = [2.0, 1.5, -1.0], {"temperature": 2.0}
    low, high = tm.explain(x, **options).trials[index].safe_shifts
    cases = {low - 0.1: "overflow", low + 0.1: "correct", high: "correct", high + 80: "underflow"}
    for shift, outcome in cases.items():
        assert outcomes(tm.explain(x, shift=shift, **options), shift)[index] == outcome


@pytest.mark.parametrize("name", MAP_NAMES)
def test_other_maps_match_the_library(run, name):
    found = run(2, 1.5, -3, "--map", name, "--temperature", 2, "--class", 1, "--json")
    p = getattr(tm, name)([2, 1.5, -3], temperature=2)
    assert found["probabilities"] == pytest.approx(p)
    assert found["cross_entropy"] == pytest.approx(-math.log(p[1]))
    if found["sum"] is not None:
        weights = found.get("weights") or found["exponentials"]
        assert np.divide(weights, found["sum"]) == pytest.approx(p)


def test_the_stated_cutoff_of_a_sparse_map_is_where_zeros_start():
    cutoff = float(tm.explain([2, 1.5], map="entmax", temperature=2).notes[0].split()[4])
    above, below = (tm.entmax([2, 1.5, cutoff + d], temperature=2)[2] for d in (1e-3, -1e-3))
    assert above > 0 == below


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["softmax", "entmax", "taylor"])
@pytest.mark.parametrize("scores", ["1 inf inf", "-inf -inf", "1e308 -1e308", "5", "0 -1e-320"])
def test_extremes_are_shown_quietly(run, name, scores):
    for options in ([], ["--shift", "-1e308"], ["--temperature", "1e-300"]):
        assert "probability" in run(*scores.split(), "--map", name, "--target", 0, *options)


def test_labels_stay_text(run):
    out = run(1, 2, 3, 4, "--labels", "[red],<script>,:smile:,\x1b[2J", "--target", "[red]")
    assert all(label in out for label in ("> [red]", "<script>", ":smile:", r"\x1b[2J"))
    assert "\x1b" not in out
    assert run("tabby cat=2", "dog=1", "--json")["labels"] == ["tabby cat", "dog"]


def test_files_and_standard_input(run, tmp_path, monkeypatch):
    content = b"\xef\xbb\xbfclass,score\r\ncat,2\r\ndog,1\r\n"
    (path := tmp_path / "scores.csv").write_bytes(content)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    expected = run("cat=2", "dog=1")
    assert run(path) == run("--file", path) == run() == expected


def test_many_classes_are_cut_to_the_top_and_the_target(run):
    out = run(*np.linspace(0, 1, 3000), "--top", 2, "--target", 7)
    assert "2999" in out and "> 7" in out and "2,997 more" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("2 banana 1", "'banana'"),
        ("missing.csv", "missing.csv: cannot read"),
        ("2 1 --labels a,b,c", "3 label(s) for 2"),
        ("2 1 --target 2", "'2' is no label"),
        ("2 1 --temperature 0", "temperature must be positive"),
        ("2 1 --shift nan", "finite"),
        ("2 1 --map hardmax", "'hardmax'"),
        ("2 1 --alpha 2", "option of entmax"),
        ("2 1 --temprature 2", "no such option: --temprature"),
    ],
)
def test_bad_input_gets_one_message(run, arguments, message):
    assert message in run(*arguments.split(), status=2)


def test_nothing_heavy_is_imported():
    code = (
        "import sys; from tightmax.cli import main; main(['explain', '2', '1']); "
        "assert not {'torch', 'numba', 'onnx', 'matplotlib', 'jinja2'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_numbers_keep_their_meaning():
    assert numbers.exponential(1000) == "1.970e+434"
    assert numbers.probability(3e-9) == "3.0e-09"
    assert (numbers.bound(0.99999, -1), numbers.bound(0.10001, 1)) == ("0.9999", "0.1001")
