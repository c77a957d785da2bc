"""A few small uses of each operator, and the inputs on which to bound them."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from soundness.networks import ACTIVATIONS, NEED_POSITIVE, Builder, enclosed, tensor

import tightmax as tm
from tightmax import ops
from tightmax.core.budget import USUAL, Budget
from tightmax.core.constant import Constant
from tightmax.core.graph import Graph
from tightmax.core.sets import InputSet
from tightmax.ops.nonlinear import Ranges, Relaxed
from tightmax.ops.softmax.methods import SoftmaxMethod

# The size of the centres, and that of the radii.
ORDINARY = [(1, 0), (1, 1e-13), (1, 1e-7), (1, 1e-2), (1, 0.5), (3, 4), (1, 60)]
EXTREME = [(1e-200, 1e-200), (1e-30, 1e-32), (300, 0.1), (1e9, 1e9), (1e90, 1e85), (1e200, 1e190)]


@dataclass(frozen=True)
class Memory:
    """In bytes. With none, the inputs carry balls and no symbols; the operator has no matrices."""

    inputs: float = USUAL
    operator: float = USUAL


AMPLE = Memory()
SHORT = {
    "no matrices": Memory(operator=0),
    "no symbols": Memory(inputs=0),
    "neither": Memory(0, 0),
}


@dataclass(frozen=True, eq=False)
class Case:
    """`sign` is that of the first input, if it must have one."""

    op: ops.Op
    shapes: tuple[tuple[int, ...], ...]
    note: str = ""
    sign: int = 0
    softmax: str | None = None

    def __str__(self):
        return f"{type(self.op).__name__} {self.note or self.softmax or ''}".strip()


def _constant(*shape, inexact=False):
    value = tensor(np.random.default_rng(len(shape)).normal(size=shape))
    return Constant(value, 1e-6 * value.abs() if inexact else None)


ROWS = ((2, 3),)
MASK = torch.tensor([[True, False, True], [False, False, False], [False, True, False]])
CASES = [
    Case(ops.Reshape((2, 3), (3, 1, 2)), ROWS),
    Case(ops.Permute((2, 0, 1)), ((2, 3, 2),)),
    Case(ops.Gather(1, torch.tensor([2, 0]), 3), ROWS),
    Case(ops.Gather(0, torch.tensor([1, 1, 0, 1]), 2), ROWS, "with repeats"),
    Case(ops.Scatter(1, torch.tensor([4, 0, 2]), 5), ROWS),
    Case(ops.Sum(0, 40), ((40, 2),)),
    Case(ops.Add(), ROWS * 2),
    Case(ops.Shift(_constant(3)), ROWS),
    Case(ops.Shift(_constant(2, 1, inexact=True)), ROWS, "inexact"),
    Case(ops.Scale(_constant(3)), ROWS),
    Case(ops.Scale(_constant(2, 1, inexact=True)), ROWS, "inexact"),
    Case(ops.Dense(_constant(30, 2)), ((30,),)),
    Case(ops.Dense(_constant(2, 3, 2, inexact=True)), ((2, 2, 3),), "batched, inexact"),
    Case(ops.Centre(), ROWS),
    Case(ops.Centre(), ((2, 1),), "of one"),
    Case(
        ops.Conv(_constant(2, 2, 2, inexact=True), (1, 2, 6), (3,), (0,), (2,)),
        ((1, 2, 6),),
        "dilated, inexact",
    ),
    Case(
        ops.Conv(_constant(4, 1, 2, 2), (1, 2, 3, 2), (2, 1), (1, 0), (1, 1), 2),
        ((1, 2, 3, 2),),
        "grouped",
    ),
    *(Case(kind(), ((4,),), sign=int(kind in NEED_POSITIVE)) for kind in ACTIVATIONS),
    Case(ops.Reciprocal(), ((4,),), "negative", sign=-1),
    Case(ops.Multiply(), ((2, 2), (2, 2))),
    Case(ops.MatMul(), ((2, 1, 2), (2, 2, 2))),
    Case(ops.MatMul(), ((2, 3), (3, 2)), "mixture", sign=1),
    Case(ops.MatMul(), ((2, 1), (1, 1)), "mixture of one", sign=1),
    Case(ops.Softmax(), ROWS),
    Case(ops.Softmax(MASK), ((3, 3),), "masked"),
    *(Case(ops.Softmax(MASK), ((3, 3),), softmax=str(method)) for method in SoftmaxMethod),
    Case(ops.LogSoftmax(), ROWS),
    Case(ops.Normalize(1e-5), ROWS),
    Case(ops.Normalize(0.5), ((2, 1),), "of one"),
    Case(ops.Normalize(0.0), ((1, 4),), "no epsilon", sign=1),
]
LINEAR = [case for case in CASES if isinstance(case.op, ops.LinearOp)]
NONLINEAR = [case for case in CASES if isinstance(case.op, ops.NonlinearOp)]


def centres(rng, case, size, radii):
    """One for each input, far enough from zero if the input needs a sign."""
    found = [size * rng.normal(size=shape) for shape in case.shapes]
    if case.sign:
        found[0] = case.sign * (np.abs(found[0]) + 1.01 * radii[0] + 0.2 * size + 1e-140)
    return found


@dataclass(frozen=True, eq=False)
class Relaxing:
    """A graph that ends in one case's operator, and what the forward pass made of that."""

    graph: Graph
    region: InputSet
    inputs: tuple[Ranges, ...]
    relaxed: Relaxed

    @property
    def sources(self):
        return self.graph.nodes[-1].inputs


