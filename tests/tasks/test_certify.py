import csv
import hashlib
import math

import numpy as np
import pytest
import torch
from tiny_files import write_model

import tightmax as tm
from tightmax.search import strategy
from tightmax.tasks import certify, scores
from tightmax.tasks.batch.journal import key_of
from tightmax.tasks.batch.worker import Failure, attempt

# The identity's margins at radius 0.1 are 0.8, -0.1 and -1.2.
X = np.array([[1.0, 0.0], [0.5, 0.4], [1.0, 0.0]])
Y = np.array([0, 0, 1])


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "m.onnx", 2, np.eye(2))


def test_accuracy_from_files_resumes_and_keeps_other_results_apart(model, tmp_path):
    np.savez(tmp_path / "d.npz", x=X, y=Y)
    out = tmp_path / "out.csv"
    result = tm.certify(model, tmp_path / "d.npz", 0.1, out=out, jobs=1)
    assert [(i.certified, i.attacked, i.clean) for i in result.items] == [
        (1, 1, 1),
        (0, 0, 1),
        (0, 0, 0),
    ]
    assert (result.certified, result.attacked, result.clean) == (1 / 3, 1 / 3, 2 / 3)
    assert "certified  33.3%" in str(result)
    assert tm.certify(model, (X, Y), 0.1, out=out) == result  # even the seconds: nothing ran
    with pytest.raises(tm.InputError, match="other inputs"):
        tm.certify(model, (X, Y), 0.2, out=out)


@pytest.mark.parametrize("score", ["nll", "brier"])
def test_an_ensembles_scores_enclose_the_known_worst_case(model, tmp_path, score):
    nets = [tm.load(model), tm.load(write_model(tmp_path / "n.onnx", 2, 2 * np.eye(2)))]
    result = tm.certify(nets, (X[:1], Y[:1]), 0.1, clip=(0, 1), score=score, timeout=1)
    p = np.mean([1 / (1 + math.exp(-margin)) for margin in (0.8, 1.6)])
    worst = -math.log(p) if score == "nll" else 2 * (1 - p) ** 2
    assert result.clean < result.attacked == pytest.approx(worst, rel=1e-3)
    assert worst <= result.certified < 1.1 * worst


@pytest.fixture
def failures(monkeypatch):
    """Jobs run in this process, apart from those whose place in the run is given an outcome."""
    planned = {}

    def execute(work, *_):
        for place, (key, job) in enumerate(work.items()):
            yield key, planned.get(place) or attempt(lambda job=job: job.function(*job.sources))

    monkeypatch.setattr(certify, "execute", execute)
    return planned


def test_a_failed_job_gives_no_mean_and_the_finished_rows_resume(model, tmp_path, failures):
    out, failures[0] = tmp_path / "out.csv", Failure("the worker process died with status -9")
    with pytest.raises(tm.TightmaxError, match=r"input 0 failed.*died with status -9\n.*out.csv"):
        tm.certify(model, (X, Y), 0.1, out=out)
    before = out.read_text().splitlines()
    rows = [(row["certified"], row["attacked"], row["clean"]) for row in csv.DictReader(before)]
    assert rows == [("", "", ""), ("0.0", "0.0", "1.0"), ("0.0", "0.0", "0.0")]
    failures.clear()
    assert tm.certify(model, (X, Y), 0.1, out=out).certified == 1 / 3
    assert out.read_text().splitlines()[2:] == before[2:]


@pytest.mark.parametrize("score", ["accuracy", "nll", "brier"])
@pytest.mark.parametrize(("module", "name"), [(scores, "worst_score"), (strategy, "_Search")])
def test_an_exception_gives_no_mean(model, monkeypatch, score, module, name):
    monkeypatch.setattr(module, name, lambda *_, **__: 1 / 0)
    with pytest.raises(tm.TightmaxError, match=r"input 0 failed.*ZeroDivisionError"):
        tm.certify(tm.load(model), (X, Y), 0.1, score=score)


def test_a_job_stopped_for_time_is_unknown_but_has_its_clean_score(model, failures):
    failures |= dict.fromkeys(range(3), Failure("the time ran out", 15.0, timed_out=True))
    items = tm.certify(model, (X, Y), 0.1).items
    assert [(i.certified, i.attacked, i.clean) for i in items] == [(0, 1, 1), (0, 1, 1), (0, 0, 0)]
    loss = tm.certify(model, (X[:1], Y[:1]), 0.1, score="nll")
    assert loss.clean == loss.attacked == pytest.approx(math.log1p(math.exp(-1)))
    assert loss.certified >= math.log1p(math.exp(-0.8))


