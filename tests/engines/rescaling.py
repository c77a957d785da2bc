"""Random networks whose values are moved to the ends of float64's range, by powers of two."""

import contextlib
import itertools
import math
import random
from dataclasses import replace

import numpy as np
import torch
from soundness import exact
from soundness.networks import (
    EVERY_LAYER,
    NORMS,
    Builder,
    aim,
    descend,
    pick,
    samples,
    specimen,
    tensor,
)
from soundness.trials import MEMORIES, random_positions, short_round
from torch.overrides import TorchFunctionMode

import tightmax as tm
from tightmax import ops
from tightmax.core.budget import Budget
from tightmax.core.constant import Constant
from tightmax.core.options import Options
from tightmax.core.rounding import round_down
from tightmax.core.sets import BoxSet
from tightmax.engines.backward import lower_plane, minimum
from tightmax.engines.plan import Plan
from tightmax.ops.softmax.methods import SoftmaxMethod
from tightmax.search import strategy
from tightmax.search.problem import Problem

FLUSHING = ("never", "always", "at random")
POWERS = (0, 0, 0, 200, 300, 400, 460, 500, 520, 540, 600, 800, 1000, 1015, 1025, 1040, 1070)
# Layers through which a scale passes, so that tiny numbers go on to meet huge ones.
SCALABLE = (
    ("rectifier", "rectifier"),
    ("rectifier", "gate"),
    ("rectifier", "gram"),
    ("softmax", "gram"),
    ("gram",),
    ("attention",),
    ("convolution",),
    ("feed_forward",),
)


class _Flickering(TorchFunctionMode):
    """Each operation flushes or not, as if threads in both modes shared the work."""

    def __init__(self):
        super().__init__()
        self.coin = random.Random(0)

    def __torch_function__(self, function, types, arguments=(), options=None):
        torch.set_flush_denormal(self.coin.random() < 0.5)
        try:
            return function(*arguments, **options or {})
        finally:
            torch.set_flush_denormal(False)


@contextlib.contextmanager
def flushing(when):
    """Subnormal numbers read and written as zero."""
    torch.ones(2**17).sum()  # a worker thread that starts inside would keep the mode
    torch.set_flush_denormal(when == "always")
    try:
        with _Flickering() if when == "at random" else contextlib.nullcontext():
            yield
    finally:
        torch.set_flush_denormal(False)


def times(values, power):
    with np.errstate(over="ignore"):
        return tensor(np.ldexp(np.asarray(values), power))


def _constant(constant, power):
    error = None if constant.error is None else times(constant.error, power)
    return Constant(times(constant.value, power), error)


def random_power(rng, near=0):
    """One that a weight can reach from `near`."""
    while True:
        power = pick(rng, POWERS) * pick(rng, (1, -1)) + near * (rng.random() < 0.3)
        if min(power, power - near) >= -1070 and max(power, power - near) <= 1015:
            return power


class _Rescaler(Builder):
    """A copy of a graph, in which value `v` is `2^powers[v]` times as large."""

    def __init__(self, rng, shape, power):
        super().__init__(torch.zeros(0, *shape, dtype=torch.float64))
        self.rng, self.powers = rng, [power]

    def put(self, op, power, *inputs):
        self.powers.append(power)
        return self.add(op, *inputs)

    def moved(self, x, power):
        while self.powers[x] != power:
            step = min(max(power - self.powers[x], -1070), 1020)
            x = self.put(ops.Scale(Constant(times(1.0, step))), self.powers[x] + step, x)
        return x

    def copy(self, op, *inputs):
        x, own = inputs[0], self.powers[inputs[0]]
        match op:
            case ops.Dense() | ops.Conv():
                power = random_power(self.rng, own)
                return self.put(replace(op, weight=_constant(op.weight, power - own)), power, x)
            case ops.Scale():
                power = random_power(self.rng, own)
                return self.put(ops.Scale(_constant(op.factor, power - own)), power, x)
            case ops.Shift():
                return self.put(ops.Shift(_constant(op.offset, own)), own, x)
            case ops.Add():
                return self.put(op, own, x, self.moved(inputs[1], own))
            case ops.Multiply() | ops.MatMul():
                own = pick(self.rng, (own, random_power(self.rng)))
                x, y = self.moved(x, own), self.moved(inputs[1], pick(self.rng, (0, -own)))
                other = min(max(self.powers[y], -1070 - own), 1010 - own)
                return self.put(op, own + other, x, self.moved(y, other))
            case ops.Square() | ops.Sqrt() | ops.Reciprocal():
                degree = {ops.Square: 2, ops.Sqrt: 0.5, ops.Reciprocal: -1}[type(op)]
                own = 2 * round(min(max(own * degree, -1070), 1010) / degree / 2)
                return self.put(op, int(own * degree), self.moved(x, own))
            case ops.Normalize() if own < 500:
                return self.put(ops.Normalize(max(math.ldexp(op.eps, 2 * own), 5e-324)), 0, x)
            case ops.Relu() | ops.LinearOp():
                return self.put(op, own, x)
        return self.put(op, 0, self.moved(x, 0))


