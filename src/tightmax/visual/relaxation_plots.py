"""Pictures of the softmax bounds. Each function draws on the matplotlib axes that it is given."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from tightmax.core.display.palette import ABOVE, BELOW
from tightmax.teaching.sections import diagonal_cut

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = {
    "shi": "#999999",
    "lin": "#e69f00",
    "er": "#0072b2",
    "lse": "#009e73",
    "lse1": "#009e73",
    "lse2": "#56b4e9",
    "centred": "#cc79a7",
    "joint": "#d55e00",
}


def plot_bounds(
    axes: Axes, lower: ArrayLike, upper: ArrayLike, method: str = "joint", output: int = 0
) -> Axes:
    """One output of a two-input softmax and its bounds, along a diagonal of the box."""
    cut = diagonal_cut(lower, upper, method, output)
    axes.fill_between(cut.lead, cut.bounds["lower plane"], cut.bounds["upper plane"], color="0.93")
    axes.plot(cut.lead, cut.truth, color="black", linewidth=2, label="softmax")
    for label, values in cut.bounds.items():
        style = "-" if label.endswith("plane") else ":" if label.endswith("2") else "--"
        colour = ABOVE if label.startswith("upper") else BELOW
        axes.plot(cut.lead, values, style, color=colour, label=label)
    axes.set(title=method, xlabel="$x_0 - x_1$", ylabel=f"$p_{output}$", ylim=(-0.1, 1.25))
    axes.legend(loc="upper left" if output == 0 else "upper right", fontsize="small", frameon=False)
    return axes


def plot_gaps(axes: Axes, settings: Sequence[float], gaps: Mapping[str, Sequence[float]]) -> Axes:
    """Each bound's gap, relative to the interval's, against a setting such as the radius.

    A name is a method, for its planes, or a method and " curve", which is drawn dashed.
    """
    for name, values in gaps.items():
        method, _, curved = name.partition(" ")
        axes.plot(settings, values, "--" if curved else "-", color=_COLOURS.get(method), label=name)
    axes.axhline(1, color="black", linewidth=0.8, label="interval, vertex")
    axes.set(xscale="log", yscale="log")
    return axes
