"""From a network and inequalities to rows that are above zero wherever an inequality fails.

Behind a final softmax, the rows are those with the same sign that are easiest to bound.
`p_a − p_b` becomes `z_a − z_b`, and `Σ w_k p_k − c` becomes `Σ (w_k − c)·exp(z_k − z_a)`.
"""

import contextlib
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from tightmax.core.constant import Constant
from tightmax.core.graph import Graph
from tightmax.core.options import Deadline
from tightmax.core.properties import Inequality, Rivals
from tightmax.core.rounding import LIBRARY_ULPS, TINY, round_down, round_up
from tightmax.core.sets import InputSet
from tightmax.core.tensors import cast
from tightmax.engines.backward import Enclosure, lower_bounds
from tightmax.engines.intervals import Undefined, interval_bounds
from tightmax.graph.extension import Extension, Form, exact, pieces, split_head
from tightmax.ops import Exp, LogSoftmax, Shift, Softmax

# Work on every pair of a row and a class, or of a row and a point, stops at this many pairs.
MAX_PAIRS = 2**20
# The numbers that may pass through an enclosure, only to sharpen the margins that are reported.
MAX_SHARPENING = 2**24


@dataclass(frozen=True, eq=False)
class _Head:
    logits: Graph
    pairs: Tensor  # each row's classes `a` and `b`; `b = a` if it is no comparison
    depths: Tensor  # how far below zero each row can go, which is a comparison's weight


