"""Pictures of the softmax bounds. Each function draws on the matplotlib axes that it is given."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from tightmax.errors import InputError
from tightmax.relaxations import softmax_curves, softmax_interval, softmax_planes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BELOW, ABOVE = "#0072b2", "#d55e00"
_CURVES = {"er": {"er": "curve"}, "lse": {"lse1": "curve 1", "lse2": "curve 2"}}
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
    axes: "Axes", lower: ArrayLike, upper: ArrayLike, method: str = "joint", output: int = 0
) -> "Axes":
    """One output of a two-input softmax and its bounds, across the box.

    The cut is the diagonal on which the first score rises while the second falls. Softmax depends
    only on their difference, so this shows every value that it takes.
    """
    low, high = np.asarray(lower, dtype=float), np.asarray(upper, dtype=float)
    if low.shape != (2,) or high.shape != (2,) or not np.isfinite([low, high]).all():
        raise InputError("a picture needs a finite box of two scores")
    if output not in (0, 1):
        raise InputError(f"output must be 0 or 1, not {output!r}")
    planes = softmax_planes(low, high, method)
    x = np.linspace([low[0], high[1]], [high[0], low[1]], 201).clip(low, high)
    lead, truth = x[:, 0] - x[:, 1], softmax_interval(x, x).lower[:, output]
    below, above = (plane(x)[:, output] for plane in planes)
    axes.fill_between(lead, below, above, color="0.93")
    axes.plot(lead, truth, color="black", linewidth=2, label="softmax")
    axes.plot(lead, above, color=ABOVE, label="upper plane")
    axes.plot(lead, below, color=BELOW, label="lower plane")
    for index, (curve, label) in enumerate(_CURVES.get(method, {}).items()):
        found = softmax_curves(x, low, high, curve)
        if index == 0:
            axes.plot(lead, found.upper[:, output], "--", color=ABOVE, label="upper curve")
        axes.plot(
            lead, found.lower[:, output], ("--", ":")[index], color=BELOW, label=f"lower {label}"
        )
    axes.set(title=method, xlabel="$x_0 - x_1$", ylabel=f"$p_{output}$", ylim=(-0.1, 1.25))
    axes.legend(loc="upper left" if output == 0 else "upper right", fontsize="small", frameon=False)
    return axes


def plot_gaps(
    axes: "Axes", settings: Sequence[float], gaps: Mapping[str, Sequence[float]]
) -> "Axes":
    """Each bound's gap, relative to the interval's, against a setting such as the radius.

    A name is a method, for its planes, or a method and " curve", which is drawn dashed.
    """
    for name, values in gaps.items():
        method, _, curved = name.partition(" ")
        axes.plot(settings, values, "--" if curved else "-", color=_COLOURS.get(method), label=name)
    axes.axhline(1, color="black", linewidth=0.8, label="interval, vertex")
    axes.set(xscale="log", yscale="log")
    return axes