def test_a_plain_module_is_refused():
    with pytest.raises(tm.InputError, match=r"tightmax.load\(model, example\), not a Linear"):
        tm.certify(torch.nn.Linear(2, 2), (X, Y), 0.1)


def test_clean_accuracy_is_that_of_the_original(tmp_path):
    """Over the reals class 0 leads by 2⁻³⁰, which float32 loses."""
    net = tm.load(write_model(tmp_path / "m.onnx", 2, [[1, 1], [2**-30, 0]]))
    result = tm.certify(net, ([[1.0, 1.0]], [0]), 0)
    assert (result.certified, result.attacked, result.clean) == (0, 0, 0)


@pytest.mark.parametrize("score", ["accuracy", "nll"])
def test_format_1_rows_resume_unless_softmax_was_applied_twice(tmp_path, score, failures):
    def stored_for(*layers, clip=None):
        models = [write_model(tmp_path / f"{n}.onnx", 2, *layers) for n in "ab"]
        digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in models]
        setting = (0.1, math.inf, clip, score, 10.0), (None, True, True), digests
        key = key_of(setting, 0, 0, hashlib.sha256(X[0].tobytes()).hexdigest())
        header = "index,label,certified,attacked,clean,seconds,error,key,tightmax,format"
        (tmp_path / "out.csv").write_text(f"{header}\n0,0,1.0,1.0,1.0,7.0,,{key},0.1.0,1\n")
        data, out = (X[:1], Y[:1]), tmp_path / "out.csv"
        return tm.certify(models, data, 0.1, clip=clip, score=score, out=out)

    assert stored_for(np.eye(2)).items[0].seconds == 7
    assert stored_for(np.eye(2), clip=(-math.inf, math.inf)).items[0].seconds == 7
    assert stored_for(np.eye(2), "Softmax").items[0].seconds == 7
    with pytest.raises(tm.InputError, match="other inputs"):
        stored_for("LogSoftmax", "Exp")


def summing(size):
    """Class 0 leads by the mean of the input."""
    return [[1 / size, 0]] * size


PIXELS = np.random.default_rng(0).integers(0, 200, size=(2, 8, 8))


@pytest.mark.parametrize("clip", [None, (0, 1)])
@pytest.mark.parametrize(
    "x",
    [
        PIXELS.astype(np.uint8),
        PIXELS.reshape(2, 64).astype(np.float32),
        PIXELS * 1.01,
        PIXELS // 12,
        torch.tensor(PIXELS, dtype=torch.float32, requires_grad=True),
        [[0, 255, 3], [7, 0, 0]],
        PIXELS.reshape(2, 64).astype(np.uint8) // 4,
        PIXELS.astype(np.uint16) * 16,
        PIXELS * 1.03 - 3,
    ],
    ids=["uint8", "flat", "resized", "dark", "tensor", "tiny", "dim bytes", "12 bits", "ringing"],
)
def test_unscaled_pixels_stop_the_run(model, x, clip):
    with pytest.raises(tm.InputError, match=r"look like unscaled pixels.*--clip 0 255"):
        tm.certify(tm.load(model), (x, [0, 0]), 0.1, clip=clip)


@pytest.mark.parametrize(
    ("x", "clip"),
    [
        (PIXELS.astype(np.uint8), (0, 255)),
        (PIXELS, (-math.inf, math.inf)),
        (PIXELS / 255, None),
        (PIXELS / 50 - 1, None),
        (PIXELS[:, 0], None),
        (PIXELS.reshape(2, 64) // 2, None),
    ],
    ids=["stated", "unlimited", "scaled", "standardised", "table", "wide table"],
)
def test_other_data_is_taken_as_it_is(tmp_path, x, clip):
    net = tm.load(write_model(tmp_path / "m.onnx", x[0].size, summing(x[0].size)))
    assert tm.certify(net, (x, [0, 0]), 0.1, clip=clip).certified == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eps": -1}, "eps must be"),
        ({"score": "f1"}, "score must be one of"),
        ({"outputs": "odds"}, "outputs must be one of"),
        ({"outputs": ["logits"] * 2}, "one for each model"),
        ({"norm": 3}, "norm must be"),
        ({"clip": (0, 0.9)}, "input 0 has the value 1.0, outside"),
        ({"data": (np.ones((3, 5)), Y)}, r"shape \[5\], but .* takes \[1, 2\]"),
        ({"data": (X, Y + 1)}, "label 2"),
        ({"jobs": 2}, "paths"),
    ],
)
def test_bad_arguments(model, change, message):
    with pytest.raises(tm.InputError, match=message):
        tm.certify(tm.load(model), **{"data": (X, Y), "eps": 0.1} | change)
