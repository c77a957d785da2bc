"""Workers and the results file, with jobs that need no model."""

import csv
import hashlib
import math
import os
import shutil
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from tiny_files import write_model, write_query

import tightmax as tm
from tightmax.core.machine import available_cores, installed_memory
from tightmax.core.options import Options
from tightmax.errors import InputError
from tightmax.readers.selection import Selection
from tightmax.tasks.batch import execute
from tightmax.tasks.batch.agenda import Agenda
from tightmax.tasks.batch.build import BUILD
from tightmax.tasks.batch.journal import open_journal, read_rows
from tightmax.tasks.batch.sources import Source, network
from tightmax.tasks.batch.worker import Job
from tightmax.tasks.run import Row, run_instances

ROW = Row("m.onnx", "p.vnnlib", "unsat", 1.5, 0.1, 10.0, 300.0, "Proved.")
EXTERNAL = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}


def journal(path, keys=("k1", "k2"), overwrite=False):
    return open_journal(path, Row, keys, lambda row: row.verdict == "error", overwrite)


def test_a_hang_a_crash_and_an_exception_each_cost_one_job():
    work = {
        "first": Job(os.getpid, 60),
        "raises": Job(partial(int, "x"), 60),
        "prints": Job(partial(print, "noise", flush=True), 60),
        "second": Job(os.getpid, 60),
        "hangs": Job(partial(time.sleep, 600), 0.2),
        "crashes": Job(partial(os._exit, 9), 60),
        "third": Job(os.getpid, 60),
    }
    outcomes = dict(execute(Agenda(work), 1, None, Options()))
    assert outcomes["first"] == outcomes["second"] != outcomes["third"]
    assert "ValueError" in outcomes["raises"].reason
    assert outcomes["prints"] is None
    assert outcomes["hangs"].timed_out
    assert "status 9" in outcomes["crashes"].reason
    with pytest.raises(ProcessLookupError):
        os.kill(outcomes["third"], 0)


def test_a_shortcut_spares_the_jobs_that_it_answers_and_loses_none_if_it_fails():
    shortcuts = {
        ("a", "b"): Job(partial(dict, a="short"), 60),
        ("c", "d"): Job(partial(os._exit, 9), 60),
        ("e",): Job(partial(time.sleep, 600), 0.2),
        ("f",): Job(partial(int, "x"), 60),
    }
    work = dict.fromkeys("abcdefg", Job(partial(str, "own"), 60))
    outcomes = sorted(execute(Agenda(work, shortcuts), 2, None, Options()))
    assert outcomes == [("a", "short"), *((key, "own") for key in "bcdefg")]


def test_the_jobs_after_a_shortcut_have_its_worker(tmp_path):
    script = f"import os; open({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid()))"
    agenda = Agenda({"a": Job(os.getpid, 60)}, {("a",): Job(partial(exec, script, {}), 60)})
    assert list(execute(agenda, 1, None, Options())) == [("a", int((tmp_path / "pid").read_text()))]


def test_no_more_workers_start_than_fit_unless_they_are_asked_for():
    def workers(jobs, memory):
        work = dict.fromkeys("abcd", Job(os.getpid, 60))
        return len({pid for _, pid in execute(Agenda(work), jobs, None, Options(memory=memory))})

    half = installed_memory() / 2e9
    assert workers(None, half) == 1
    assert workers(2, half) == 2
    assert workers(None, 0.1) == min(available_cores(), 4)


def test_closing_a_run_stops_its_workers():
    work = {"pid": Job(os.getpid, 60), "long": Job(partial(time.sleep, 600), math.inf)}
    outcomes = execute(Agenda(work), 1, None, Options())
    _, pid = next(outcomes)
    outcomes.close()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_rows_reach_the_disk_at_once_and_end_in_order(tmp_path):
    path = tmp_path / "out.csv"
    with journal(path) as log:
        log.add("k2", ROW)
        assert read_rows(path, Row) == {"k2": ROW}
        log.add("k1", ROW)
    assert list(read_rows(path, Row)) == ["k1", "k2"]
    assert os.listdir(tmp_path) == ["out.csv"]


def test_a_cut_at_any_byte_loses_only_the_unfinished_row(tmp_path):
    path = tmp_path / "out.csv"
    with journal(path) as log:
        log.add("k1", ROW)
        start = path.stat().st_size
        log.add("k2", ROW)
    whole = path.read_bytes()
    for end in range(start, len(whole) - 1):
        path.write_bytes(whole[:end])
        with journal(path) as log:
            assert log.rows == {"k1": ROW}
            log.add("k2", ROW)
        assert path.read_bytes() == whole


def test_a_cut_inside_a_character_loses_only_the_unfinished_row(tmp_path):
    path = tmp_path / "out.csv"
    with journal(path) as log:
        log.add("k1", ROW)
    path.write_bytes(path.read_bytes() + "modèle".encode()[:4])
    assert read_rows(path, Row) == {"k1": ROW}


def test_other_content_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "out.csv"
    with journal(path, ["k9"]) as log:
        log.add("k9", ROW)
    ours = path.read_text()
    for text, message in [
        (ours, "other inputs"),
        (ours.replace("margin", "other"), "header"),
        (ours.replace(",1\n", ",2\n"), "newer tightmax"),
        (ours.replace("1.5", "x"), "line 2: the row is damaged"),
    ]:
        path.write_text(text)
        with pytest.raises(InputError, match=f"{message}.*--overwrite"), journal(path):
            pass
        assert path.read_text() == text
    with journal(path, overwrite=True) as log:
        assert log.rows == {}


