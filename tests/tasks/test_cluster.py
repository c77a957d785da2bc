"""A real Dask scheduler and two workers, on loopback."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from tiny_files import write_model, write_query

from tightmax.tasks.batch.journal import read_rows
from tightmax.tasks.run import Row, run_instances

distributed = pytest.importorskip("distributed")


@pytest.fixture
def cluster(tmp_path):
    """The scheduler's address and the workers' processes, which run in a folder of their own."""
    home = tmp_path / "cluster"
    home.mkdir()
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1"]
            command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            command += ["--scheduler-file", "scheduler.json"]
            environment = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(home)}
            process = stack.enter_context(subprocess.Popen(command, cwd=home, env=environment))
            stack.callback(process.kill)
            return process

        scheduler = start("scheduler", "--port", "0")
        workers = [start("worker", "--nthreads", "1", "--no-nanny") for _ in range(2)]
        address = None
        while address is None:
            assert scheduler.poll() is None
            time.sleep(0.1)
            with contextlib.suppress(OSError, ValueError):
                address = json.loads((home / "scheduler.json").read_text())["address"]
        with distributed.Client(address) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, workers


def test_every_row_arrives_though_a_worker_is_killed_midway(cluster, tmp_path, monkeypatch):
    address, workers = cluster
    monkeypatch.chdir(tmp_path)  # the paths are relative, so the workers cannot open them
    write_model(Path("m.onnx"), 1, [[2]])
    Path("broken.onnx").write_bytes(b"not a model")
    for n in range(24):
        write_query(Path(f"{n}.vnnlib"), [(0, 1)], 1, f"(assert (>= Y_0 {n + 0.5}))")
    lines = [f"m.onnx,{n}.vnnlib,60" for n in range(24)] + ["broken.onnx,0.vnnlib,60"]
    Path("instances.csv").write_text("\n".join(lines))

    def kill_one(done, total):
        if done == 4:
            workers[0].kill()

    rows = run_instances("instances.csv", "out.csv", scheduler=address, progress=kill_one)
    assert workers[0].wait(60) < 0
    assert [row.verdict for row in rows] == ["sat"] * 2 + ["unsat"] * 22 + ["error"]
    assert rows[-1].reason.startswith("broken.onnx")
    stored = read_rows("out.csv", Row).values()
    assert [(row.property, row.verdict) for row in stored] == [
        (r.property, r.verdict) for r in rows
    ]
