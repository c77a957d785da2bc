"""Radii bracketed from both sides."""

import json
import math

import numpy as np
import pytest
import torch
from tiny_files import write_model
from torch import nn

import tightmax as tm
from tightmax.cli import main
from tightmax.core.interval import Interval
from tightmax.engines.bound import Bound
from tightmax.search import strategy
from tightmax.search.bracket import Bracket

DUALS = {1: math.inf, 2: 2, math.inf: 1}
QUICK = "--tolerance", "0.2", "--effort", "1"


@pytest.fixture(scope="module")
def linear():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(12, 3)), torch.randn(1, 3, 4)
    return model, tm.load(model, x), x


@pytest.mark.parametrize("norm", DUALS)
@pytest.mark.parametrize("words", [(1,), (0, 2)])
def test_a_linear_model_s_exact_radius_is_bracketed_closely(linear, norm, words):
    model, net, x = linear
    where = torch.isin(torch.arange(3), torch.tensor(words))
    found = tm.certified_radius(net, x, norm, where)
    with torch.no_grad():
        logits, rivals = model(x)[0], torch.arange(3) != found.label
        slopes = (model[1].weight[found.label] - model[1].weight)[rivals].reshape(2, 3, 4)
        rates = torch.linalg.vector_norm(slopes[:, where], DUALS[norm], -1).sum(-1)
        exact = float(((logits[found.label] - logits[rivals]) / rates).min())
        broken = torch.tensor(found.counterexample)
        assert found.label == logits.argmax() != model(broken).argmax()
    assert 0.95 * exact < found.certified < exact * (1 + 1e-6)
    assert exact * (1 - 1e-6) < found.attacked < 1.05 * exact
    distances = torch.linalg.vector_norm(broken.double() - x, norm, -1)[0]
    assert distances.max() <= found.attacked and not distances[~where].any()
    assert found.passes <= 3 and not found.timed_out


def test_a_wrong_label_has_radius_zero(linear):
    model, net, x = linear
    found = tm.certified_radius(net, x, label=model(x).argmin())
    assert (found.certified, found.attacked, found.passes) == (0, 0, 0)


def test_no_time_certifies_nothing(linear):
    found = tm.certified_radius(*linear[1:], timeout=0)
    assert (found.certified, found.attacked, found.timed_out) == (0, math.inf, True)


def test_a_bound_of_nan_certifies_nothing(linear, monkeypatch):
    def with_nan(*_):
        return Bound(Interval(*torch.tensor([[1, math.nan], [2, 2]]).double()))

    monkeypatch.setattr(strategy, "bound", with_nan)
    assert tm.certified_radius(*linear[1:]).certified == 0


def test_a_class_that_never_changes_within_the_clip_has_no_attack(linear):
    _, net, x = linear
    found = tm.certified_radius(net, x, math.inf, clip=(x - 1e-3, x + 1e-3))
    assert found.certified > 1e-3 and found.attacked == math.inf and not found.timed_out


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"norm": 3}, "norm"),
        ({"where": torch.zeros(3, dtype=torch.bool)}, "nothing can move"),
        ({"where": [0, 1]}, "booleans"),
        ({"label": 7}, "classes"),
        ({"tolerance": 0}, "tolerance"),
        ({"effort": 9}, "effort"),
        ({"timeout": -1}, "timeout"),
    ],
)
def test_bad_arguments_are_named(linear, settings, cause):
    with pytest.raises(tm.InputError, match=cause):
        tm.certified_radius(*linear[1:], **settings)


@pytest.mark.parametrize("start", [1e-4, 0.1, 0.9, 1e3])
@pytest.mark.parametrize(
    "lost",
    [
        lambda r: r / 2 + r * r / 2,
        lambda r: min(r / 50 + 0.98 * r**12, 1.2),
        lambda r: r / 50 if r < 1 else math.inf,
    ],
    ids=["smooth", "levels out", "cliff"],
)
def test_the_bracket_closes_on_the_root(lost, start):
    bracket = Bracket(np.ones(1), np.array([1e-6 / lost(1e-6)]), start, 0.02, 22)
    while bracket.is_open:
        bracket.record(np.array([1 - lost(bracket.radius)]))
    assert 1 / 1.02 <= bracket.safe <= 1 <= bracket.unsafe


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    transformers, folder = pytest.importorskip("transformers"), tmp_path_factory.mktemp("bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "fine", "film"]
    sizes = {"hidden_size": 8, "intermediate_size": 16, "max_position_embeddings": 8}
    config = transformers.BertConfig(
        vocab_size=8, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.5, **sizes
    )
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder)
    return str(folder)


