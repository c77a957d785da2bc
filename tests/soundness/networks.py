"""Seeded random networks over every operator, and regions around their inputs."""

import math
from dataclasses import dataclass

import numpy as np
import torch

import tightmax as tm
from tightmax import ops
from tightmax.core.budget import USUAL, Budget
from tightmax.core.constant import Constant
from tightmax.core.graph import Graph, Network, Node
from tightmax.core.options import Options
from tightmax.core.sets import BallSet, InputSet
from tightmax.engines.forward.propagation import enclose
from tightmax.engines.intervals import Undefined, interval_bounds
from tightmax.engines.plan import EFFORTS
from tightmax.ops.elementwise import Elementwise

ACTIVATIONS = [kind for kind in ops.REGISTRY if issubclass(kind, Elementwise)]
NEED_POSITIVE = (ops.Log, ops.Sqrt, ops.Reciprocal)
NORMS = ("box", math.inf, 2, 1)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def tensor(values):
    return torch.tensor(np.asarray(values), dtype=torch.float64)


def as_network(graph):
    def original(x):
        return graph.evaluate(tensor(x)[None])[0].numpy()

    return Network(graph, original, np.dtype(np.float64), "test network")


def enclosed(graph, region, plan=EFFORTS[1], memory=USUAL, softmax=None, known=None):
    """One forward pass. `memory` is in bytes."""
    return enclose(plan, graph, region, Options(softmax=softmax), Budget(memory), known)


def aim(level):
    """A goal for `Problem` that is the same for every clause."""
    return lambda attacked: torch.full_like(attacked, level)


def chain(shape, *steps):
    """A graph of operators in a row."""
    built = Builder(torch.ones(1, *shape, dtype=torch.float64))
    for op in steps:
        built.add(op, built.last)
    return built.graph


def random_region(rng, shape, norm, radius):
    """A `Box` or a `Ball`, in which some entries may be fixed or clipped."""
    x, moving = rng.normal(size=shape), rng.random(shape) < pick(rng, (1, 1, 0.6))
    if norm == "box":
        below, above = radius * rng.random((2, *shape)) * moving
        return tm.Box(x - below, x + above)
    clip = pick(rng, (None, None, (x - radius * rng.random(shape), x + radius)))
    return tm.Ball(x, radius, norm, moving, pick(rng, (-1, -1, 0, None)), clip)


def inside(region, points):
    """Points pulled into the region, with room for the rounding of a ball's norm."""
    points, inner = region.project(points), region.inner
    if isinstance(region, BallSet):
        centre, radius = region.centre, float(region.radius)
        room = 2.0**-48 * centre.numel() * (1 + float(centre.abs().max()) / radius)
        return centre + (points - centre) * max(0.0, 1 - room)
    # An ℓ∞ ball's ends are rounded to nearest, which may be outward.
    outward = region.box.lower < inner.lower, region.box.upper > inner.upper
    lower = torch.where(outward[0], inner.lower.nextafter(inner.upper), inner.lower)
    upper = torch.where(outward[1], inner.upper.nextafter(inner.lower), inner.upper)
    return torch.where(lower <= upper, points.clamp(lower, upper), inner.midpoint)


def samples(rng, region, count):
    """Corners, and points between them."""
    share = tensor(rng.random((count, *region.centre.shape)))
    share[::2] = share[::2].round()
    return inside(region, region.inner.lower.lerp(region.inner.upper, share))


def descend(region, losses, points, steps):
    """The best place that each point reaches, where `losses` gives one number for each."""
    best, chosen = torch.full((len(points),), math.inf, dtype=torch.float64), points.clone()
    for step in range(steps + 1):
        with torch.enable_grad():
            found = losses(points.requires_grad_())
            total = found.sum()
        points, source, better = points.detach(), points, found < best
        best[better], chosen[better] = found.detach()[better], points[better]
        if step < steps:
            slope = torch.autograd.grad(total, source)[0].nan_to_num(0, 0, 0)
            move = 2 * region.steepest(slope).nan_to_num(0, 0, 0)
            points = region.project(points - max(0.7, 1e-4 ** (1 / steps)) ** step * move)
    return inside(region, chosen), best