@dataclass(frozen=True, eq=False)
class Rows:
    """`direct` gives each inequality's left side less its right, and `graph` has the same signs.

    Where their values differ, `head` has the means to convert a margin. The methods take `members`,
    which lists the rows of each clause, and their results are on the CPU.
    """

    direct: Graph
    graph: Graph
    head: _Head | None = None

    @classmethod
    def of(cls, network: Graph, rows: Sequence[Inequality]) -> Rows:
        classes = math.prod(network.output_shape)
        (logits, head), forms = split_head(network), Extension((classes,))
        forms.forms(0, [row.outputs for row in rows])
        direct, compared = _direct(network, forms.graph, rows), list(map(_compared, rows))
        others = None in compared
        if isinstance(head, LogSoftmax) and not others:
            return cls(direct, _direct(logits, forms.graph))
        too_many = others and len(rows) > max(1, MAX_PAIRS // classes)
        if not isinstance(head, Softmax) or too_many or any(row.inputs for row in rows):
            return cls(direct, direct)
        pairs = [p or (_anchor(row, classes),) * 2 for row, p in zip(rows, compared, strict=True)]
        graph = _on_logits(logits, rows, pairs) if others else _direct(logits, forms.graph)
        depths = exact([row.bound - min((0, *row.outputs.values())) for row in rows]).value
        return cls(direct, graph, _Head(logits, torch.tensor(pairs), depths))

    @classmethod
    def against(cls, network: Graph, rivals: Rivals) -> Rows:
        """`of` on the rivals' inequalities, without making them."""
        (logits, head), forms = split_head(network), Extension((rivals.classes,))
        place, ones = torch.arange(len(rivals)), torch.ones(len(rivals), dtype=torch.float64)
        pairs = torch.stack([0 * place + rivals.label, place + (place >= rivals.label)], 1)
        forms.weighted(0, pairs, Constant(torch.stack([ones, -ones], 1)))
        found = _Head(logits, pairs, ones) if isinstance(head, Softmax) else None
        return cls(_direct(network, forms.graph), _direct(logits, forms.graph), found)

    def direct_attacks(
        self, attacked: Tensor, members: Tensor, points: Tensor, deadline: Deadline
    ) -> Tensor:
        """Each attacked clause's least margin in `direct` at `points`.

        The last points are left out if time is short or the rows are many: put the nearest first.
        """
        attacked, members = attacked.cpu(), members.cpu()
        if self.head is None:
            return attacked
        least = torch.full_like(attacked, math.inf)
        for piece in pieces(self.direct, points[: max(1, MAX_PAIRS // members.numel())].cpu()):
            margins = self.direct.evaluate(piece.double())[:, members].amax(2)
            least = least.minimum(margins.where(~margins.isnan(), math.inf).amin(0))
            if deadline.remaining <= 0:
                break
        return least.where(attacked < math.inf, math.inf)

    def direct_bounds(
        self, certified: Tensor, members: Tensor, region: InputSet, enclosure: Enclosure | None
    ) -> Tensor:
        """A bound on each clause's largest row of `direct`, from that on `graph`.

        A row is `p_a` times the other row. `p_a − p_b` is also `(p_a + p_b)·tanh((z_a − z_b)/2)`.
        """
        if (head := self.head) is None:
            return certified.cpu()
        bound, members = certified.cpu()[:, None], members.cpu()
        (a, b), depth = head.pairs[members].unbind(2), head.depths[members]
        gap, positive = round_down(bound / depth), bound > 0
        # Of a clause with several rows, it is not known which one reaches the bound.
        known = (a != b) & (members == members[:, :1]).all(1, keepdim=True)
        known &= (depth > TINY) & (gap < math.inf)
        anchors, gaps = a[positive[:, 0]].unique(), (a[known], b[known], gap[known])
        least = _least_probabilities(head.logits, anchors, gaps, region, enclosure)
        odds = depth * torch.where(positive, -(-gap).expm1(), (gap / 2).tanh())
        found = least[a].where(positive, 1.0) * odds.where(a != b, bound)
        floor = (-depth).nextafter(depth.new_tensor(-math.inf))
        found = round_down(found, 4 * LIBRARY_ULPS).fmax(floor)
        return found.relu().where(positive, found).amin(1)


def _least_probabilities(
    logits: Graph,
    anchors: Tensor,
    known: tuple[Tensor, Tensor, Tensor],
    region: InputSet,
    enclosure: Enclosure | None,
) -> Tensor:
    """A floor on each class's probability, which is 0 but for as many `anchors` as are cheap.

    `known` lists classes `a` and `b`, and a lower bound on `z_a − z_b`.
    """
    (a, b, gap), classes, z = known, math.prod(logits.output_shape), len(logits.nodes)
    anchors = anchors[: max(1, MAX_PAIRS // classes)]
    gaps, own = gap.new_full((len(anchors), classes), -math.inf), anchors[:, None]
    used = torch.isin(a, anchors)
    gaps[torch.searchsorted(anchors, a[used]), b[used]] = gap[used]
    if gaps.scatter_(1, own, 0).isinf().any() or enclosure:
        with contextlib.suppress(Undefined):
            box = (
                enclosure.boxes[z]
                if enclosure
                else interval_bounds(logits, cast(region.box, None, "cpu"))
            )
            gaps = gaps.fmax(round_down(box.lower.flatten().cpu()[own] - box.upper.flatten().cpu()))
    if enclosure:
        largest_odds = gaps.scatter(1, own, math.inf).flatten().argsort()
        for chosen in pieces(enclosure.graph, largest_odds[: MAX_SHARPENING // enclosure.entries]):
            rows = gaps.new_zeros(len(chosen), classes).scatter_(1, own[chosen // classes], 1)
            rows[torch.arange(len(chosen)), chosen % classes] -= 1
            rows = rows.reshape(-1, *logits.output_shape).to(box.lower)
            gaps.put_(chosen, gaps.take(chosen).fmax(lower_bounds(enclosure, {z: rows}).cpu()))
    totals = round_up((-gaps.scatter(1, own, 0)).exp().sum(1), classes + LIBRARY_ULPS)
    return gap.new_zeros(classes).put_(anchors, 1 / totals.nan_to_num(math.inf))


def _compared(row: Inequality) -> tuple[int, int] | None:
    """The class that a comparison favours, and the other. None for any other row."""
    if len(row.outputs) != 2 or row.inputs or row.bound:
        return None
    (a, first), (b, second) = row.outputs.items()
    return None if not first == -second != 0 else (a, b) if first > 0 else (b, a)


def _anchor(row: Inequality, classes: int) -> int:
    """The class whose weight stands out."""
    weights = [float(row.outputs.get(k, 0)) for k in range(classes)]
    usual = statistics.median(weights)
    return max(range(classes), key=lambda k: abs(weights[k] - usual))


def _direct(network: Graph, forms: Graph, rows: Sequence[Inequality] = ()) -> Graph:
    """`forms` of the network's flat output, plus the inputs and less the bounds of `rows`."""
    built = Extension(network.input_shape)
    parts = [built.include(forms, built.reshape(built.include(network), -1))]
    if any(row.inputs for row in rows):
        parts.append(built.forms(0, [row.inputs for row in rows]))
    total = built.total(parts)
    if any(row.bound for row in rows):
        built.add(Shift(exact([-row.bound for row in rows])), total)
    return built.graph


def _on_logits(
    logits: Graph, rows: Sequence[Inequality], pairs: Sequence[tuple[int, int]]
) -> Graph:
    built, classes = Extension(logits.input_shape), math.prod(logits.output_shape)
    z, parts = built.include(logits), []
    compared = [row.outputs if a != b else {} for row, (a, b) in zip(rows, pairs, strict=True)]
    if any(compared):
        parts.append(built.forms(z, compared))
    used = sorted({a for a, b in pairs if a == b})
    odds = built.add(Exp(), built.forms(z, [f for a in used for f in differences(a, classes)]))

    def weights(row: Inequality, start: int) -> Form:
        given = {start + k: weight - row.bound for k, weight in row.outputs.items()}
        return dict.fromkeys(range(start, start + classes), -row.bound) | given

    forms = [
        weights(row, used.index(a) * classes) if a == b else {}
        for row, (a, b) in zip(rows, pairs, strict=True)
    ]
    built.total([*parts, built.forms(odds, forms)])
    return built.graph


def differences(anchor: int, classes: int) -> list[Form]:
    """`z_k − z_anchor`, for every class."""
    return [{} if k == anchor else {k: 1, anchor: -1} for k in range(classes)]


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