def test_the_command_has_a_row_for_each_token(classifier, capsys):
    assert main(["radius", classifier, "Fine film", "--json", *QUICK]) == 0
    rows = json.loads(capsys.readouterr().out)["tokens"]
    assert [(row["position"], row["token"]) for row in rows] == [(1, "fine"), (2, "film")]
    assert all(0 < row["certified"] < (row["attacked"] or math.inf) for row in rows)
    assert main(["radius", classifier, "Fine film", "--word", "FILM", *QUICK]) == 0
    header, row = (line.split() for line in capsys.readouterr().out.splitlines())
    assert header[:3] == ["token", "certified", "attacked"] and row[0] == "film"
    assert 0.99 * rows[1]["certified"] < float(row[1]) <= rows[1]["certified"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give a sentence"),
        ([" "], "empty"),
        (["a " * 20], "limit of 8"),
        (["a film", "--word", "fine"], "none of the sentence's tokens"),
        (["a film", "--norm", "3"], "--norm"),
    ],
)
def test_the_command_names_bad_input(classifier, capsys, arguments, cause):
    assert main(["radius", classifier, *arguments]) == 2
    assert cause in capsys.readouterr().err


def test_the_command_takes_an_onnx_model_and_one_input(tmp_path, capsys):
    write_model(tmp_path / "m.onnx", 2, "Identity")
    np.savez(tmp_path / "d.npz", x=[[0.0, 1.0], [3.0, 1.0]], y=[0, 0])
    start = ["radius", str(tmp_path / "m.onnx"), "--data", str(tmp_path / "d.npz")]
    assert main([*start, "--index", "1", "--norm", "inf", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert 0.95 < found["certified"] < 1 <= found["attacked"] < 1.05
    assert main(start) == 0 and "does not give input 0 its label" in capsys.readouterr().err
    assert main([*start, "--index", "2"]) == 2


def test_the_command_refuses_unscaled_pixels(tmp_path, capsys):
    write_model(tmp_path / "m.onnx", 2, "Identity")
    np.savez(tmp_path / "d.npz", x=np.uint8([[255, 0]]), y=[0])
    start = ["radius", str(tmp_path / "m.onnx"), "--data", str(tmp_path / "d.npz")]
    assert main(start) == 2 and "unscaled" in capsys.readouterr().err
    assert main([*start, "--clip", "0", "255"]) == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_narrow_checkpoint_is_bracketed_as_it_is_stored(classifier, tmp_path, capsys, dtype):
    transformers, folder = pytest.importorskip("transformers"), tmp_path / "narrow"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(classifier, dtype=dtype)
    model.config.id2label = {1: "one", 2: "two"}
    model.save_pretrained(folder)
    (tokenizer := transformers.AutoTokenizer.from_pretrained(classifier)).save_pretrained(folder)
    arguments = "fine film", "--json", *QUICK, "--report", str(tmp_path / "out.html")
    assert main(["radius", str(folder), *arguments]) == 0
    out, err = capsys.readouterr()
    found, label = json.loads(out), model(**tokenizer("fine film", return_tensors="pt"))[0].argmax()
    assert found["class"] == ("one", "two")[label] and "warning:" not in err
    assert all(0 < row["certified"] < (row["attacked"] or math.inf) for row in found["tokens"])


class TiedInFloat32(nn.Module):
    """The first class always leads over the reals, but its probability rounds to ½ near 0.3."""

    def forward(self, x):
        loose = torch.relu(x - 1) - torch.relu(2 * x - 2) / 2
        lead = 1e-9 + 1e-6 * (x - 0.3).abs() + 1e-3 * loose
        return torch.cat([lead, 0 * lead], -1).softmax(-1)


def test_the_certified_ball_never_holds_the_counterexample():
    net = tm.load(TiedInFloat32(), torch.zeros(1))
    found = tm.certified_radius(net, torch.zeros(1), math.inf, timeout=None)
    assert 0 < found.certified < abs(found.counterexample[0]) <= found.attacked < 0.4
