"""One trial: a random network, a claim that is false at a planted input, and the verifier's answer.

The planted input is where an attack ended, so the claim is as nearly true as we can make it.
"""

import contextlib
import functools
import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from unittest import mock

import numpy as np
import torch
from soundness import exact, writing
from soundness.clock import counted_branching
from soundness.networks import (
    as_network,
    descend,
    pick,
    random_specimen,
    samples,
    tensor,
)

import tightmax as tm
from tightmax import ops
from tightmax.core.budget import Budget
from tightmax.core.interval import Interval
from tightmax.core.options import Options
from tightmax.core.properties import Case, Inequality, Property, Variable
from tightmax.core.tensors import cast
from tightmax.engines import tuning
from tightmax.engines.backward import lower_plane
from tightmax.engines.forward.packed_products import PackedProduct
from tightmax.engines.forward.zonotope import Zonotope
from tightmax.engines.plan import EFFORTS, Plan
from tightmax.engines.tuning import starting_positions
from tightmax.ops import deferred_errors
from tightmax.ops.nonlinear import NonlinearOp, unit_rows
from tightmax.ops.softmax.methods import SoftmaxMethod
from tightmax.ops.tangents import RankOne
from tightmax.search import input_splitting, strategy
from tightmax.search.condensed import unit_splitting
from tightmax.tasks import questions, verify
from tightmax.tasks.screening import proved_together

STAGES = {
    "errors deferred by bands": (deferred_errors, "by_band"),
    "errors deferred by parabolas": (deferred_errors, "by_parabolas"),
    "a packed product": (PackedProduct, "factors"),
    "a packed product without room": (PackedProduct, "without_symbols"),
    "symbols given up": (Zonotope, "without_symbols"),
    "balls through a dense layer": (ops.Dense, "on_balls"),
    "balls through a tangent": (RankOne, "on_balls"),
    "the lengths of rows": (Zonotope, "row_length"),
    "a batch of regions": (torch, "vmap"),
    "tuning": (tuning, "tuned_positions"),
    "condensing": (strategy, "condense"),
    "monotone fixing": (strategy, "fix_monotone_inputs"),
    "semidefinite bound": (strategy, "certified_bound"),
    "unit splitting": (unit_splitting.UnitSplitting, "run"),
    "a decomposed graph": (strategy, "decomposed"),
    "input splitting": (input_splitting.InputSplitting, "run"),
}
WEIGHTS = (Fraction(1), Fraction(-1), Fraction(2), Fraction(-1, 3), Fraction(1, 10))
# One trial in this many goes on to the condensed problem and to branching.
DEEP_EVERY = 8
# One in this many is also bounded in a batch with other regions.
BATCH_EVERY = 9
# In gigabytes: ample, and then from too little for matrices down to too little for any symbol.
MEMORIES = (1.5, 1.5, 1.5, 1.5, 1e-4, 3e-5, 1e-5, 3e-6, 1e-7)
# By a seed's remainder, the reader that its network comes through. The others are given as graphs.
READERS = ("PyTorch", "ONNX", "ONNX", *[None] * 8)


@dataclass
class Outcome:
    """`faults` are wrong answers. A `crash` only costs a verdict, as does a `refusal` to load."""

    faults: list[str] = field(default_factory=list)
    crash: str = ""
    task: str = "verdict"
    reader: str | None = None
    refusal: str = ""
    stages: set[str] = field(default_factory=set)
    operators: set[str] = field(default_factory=set)
    gap: float = math.inf  # from the certified margin up to the planted one, relative to the output


def short_round(**changes):
    """A round of the search that takes a few steps of everything."""
    steps = {"plan": replace(EFFORTS[2], tuning_steps=2), "certificate_steps": 6}
    return replace(strategy.ROUNDS[1], **steps | changes)


@contextlib.contextmanager
def short_search(*rounds):
    """Make `tm.verify` run these rounds alone. Yields the list of its searches' progress."""
    seen = []

    def solve(problem, options, budget, *_):
        seen.append(strategy.solve(problem, options, budget, rounds))
        return seen[-1]

    paces = {name: unit_splitting.Pace(5, 0.3) for name in ("ROOT", "CHILD", "LEAF")}
    with (
        mock.patch.object(verify, "solve", solve),
        mock.patch.multiple(unit_splitting, **paces),
        mock.patch.object(strategy, "WORTH_DOUBLING", 0.5),
        counted_branching(2),
    ):
        yield seen


@contextlib.contextmanager
def noting(stages):
    def noted(name, function):
        @functools.wraps(function)
        def call(*arguments, **options):
            found = function(*arguments, **options)
            if found is not None or name.endswith("splitting"):
                stages.add(name)
            return found

        return call

    with contextlib.ExitStack() as stack:
        for name, (owner, attribute) in STAGES.items():
            wrapped = noted(name, getattr(owner, attribute))
            stack.enter_context(mock.patch.object(owner, attribute, wrapped))
        yield


