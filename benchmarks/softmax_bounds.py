"""How tight the softmax bounds are, and what they cost. Prints Markdown tables.

python benchmarks/softmax_bounds.py synthetic --figure docs/images/bounds-synthetic.png
python benchmarks/softmax_bounds.py joint
python benchmarks/softmax_bounds.py cost
python benchmarks/softmax_bounds.py pictures docs/images
"""

import argparse
import timeit
from functools import partial, reduce
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import tightmax as tm
from tightmax.core.interval import Interval
from tightmax.ops.softmax import er, lse
from tightmax.ops.softmax.lin import lin_planes
from tightmax.ops.softmax.methods import SoftmaxMethod, relax
from tightmax.ops.softmax.ranges import ScoreRanges
from tightmax.visual.relaxation_plots import plot_bounds

BASE = {"radius": 1, "mean": 0.8, "keys": 16}
SWEEPS = {
    "radius": [0.01, 0.03, 0.1, 0.3, 0.5, 1, 2, 3, 5],
    "mean": [0.5, 0.9, 0.99, 0.999],
    "keys": [2, 4, 32, 128],
}
PANELS = [(side, output) for side in ("upper", "lower") for output in ("likely", "unlikely")]
COLOURS = {
    "shi": "#999999",
    "lin": "#e69f00",
    "er": "#0072b2",
    "lse": "#009e73",
    "lse1": "#009e73",
    "lse2": "#56b4e9",
    "centred": "#cc79a7",
    "joint": "#d55e00",
}


def plot_gaps(axes, settings, gaps):
    """Each bound's gap, relative to the interval's, against a setting such as the radius.

    A name is a method, for its planes, or a method and " curve", which is drawn dashed.
    """
    for name, values in gaps.items():
        method, _, curved = name.partition(" ")
        axes.plot(settings, values, "--" if curved else "-", color=COLOURS.get(method), label=name)
    axes.axhline(1, color="black", linewidth=0.8, label="interval, vertex")
    axes.set(xscale="log", yscale="log")
    return axes


def table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(c if isinstance(c, str) else f"{c:.3g}" for c in row), "|")
    print()


