"""A real Dask scheduler and its workers, on loopback."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from tiny_files import write_model, write_query

import tightmax
from tightmax.core.options import Options
from tightmax.errors import TightmaxError
from tightmax.tasks.batch import execute
from tightmax.tasks.batch.agenda import Agenda
from tightmax.tasks.batch.journal import read_rows
from tightmax.tasks.batch.sources import Source
from tightmax.tasks.batch.worker import Job
from tightmax.tasks.run import Row, run_instances

distributed = pytest.importorskip("distributed")


class Cluster:
    """Its processes run in a folder of their own, with our tightmax, with none or with another."""

    def __init__(self, home, stack):
        self.home, self.stack, self.processes = home, stack, []

    def _start(self, code, *arguments):
        command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1"]
        command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command += ["--scheduler-file", "scheduler.json"]
        environment = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(self.home)}
        if code != "ours":
            package = self.home / str(len(self.processes)) / "tightmax"
            shutil.copytree(Path(tightmax.__file__).parent, package)
            line = {"none": "raise ModuleNotFoundError('tightmax')", "other": "OTHER = 1"}[code]
            with (package / "__init__.py").open("a") as file:
                file.write(line)
            environment["PYTHONPATH"] = str(package.parent)
        quiet = {"stderr": subprocess.DEVNULL}
        process = subprocess.Popen(command, cwd=self.home, env=environment, **quiet)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        self.processes.append(process)
        return process

    def scheduler(self, code="ours"):
        process = self._start(code, "scheduler", "--port", "0")
        while True:
            assert process.poll() is None
            time.sleep(0.1)
            with contextlib.suppress(OSError, ValueError):
                self.address = json.loads((self.home / "scheduler.json").read_text())["address"]
                return self.address

    def worker(self, code="ours"):
        process = self._start(code, "worker", "--nthreads", "1", "--no-nanny")
        with distributed.Client(self.address) as client:
            client.wait_for_workers(len(self.processes) - 1, timeout=120)
        return process


@pytest.fixture
def cluster(tmp_path):
    (tmp_path / "cluster").mkdir()
    with contextlib.ExitStack() as stack:
        yield Cluster(tmp_path / "cluster", stack)


def outcomes_of(cluster, count):
    work = {str(n): Job(partial(abs, -n), 60) for n in range(count)}
    return execute(Agenda(work), None, cluster.address, Options())


def test_every_row_arrives_though_a_worker_is_killed_midway(cluster, tmp_path, monkeypatch):
    address, workers = cluster.scheduler(), [cluster.worker(), cluster.worker()]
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


def test_certify_has_batches_and_single_jobs(cluster, tmp_path):
    address, _ = cluster.scheduler(), cluster.worker()
    model = write_model(tmp_path / "m.onnx", 2, np.eye(2))
    data = [[1.0, 0.0], [0.5, 0.4], [0.0, 1.0]] * 50, [0] * 150
    items = tightmax.certify(model, data, 0.1, scheduler=address).items
    scores = [(item.certified, item.attacked, item.clean) for item in items]
    assert scores == [(1, 1, 1), (0, 0, 1), (0, 0, 0)] * 50


def test_a_file_that_changes_midway_spoils_no_later_run(cluster, tmp_path):
    address, _ = cluster.scheduler(), cluster.worker()
    model = write_model(tmp_path / "m.onnx", 1, [[2]])
    write_query(tmp_path / "p.vnnlib", [(0, 1)], 1, "(assert (>= Y_0 1.5))")
    (instances := tmp_path / "instances.csv").write_text("m.onnx,p.vnnlib,60")
    (row,) = run_instances(
        instances, scheduler=address, progress=lambda *_: write_model(model, 1, [[1]])
    )
    assert (row.verdict, row.reason) == ("error", f"{model}: the file changed during the run")
    # A store can also hold wrong content from before, of the right size.
    other = model.read_bytes()
    digest = Source.of(write_model(model, 1, [[2]])).digest
    with distributed.Client(address) as client:
        (folder,) = client.run(lambda dask_worker: dask_worker.local_directory).values()
    Path(folder, "tightmax", digest).mkdir(parents=True)
    Path(folder, "tightmax", digest, "m.onnx").write_bytes(other)
    assert [row.verdict for row in run_instances(instances, scheduler=address)] == ["sat"]


@pytest.mark.parametrize(("code", "words"), [("none", "no tightmax"), ("other", "tightmax .*code")])
def test_a_worker_with_other_code_is_named_whenever_it_joins(cluster, code, words):
    cluster.scheduler("none")  # which needs no tightmax
    first, outcomes = cluster.worker(), outcomes_of(cluster, 50)
    key, value = next(outcomes)
    assert value == int(key)
    cluster.worker(code)
    first.kill()
    for run in (outcomes, outcomes_of(cluster, 1)):
        with pytest.raises(TightmaxError, match=f"worker at tcp.* has {words}"):
            list(run)


def test_a_lost_scheduler_gets_one_message(cluster, caplog, capfd):
    address, _ = cluster.scheduler(), cluster.worker()
    outcomes = outcomes_of(cluster, 50)
    next(outcomes)
    cluster.processes[0].kill()
    with pytest.raises(TightmaxError, match=f"lost the scheduler at {address}.*resume"):
        list(outcomes)
    assert "Traceback" not in caplog.text + capfd.readouterr().err