@dataclass(frozen=True, eq=False)
class _Watched(ops.NonlinearOp):
    """An operator that notes what the forward pass gave it, and what it answered."""

    op: ops.NonlinearOp
    budget: Budget
    seen: list = field(default_factory=list)

    @property
    def mixes(self):
        return self.op.mixes

    def evaluate(self, *inputs):
        return self.op.evaluate(*inputs)

    def interval(self, *inputs):
        return self.op.interval(*inputs)

    def influence(self, position, marks):
        return self.op.influence(position, marks)

    def is_defined_on(self, *inputs):
        return self.op.is_defined_on(*inputs)

    def relax(self, *inputs, options, budget):
        self.seen.append((inputs, self.op.relax(*inputs, options=options, budget=self.budget)))
        return self.seen[-1][1]


def relaxing(rng, case, size, radius, symbols, memory=AMPLE):
    """The inputs fill a box if `symbols` is 0, and share that many otherwise: 2 are a disc."""
    counts = [math.prod(shape) for shape in case.shapes]
    generators = [radius * rng.normal(size=(symbols or 1, *shape)) for shape in case.shapes]
    radii = [np.abs(own).sum(0) for own in generators]
    middles = centres(rng, case, size, radii)
    if symbols:
        given = tm.Ball(np.zeros(symbols), 1, 2 if symbols == 2 else math.inf)
    else:
        middle, reach = (np.concatenate([x.ravel() for x in xs]) for xs in (middles, radii))
        given = tm.Box(middle - reach, middle + reach)
    region = given.input_set((symbols or sum(counts),))
    built, sources = Builder(region.centre[None]), []
    places = torch.arange(sum(counts)).split(counts)
    for place, own, middle in zip(places, generators, middles, strict=True):
        if symbols:
            x = built.add(ops.Dense(Constant(tensor(own).flatten(1))), 0)
            x = built.add(ops.Shift(Constant(tensor(middle).flatten())), x)
        else:
            x = built.add(ops.Gather(0, place, sum(counts)), 0)
        sources.append(built.reshape(x, *middle.shape))
    built.add(case.op, *sources)
    watched = _Watched(case.op, Budget(memory.operator))
    *nodes, last = built.graph.nodes
    graph = replace(built.graph, nodes=(*nodes, replace(last, op=watched)))
    enclosed(graph, region, memory=memory.inputs, softmax=case.softmax)
    return Relaxing(built.graph, region, *watched.seen[-1])
