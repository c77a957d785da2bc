"""A claim is about the model, output and region that were asked about, and says only what is so."""

import dataclasses
import json
import math

import numpy as np
import pytest
import torch
from onnx import TensorProto
from readers.model_tools import Function, node, onnx_model, saved
from tiny_files import query, write_model, write_query

import tightmax as tm
from tightmax.cli import main
from tightmax.readers.onnx.registry import RULES
from tightmax.readers.tables import Instance
from tightmax.tasks.run import run_instances

ROW = torch.zeros(1, 2)


def misread(change):
    """The identity, whose original is `change(x)`."""
    net = tm.load(Function(lambda x: x * 1), ROW)
    return dataclasses.replace(net, original=change)


@pytest.mark.parametrize(
    "is_wrong",
    [
        lambda x: (x == [10, 1]).all(),
        lambda x: (x == [9, 0]).all(),
        lambda x: (x == [11, 2]).all(),
    ],
    ids=["centre", "lowest corner", "highest corner"],
)
def test_nothing_is_claimed_where_graph_and_original_differ(is_wrong):
    net, box = misread(lambda x: x + np.float32(is_wrong(x))), tm.Box([[9, 0]], [[11, 2]])
    result = tm.verify(net, box, 0)
    assert (result.verdict, result.margin) == ("unknown", -math.inf)
    assert "differs from the model's own output" in result.reason
    with pytest.raises(tm.UnsupportedError, match="differs"):
        tm.bounds(net, box)
    assert tm.verify(net, tm.Box([[5, 0]], [[6, 2]]), 0).verdict == "proved"


def test_the_worst_point_of_the_attack_is_compared():
    signs = torch.randn(24, generator=torch.Generator().manual_seed(0)).sign()
    net = tm.load(Function(lambda x: (x @ signs + 2 * (x * x - x * x).sum())[None]), signs)
    wrong = dataclasses.replace(net, original=lambda x: net.original(x) + np.allclose(x, -signs))
    right, found = (tm.verify(n, tm.Box(-1, 1), at_least=-25, branch=False) for n in (net, wrong))
    assert right.margin > -100 and found.margin == -math.inf and "differs" in found.reason


def test_radii_and_scores_are_compared_too():
    net, x = misread(lambda x: np.minimum(x, 10.5)), np.array([[10.0, 1.0]])
    with pytest.raises(tm.UnsupportedError, match="differs"):
        tm.certified_radius(net, x)
    for score in ("accuracy", "nll", "brier"):
        with pytest.raises(tm.TightmaxError, match="differs"):
            tm.certify(net, (x, [0]), 1, score=score, outputs="logits")


def test_a_difference_that_breaks_the_claim_is_a_counterexample():
    result = tm.verify(misread(lambda x: x[:, ::-1]), tm.Box([[9, 0]], [[11, 2]]), 0)
    assert result.verdict == "refuted" and result.output[0, 1] >= 9


def test_a_large_output_hides_no_difference_in_a_small_one():
    net = misread(lambda x: x + np.float32([0, 0.01]))
    assert tm.verify(net, tm.Box([[1e7, 0]], [[2e7, 1]]), 0).verdict == "unknown"


@pytest.mark.parametrize(("shift", "example"), [(5, None), (1000, [2000.0] * 8)])
def test_loading_compares_at_every_probe_and_the_example(shift, example, tmp_path, monkeypatch):
    monkeypatch.setitem(RULES, "Tanh", RULES["Abs"])
    nodes = [node("Sub", ["x", "c"], ["a"]), node("Relu", ["a"], ["b"]), node("Tanh", ["b"], ["y"])]
    path = saved(onnx_model(nodes, {"x": [8]}, {"c": float(shift)}), tmp_path)
    with pytest.raises(tm.UnsupportedError, match="differs"):
        tm.load(path, example and np.array(example))


