"""Workers and the results file, with jobs that need no model."""

import csv
import math
import os
import time
from functools import partial

import pytest
from tiny_files import write_model

from tightmax.core.options import Options
from tightmax.errors import InputError
from tightmax.tasks.batch import execute
from tightmax.tasks.batch.journal import open_journal, read_rows
from tightmax.tasks.batch.sources import Source
from tightmax.tasks.batch.worker import Job
from tightmax.tasks.run import Row

ROW = Row("m.onnx", "p.vnnlib", "unsat", 1.5, 0.1, 10.0, 300.0, "Proved.")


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
    outcomes = dict(execute(work, 1, None, Options()))
    assert outcomes["first"] == outcomes["second"] != outcomes["third"]
    assert "ValueError" in outcomes["raises"].reason
    assert outcomes["prints"] is None
    assert outcomes["hangs"].timed_out
    assert "status 9" in outcomes["crashes"].reason
    with pytest.raises(ProcessLookupError):
        os.kill(outcomes["third"], 0)


def test_closing_a_run_stops_its_workers():
    work = {"pid": Job(os.getpid, 60), "long": Job(partial(time.sleep, 600), math.inf)}
    outcomes = execute(work, 1, None, Options())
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
    saving = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    source = Source.of(write_model(tmp_path / "m.onnx", 1, [[2]], **saving))
    copy = source.pack().unpack(tmp_path / "elsewhere")
    assert (copy.path.parent / "weights").read_bytes() == (tmp_path / "weights").read_bytes()
    (tmp_path / "weights").write_bytes(bytes(4))
    assert Source.of(tmp_path / "m.onnx").digest != source.digest
