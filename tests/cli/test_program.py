import os
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_files import TIGHTMAX, write_model, write_query

import tightmax
from tightmax.cli import COMMANDS
from tightmax.cli.supports import FLAGS
from tightmax.tasks.batch.journal import read_rows
from tightmax.tasks.run import Row


def test_name_and_version(command):
    assert command("--name").out == "tightmax\n"
    assert command("--version").out == f"{tightmax.__version__}\n"


def test_help_lists_every_command_without_loading_torch():
    code = "import sys, tightmax.cli as c; c.main(['--help']); sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in COMMANDS)


@pytest.mark.parametrize("flag", FLAGS)
def test_every_capability_has_an_answer(command, flag):
    done = command("supports", flag)
    assert done.status == 0
    assert done.out.strip()


def test_capabilities(command):
    assert command("supports", "--vnnlib-versions").out == "1.0\n2.0\n"
    lowest, highest = map(int, command("supports", "--onnx-opset-versions").out.split())
    assert lowest <= 9 < 20 <= highest
    assert "Softmax" in command("supports", "--onnx-operators").out.split("\n")
    types = command("supports", "--onnx-element-types").out.splitlines()
    assert [line for line in types if "*" not in line] == ["real"]
    assert command("supports", "--telepathy").status == 2


def test_the_demo_shows_a_proof_and_a_counterexample(command):
    done = command("demo")
    assert done.status == 0
    assert done.out.index("Yes: proved") < done.out.index("No: here is a counterexample")


def test_the_saved_demo_verifies_and_overwrites_nothing(command, tmp_path):
    assert command("demo", "--save", tmp_path).status == 0
    for name, verdict in (("robust", "unsat"), ("fragile", "sat")):
        done = command("verify", tmp_path / f"{name}.vnnlib", "--network", tmp_path / "digits.onnx")
        assert done.out.split()[0] == verdict
    assert command("demo", "--save", tmp_path).status == 0
    (tmp_path / "instances.csv").write_text("mine")
    assert command("demo", "--save", tmp_path).status == 2
    assert (tmp_path / "instances.csv").read_text() == "mine"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("arguments", ["--version", "--help", "explain 1 2", "explain 1 2 --json"])
def test_a_full_stdout_gets_one_message(arguments):
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [*TIGHTMAX, *arguments.split()], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert done.stderr == "error: cannot write the output: No space left on device\n"
    assert done.returncode == 2


def test_a_run_that_fills_the_disk_keeps_its_rows_and_resumes(tmp_path, monkeypatch, command):
    resource = pytest.importorskip("resource")
    monkeypatch.chdir(tmp_path)
    write_model("m.onnx", 1, [[2]])
    write_query(Path("p.vnnlib"), [(0, 1)], 1, "(assert (>= Y_0 3))")
    Path("instances.csv").write_text("m.onnx,p.vnnlib\n" * 8)
    arguments = ["run", "instances.csv", "--out", "out.csv", "--jobs", "1"]
    done = subprocess.run(
        [*TIGHTMAX, *arguments],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (700, 700)),
    )
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "error: out.csv: cannot write the results: File too large" in done.stderr
    kept = read_rows("out.csv", Row)
    assert 0 < len(kept) < 8 and len(os.listdir()) == 4
    assert command(*arguments).out.startswith("8 unsat")
    assert kept.items() <= read_rows("out.csv", Row).items()
