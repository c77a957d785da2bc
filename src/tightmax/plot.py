"""Pictures of softmax, its relatives, its bounds and what they certify.

Every function draws on the matplotlib axes `ax`, or on a new figure, and returns those axes.
`map` is one of tightmax's maps or its name, and `options` are that map's own, such as `alpha`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tightmax.core import numbers
from tightmax.core.display import palette
from tightmax.errors import InputError, MissingExtraError
from tightmax.teaching.explain import as_labels, explain
from tightmax.teaching.maps import MAP_NAMES, Map

try:
    from matplotlib.axes import Axes
    from matplotlib.colors import LinearSegmentedColormap
    from matplotlib.ticker import PercentFormatter
except ImportError as error:
    raise MissingExtraError("tightmax.plot", "plot") from error

__all__ = ["bounds", "certified_accuracy", "gradient", "maps", "scores", "simplex", "surface"]

# Where the three classes' corners lie on the page.
_CORNERS = np.array([[0.5, np.sqrt(0.75)], [0.0, 0.0], [1.0, 0.0]])


def scores(
    x: Any,
    labels: Sequence[Any] | None = None,
    *,
    top: int = 10,
    map: Any = "softmax",
    temperature: float = 1.0,
    ax: Sequence[Axes] | None = None,
    **options: Any,
) -> tuple[Axes, Axes]:
    """Scores beside probabilities, on a pair of axes. Of many classes, the `top` likeliest."""
    e = explain(x, labels, map=map, temperature=temperature, **options)
    shown, (others, mass) = e.shown(top), e.rest(top)
    if ax is not None and np.shape(np.asarray(ax, dtype=object)) != (2,):
        raise InputError("scores draws on two axes; pass ax=(left, right)")
    left, right = _new_axes(ncols=2, figsize=(7, 1.1 + 0.3 * len(shown))) if ax is None else ax
    names = [numbers.printable(e.labels[index], 28) for index in shown]
    values, shares = e.scores[shown], e.probabilities[shown].tolist()
    rows = np.arange(len(shown))
    bars = left.barh(rows, np.where(np.isfinite(values), values, 0), color=palette.GREY)
    left.bar_label(bars, [numbers.number(value) for value in values], padding=3, fontsize="small")
    colours = [palette.BLUE] * len(shown)
    if others:
        names, shares = [*names, f"{others:,} more"], [*shares, mass]
        colours.append("#b9c2ce")
    bars = right.barh(range(len(shares)), shares, color=colours)
    right.bar_label(bars, [numbers.probability(p, 3) for p in shares], padding=3, fontsize="small")
    left.axvline(0, color=palette.INK, linewidth=0.8)
    left.use_sticky_edges = not (values < 0).any()
    left.margins(x=0.22)
    left.set_yticks(range(len(names)), names, parse_math=False)
    left.set(xlabel="score", ylim=(len(names) - 0.4, -0.6))
    right.set(xlabel=f"probability: {e.map}", ylim=left.get_ylim(), yticks=[])
    right.set_xlim(0, 1.2 * (max(shares) or 1))
    right.set_xticks([tick for tick in right.get_xticks() if tick <= min(1, right.get_xlim()[1])])
    return _tidy(left), _tidy(right)


def surface(
    map: Any = "softmax",
    *,
    limit: float = 6.0,
    temperature: float = 1.0,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """The first probability of two scores within ±`limit`: a surface on 3D axes, else contours."""
    chosen, x = Map.named(map, temperature, **options), _plane(limit)
    return _field(ax, x, chosen(x)[..., 0], palette.BLUES, str(chosen), "$p_0$")


def gradient(
    map: Any = "softmax",
    *,
    limit: float = 6.0,
    temperature: float = 1.0,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """The size of the Jacobian over the same plane. Where it is pale, the map is saturated."""
    chosen, x = Map.named(map, temperature, **options), _plane(limit)
    label = r"$\Vert\partial p/\partial x\Vert$"
    return _field(ax, x, chosen.gradient(x), palette.ORANGES, f"gradient of {chosen}", label)


def simplex(
    x: ArrayLike,
    labels: Sequence[Any] | None = None,
    *,
    map: Any = "softmax",
    temperature: float = 1.0,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Where scores of shape (3,) or (N, 3) land in the triangle of three probabilities.

    One row also gets its path from a high temperature to a low one.
    """
    chosen = Map.named(map, temperature, **options)
    p = np.asarray(chosen(x).tolist())
    if p.shape[-1:] != (3,):
        raise InputError(f"the simplex shows three classes, but the scores have shape {p.shape}")
    names = [f"class {i}" for i in range(3)] if labels is None else as_labels(labels, 3)
    ax = ax or _new_axes(figsize=(4.6, 4.4))
    for corner, name, rise in zip(np.eye(3), names, (10, -12, -12), strict=True):
        for level in (0.2, 0.4, 0.6, 0.8):
            ends = level * corner + (1 - level) * np.eye(3)[corner == 0]
            ax.plot(*(ends @ _CORNERS).T, color=palette.PALE, linewidth=1, zorder=0)
        place: dict[str, Any] = {"textcoords": "offset points", "ha": "center", "va": "center"}
        ax.annotate(
            numbers.printable(name), corner @ _CORNERS, (0, rise), parse_math=False, **place
        )
    ax.fill(*_CORNERS.T, fill=False, edgecolor=palette.INK)
    label, points = str(chosen), p.reshape(-1, 3) @ _CORNERS
    if len(points) == 1:
        path = [
            Map(chosen.name, t, chosen.options)(x).tolist() for t in np.geomspace(1e3, 1e-2, 99)
        ]
        line = np.reshape(path, (-1, 3)) @ _CORNERS
        ax.plot(*line.T, "--", color=palette.GREY, label="other temperatures")
        label += ": " + ", ".join(numbers.probability(share, 3) for share in p.ravel())
    size, opacity = (60, 1.0) if len(points) < 30 else (10, 0.5)
    ax.scatter(
        points[:, 0],
        points[:, 1],
        s=size,
        c=palette.BLUE,
        alpha=opacity,
        linewidths=0,
        zorder=3,
        label=label,
    )
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), frameon=False, fontsize="small")
    ax.set(aspect="equal", xlim=(-0.1, 1.1), ylim=(-0.1, 0.97))
    ax.set_axis_off()
    return ax