def random_positions(rng, enclosure, objective):
    starts = starting_positions(enclosure, objective)
    return {v: tensor(rng.uniform(-0.2, 1.2, s.shape)).clamp(0, 1) for v, s in starts.items()}


def _planes(rng, enclosure):
    """Batches of claims `Σ form[v]·value v ≥ offset`: for the whole graph, then for each node."""
    graph, last = enclosure.graph, len(enclosure.graph.nodes)
    weights = tensor(rng.normal(size=(4, *graph.output_shape)))
    positions = random_positions(rng, enclosure, {last: weights})
    slope, offset = lower_plane(enclosure, {last: weights}, positions)
    yield [(last, weights), (0, -slope)], offset
    for value in range(1, last + 1):
        node, like = graph.nodes[value - 1], enclosure.boxes[value].lower
        if isinstance(node.op, NonlinearOp):
            rows = unit_rows(torch.tensor(rng.integers(like.numel(), size=4)), like)
            weights = torch.cat([rows, -rows])
            planes = enclosure.relaxations[value - 1].lower(weights)
            slopes = zip(node.inputs, (-slope for slope in planes.slopes), strict=True)
            yield [(value, weights), *slopes], planes.offset


def misses(rng, enclosure, points):
    """The ranges and planes that miss a value at one of these points.

    Floats pick the most suspect point, and exact arithmetic judges it and the first.
    """
    values = [value.reshape(len(points), -1) for value in enclosure.graph.trace(points)]
    planes = list(_planes(rng, enclosure))
    excess = [
        offset - sum(values[v] @ rows.reshape(len(rows), -1).T for v, rows in form)
        for form, offset in planes
    ]
    for box, value in zip(enclosure.boxes, values, strict=True):
        excess.append(torch.maximum(box.lower.flatten() - value, value - box.upper.flatten()))
    worst, suspect = torch.cat(excess, 1).nan_to_num(-1).amax(1).max(0)
    found = []
    for point in points[sorted({0, int(suspect) * bool(worst > 0)})]:
        true = exact.trace(enclosure.graph, point)
        for value, box in enumerate(enclosure.boxes):
            if exact.escapes(box, true[value]):
                found.append(f"the range of value {value} misses it")
        for form, offset in planes:
            for row, least in enumerate(offset.tolist()):
                total = sum(exact.dot(rows[row], true[v]) for v, rows in form)
                if math.isfinite(least) and exact.MP.isfinite(total) and total < least:
                    found.append(f"a plane is above value {form[0][0]}")
    return found


def _random_row(rng, inputs):
    """An inequality, with its bound yet to be set."""
    classes = rng.permutation(3).tolist()
    if rng.random() < 0.3:
        return Inequality({classes[0]: Fraction(1), classes[1]: Fraction(-1)}, {}, Fraction(0))
    outputs = {k: pick(rng, WEIGHTS) for k in classes[: rng.integers(1, 4)]}
    own = {int(rng.integers(inputs)): pick(rng, WEIGHTS)} if rng.random() < 0.15 else {}
    return Inequality(outputs, own, Fraction(0), strict=rng.random() < 0.3)


def _left_side(row, x, y):
    """Exactly, and the size of its terms."""
    terms = [weight * exact.as_fraction(y[k]) for k, weight in row.outputs.items()]
    terms += [weight * exact.as_fraction(x.flat[i]) for i, weight in row.inputs.items()]
    return sum(terms), sum(map(abs, terms))


def _attacked(rng, found, row, steps):
    """Points of the region, the first of which has the least left side."""
    on_outputs, on_inputs = (
        tensor([float(form.get(k, 0)) for k in range(size)])
        for form, size in ((row.outputs, 3), (row.inputs, found.region.centre.numel()))
    )

    def losses(points):
        return found.graph.evaluate(points) @ on_outputs + points.flatten(1) @ on_inputs

    points, reached = descend(found.region, losses, samples(rng, found.region, 12), steps)
    return torch.cat([points[reached.argsort()], samples(rng, found.region, 24)])


def box_property(region, *cases):
    """About three outputs. Each case is some clauses, on the region's box."""
    ends = [end.flatten().numpy() for end in (region.box.lower, region.box.upper)]
    declared = Variable("X", "real", (len(ends[0]),)), Variable("Y", "real", (3,))
    stated = tuple(Case(*ends, *ends, tuple(clauses)) for clauses in cases)
    return Property(stated, *declared, "planted", "1.0")


