import subprocess
import sys

import pytest

import tightmax
from tightmax.cli import COMMANDS
from tightmax.cli.supports import FLAGS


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
