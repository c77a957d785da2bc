"""Reports say what the result says, hold everything they need, and keep names as text."""

import base64
import io
import math
import os
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect
from tiny_files import write_model, write_query
from torch.overrides import TorchFunctionMode

import tightmax as tm
from tightmax.cli import main
from tightmax.core.results import Margin
from tightmax.readers.vnnlib import read_property
from tightmax.tasks import demo, diagnosis
from tightmax.tasks.certify import Certification, Item
from tightmax.tasks.diagnosis import AttentionRange, Diagnosis, Origin, Slack
from tightmax.tasks.radius import Radius
from tightmax.tasks.samples import telling_case

HOSTILE = "<script>alert(1)</script><img src=x>"
DIAGNOSED = ("Margins", "Where the slack went", "Certified attention")
VERIFY = "verify {}.vnnlib --network digits.onnx --report out.html"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command among the demo's files, and returns the headings of its report."""
    demo.save(tmp_path)
    monkeypatch.chdir(tmp_path)

    def run(command, *more):
        assert main([*command.split(), *more]) == 0
        return re.findall(r"<h[12]>(?:<span.*?</span>)?(.*?)</h", text_of("out.html"))

    return run


def text_of(path):
    with open(path, encoding="utf-8") as file:
        return file.read()


def test_verify_reports_a_proof_and_a_counterexample(run, capsys):
    proved = run(VERIFY.format("robust"))
    assert proved[0].startswith("Proved") and tuple(proved[1:]) == DIAGNOSED
    assert capsys.readouterr().out == "unsat\n"
    refuted = run(VERIFY.format("fragile"))
    assert refuted[0].startswith("Refuted") and refuted[1:] == ["Counterexample", *DIAGNOSED]
    printed = [float(line) for line in capsys.readouterr().out.splitlines()[2:66]]
    assert str(printed) in text_of("out.html")


def test_certify_reports_the_data_and_one_input(run):
    found = run(
        "certify digits.onnx --data digits.npz --eps 0.01 --first 2 --jobs 1 --report out.html"
    )
    assert found[0] == "2 of 2 inputs are proved robust" and tuple(found[-3:]) == DIAGNOSED


def test_radius_reports_an_input_and_a_sentence(run, models):
    found = run("radius digits.onnx --data digits.npz --tolerance 0.5 --report out.html")
    assert found[0].startswith("Proved robust up to") and tuple(found[-3:]) == DIAGNOSED
    found = run("radius --tolerance 0.5 --effort 0 --report out.html", models[0], "good bad")
    assert found[1] == "Radii" and tuple(found[-3:]) == DIAGNOSED
    assert "“bad”" in text_of("out.html") and "<script" not in text_of("out.html")