def test_a_witness_replays_with_the_runtimes_optimisations(tmp_path):
    """onnxruntime folds the normalisation into the kernel, which changes the last digits."""
    import onnxruntime

    random = np.random.default_rng(0)
    weights = {"w": random.normal(size=(64, 8, 1)), "variance": random.uniform(1, 2, 64)}
    weights |= {name: random.normal(size=64) for name in ("gain", "bias", "mean")}
    nodes = [node("Conv", ["x", "w"], ["h"])]
    nodes += [node("BatchNormalization", ["h", "gain", "bias", "mean", "variance"], ["y"])]
    path, x = saved(onnx_model(nodes, {"x": [1, 8, 1]}, weights), tmp_path), np.ones((1, 8, 1), "f")
    net, deployed = tm.load(path), onnxruntime.InferenceSession(path).run(None, {"x": x})[0].ravel()
    plain = net.original(x).ravel()
    label = int(np.flatnonzero(plain < deployed)[0])
    assert tm.verify(net, tm.Box(1, 1), label, at_least=deployed[label]).verdict != "refuted"
    result = tm.verify(net, tm.Box(1, 1), label, at_least=deployed[label] + 1)
    np.testing.assert_array_equal(result.output.ravel(), deployed)


@pytest.fixture
def ask(tmp_path, capsys):
    """Can the output be negative? `first` is −x, and `logits` is x, which lies in [1, 2]."""
    nodes = [node("Neg", ["x"], ["first"]), node("Relu", ["x"], ["logits"])]
    path = saved(onnx_model(nodes, {"x": ["batch", 1]}, outputs=("first", "logits")), tmp_path)

    def run(declarations, *options, rows=1):
        text = query([(1, 2)], 1, "(assert (<= Y_0 0))")
        if declarations:
            text = "(vnnlib-version <2.0>) (declare-network f (declare-input X {}) "
            text = (text + "(declare-output Y {}))").format(*declarations)
            text += "".join(f"(assert (<= 1 X [{row}, 0] 2))" for row in range(rows))
            text += f"(assert (<= Y\n[{rows - 1},0] 0))"
        (tmp_path / "q.vnnlib").write_text(text)
        status = main(["verify", str(tmp_path / "q.vnnlib"), "--network", str(path), *options])
        out, err = capsys.readouterr()
        return err if status else out.split()[0]

    run.model, run.query = path, tmp_path / "q.vnnlib"
    return run


def test_version_1_is_about_the_first_output(ask):
    assert ask(None) == "sat" == ask(None, "--output", "first")
    assert ask(None, "--output", "logits") == "unsat" == ask(None, "--output", "1")
    assert "none of ['first', 'logits']" in ask(None, "--output", "2")
    assert tm.verify(ask.model, ask.query).verdict == "refuted"
    assert tm.verify(tm.load(ask.model, output="logits"), ask.query).verdict == "proved"
    with pytest.raises(tm.InputError, match="does not say which of the outputs"):
        tm.verify(tm.load(ask.model), ask.query)


def test_version_2_names_its_output(ask):
    assert ask(("real [1,1]", 'real [1,1] "first"')) == "sat"
    with pytest.raises(tm.InputError, match="is about the output 'first'"):
        tm.verify(tm.load(ask.model), ask.query)
    assert ask(('real [1,1] "x"', 'real [1,1] "logits"')) == "unsat"
    assert "'first', but" in ask(("real [1,1]", 'real [1,1] "first"'), "--output", "logits")
    assert "'z' is none of" in ask(('real [1,1] "z"', 'real [1,1] "logits"'))
    assert "--output" in ask(("real [1,1]", "real [1,1]"))
    assert ask(("real [1,1]", "real [1,1]"), "--output", "logits") == "unsat"


def test_declared_types_and_dynamic_axes(ask):
    assert ask(("float32 [2,1]", 'float32 [2,1] "first"'), rows=2) == "sat"
    assert ask(("real [2,1]", 'real [2,1] "logits"'), rows=2) == "unsat"
    assert "input of type float64" in ask(("float64 [1,1]", 'real [1,1] "logits"'))
    assert "output of type float16" in ask(("float32 [1,1]", 'float16 [1,1] "logits"'))


def test_an_output_has_its_own_type(tmp_path):
    model = onnx_model([node("Cast", ["x"], ["y"], to=TensorProto.DOUBLE)], {"x": [1]})
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.DOUBLE
    (tmp_path / "q.vnnlib").write_text(
        "(declare-network f (declare-input X float32 [1]) (declare-output Y float64 [1]))"
        "(assert (<= 0 X[0] 1)) (assert (> Y[0] 0.5))"
    )
    assert tm.verify(saved(model, tmp_path), tmp_path / "q.vnnlib").verdict == "refuted"