def _false_claim(rng, found, steps):
    """The arguments of `tm.verify`, the attack's points, the planted margin and its scale."""
    is_box, size = isinstance(found.given, tm.Box), found.region.centre.numel()
    label = int(rng.integers(3))
    first = _random_row(rng, size) if is_box else Inequality({label: Fraction(1)}, {}, Fraction(0))
    points = _attacked(rng, found, first, steps)
    x, *_, y = exact.trace(found.graph, points[0])
    left, scale = _left_side(first, x, y)
    # Far above the error of the exact evaluation, and far below that of a float.
    hair = scale / 2**150 + Fraction(1, 2**1100)
    if not is_box:
        level = math.nextafter(float(left + hair), math.inf)
        claim = {"spec": found.given, "label": label, "at_least": level}
        return claim, points, left - Fraction(level), scale
    rows = [first, *(_random_row(rng, size) for _ in range(pick(rng, (0, 0, 0, 1, 2))))]
    lefts = [_left_side(row, x, y)[0] for row in rows]
    # A comparison that already holds stays one, since those take their own way past a softmax.
    clause = tuple(
        row if own < -hair and rng.random() < 0.3 else replace(row, bound=own + hair)
        for row, own in zip(rows, lefts, strict=True)
    )
    others = [(_random_row(rng, size),) for _ in range(pick(rng, (0, 0, 0, 1)))]
    spec = box_property(found.region, (clause, *others))
    margin = max(own - row.bound for row, own in zip(clause, lefts, strict=True))
    return {"spec": spec}, points, margin, scale


def _batch_faults(rng, found, claim, worst, options):
    """The region among smaller ones, for which the claim may well be true."""
    net, regions = as_network(found.graph), [found.given]
    for share in (pick(rng, (0, 1e-6, 0.1)), 0.5):
        if isinstance(found.given, tm.Box):
            ends = found.region.inner
            regions.append(tm.Box(ends.lower, ends.lower.lerp(ends.upper, share)))
        else:
            regions.append(replace(found.given, radius=share * found.given.radius))
    place = int(rng.integers(3))
    regions.insert(place, regions.pop(0))
    sets = [region.input_set(net.input_shape) for region in regions]
    options = options | {"memory": pick(rng, (1.5, 1.5, 3e-3))}
    faults, together = [], tm.bounds(net, regions, effort=1, **options)
    for number, region in enumerate(sets):
        point = worst if number == place else samples(rng, region, 1)[0]
        box = Interval(together.lower[number], together.upper[number])
        if exact.escapes(box, exact.trace(found.graph, point)[-1]):
            faults.append("a range from a batch misses its value")
    if "label" in claim:
        question = questions.about_label(net, found.given, claim["label"], claim["at_least"])
    else:
        (question,) = questions.about_property(net, claim["spec"])
    asked = [replace(question, region=region) for region in sets]
    if place in dict(proved_together(asked, Options(**options), Budget(1e9 * options["memory"]))):
        faults.append("a false claim was proved in a batch")
    return faults


def run_trial(seed, device="cpu"):
    rng, outcome, deep = np.random.default_rng(seed), Outcome(), seed % DEEP_EVERY == 0
    outcome.reader = READERS[seed % len(READERS)]
    while True:
        found = random_specimen(rng)
        if outcome.reader:
            dtype = pick(rng, (torch.float32, torch.float64))
            found = replace(found, graph=writing.as_stored(found.graph, dtype))
            if not writing.runs_in(found.graph, dtype, samples(rng, found.region, 4)):
                continue
        with contextlib.suppress(OverflowError):  # the claim's numbers must be floats
            claim, points, margin, scale = _false_claim(rng, found, 20 if deep else 2)
            scale = float(4 * scale) / 4
            break
    outcome.operators = {type(node.op).__name__ for node in found.graph.nodes}
    options = {
        "softmax": pick(rng, [None] * 12 + list(SoftmaxMethod)),
        "memory": pick(rng, MEMORIES),
        "device": device,
    }
    plan = Plan(
        symbols=pick(rng, (1e6, 1e6, 100)),
        tightening=pick(rng, (0, 0, 0, 1e6)),
        tightening_steps=int(deep),
        tuning_steps=2 * deep,
    )
    step = short_round(plan=plan, units=pick(rng, (4, 30, 200)))
    rounds = [step, replace(step, decomposed=True)][: 1 + (deep and rng.random() < 0.3)]
    net = as_network(found.graph)
    if outcome.reader:
        try:
            net = writing.read_back(found.graph, outcome.reader, points[0].to(dtype))
        except tm.InputError as error:
            return replace(outcome, refusal=str(error))
    with noting(outcome.stages), short_search(*rounds) as searches:
        result = tm.verify(net, **claim, attack=False, branch=deep, **options)
    certified = result.margins[0].certified
    if result.verdict == "proved":
        outcome.faults.append("a false claim was proved")
    if not certified <= margin:
        outcome.faults.append(f"the margin {certified} is above the true {float(margin)}")
    outcome.gap = (float(margin) - certified) / (scale or 1.0)
    for progress in searches:
        if "failed" in progress.obstacle:
            outcome.crash = progress.obstacle
        if progress.enclosure is not None:
            outcome.faults += misses(rng, cast(progress.enclosure, None, "cpu"), points)
    if seed % BATCH_EVERY == 0:
        with noting(outcome.stages):
            outcome.faults += _batch_faults(rng, found, claim, points[0], options)
    return outcome