def test_two_runs_cannot_share_a_file(tmp_path):
    path = tmp_path / "out.csv"
    with journal(path), pytest.raises(InputError, match="another run"), journal(path):
        pass


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    path, row = tmp_path / "out.csv", Row("=1+1", "'a,b", "unknown", 0.0, reason="@SUM(A1)")
    with journal(path) as log:
        log.add("k1", row)
    cells = list(csv.reader(path.read_text().splitlines()))[1]
    assert not any(cell.startswith(tuple("=+-@")) for cell in cells)
    assert repr(read_rows(path, Row)["k1"]) == repr(row)


def test_format_1_opens(tmp_path):
    (tmp_path / "out.csv").write_text(
        "model,property,verdict,seconds,margin,timeout,peak_mb,reason,key,tightmax,format\n"
        "m.onnx,p.vnnlib,unsat,1.5,0.1,10.0,300,Proved.,k1,0.1.0,1\n"
    )
    assert read_rows(tmp_path / "out.csv", Row) == {"k1": ROW}


def test_external_weights_count_in_the_digest_and_travel_with_the_model(tmp_path):
    source = Source.of(write_model(tmp_path / "m.onnx", 1, [[2]], **EXTERNAL))
    copy = source.pack().unpack(tmp_path / "elsewhere")
    assert (copy.path.parent / "weights").read_bytes() == (tmp_path / "weights").read_bytes()
    (tmp_path / "weights").write_bytes(bytes(4))
    assert Source.of(tmp_path / "m.onnx").digest != source.digest


def test_the_digest_is_that_of_format_1_whatever_the_weights_look_like(tmp_path):
    model = write_model(tmp_path / "m.onnx", 1, [[2]], **EXTERNAL)
    for weights in (np.float32(2).tobytes(), b"\x1f\x8b\x00\x40"):  # the second starts as gzip does
        (tmp_path / "weights").write_bytes(weights)
        assert Source.of(model).digest == hashlib.sha256(model.read_bytes() + weights).hexdigest()


@pytest.mark.parametrize("location", ["sub/../weights", "{}/weights", "later"])
def test_weights_that_the_digest_would_miss_are_refused(tmp_path, location):
    (tmp_path / "sub").mkdir()
    path = write_model(tmp_path / "m.onnx", 1, [[2]], **EXTERNAL)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(tmp_path)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="no relative path of a file in the model's folder"):
        Source.of(path)


@pytest.mark.parametrize("damage", [bytes(4), b"\0"])
def test_a_damaged_store_is_never_read_and_is_repaired(tmp_path, damage):
    parcel = Source.of(write_model(tmp_path / "m.onnx", 1, [[2]], **EXTERNAL)).pack()
    copy = parcel.unpack(tmp_path / "store")
    (copy.path.parent / "weights").write_bytes(damage)
    with pytest.raises(InputError, match="external data changed"):
        network(copy, Selection())
    assert network(parcel.unpack(tmp_path / "store"), Selection()).original(np.ones((1, 1))) == 2


def test_a_change_that_is_undone_during_the_load_is_noticed_and_not_cached(tmp_path, monkeypatch):
    source, load = Source.of(write_model(tmp_path / "m.onnx", 1, [[2]])), Selection.load
    os.utime(source.path, (0, 0))

    def load_another(selection, path):
        net = load(selection, write_model(path, 1, [[1]]))
        write_model(path, 1, [[2]])
        return net

    with monkeypatch.context() as patch, pytest.raises(InputError, match="changed during the run"):
        patch.setattr(Selection, "load", load_another)
        network(source, Selection())
    assert network(source, Selection()).original(np.ones((1, 1))) == 2


def test_no_verdict_is_filed_under_content_that_the_job_did_not_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("instances.csv").write_text("a.onnx,p.vnnlib\nb.onnx,p.vnnlib\nc.onnx,q.vnnlib")

    def write(weight, threshold):
        Path("weights").unlink(missing_ok=True)
        write_model("a.onnx", 1, [[weight]])
        write_model("b.onnx", 1, [[weight]], **EXTERNAL)
        write_query(Path("q.vnnlib"), [(0, 1)], 1, f"(assert (>= Y_0 {threshold}))")

    write_model("c.onnx", 1, [[2]])
    write_query(Path("p.vnnlib"), [(0, 1)], 1, "(assert (>= Y_0 1.5))")
    write(2, 1.5)
    run = partial(run_instances, "instances.csv", "out.csv", jobs=1)
    rows = run(progress=lambda done, _: done or write(1, 2.5))  # each would now be unsat
    assert all(row.verdict == "error" and "changed during the run" in row.reason for row in rows)
    write(2, 1.5)
    assert [row.verdict for row in run()] == ["sat"] * 3


def test_a_child_with_other_code_runs_no_job(tmp_path, monkeypatch):
    upgrade = shutil.copytree(
        tm.__path__[0], tmp_path / "tightmax", ignore=lambda *_: ["__pycache__"]
    )
    (upgrade / "new.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    ((_, outcome),) = execute(Agenda({"job": Job(os.getpid, 60)}), 1, None, Options())
    assert f"a process of {BUILD} started a worker of tightmax" in outcome.reason