def test_the_answer_stands_if_the_diagnosis_fails(run, capsys):
    class NoMemoryAfterTheFirstReport(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if os.path.exists("out.html") and any(map(torch.is_tensor, args)):
                raise MemoryError
            return function(*args, **kwargs or {})

    with NoMemoryAfterTheFirstReport():
        assert run(VERIFY.format("robust"))[1:] == ["Margins"]
    assert "warning: the report has no slack" in capsys.readouterr().err


@pytest.mark.parametrize("path", ["digits.onnx", "digits.npz", "missing/out.html", "."])
def test_a_bad_place_is_refused_before_any_work(run, path, capsys):
    assert main([*VERIFY.format("robust").split()[:-1], path]) == 2
    assert capsys.readouterr().out == ""
    demo.save(".")  # raises if a file has changed


def test_of_several_regions_the_telling_one_is_diagnosed(tmp_path):
    (path := tmp_path / "two.vnnlib").write_text(
        "(declare-const X_0 Real) (declare-const Y_0 Real) (assert (>= Y_0 9))"
        "(assert (or (and (>= X_0 0) (<= X_0 1)) (and (>= X_0 4) (<= X_0 5))))"
    )
    spec = read_property(path)
    unknown = tm.Result(tm.Verdict.UNKNOWN, "", margins=(Margin("", 1, 2), Margin("", -1, 2)))
    assert telling_case(spec, unknown).cases == spec.cases[1:]
    assert telling_case(spec, replace(unknown, counterexample=np.ones(1))).cases == spec.cases[:1]


def stated(page, words):
    return [float(number) for number in re.findall(rf"{words} ([\d.]*\d)", page)]


def picture(page, title):
    (tag,) = re.findall(rf'<img[^>]*alt="Heat map: {title}"[^>]*>', page)
    return np.array(Image.open(io.BytesIO(base64.b64decode(re.search('base64,(.*?)"', tag)[1]))))


@pytest.mark.parametrize(("norm", "radius"), [(math.inf, 0.3), (2, 2.0), (1, 8.0)])
def test_changes_are_measured_from_the_input_of_a_clipped_ball(norm, radius):
    net, (x, label) = tm.load(demo.MODEL), demo.example()
    ball = tm.Ball(x, radius, norm, clip=(0, 1))
    result = tm.verify(net, ball, label)
    found = diagnosis.diagnose(net, ball, label, timeout=0)
    page, change = tm.report(result, None, found), result.counterexample.ravel() - x.ravel()
    assert stated(page, "more than") == [pytest.approx(np.abs(change).max(), rel=1e-3)]
    distances = [pytest.approx(np.linalg.norm(change, norm), rel=1e-3)] * (norm < math.inf)
    assert stated(page, "distance is at most") == distances
    for title, values in (("Original input", x.ravel()), ("Change", change)):
        pixels = picture(page, title).reshape(x.size, 3)
        assert len(np.unique(pixels[values == 0], axis=0)) <= 1
    assert len(np.unique(picture(page, "Original input")[..., 0])) == len(np.unique(x))
    # Without a diagnosis, a page knows no input to compare with.
    for page in (tm.report(result), result._repr_html_()):
        assert "Heat map: Change" not in page and not stated(page, "more than")


def test_each_position_s_ball_has_its_own_distance():
    origin = Origin(np.zeros((1, 2, 2)), 2, (-1,))
    assert origin.distance(np.array([[[3, 4], [0, 2]]])) == 5


@pytest.mark.parametrize("command", ["certify --eps 0.5 --jobs 1", "radius --norm inf"])
def test_a_closer_look_measures_from_the_data(run, command):
    write_model("m.onnx", 2, "Identity")
    np.savez("d.npz", x=[[1.0, 0.25]], y=[0])
    run(f"{command} m.onnx --data d.npz --clip 0 1 --report out.html")
    page = text_of("out.html")
    values, changes = np.array(re.findall(r"X_\d.*?>([-\d.]+)<.*?>([-+\d.]+)<", page, re.S)).T
    assert values.astype(float) - changes.astype(float) == pytest.approx([1, 0.25], abs=1e-3)
    assert "from the original input" in page


def test_a_midpoint_is_called_one_and_belongs_to_the_counterexample_s_region(tmp_path):
    net = tm.load(write_model(tmp_path / "m.onnx", 1, "Identity"))

    def page_of(ranges):
        path = write_query(tmp_path / "p.vnnlib", [None], 1, f"(assert (>= Y_0 5)){ranges}")
        return tm.report(tm.verify(net, path), None, diagnosis.diagnose(net, path))

    near, far = "(and (>= X_0 0) (<= X_0 1))", "(and (>= X_0 4) (<= X_0 5))"
    page = page_of(f"(assert {far})")
    assert stated(page, "more than") == [pytest.approx(0.5, rel=1e-3)]
    assert "midpoint" in page and "original input" not in page.lower()
    page = page_of(f"(assert (or {near} {far}))")
    assert "Counterexample" in page and not stated(page, "more than")


def test_the_attack_s_lowest_is_shown_though_its_bound_is_not_among_the_lowest():
    margins = [Margin(f"class {k}", -2, 3) for k in range(40)] + [Margin("class 40", -1, 0.125)]
    page = tm.report(tm.Result(tm.Verdict.UNKNOWN, "", margins=tuple(margins)))
    assert "class 40" in page and "0.125" in page and "nearest 30 of 41" in page


def test_a_report_that_does_not_fit_leaves_the_one_before(tmp_path):
    resource = pytest.importorskip("resource")
    before = tm.report(Radius(0, 0, 0), path := tmp_path / "out.html")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(tm.InputError, match="cannot write there: File too large"):
            tm.report(awkward()[0], path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert text_of(path) == before and os.listdir(tmp_path) == ["out.html"]


def awkward(shape=(3, 6, 6)):
    margins = Margin(HOSTILE, -math.inf, -0.5), Margin("b", 0.99999, math.inf)
    x = np.linspace(0, 1, math.prod(shape), dtype=np.float32).reshape(shape)
    result = tm.Result(
        tm.Verdict.REFUTED,
        HOSTILE,
        -math.inf,
        x,
        np.array([1, math.nan]),
        margins,
        notes=(HOSTILE,),
    )
    slack = Slack(HOSTILE, "Relu", 1.0), Slack("b" * 300, "Softmax", 2.0), Slack("c", "Relu", 5.0)
    attention = AttentionRange(HOSTILE, np.zeros((1, 12, 2, 2)), np.tile(np.eye(2), (1, 12, 1, 1)))
    return result, Diagnosis(Origin(np.zeros(shape)), slack, (attention,))


def test_the_page_in_a_browser(visit, tmp_path):
    result, diagnosed = awkward()
    tm.report(result, path := tmp_path / "out.html", diagnosed, facts={HOSTILE: HOSTILE})
    page = visit(path.as_uri(), path.as_uri())
    expect(page.locator("dd").first).to_have_text(HOSTILE)
    expect(page.locator(".range:not(.head) .figure")).to_have_text(
        ["none", "-0.5", "0.9999", "none"]
    )
    expect(page.locator(".slack").first.locator(".share")).to_have_text(["75%", "25%"])
    expect(page.locator("details h3")).to_have_count(8)
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    address = page.get_by_alt_text("Heat map: Upper").first.get_attribute("src")
    pixels = np.array(Image.open(io.BytesIO(base64.b64decode(address.split(",")[1]))).convert("L"))
    assert pixels[0, 0] == pixels[1, 1] < 50 and pixels[0, 1] > 240


@pytest.mark.parametrize("shape", [(), (1, 5), (784,), (1, 6, 6, 3), (2, 4, 5, 6)])
def test_counterexamples_of_any_shape_are_listed(shape):
    result, diagnosed = awkward(shape)
    page = tm.report(result, None, diagnosed)
    assert str(result.counterexample.ravel().tolist()) in page and "<script" not in page
    assert ("Heat map: Change" in page) == (shape in [(784,), (1, 6, 6, 3)])


@pytest.mark.parametrize(
    ("outcome", "words"),
    [
        (awkward()[0], "Refuted"),
        (awkward()[1], "Certified attention"),
        (tm.Result(tm.Verdict.UNKNOWN, "Out of time."), "Out of time."),
        (Radius(0.12349, math.inf, 0), "radius of 0.1234"),
        (Radius(0, 0, 0), "does not get the label"),
        (Certification("brier", 0.50001, 0.4, 0.3, (Item(0, 1, 0.50001, 0.4),)), "at most 0.5001"),
        (Certification("nll", math.inf, 0, math.nan, (Item(0, 1, math.inf, 0),)), "no finite"),
        (Certification("accuracy", 0, 1, 1, (Item(0, 1, 0, 1),)), "0 of 1"),
        (tm.explain([2, 1], [HOSTILE, "b"]), "0.7311"),
    ],
)
def test_notebooks_get_a_fragment_with_styles_of_its_own(outcome, words):
    cell = outcome._repr_html_()
    assert words in cell and "<script" not in cell and "<html" not in cell
    styles = re.sub(r"/\*.*?\*/|@media[^{]*{", "", re.search("<style>(.*)</style>", cell, re.S)[1])
    selectors = ",".join(re.findall(r"([^{}]+){", styles)).split(",")
    assert all(selector.strip().startswith(".tightmax") for selector in selectors)