def mean_bounds(lower, upper, x):
    """Each bound on outputs 0 and 1, averaged over the points `x`: {(side, name): (boxes, 2)}."""
    means, outputs = {}, torch.arange(2)
    for method in ("interval", "shi", "lin", "er", "lse", "centred", "joint"):
        planes = tm.softmax_planes(lower, upper, method, torch.eye(x.shape[-1])[outputs])
        means["lower", method], means["upper", method] = (plane(x.mean(0)) for plane in planes)
    ranges = ScoreRanges(Interval(lower, upper))
    for key, curve in {
        ("lower", "er curve"): partial(er.lower_curve, outputs=outputs),
        ("lower", "lse1 curve"): lse.lower_curve,
        ("lower", "lse2 curve"): lse.lower_star_curve,
        ("upper", "er curve"): er.upper_curve,
        ("upper", "lse curve"): lse.upper_curve,
    }.items():
        parts = x.split(max(1, 2**16 // lower.numel()))
        means[key] = sum(curve(ranges, part)[..., :2].sum(0) for part in parts) / len(x)
    return means


def relative_gaps(radius, mean, keys, boxes=100, points=1000):
    """Wei's experiment at one setting: {(side, output): {bound: gap over the interval's}}."""
    rng = np.random.default_rng(0)
    concentration = [mean * (keys - 1) / (1 - mean), *[1] * (keys - 1)]
    centre = torch.tensor(np.log(rng.dirichlet(concentration, boxes)))
    x = centre + torch.tensor(rng.uniform(-radius, radius, (points, boxes, keys)))
    truth, means = x.softmax(-1)[..., :2].mean(0), mean_bounds(centre - radius, centre + radius, x)
    gaps = {panel: {} for panel in PANELS}
    for (side, name), value in means.items():
        if name != "interval":
            ratios = ((value - truth) / (means[side, "interval"] - truth)).mean(0).tolist()
            gaps[side, "likely"][name], gaps[side, "unlikely"][name] = ratios
    return gaps


def synthetic(vary, figure):
    settings = SWEEPS[vary]
    results = [relative_gaps(**{**BASE, vary: setting}) for setting in settings]
    canvas = Figure(figsize=(10, 7), layout="constrained")
    for panel, axes in zip(PANELS, canvas.subplots(2, 2, sharex=True).flat, strict=True):
        gaps = {name: [result[panel][name] for result in results] for name in results[0][panel]}
        title = "{} bound, {} output".format(*panel)
        table([f"{title}; {vary}", *settings], [[name, *row] for name, row in gaps.items()])
        plot_gaps(axes, settings, gaps).set(title=title, xlabel=vary, ylabel="gap / interval's gap")
        axes.set_ylim(top=min(axes.get_ylim()[1], 30), bottom=min(map(min, gaps.values())) / 1.5)
        axes.legend(fontsize="small", ncols=2, loc="lower right", frameon=False)
    if figure:
        canvas.savefig(figure, dpi=90)


def gap_ratios(centre, radius, weights):
    """`joint`'s gap at the centre over that of the best of Wei's planes, for each row.

    The baseline takes the best of lin, er and lse for each output and each side.
    """
    ranges = ScoreRanges(Interval(centre - radius, centre + radius))
    best = reduce(
        lambda first, second: first.tighter(second, centre),
        (build(ranges) for build in (lin_planes, er.er_planes, lse.lse_planes)),
    )
    planes = tm.softmax_planes(centre - radius, centre + radius, "joint", weights)
    baseline = -best.lower(-weights)(centre) - best.lower(weights)(centre)
    return (planes.upper(centre) - planes.lower(centre)) / baseline


def joint():
    radii, rows = [0.05, 0.2, 0.5, 1, 2, 4], []
    torch.manual_seed(0)
    for keys in (4, 8, 16, 32, 64, 128):
        centre = torch.randn(50, keys, dtype=torch.float64)
        weights = torch.randn(50, 3, keys, dtype=torch.float64)
        weights[:, 0] = torch.eye(keys)[0]
        ratios = torch.stack([gap_ratios(centre, radius, weights) for radius in radii])
        sums, singles = ratios[..., 1:], ratios[..., 0]
        rows.append([keys, *sums.mean((1, 2)), sums.mean(), singles.mean(), singles.max()])
    table(
        ["K", *(f"radius {r}" for r in radii), "All", "One output, mean", "One output, worst"], rows
    )


def best_time(call, repeat=3):
    return min(timeit.repeat(call, number=1, repeat=repeat))


def cost():
    sizes, rng = [4, 16, 128, 1024], np.random.default_rng(0)
    rows = {name: [] for name in [*SoftmaxMethod, "joint, in the verifier"]}
    for keys in sizes:
        centre, weights = rng.normal(size=keys), rng.normal(size=(64, keys))
        for method in SoftmaxMethod:
            call = partial(tm.softmax_planes, centre - 1, centre + 1, method, weights)
            rows[method].append(1e3 * best_time(call, 2))
        box = Interval(torch.tensor(centre - 1), torch.tensor(centre + 1))
        quick, both = relax(SoftmaxMethod.JOINT, ScoreRanges(box)), np.vstack([weights, -weights])
        rows["joint, in the verifier"].append(
            1e3 * best_time(partial(quick.lower, torch.tensor(both)))
        )
    header = ["ms for 64 weight rows", *(f"K = {keys}" for keys in sizes)]
    table(header, [[name, *(f"{t:.1f}" for t in times)] for name, times in rows.items()])


def pictures(folder):
    for method in SoftmaxMethod:
        canvas = Figure(figsize=(5, 3.4), layout="constrained")
        plot_bounds(canvas.subplots(), [-0.5, -0.5], [1.2, 0.5], method)
        canvas.savefig(folder / f"bounds-{method}.png", dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)

    def command(run, summary):
        added = commands.add_parser(run.__name__, help=summary)
        added.set_defaults(run=run)
        return added

    sweep = command(synthetic, "the synthetic experiment of Wei et al. (2023)")
    sweep.add_argument("--vary", choices=SWEEPS, default="radius")
    sweep.add_argument("--figure", type=Path)
    command(joint, "joint against the best of Wei's planes")
    command(cost, "time of each method")
    command(pictures, "a picture of each bound").add_argument("folder", type=Path)
    arguments = vars(parser.parse_args())
    arguments.pop("run")(**arguments)


if __name__ == "__main__":
    main()
