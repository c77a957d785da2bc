"""Each plot draws the library's numbers on the axes that it is given."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import tightmax as tm
from tightmax.tasks.certify import Certification


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.draw_without_rendering()


def test_scores_keep_the_top_of_thousands():
    x = torch.randn(5000, generator=torch.Generator().manual_seed(0), requires_grad=True)
    pair = Figure().subplots(1, 2)
    left, right = tm.plot.scores(x, [f"$_{{{i}$" for i in range(5000)], top=3, ax=pair)
    assert (left, right) == tuple(pair)
    best = x.softmax(0).topk(3)
    widths = [bar.get_width() for bar in right.patches]
    assert widths[:3] == pytest.approx(best.values.tolist(), rel=1e-5)
    assert sum(widths) == pytest.approx(1)
    names = [label.get_text() for label in left.get_yticklabels()]
    assert names == [*(f"$_{{{i}$" for i in best.indices.tolist()), "4,997 more"]
    left.figure.draw_without_rendering()  # the labels would be broken mathematics


@pytest.mark.parametrize(("name", "highest"), [("surface", 1), ("gradient", 0.5)])
def test_fields_span_their_range_flat_and_in_3d(ax, name, highest):
    draw = getattr(tm.plot, name)
    assert draw(ax=ax) is ax
    contours = ax.collections[0]
    assert (contours.zmin, contours.zmax) == pytest.approx((0, highest), abs=1e-4)
    solid = Figure().add_subplot(projection="3d")
    assert draw(tm.entmax, alpha=1.2, ax=solid).get_title().endswith("entmax (alpha 1.2)")


def test_the_simplex_puts_certainty_in_corners(ax):
    tm.plot.simplex([[9, 0, 0], [0, 9, 0], [1, 1, 1]], map="sparsemax", ax=ax)
    expected = [[0.5, 0.866], [0, 0], [0.5, 0.2887]]
    np.testing.assert_allclose(ax.collections[0].get_offsets(), expected, atol=1e-3)


def test_maps_differ_in_more_than_colour(ax):
    tm.plot.maps(gradient=True, ax=ax)
    lead, gradient = ax.lines[0].get_data()
    p = 1 / (1 + np.exp(-lead))
    assert gradient == pytest.approx(2 * p * (1 - p))
    assert [line.is_dashed() for line in ax.lines] == [False, True, True, True]


def test_bounds_enclose_the_curve(ax):
    assert tm.plot.bounds([-1, 0], [2, 1], output=1, ax=ax) is ax
    truth, upper, lower = (line.get_ydata() for line in ax.lines)
    assert (lower <= truth).all() and (truth <= upper).all()


def test_certified_accuracy_from_radii_and_from_runs(ax):
    radii = [SimpleNamespace(certified=c, attacked=a) for c, a in [(1, 2), (3, np.inf)]]
    tm.plot.certified_accuracy(radii, ax=ax)
    runs = {eps: Certification("accuracy", 1 - eps, 1 - eps / 2, 1, ()) for eps in (0.5, 0)}
    tm.plot.certified_accuracy(runs, label="runs", ax=ax)
    drawn = [list(line.get_ydata()) for line in ax.lines]
    assert drawn == [[1, 0.5, 0.5, 0], [1, 1, 0.5, 0.5], [1, 0.5], [1, 0.75]]


def test_bad_arguments_are_named(ax):
    for call, message in [
        (lambda: tm.plot.scores([1, 2], ax=ax), "two axes"),
        (lambda: tm.plot.scores([[1, 2], [3, 4]]), "one row"),
        (lambda: tm.plot.simplex([1, 2], ax=ax), "three classes"),
        (lambda: tm.plot.surface(limit=0, ax=ax), "limit"),
        (lambda: tm.plot.certified_accuracy({0.1: 0.9}, ax=ax), "result of certify"),
    ]:
        with pytest.raises(tm.InputError, match=message):
            call()