def _region(found, power):
    box, balls = found.region.box, found.region
    ends = times(box.lower, power), times(box.upper, power)
    if isinstance(balls, BoxSet):
        return tm.Box(*ends).input_set(box.lower.shape)
    radius = math.ldexp(balls.radius, power)
    given = replace(found.given, x=times(balls.centre, power), radius=radius, clip=ends)
    return given.input_set(box.lower.shape)


def _is_inside(found, power, point):
    """Rounding to a subnormal number can take a point out of its ball."""
    balls = found.region
    if isinstance(balls, BoxSet):
        return True
    step = abs(exact.exact(point) - exact.exact(times(balls.centre, power)))
    limit = exact.MP.mpf(math.ldexp(balls.radius, power)) ** balls.norm
    return bool(np.all((step**balls.norm).sum(balls.axes) <= limit))


def rescaled(rng):
    """A graph, a region, inputs that attacks reached, and the power of two in each value."""
    layers = pick(rng, (*SCALABLE, *[[pick(rng, EVERY_LAYER) for _ in range(2)]] * 6))
    shape, radius = pick(rng, ((1, 2), (2, 2), (2, 3), (3, 6))), pick(rng, (1e-9, 0.03, 0.3, 1))
    found = specimen(rng, layers, shape, pick(rng, NORMS), radius)
    sides = tensor([[1, 0, 0], [-1, 0, 0]])
    points, _ = descend(
        found.region,
        lambda points: (found.graph.evaluate(points) * sides).sum(1),
        samples(rng, found.region, 2),
        6,
    )
    power = random_power(rng)
    built, places = _Rescaler(rng, shape, power), [0]
    for node in found.graph.nodes:
        places.append(built.copy(node.op, *(places[source] for source in node.inputs)))
    built.moved(built.last, pick(rng, (0, 0, built.powers[-1])))
    inside = [point for point in times(points, power) if _is_inside(found, power, point)]
    return built.graph, _region(found, power), inside, built.powers


def _is_finite(graph):
    constants = (part for node in graph.nodes for part in vars(node.op).values())
    return all(part.value.isfinite().all() for part in constants if isinstance(part, Constant))


def trial(seed):
    """The bounds that miss a true value, and whether the output's bound was a useful one."""
    rng, when = np.random.default_rng(seed), FLUSHING[seed % 3]
    while True:
        graph, region, points, powers = rescaled(rng)
        with contextlib.suppress(ZeroDivisionError, TypeError):  # a shift may have underflowed
            if points and _is_finite(graph):
                traces = [exact.trace(graph, point) for point in points]
                least = min(values[-1][0] for values in traces)
                break
    options = Options(
        attack=False,
        branch=seed % 4 == 0,
        softmax=pick(rng, [None] * 12 + list(SoftmaxMethod)),
    )
    budget = Budget(1e9 * pick(rng, MEMORIES))
    plan = Plan(symbols=pick(rng, (1e6, 30)), tightening=pick(rng, (0, 0, 1e6)))
    step = short_round(plan=plan, certificate_steps=2, branching_seconds=1e-3)
    problem = Problem(graph, region, ((0,),), goal=aim(math.inf))
    with flushing(when):
        progress = strategy.solve(problem, options, budget, (step,))
    certified = float(progress.certified[0])
    faults = ["the search passed a true value"] if certified > least else []
    # A test for subnormal numbers can change its answer between two operations.
    if "failed" in progress.obstacle and when != "at random":
        faults.append(progress.obstacle)
    if progress.enclosure is not None:
        faults += _misses(rng, progress.enclosure, traces, powers, when)
    return faults, least - certified < exact.MP.ldexp(100, powers[-1])


def _misses(rng, enclosure, traces, powers, when):
    """Each value's range, and planes below it for weights of any size."""
    faults = []
    for value, box in enumerate(enclosure.boxes):
        if any(exact.escapes(box, values[value]) for values in traces):
            faults.append(f"the range of value {value} misses it")
        power = pick(rng, (min(-powers[value], 1015), random_power(rng)))
        row = times(rng.normal(size=box.lower.shape), power)
        weights = torch.stack([row, -row])
        with flushing(when):
            claims = list(_claims(rng, enclosure, value, weights))
        for (slopes, offset), side, values in itertools.product(claims, (0, 1), traces):
            plane = sum(exact.dot(slope[side], values[source]) for source, slope in slopes)
            plane = exact.MP.mpf(float(offset[side])) + plane
            if exact.MP.isfinite(plane) and exact.dot(weights[side], values[value]) < plane:
                faults.append(f"a plane is above value {value}")
    return faults


def _claims(rng, enclosure, value, weights):
    """Slopes by value, and an offset: for the node alone, for the input, and for the region."""
    objective = {value: weights}
    if value:
        planes = enclosure.relaxations[value - 1].lower(weights)
        sources = enclosure.graph.nodes[value - 1].inputs
        offset = round_down(planes.offset.expand(2) - enclosure.underflow[value])
        yield list(zip(sources, planes.slopes, strict=True)), offset
    if rng.random() < 0.3:
        positions = pick(rng, (None, random_positions(rng, enclosure, objective)))
        slope, offset = lower_plane(enclosure, objective, positions)
        yield [(0, slope)], offset
        yield [], minimum(enclosure.region, slope, offset)