class Builder:
    """A graph under construction, with each value at some sample inputs."""

    def __init__(self, points):
        self.graph, self.values = Graph(tuple(points.shape[1:]), ()), [points]

    @property
    def last(self):
        return len(self.graph.nodes)

    def shape(self, value):
        return self.graph.shape_of(value)

    def add(self, op, *inputs):
        self.values.append(op.evaluate(*(self.values[value] for value in inputs)))
        node = Node(op, inputs, tuple(self.values[-1].shape[1:]), type(op).__name__)
        self.graph = Graph(self.graph.input_shape, (*self.graph.nodes, node))
        return self.last

    def reshape(self, x, *shape):
        target = tuple(self.values[x][0].reshape(shape).shape)
        return self.add(ops.Reshape(self.shape(x), target), x)


class Layers(Builder):
    """Each layer maps a value of shape (tokens, width) to another.

    Weights are of size `10^±decades`. A few are inexact, as folded constants are.
    """

    def __init__(self, rng, region, decades=0.0):
        super().__init__(samples(rng, region, 4))
        self.rng, self.region, self.decades = rng, region, decades

    def chance(self, share):
        return self.rng.random() < share

    def constant(self, *shape, size=1.0):
        rng = self.rng
        size = size * 10 ** (self.decades * rng.uniform(-1, 1) * self.chance(0.5))
        value = tensor(size * rng.normal(size=shape) * (rng.random(shape) > 0.1))
        return Constant(value, 1e-9 * value.abs() if self.chance(0.1) else None)

    def dense(self, x, width=None):
        tokens, own = self.shape(x)
        weight = self.constant(own, width or int(self.rng.integers(2, 6)), size=own**-0.5)
        x = self.add(ops.Dense(weight), x)
        if self.chance(0.3):
            return x
        bias = self.constant(pick(self.rng, (1, tokens)), self.shape(x)[1], size=0.3)
        return self.add(ops.Shift(bias), x)

    def activation(self, x, kind=None):
        kind = kind or pick(self.rng, [*ACTIVATIONS, *[ops.Relu] * 4])
        if kind is ops.Exp:
            limit = pick(self.rng, (3, 30, 400)) if self.decades else 3
            size = float(self.values[x].abs().max())
            if size > limit:
                x = self.add(ops.Scale(Constant(tensor(limit / size))), x)
        if kind in NEED_POSITIVE:
            x = self._positive(x)
        if kind is ops.Reciprocal and self.chance(0.3):
            x = self.add(ops.Scale(Constant(tensor(-1))), x)
        return self.add(kind(), x)

    def _positive(self, x):
        floor = 10 ** self.rng.uniform(-3, 0)
        if self.chance(0.7):
            x = self.activation(x, pick(self.rng, (ops.Exp, ops.Relu, ops.Square, ops.Sigmoid)))
            return self.add(ops.Shift(Constant(tensor(floor))), x)
        box = interval_bounds(self.graph, self.region.box)
        return self.add(ops.Shift(Constant(floor * (1 + box.magnitude) - box.lower)), x)

    def perceptron(self, x):
        return self.activation(self.dense(x))

    def rectifier(self, x):
        return self.activation(self.dense(x, 6), ops.Relu)

    def residual(self, x):
        return self.add(ops.Add(), x, self.dense(self.perceptron(x), self.shape(x)[1]))

    def feed_forward(self, x):
        return self.dense(self.activation(self.dense(x, 8)), 2)

    def gate(self, x):
        other = x if self.chance(0.3) else self.activation(self.dense(x, self.shape(x)[1]))
        return self.add(pick(self.rng, (ops.Multiply, ops.Multiply, ops.Add))(), x, other)

    def gram(self, x):
        square = self.shape(x)[0] == self.shape(x)[1]
        return self.add(ops.MatMul(), x, x if square else self.add(ops.Permute((1, 0)), x))

    def quotient(self, x):
        """Softmax as `tasks.scores` spells it."""
        terms, width = self.activation(x, ops.Exp), self.shape(x)[1]
        inverse = self.add(ops.Reciprocal(), self.add(ops.Sum(1, width), terms))
        spread = self.add(ops.Gather(1, torch.zeros(width, dtype=torch.long), 1), inverse)
        return self.add(ops.Multiply(), terms, spread)

    def norm(self, x):
        x = self.add(ops.Centre(), x) if self.chance(0.7) else x
        x = self.add(ops.Normalize(pick(self.rng, (1e-12, 1e-5, 1e-5, 0.1))), x)
        return self.add(ops.Scale(self.constant(self.shape(x)[1])), x)

    def softmax(self, scores):
        rows, keys = self.shape(scores)[-2:]
        keep = torch.tensor(self.rng.random((rows, keys)) < 0.6)
        mask = pick(self.rng, (None, None, None, "causal", "boolean", -1e4, -3.4e38))
        if isinstance(mask, float):
            scores = self.add(ops.Shift(Constant(mask * (~keep).double())), scores)
        keep = {"causal": torch.ones_like(keep).tril(), "boolean": keep}.get(mask)
        return self.add(ops.Softmax(keep), scores)

    def log_softmax(self, x):
        return self.add(ops.LogSoftmax(), x)

    def attention(self, x):
        (tokens, width), heads = self.shape(x), pick(self.rng, (1, 1, 2))

        def projected(*order):
            own = self.dense(x, 2 * heads)
            if heads == 1:
                return own if order[-1] == 2 else self.add(ops.Permute((1, 0)), own)
            return self.add(ops.Permute(order), self.reshape(own, tokens, heads, 2))

        weights = self.softmax(self.add(ops.MatMul(), projected(1, 0, 2), projected(1, 2, 0)))
        mixed = self.add(ops.MatMul(), weights, projected(1, 0, 2))
        if heads > 1:
            mixed = self.add(ops.Dense(self.constant(heads, 2, 2)), mixed)
            mixed = self.reshape(self.add(ops.Permute((1, 0, 2)), mixed), tokens, -1)
        return self.add(ops.Add(), x, self.dense(mixed, width)) if self.chance(0.6) else mixed

    def convolution(self, x):
        tokens, width = self.shape(x)
        groups, stride, dilation = pick(self.rng, (1, tokens)), *self.rng.integers(1, 3, 2).tolist()
        kernel, source = self.constant(tokens, tokens // groups, 2), (1, tokens, width)
        op = ops.Conv(kernel, source, (stride,), (1,), (dilation,), groups)
        return self.reshape(self.add(op, self.reshape(x, *source)), tokens, -1)

    def movement(self, x):
        axis = int(self.rng.integers(2))
        size = self.shape(x)[axis]
        choices = (
            ops.Permute((1, 0)),
            ops.Sum(axis, size),
            ops.Gather(axis, torch.tensor(self.rng.integers(size, size=3)), size),
            ops.Scatter(axis, torch.tensor(self.rng.permutation(size + 1)[:size]), size + 1),
        )
        return self.add(pick(self.rng, choices), x)

    def scalar(self, x):
        total = self.reshape(self.dense(self.reshape(x, 1, -1), 1))
        return self.reshape(self.activation(total), 1, 1)

    def head(self, x, last=None):
        x = self.reshape(self.dense(self.reshape(x, 1, -1), 3), -1)
        return x if last is None else self.add(last, x)


EVERY_LAYER = (
    *("perceptron", "perceptron", "perceptron", "rectifier", "residual", "gate", "gram"),
    *("quotient", "norm", "norm", "softmax", "log_softmax", "attention", "attention"),
    *("convolution", "movement", "movement", "scalar", "feed_forward", "feed_forward"),
)


@dataclass(frozen=True, eq=False)
class Specimen:
    graph: Graph
    region: InputSet
    given: tm.Box | tm.Ball


def specimen(rng, layers, shape=(3, 3), norm="box", radius=0.1, decades=0.0, last=None):
    """A network of the named layers with three outputs, finite at some points of its region."""
    while True:
        given = random_region(rng, shape, norm, radius)
        built = Layers(rng, given.input_set(shape), decades)
        try:
            for name in layers:
                getattr(built, name)(built.last)
        except Undefined:
            continue
        built.head(built.last, last)
        if all(values.isfinite().all() for values in built.values):
            return Specimen(built.graph, built.region, given)


def random_specimen(rng):
    layers = [pick(rng, EVERY_LAYER) for _ in range(pick(rng, (1, 1, 2, 2, 3)))]
    shape = pick(rng, ((1, 2), (2, 2), (2, 3), (3, 3), (3, 6), (4, 5)))
    radius = pick(rng, (0, 1e-13, 1e-6, 1e-3, 0.01, 0.03, 0.1, 0.1, 0.3, 0.3, 1, 1, 10))
    decades = pick(rng, (0, 0, 0, 0, 0, 1, 4, 12, 120))
    last = pick(rng, (None, None, None, None, ops.Softmax(), ops.LogSoftmax()))
    return specimen(rng, layers, shape, pick(rng, ("box", *NORMS)), radius, decades, last)
