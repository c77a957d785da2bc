"""Networks so small that the least value of an output can be found without the verifier."""

import contextlib
import itertools
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import linprog
from soundness import exact
from soundness.networks import (
    EVERY_LAYER,
    NORMS,
    aim,
    chain,
    descend,
    enclosed,
    inside,
    pick,
    samples,
    specimen,
    tensor,
)

import tightmax as tm
from tightmax import ops
from tightmax.core.constant import Constant
from tightmax.core.graph import Graph
from tightmax.core.options import Options
from tightmax.core.sets import InputSet
from tightmax.engines.intervals import Undefined
from tightmax.search.problem import Problem, Progress

OPTIONS = Options(attack=False)
# Batches for a search that should end by itself long before.
PATIENCE = 3000


@dataclass(frozen=True, eq=False)
class Solved:
    """The largest of the outputs `rows` is least at `point`, where it is `least`."""

    graph: Graph
    region: InputSet
    rows: tuple[int, ...]
    point: torch.Tensor

    @property
    def least(self):
        return max(exact.trace(self.graph, self.point)[-1][list(self.rows)])

    @property
    def objective(self):
        return {len(self.graph.nodes): torch.eye(3, dtype=torch.float64)[list(self.rows)]}

    def enclosure(self):
        return enclosed(self.graph, self.region)

    def progress(self, goal):
        """For a search that stops at a bound above `goal`."""
        return Progress(Problem(self.graph, self.region, (self.rows,), goal=aim(goal)))


def tiny_networks(count, layers=EVERY_LAYER, norms=("box", "box", *NORMS), depth=2):
    """Of up to four inputs, so that samples come near every extreme. Each has finite ranges."""
    rngs, found = map(np.random.default_rng, itertools.count()), 0
    while found < count:
        rng = next(rngs)
        names = [pick(rng, layers) for _ in range(rng.integers(depth) + 1)]
        shape, radius = pick(rng, ((1, 1), (1, 2), (2, 1), (2, 2))), pick(rng, (0.03, 0.3, 1, 2))
        drawn = specimen(rng, names, shape, pick(rng, norms), radius)
        with contextlib.suppress(Undefined):
            enclosure = enclosed(drawn.graph, drawn.region)
            if all(box.magnitude.max() < 1e3 for box in enclosure.boxes):
                found += 1
                yield rng, drawn, enclosure


def by_descent(rng, found, rows=(0,)):
    def losses(points):
        return found.graph.evaluate(points)[:, list(rows)].amax(1)

    points = samples(rng, found.region, 2048)
    points = points[losses(points).topk(16, largest=False).indices]
    points, reached = descend(found.region, losses, points, 30)
    best, width = points[reached.argmin()], found.region.box.upper - found.region.box.lower
    for step in range(40):  # gradients stall at kinks, and random steps do not
        moves = 0.7**step * width * tensor(rng.normal(size=(256, *best.shape)))
        points = torch.cat([best[None], inside(found.region, best + moves)])
        best = points[losses(points).argmin()]
    return Solved(found.graph, found.region, rows, best)


def by_enumeration(rng, inputs, widths=(3, 2)):
    """A rectified network, solved by one linear programme for each pattern of its units."""
    sizes = [inputs, *widths, 3]
    layers = [(rng.normal(size=(m, n)), rng.normal(size=n)) for m, n in itertools.pairwise(sizes)]
    steps = [
        op
        for weight, bias in layers
        for op in (
            ops.Dense(Constant(tensor(weight))),
            ops.Shift(Constant(tensor(bias))),
            ops.Relu(),
        )
    ]
    answers = []
    for pattern in itertools.product([0, 1], repeat=sum(widths)):
        slope, offset, signs, limits = np.eye(inputs), np.zeros(inputs), iter(pattern), []
        for weight, bias in layers[:-1]:
            slope, offset = slope @ weight, offset @ weight + bias
            on = np.array([next(signs) for _ in bias])
            limits.append(((1 - 2 * on) * slope, (2 * on - 1) * offset))
            slope, offset = slope * on, offset * on
        left, right = (np.concatenate(side, -1) for side in zip(*limits, strict=True))
        answer = linprog(slope @ layers[-1][0][:, 0], left.T, right, bounds=(-1, 1))
        if answer.success:
            answers.append(answer.x)
    graph, region = chain((inputs,), *steps[:-1]), tm.Box(-1, 1).input_set((inputs,))
    points = inside(region, tensor(answers))
    return Solved(graph, region, (0,), points[graph.evaluate(points)[:, 0].argmin()])
