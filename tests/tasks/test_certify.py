import math

import numpy as np
import pytest
from tiny_files import write_model

import tightmax as tm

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


def test_a_failing_input_proves_nothing_and_the_rest_go_on(model, monkeypatch):
    from tightmax.tasks import scores

    real = scores.worst_score

    def fail_on_label_0(nets, region, label, *arguments, **options):
        return real(nets, region, label, *arguments, **options) if label else 1 / 0

    monkeypatch.setattr(scores, "worst_score", fail_on_label_0)
    items = tm.certify(tm.load(model), (X, Y), 0.1).items
    assert [(i.certified, i.attacked, bool(i.error)) for i in items] == [
        (0, 1, True),
        (0, 1, True),
        (0, 0, False),
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eps": -1}, "eps must be"),
        ({"score": "f1"}, "score must be one of"),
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
