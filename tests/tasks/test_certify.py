import csv
import hashlib
import math
import os
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny_files import tightmax, write_model, write_query

import tightmax as tm
from tightmax import ops
from tightmax.tasks.batch.journal import key_of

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


def triples(result):
    return [(item.certified, item.attacked, item.clean) for item in result.items]


def running(net, run):
    """`net`, whose original's output goes through `run(x, output)`."""
    return replace(net, original=lambda x: run(x, net.original(x)), optimised=None)


@pytest.mark.parametrize("members", [1, 2])
@pytest.mark.parametrize("norm", [1, 2, math.inf])
def test_inputs_score_together_as_they_do_alone(tmp_path, members, norm):
    rng = np.random.default_rng(0)
    layers = rng.normal(size=(3, 8)), "Relu", rng.normal(size=(8, 3))
    paths = [
        write_model(tmp_path / f"{n}.onnx", 3, *layers, (n + 1) * np.eye(3)) for n in range(members)
    ]
    nets, x = list(map(tm.load, paths)), rng.uniform(-1, 1, size=(24, 3)).astype(np.float32)
    y = np.array([nets[0].original(row[None]).argmax() for row in x])
    y[::5] = (y[::5] + 1) % 3
    asked = {"eps": 0.15, "norm": norm, "clip": (-1, 1), "timeout": 100}
    alone = [triples(tm.certify(nets, (x[[i]], y[[i]]), **asked))[0] for i in range(len(x))]
    assert set(alone) == {(1, 1, 1), (0, 0, 1), (0, 0, 0)}
    counts = []
    together = tm.certify(nets, (x, y), progress=lambda done, _: counts.append(done), **asked)
    assert triples(together) == alone
    assert [(item.index, item.label) for item in together.items] == [*enumerate(y)]
    assert counts == [*range(len(x) + 1)]


def test_easy_and_wrong_inputs_finish_before_any_search(model, tmp_path):
    def interrupt(done, _):
        if done == 4:
            raise KeyboardInterrupt

    out, data = tmp_path / "out.csv", (np.tile(X, (2, 1)), np.tile(Y, 2))
    with pytest.raises(KeyboardInterrupt):
        tm.certify(model, data, 0.1, out=out, jobs=1, progress=interrupt)
    before = out.read_text().splitlines()
    assert sorted(row["index"] for row in csv.DictReader(before)) == ["0", "2", "3", "5"]
    assert triples(tm.certify(model, data, 0.1, out=out)) == [(1, 1, 1), (0, 0, 1), (0, 0, 0)] * 2
    assert set(before) < set(out.read_text().splitlines())


def test_the_inputs_of_a_failed_batch_get_their_own_turn(model):
    faults = [RuntimeError("once")]

    def run(_, output):
        if faults:
            raise faults.pop()
        return output

    result = tm.certify(running(tm.load(model), run), (X, Y), 0.1)
    assert triples(result) == [(1, 1, 1), (0, 0, 1), (0, 0, 0)]


@pytest.mark.parametrize("errors", [[1], [1, -1]], ids=["one model", "hidden by the mean"])
def test_a_batch_proves_nothing_of_a_misread_model(tmp_path, errors):
    net = tm.load(write_model(tmp_path / "m.onnx", 2, np.eye(2), "Softmax"))
    nets = [running(net, lambda _, p, e=e: p + e * np.float32([0.1, -0.1])) for e in errors]
    with pytest.raises(tm.InputError, match="differs from the model's own"):
        tm.certify(nets, (X[[0, 0, 0]], [0, 0, 0]), 0.1)


@pytest.mark.parametrize(("score", "nothing"), [("accuracy", 0), ("nll", math.inf)])
def test_a_check_that_runs_out_of_time_leaves_no_claim(model, score, nothing):
    net = tm.load(model)
    slow = running(net, lambda _, output: time.sleep(0.3) or output)
    result = tm.certify(slow, (X[:1], Y[:1]), 0.1, score=score, timeout=0.1)
    assert result.certified == nothing
    clean = tm.certify(net, (X[:1], Y[:1]), 0.1, score=score).clean
    assert result.attacked == result.clean == pytest.approx(clean)


def test_a_failed_job_gives_no_mean_and_is_tried_again(model, tmp_path, monkeypatch):
    out = tmp_path / "out.csv"
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(tm.TightmaxError, match=r"input 0 and 2 more failed.*status 9\n.*out.csv"):
        tm.certify(model, (X, Y), 0.1, out=out, jobs=1)
    rows = csv.DictReader(out.read_text().splitlines())
    assert [(row["certified"], row["attacked"], row["clean"]) for row in rows] == [("",) * 3] * 3
    monkeypatch.undo()
    assert tm.certify(model, (X, Y), 0.1, out=out, jobs=1).certified == 1 / 3


