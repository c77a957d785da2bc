import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_files import query, write_model, write_query

VERIFY = ("verify", "q.vnnlib", "--network", "m.onnx")
VERSION_2 = """(vnnlib-version <2.0>)
(declare-network f (declare-input A float32 [1,1]) (declare-output B float32 [1,2]))
(assert (>= A[0,0] 0.0)) (assert (<= A[0,0] 1.0)) (assert (>= B[0,0] 2.0))
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(Path("m.onnx"), 1, [[2, -1]])
    ask(3)


def ask(threshold, box=(0, 1)):
    write_query(Path("q.vnnlib"), [box], 2, f"(assert (>= Y_0 {threshold}))")


def test_a_proof(command):
    done = command(*VERIFY, "--results-file", "r.txt")
    assert (done.status, done.out, Path("r.txt").read_text()) == (0, "unsat\n", "unsat\n")
    assert done.err.startswith("Proved")


def test_a_counterexample_in_both_formats(command):
    ask(2)
    done = command(*VERIFY, "--results-file", "r.txt")
    assert (done.status, done.out) == (0, "sat\nX real [1]\n1.0\nY real [2]\n2.0\n-1.0\n")
    assert Path("r.txt").read_text() == "sat\n((X_0 1.0)\n (Y_0 2.0)\n (Y_1 -1.0))\n"


def test_version_2_answers_in_its_own_names_and_warns_once(command):
    Path("q.vnnlib").write_text(VERSION_2)
    done = command("verify", "q.vnnlib", "--network", "f=m.onnx")
    assert done.out == "sat\nA float32 [1,1]\n1.0\nB float32 [1,2]\n2.0\n-1.0\n"
    assert done.err.count("declares float32") == 1
    done = command("verify", "q.vnnlib", "--network", "g=m.onnx")
    assert (done.status, done.out) == (2, "")
    assert "'f', not 'g'" in done.err


def test_json(command):
    answer = json.loads(command(*VERIFY, "--json", "--softmax", "er", "--no-branch").out)
    assert (answer["verdict"], answer["counterexample"]) == ("unsat", None)
    assert 0.99 < answer["margin"] <= 1


def test_an_empty_region_is_unsat_with_a_warning(command):
    ask(0, box=(1.5, 0.5))
    done = command(*VERIFY)
    assert done.out == "unsat\n"
    assert re.search("warning: .*empty", done.err)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("q.vnnlib", lambda content: b"", "empty"),
        ("q.vnnlib", lambda content: content[:-4], "line 5, column 1: .*cut short"),
        ("q.vnnlib", lambda content: Path("m.onnx").read_bytes(), "line"),
        ("q.vnnlib", lambda _: query([(0, 1)] * 7, 2, "(assert (>= Y_0 0))").encode(), "7"),
        ("q.vnnlib", lambda _: query([(0, 1)], 9, "(assert (>= Y_8 0))").encode(), "9"),
        ("m.onnx", lambda content: b"", "empty"),
        ("m.onnx", lambda content: content[:40], "ONNX"),
    ],
)
def test_a_bad_file_exits_2_with_one_message(command, name, damage, message):
    Path(name).write_bytes(damage(Path(name).read_bytes()))
    done = command(*VERIFY, "--results-file", "r.txt")
    assert (done.status, done.out, Path("r.txt").read_text()) == (2, "", "error\n")
    assert re.fullmatch(f"error: .*{name}.*{message}.*\n", done.err)


@pytest.mark.parametrize(
    "flags",
    [
        ("--timeout", "-1"),
        ("--timeout", "nan"),
        ("--memory", "0"),
        ("--softmax", "best"),
        ("--device", "abacus"),
        ("--network", "m.onnx"),
        ("--results-file", "m.onnx"),
        ("--results-file", "no/such/folder"),
    ],
    ids=" ".join,
)
def test_a_bad_flag_exits_2(command, flags):
    model = Path("m.onnx").read_bytes()
    done = command(*VERIFY, *flags)
    assert (done.status, done.out, Path("m.onnx").read_bytes()) == (2, "", model)
    assert done.err.startswith("error: ")


def test_control_characters_do_not_reach_the_terminal(command):
    assert "\x1b" not in command("verify", "\x1b[2J.vnnlib", "--network", "m.onnx").err


@pytest.mark.skipif(os.name != "posix", reason="the competition's scripts need bash")
def test_the_competition_script_exits_0_whatever_happens():
    script = Path(__file__).parents[2] / "vnncomp/run_instance.sh"
    environment = os.environ | {"TIGHTMAX": str(Path(sys.executable).with_name("tightmax"))}
    os.mkfifo("hangs.vnnlib")  # reading it never ends, so only the watchdog can answer
    for spec, timeout, expected in [
        ("q.vnnlib", "100.5", "unsat\n"),
        ("missing.vnnlib", "100", "error\n"),
        ("hangs.vnnlib", "0.2", "timeout\n"),
    ]:
        arguments = [script, "v1", "tiny", "m.onnx", spec, "r.txt", timeout]
        subprocess.run(arguments, env=environment, check=True, timeout=120)
        assert Path("r.txt").read_text() == expected
