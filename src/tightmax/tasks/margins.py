"""From a network and inequalities to rows that are above zero wherever an inequality fails.

Behind a final softmax, the rows are those with the same sign that are easiest to bound.
`p_a − p_b` becomes `z_a − z_b`, and `Σ w_k p_k − c` becomes `Σ (w_k − c)·exp(z_k − z_a)`.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache

import torch
from torch import Tensor

from tightmax.core.graph import Graph
from tightmax.core.properties import Inequality
from tightmax.core.rounding import LIBRARY_ULPS, round_down, round_up
from tightmax.engines.backward import lower_bounds
from tightmax.engines.intervals import interval_bounds
from tightmax.graph.extension import Extension, Form, exact, split_head
from tightmax.ops import Exp, LogSoftmax, Shift, Softmax
from tightmax.search.problem import Progress

ONE = Fraction(1)


@dataclass(frozen=True, eq=False)
class Rows:
    """`direct` gives each inequality's left side less its right, and `graph` has the same signs.

    Where they differ, `anchors` holds each row's class `a`, and `logits` the value of `z`.
    """

    inequalities: tuple[Inequality, ...]
    direct: Graph
    graph: Graph
    anchors: tuple[int, ...] = ()
    logits: int = 0

    @classmethod
    def of(cls, network: Graph, inequalities: Sequence[Inequality]) -> Rows:
        rows = tuple(inequalities)
        direct, (logits, head) = _direct(network, rows), split_head(network)
        if isinstance(head, LogSoftmax) and all(map(_is_comparison, rows)):
            return cls(rows, direct, _direct(logits, rows))
        if not isinstance(head, Softmax) or any(row.inputs for row in rows):
            return cls(rows, direct, direct)
        anchors = tuple(_anchor(row, math.prod(network.output_shape)) for row in rows)
        return cls(rows, direct, _on_logits(logits, rows, anchors), anchors, len(logits.nodes))

    def direct_bounds(self, progress: Progress) -> list[float]:
        """A bound on each clause's largest row of `direct`, from that on `graph`."""
        if not self.anchors:
            return progress.certified
        least = cache(lambda anchor: self._least_probability(anchor, progress))
        return [
            min(self._direct_row(row, bound, least) for row in clause)
            for clause, bound in zip(progress.problem.clauses, progress.certified, strict=True)
        ]

    def _direct_row(self, row: int, bound: float, least: Callable[[int], float]) -> float:
        """`p_a` times the other row. `p_a − p_b` is also `(p_a + p_b)·tanh((z_a − z_b)/2)`."""
        inequality, scaled = self.inequalities[row], torch.tensor(bound, dtype=torch.float64)
        weights = [Fraction(0), *inequality.outputs.values()]
        share = 1.0 if bound <= 0 else least(self.anchors[row])
        if _is_comparison(inequality):
            size = float(max(weights))
            scaled = round_down(scaled / size)
            scaled = size * ((scaled / 2).tanh() if bound <= 0 else -(-scaled).expm1())
        found = float(round_down(share * scaled, 4 * LIBRARY_ULPS))
        floor = math.nextafter(float(min(weights) - inequality.bound), -math.inf)
        return max(found, floor, 0.0 if bound > 0 else -math.inf)

    def _least_probability(self, anchor: int, progress: Progress) -> float:
        enclosure, graph = progress.enclosure, progress.problem.graph
        if enclosure is None:  # intervals were enough
            logits = replace(graph, nodes=graph.nodes[: self.logits])
            box = interval_bounds(logits, progress.problem.region.box)
        else:
            box = enclosure.boxes[self.logits]
        gaps = box.lower.flatten()[anchor] - box.upper.flatten()
        if enclosure is not None and len(gaps) * enclosure.entries <= 2**24:
            eye = torch.eye(len(gaps), dtype=gaps.dtype, device=gaps.device)
            rows = (eye[anchor] - eye).reshape(-1, *box.lower.shape)
            gaps = torch.fmax(gaps, lower_bounds(enclosure, {self.logits: rows}))
        gaps = round_down(gaps)
        gaps[anchor] = 0
        return float(
            1 / round_up((-gaps).exp().sum(), len(gaps) + LIBRARY_ULPS).nan_to_num(math.inf)
        )


def _is_comparison(row: Inequality) -> bool:
    weights = list(row.outputs.values())
    return len(weights) == 2 and weights[0] == -weights[1] != 0 and not row.inputs and not row.bound


def _anchor(row: Inequality, classes: int) -> int:
    """The class that a comparison favours, or else the one whose weight stands out."""
    if _is_comparison(row):
        return max(row.outputs, key=row.outputs.__getitem__)
    weights = [row.outputs.get(k, Fraction(0)) for k in range(classes)]
    usual = statistics.median(weights)
    return max(range(classes), key=lambda k: abs(weights[k] - usual))


def _direct(network: Graph, rows: Sequence[Inequality]) -> Graph:
    built = Extension(network.input_shape)
    parts = [built.forms(built.include(network), [row.outputs for row in rows])]
    if any(row.inputs for row in rows):
        parts.append(built.forms(0, [row.inputs for row in rows]))
    total = built.total(parts)
    if any(row.bound for row in rows):
        built.add(Shift(exact([-row.bound for row in rows])), total)
    return built.graph


def _on_logits(logits: Graph, rows: Sequence[Inequality], anchors: Sequence[int]) -> Graph:
    built, classes = Extension(logits.input_shape), math.prod(logits.output_shape)
    z, parts = built.include(logits), []
    compared = [_is_comparison(row) for row in rows]
    if any(compared):
        parts.append(
            built.forms(z, [r.outputs if c else {} for r, c in zip(rows, compared, strict=True)])
        )
    used = sorted({a for a, c in zip(anchors, compared, strict=True) if not c})
    if used:
        odds = built.add(Exp(), built.forms(z, [f for a in used for f in differences(a, classes)]))
        forms: list[Form] = [
            {}
            if c
            else {
                used.index(a) * classes + k: r.outputs.get(k, 0) - r.bound for k in range(classes)
            }
            for r, a, c in zip(rows, anchors, compared, strict=True)
        ]
        parts.append(built.forms(odds, forms))
    built.total(parts)
    return built.graph


def differences(anchor: int, classes: int) -> list[Form]:
    """`z_k − z_anchor`, for every class."""
    return [{} if k == anchor else {k: ONE, anchor: -ONE} for k in range(classes)]


def is_impossible(
    row: Inequality, inputs: tuple[Tensor, Tensor], outputs: tuple[Tensor, Tensor]
) -> bool:
    """Whether it fails on these flat ranges, in exact arithmetic: this can decide a tie."""
    least = Fraction(0)
    for weights, (lower, upper) in ((row.inputs, inputs), (row.outputs, outputs)):
        for index, weight in weights.items():
            end = float((lower if weight > 0 else upper)[index])
            if not math.isfinite(end):
                return False
            least += weight * Fraction(end)
    return least >= row.bound if row.strict else least > row.bound