@pytest.mark.parametrize("score", ["accuracy", "nll", "brier"])
@pytest.mark.parametrize("part", ["original", "relaxation"])
def test_an_exception_gives_no_mean(tmp_path, score, part):
    class Faulty(ops.Relu):
        def relax(self, *_, **__):
            return 1 / 0

    net = tm.load(write_model(tmp_path / "m.onnx", 2, [[1, 1], [1, 1]], "Relu", [[2, 0], [0, 1]]))
    if part == "original":
        net = running(net, lambda *_: 1 / 0)
    else:
        nodes = [
            replace(n, op=Faulty()) if isinstance(n.op, ops.Relu) else n for n in net.graph.nodes
        ]
        net = replace(net, graph=replace(net.graph, nodes=tuple(nodes)))
    with pytest.raises(tm.TightmaxError, match=r"input 0 failed.*ZeroDivisionError"):
        tm.certify(net, (X, Y), 0.45, score=score)


def test_a_job_stopped_for_time_is_unknown_but_has_its_clean_score(model, tmp_path, monkeypatch):
    """The workers' runtime hangs on an input of the data."""
    (tmp_path / "sitecustomize.py").write_text(
        "import time, onnxruntime\n"
        "run = onnxruntime.InferenceSession.run\n"
        "def hang(self, names, feed, *more):\n"
        "    time.sleep(600 * any(x.tolist() == [[1, 0]] for x in feed.values()))\n"
        "    return run(self, names, feed, *more)\n"
        "onnxruntime.InferenceSession.run = hang\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert triples(tm.certify(model, (X[:1], Y[:1]), 0.1, timeout=0.1)) == [(0, 1, 1)]
    loss = tm.certify(model, (X[:1], Y[:1]), 0.1, score="nll", timeout=0.1)
    assert loss.items[0].seconds > 5
    assert loss.clean == loss.attacked == pytest.approx(math.log1p(math.exp(-1)))
    assert loss.certified >= math.log1p(math.exp(-0.8))


@pytest.mark.parametrize("head", [(), ("Softmax",)])
def test_the_brier_score_of_many_classes_is_enclosed(tmp_path, head):
    weights = np.random.default_rng(0).normal(size=(1, 3000)).astype(np.float32)
    weights[0, :3] = 9, 8.5, 8
    net = tm.load(write_model(tmp_path / "m.onnx", 1, weights, *head))
    result = tm.certify(net, ([[1.0]], [1]), 0.01, score="brier", memory=0.2, timeout=5)
    errors = (torch.linspace(0.99, 1.01, 99)[:, None] * torch.tensor(weights).double()).softmax(1)
    errors[:, 1] -= 1
    worst = float(errors.square().sum(1).max())
    assert worst <= result.certified < 1.1 * worst


@pytest.fixture
def wide(tmp_path):
    """A model, with data that it gets right."""
    rng = np.random.default_rng(0)
    first, second, third = (rng.normal(size=s) for s in [(300, 600), (600, 600), (600, 2)])
    path = write_model(tmp_path / "wide.onnx", 300, first, "Relu", second / 99, "Relu", third / 99)
    x = rng.normal(size=(2, 300))
    y = (((x @ first).clip(0) @ second).clip(0) @ third).argmax(1)
    np.savez(tmp_path / "wide.npz", x=x, y=y)
    return path, tmp_path / "wide.npz"


@pytest.mark.parametrize("score", ["accuracy", "nll"])
def test_a_lack_of_memory_is_told_once(wide, score):
    options = "--eps 0.3 --memory 0.005 --no-attack --no-branch --timeout 2 --jobs 1 --score"
    done = tightmax("certify", wide[0], "--data", wide[1], *options.split(), score)
    assert done.returncode == 0
    assert done.stderr.count("warning: The memory budget of 0.005 GB loosened") == 1
    assert tm.certify(tm.load(wide[0]), wide[1], 1e-6, score=score, memory=0.005).notes == ()


def test_a_model_that_cannot_fit_gets_one_message(tmp_path):
    model = write_model(tmp_path / "m.onnx", 1, np.linspace(1, 0, 100_000)[None])
    for score in ("accuracy", "nll"):
        with pytest.raises(tm.InputError, match=r"^bounding this model takes at least .*--memory"):
            tm.certify(model, ([[1.0]] * 4, [0] * 4), 0.1, score=score, memory=0.01, jobs=1)
    write_query(tmp_path / "p.vnnlib", [(0, 1)], 100_000, "(assert (>= Y_0 2))")
    (tmp_path / "list.csv").write_text("m.onnx,p.vnnlib,60\n" * 2)
    done = tightmax("run", "list.csv", "--out=out.csv", "--memory=0.01", "--jobs=1", cwd=tmp_path)
    assert done.stdout.startswith("2 error")
    assert done.stderr.count("warning: bounding this model takes at least") == 1


def test_a_plain_module_is_refused():
    with pytest.raises(tm.InputError, match=r"tightmax.load\(model, example\), not a Linear"):
        tm.certify(torch.nn.Linear(2, 2), (X, Y), 0.1)


def test_clean_accuracy_is_that_of_the_original(tmp_path):
    """Over the reals class 0 leads by 2⁻³⁰, which float32 loses."""
    net = tm.load(write_model(tmp_path / "m.onnx", 2, [[1, 1], [2**-30, 0]]))
    result = tm.certify(net, ([[1.0, 1.0]], [0]), 0)
    assert (result.certified, result.attacked, result.clean) == (0, 0, 0)


@pytest.mark.parametrize("score", ["accuracy", "nll"])
def test_format_1_rows_resume_unless_softmax_was_applied_twice(tmp_path, score):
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