def test_a_ball_is_one_ball_over_the_whole_input():
    net, x = tm.load(Function(lambda x: x.sum()[None]), torch.zeros(4, 4)), np.zeros((4, 4))
    for options, reach in (({}, 4), ({"axis": -1}, 8), ({"where": [True] * 4}, 8)):
        assert tm.bounds(net, tm.Ball(x, 1, **options)).upper[0] == pytest.approx(reach)
    pair = tm.load(Function(lambda x: torch.stack([x.sum(), x[0, 0] * 0 + 4])), torch.zeros(4, 4))
    assert tm.certified_radius(pair, x).certified == pytest.approx(1, rel=0.03)


def test_a_label_needs_one_row_of_classes():
    x = torch.tensor([[[5.0, 0.0], [0.0, 1.0]]])
    net = tm.load(Function(lambda x: x * 1), x)
    for call in (
        lambda: tm.verify(net, tm.Ball(x, 0.1), 0),
        lambda: tm.verify(net, tm.Ball(x, 0.1), 0, at_least=1),
        lambda: tm.certified_radius(net, x),
        lambda: tm.certify(net, (x, [0]), 0.1),
    ):
        with pytest.raises(tm.InputError, match=r"\[1, 2, 2\], which is several rows"):
            call()


@pytest.mark.parametrize("label", [None, 0])
def test_at_least_on_one_output(label):
    net = tm.load(Function(lambda x: x.sum(-1, keepdim=True).sigmoid()), ROW)
    assert tm.verify(net, tm.Box(0.5, 1), label, at_least=0.7).verdict == "proved"
    assert "an output below 0.8" in tm.verify(net, tm.Box(0.5, 1), label, at_least=0.8).reason


def test_the_reason_names_the_predicted_class():
    net, x = tm.load(Function(lambda x: x * 1), torch.zeros(4)), [1.0, 2.0, 3.0, 2.5]
    assert "gives class 2." in tm.verify(net, tm.Box(x, x), 0).reason
    assert "a tie between class 0 and class 1" in tm.verify(net, tm.Box(1, 1), 0).reason


def test_the_reason_has_the_lowest_margin_of_any_attack():
    def scores(x):
        # The bound on the first rival is loose, but the second comes nearer.
        loose = 100 * ((x + 1e-3).relu() - (x + 1e-3).relu()) - 5
        return torch.cat([0 * x, loose, 0 * x - 1])

    result = tm.verify(tm.load(Function(scores), torch.zeros(1)), tm.Box(-1, 1), 0, branch=False)
    assert "against class 1" in result.reason and result.reason.endswith("no lower than 1.")


def test_a_first_release_row_about_one_of_several_outputs_is_decided_again(ask, tmp_path):
    ask(None)
    single = write_model(tmp_path / "single.onnx", 1, [[2]])
    other = write_query(tmp_path / "other.vnnlib", [(0, 1)], 1, "(assert (>= Y_0 1))")
    listed = [Instance(str(ask.model), str(ask.query), 60), Instance(str(single), str(other), 60)]
    run_instances(listed, out := tmp_path / "out.csv", jobs=1)
    stored = out.read_text().replace(",sat,", ",unsat,")  # so that a kept row shows
    for release, expected in ((tm.__version__, "unsat"), ("0.1.0", "sat")):
        out.write_text(stored.replace(f",{tm.__version__},", f",{release},"))
        assert [row.verdict for row in run_instances(listed, out, jobs=1)] == [expected, "unsat"]


def test_batches_and_radii_take_an_output(ask, tmp_path, capsys):
    ask(("real [2,1]", 'real [2,1] "first"'), rows=2)
    named = ask.query.rename(tmp_path / "named.vnnlib")
    ask(None)
    listed = [Instance(str(ask.model), str(path), 60) for path in (named, ask.query)]
    assert [row.verdict for row in run_instances(listed, jobs=1)] == ["sat", "sat"]
    rows = run_instances(listed, jobs=1, output="logits")
    assert [row.verdict for row in rows] == ["error", "unsat"]

    nodes = [node("Neg", ["x"], ["first"]), node("Relu", ["x"], ["logits"])]
    path = saved(onnx_model(nodes, {"x": [2]}, outputs=("first", "logits")), tmp_path)
    np.savez(tmp_path / "d.npz", x=[[0.0, 1.0]], y=[0])
    common = str(path), "--data", str(tmp_path / "d.npz"), "--json", "--output", "first"
    for command, expected in ((["certify", "--eps", "0.1"], 1), (["radius"], 0.5**0.5)):
        assert main([*command, *common]) == 0
        assert json.loads(capsys.readouterr().out)["certified"] == pytest.approx(expected, 0.03)
