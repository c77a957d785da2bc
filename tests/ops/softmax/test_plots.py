"""The pictures show what their legends say."""

import pytest
from matplotlib.figure import Figure

import tightmax as tm
from tightmax.visual.relaxation_plots import plot_bounds


@pytest.mark.parametrize(("method", "count"), [("interval", 3), ("er", 5), ("lse", 6)])
def test_bounds_lie_on_their_side_of_softmax(method, count):
    axes = Figure().subplots()
    assert plot_bounds(axes, [-1, 0], [1, 0.5], method) is axes
    lines = {line.get_label(): line.get_ydata() for line in axes.lines}
    assert len(lines) == count
    truth = lines.pop("softmax")
    for label, values in lines.items():
        sign = 1 if label.startswith("upper") else -1
        assert (sign * (values - truth) > -1e-12).all()


def test_a_picture_needs_two_scores():
    with pytest.raises(tm.InputError, match="two scores"):
        plot_bounds(Figure().subplots(), [0, 0, 0], [1, 1, 1])