def maps(
    names: Sequence[Any] = MAP_NAMES[:4],
    *,
    gradient: bool = False,
    other: float = 0.0,
    limit: float = 8.0,
    temperature: float = 1.0,
    ax: Axes | None = None,
) -> Axes:
    """Maps compared as one score moves past another, which stays at `other`.

    `gradient` shows the size of the Jacobian on a log scale, instead of the first probability.
    """
    lead = np.linspace(-_positive(limit), limit, 400)
    x = np.stack([other + lead, np.full_like(lead, other)], axis=-1)
    chosen = [
        Map.named(name, temperature) for name in ([names] if isinstance(names, str) else names)
    ]
    ax = ax or _new_axes()
    for each in chosen:
        colour, dashes = palette.MAP_STROKES[each.name]
        values = each.gradient(x) if gradient else each(x)[:, 0]
        ax.plot(
            lead, values, color=colour, dashes=dashes or (None, None), linewidth=2, label=str(each)
        )
    ax.set(xlabel=f"lead $x_0 - x_1$, with $x_1$ = {other:g}", ylabel="$p_0$")
    if gradient:
        ax.set(yscale="log", ylabel=r"gradient $\Vert\partial p/\partial x\Vert$")
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2, frameon=False)
    return _tidy(ax)


def bounds(
    lower: ArrayLike,
    upper: ArrayLike,
    method: str = "joint",
    *,
    output: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """A relaxation's bounds around the true curve, over a box of two scores."""
    from tightmax.visual.relaxation_plots import plot_bounds

    return _tidy(plot_bounds(ax or _new_axes(), lower, upper, method, output))


def certified_accuracy(
    results: Mapping[float, Any] | Sequence[Any], *, label: str = "", ax: Axes | None = None
) -> Axes:
    """Accuracy against radius: what is proved, and what an attack leaves. The truth lies between.

    `results` maps radii to results of `certify`, or lists a `certified_radius` for each input.
    Call it again with the same axes and another `label` to compare models or methods.
    """
    if not len(results):
        raise InputError("there are no results to plot")
    if isinstance(results, Mapping):
        if any(getattr(result, "score", None) != "accuracy" for result in results.values()):
            raise InputError("each value must be a result of certify with score='accuracy'")
        radii = np.array(sorted(results))
        proved, left = np.array([(results[r].certified, results[r].attacked) for r in radii]).T
    else:
        ends = np.array([(each.certified, each.attacked) for each in results], dtype=float)
        radii = np.unique([0, *ends[np.isfinite(ends)]])
        proved, left = (ends[:, :, None] > radii).mean(axis=0)
    ax, prefix = ax or _new_axes(), f"{label}: " * bool(label)
    step: Any = None if isinstance(results, Mapping) else "post"
    colour = (palette.BLUE, palette.VERMILION, "#009e73", palette.INK)[len(ax.lines) // 2 % 4]
    marker = "" if step else "os^D"[len(ax.lines) // 2 % 4]
    style: dict[str, Any] = {"color": colour, "marker": marker, "drawstyle": step and "steps-post"}
    ax.fill_between(radii, proved, left, step=step, color=colour, alpha=0.12, lw=0)
    ax.plot(radii, proved, linewidth=2, label=f"{prefix}certified", **style)
    ax.plot(radii, left, "--", markerfacecolor="white", label=f"{prefix}under attack", **style)
    ax.set(xlabel="radius", ylabel="accuracy", ylim=(-0.03, 1.03))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    for text in ax.legend(frameon=False).get_texts():
        text.set_parse_math(False)
    return _tidy(ax)


def _new_axes(ncols: int = 1, figsize: tuple[float, float] = (5.6, 4.2)) -> Any:
    from matplotlib import pyplot

    return pyplot.subplots(1, ncols, figsize=figsize, layout="constrained")[1]


def _tidy(ax: Axes) -> Axes:
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _positive(limit: float) -> float:
    if not 0 < limit < np.inf:
        raise InputError(f"limit must be positive and finite, not {limit}")
    return limit


def _plane(limit: float) -> np.ndarray:
    steps = np.linspace(-_positive(limit), limit, 90)
    return np.stack(np.meshgrid(steps, steps), axis=-1)


def _field(
    ax: Any, x: np.ndarray, values: np.ndarray, ramp: Sequence[str], title: str, label: str
) -> Axes:
    ax, colours = ax or _new_axes(), LinearSegmentedColormap.from_list("", ramp)
    if ax.name == "3d":
        edges = {"edgecolor": (0, 0, 0, 0.25), "linewidth": 0.2, "rcount": 45, "ccount": 45}
        ax.plot_surface(x[..., 0], x[..., 1], values, cmap=colours, **edges)
        ax.view_init(24, -155)
        ax.set_box_aspect(None, zoom=0.88)
        ax.set_zlabel(label)
        ax.locator_params(nbins=4)
    else:
        filled = ax.contourf(x[..., 0], x[..., 1], values, levels=10, cmap=colours)
        ax.figure.colorbar(filled, cax=ax.inset_axes((1.04, 0, 0.05, 1)), label=label)
        ax.set_aspect("equal")
    ax.set(title=title, xlabel="$x_0$", ylabel="$x_1$")
    return ax
