import csv
import json
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from tiny_files import TIGHTMAX, write_model, write_query

RUN = ("run", "instances.csv", "--out", "out.csv", "--jobs", "1")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(Path("m.onnx"), 2, np.eye(2))
    for name, threshold in (("safe", 2), ("unsafe", 0.5)):
        write_query(Path(f"{name}.vnnlib"), [(0, 1)] * 2, 2, f"(assert (>= Y_0 {threshold}))")


def lines():
    return Path("out.csv").read_text().splitlines() if Path("out.csv").exists() else []


def verdicts():
    return [row["verdict"] for row in csv.DictReader(lines())]


def test_bad_instances_become_error_rows_that_a_rerun_tries_again(command):
    Path("cut.vnnlib").write_text("(declare-const X_0")
    names = ["safe", "missing", "cut", "unsafe"]
    Path("instances.csv").write_text("".join(f"m.onnx,{name}.vnnlib,60\n" for name in names))
    done = command(*RUN)
    assert done.status == 0
    assert "cut.vnnlib, line 1" in done.err
    assert lines()[0].startswith("model,property,verdict,seconds,margin,")
    assert verdicts() == ["unsat", "error", "error", "sat"]

    before = lines()
    Path("missing.vnnlib").write_text(Path("safe.vnnlib").read_text())
    assert command(*RUN).status == 0
    assert verdicts() == ["unsat", "unsat", "error", "sat"]
    assert (lines()[1], lines()[4]) == (before[1], before[4])

    before = lines()
    assert command(*RUN, "--timeout", "5").status == 2
    write_model(Path("m.onnx"), 2, 3 * np.eye(2))
    done = command(*RUN)
    assert (done.status, lines()) == (2, before)
    assert "other inputs" in done.err


def test_ctrl_c_and_a_kill_lose_no_finished_row(command):
    Path("instances.csv").write_text("m.onnx,safe.vnnlib,60\n" * 150)
    kept = ["the header"]
    for stop in (signal.SIGINT, signal.SIGKILL):
        with subprocess.Popen([*TIGHTMAX, *RUN], stderr=subprocess.PIPE, text=True) as process:
            while len(lines()) < len(kept) + 2:
                assert process.poll() is None
                time.sleep(0.002)
            process.send_signal(stop)
            message = process.stderr.read()  # ends only when the worker has gone too
        assert "Traceback" not in message
        assert ("the same command resumes" in message) == (stop == signal.SIGINT)
        assert set(kept[1:]) < set(lines())
        kept = lines()
    assert len(kept) < 151
    assert "Resuming" in command(*RUN).err
    assert verdicts() == ["unsat"] * 150
    assert set(kept) < set(lines())


def test_certify_prints_json(command):
    Path("d.csv").write_text("label,a,b\n0,1,0\n1,0.45,0.5\n1,0,1\n")
    flags = "--eps", "0.1", "--clip", "0", "1", "--first", "2", "--jobs", "1", "--json"
    answer = json.loads(command("certify", "m.onnx", "--data", "d.csv", *flags).out)
    assert (answer["certified"], answer["attacked"], answer["clean"]) == (0.5, 0.5, 1)
    assert [item["certified"] for item in answer["items"]] == [1, 0]


def test_certify_asks_what_sigmoids_are(command):
    write_model(Path("m.onnx"), 2, "Sigmoid")
    Path("d.csv").write_text("x,y,class\n2,1,0\n")
    arguments = "certify", "m.onnx", "--data", "d.csv", "--eps", "0", "--score", "nll", "--json"
    done = command(*arguments)
    assert (done.status, done.out) == (2, "") and "--outputs" in done.err
    answer = json.loads(command(*arguments, "--outputs", "probabilities").out)
    assert answer["certified"] == pytest.approx(np.log1p(np.exp(-2)))


@pytest.mark.parametrize(
    "arguments",
    [
        ("run", "missing.csv", "--out", "out.csv"),
        ("run", "instances.csv", "--out", "instances.csv"),
        ("run", "instances.csv", "--out", "instances.csv", "--overwrite"),
        (*RUN, "--softmax", "best"),
        (*RUN, "--timeout", "-1"),
        ("certify", "m.onnx", "--data", "instances.csv", "--eps", "0.1"),
    ],
    ids=" ".join,
)
def test_bad_input_exits_2_and_loses_nothing(command, arguments):
    Path("instances.csv").write_text("m.onnx,safe.vnnlib,60\n")
    done = command(*arguments)
    assert (done.status, done.out) == (2, "")
    assert done.err.startswith("error: ")
    assert Path("instances.csv").read_text() == "m.onnx,safe.vnnlib,60\n"
