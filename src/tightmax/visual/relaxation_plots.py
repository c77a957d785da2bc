"""A picture of the softmax bounds, on the matplotlib axes that it is given."""

from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from tightmax.core.display.palette import ABOVE, BELOW
from tightmax.teaching.sections import diagonal_cut

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
