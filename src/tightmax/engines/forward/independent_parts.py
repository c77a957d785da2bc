"""Which entries of each value never meet, so that their noise can share storage.

Such a part is a token, in a transformer. Between two attention steps no operator mixes tokens,
so one generator can stand for a separate symbol in every part. The labelling is a heuristic; which
edges keep it is checked on the operators' structure, and only that matters for soundness.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.graph import Graph, Node, Shape
from tightmax.core.tensors import PIECE
from tightmax.ops import Op


@dataclass(frozen=True, eq=False)
class IndependentParts:
    """Tuples are indexed by value; `kept[v][k]` is about input `k` of the node that makes `v`."""

    labels: tuple[Tensor, ...]
    kept: tuple[tuple[bool, ...], ...]  # no entry depends on an entry of another part
    is_cut: tuple[bool, ...]  # everything later depends on the input through this value alone
    mixes_ahead: tuple[bool, ...]  # parts meet between this value and the next cut
    widest_ahead: tuple[int, ...]  # most entries alive at once, up to the next cut

    @classmethod
    def of(cls, graph: Graph, device: torch.device) -> IndependentParts:
        labels: list[Tensor] = [_rows(graph.input_shape, device)]
        kept: list[tuple[bool, ...]] = [()]
        unmixed = [True]
        for node in graph.nodes:
            assert isinstance(node.op, Op)
            unmixed.append(not node.op.mixes and all(unmixed[source] for source in node.inputs))
            pushed = [_pushed(node, k, labels[source]) for k, source in enumerate(node.inputs)]
            first = next((found for found in pushed if found is not None), None)
            label = _rows(node.shape, device)
            if first is not None:
                first = torch.where(first >= 0, first, first.max() + 1)
                label = first if not unmixed[-1] or _renames(first, label) else label
            labels.append(label)
            kept.append(
                tuple(p is not None and bool(((p < 0) | (p == label)).all()) for p in pushed)
            )
        return cls(tuple(labels), tuple(kept), *_outlook(graph, kept))


def _rows(shape: Shape, device: torch.device) -> Tensor:
    rows = torch.arange(math.prod(shape[:-1]), device=device)
    return rows.reshape(*shape[:-1], 1).expand(shape) if shape else rows.reshape(())


def _renames(labels: Tensor, rows: Tensor) -> bool:
    """Whether each row is one part of its own, as it still is when a class token joins them."""
    firsts = torch.atleast_1d(labels)[..., :1]
    return bool((labels == firsts).all()) and len(firsts.unique()) == int(rows.max()) + 1


def _pushed(node: Node, position: int, labels: Tensor) -> Tensor | None:
    """The one part on which each output entry depends (−1 if none), or None if parts meet."""
    assert isinstance(node.op, Op)
    bits = int(labels.max()).bit_length()
    if bits == 0:
        return labels.new_zeros(()).expand(node.shape)
    found = labels.new_zeros(())
    powers = 2 ** torch.arange(bits, device=labels.device)
    for values in powers.split(max(1, PIECE // 4 // max(labels.numel(), math.prod(node.shape)))):
        ones = (labels & values.reshape(-1, *[1] * labels.dim())) > 0
        with torch.no_grad():
            reached = node.op.influence(position, torch.cat([ones, ~ones]).double()) != 0
        with_one, with_zero = reached.expand(len(reached), *node.shape).chunk(2)
        if (with_one & with_zero).any():
            return None
        found = found + (with_one * values.reshape(-1, *[1] * len(node.shape))).sum(0)
    return torch.where(with_one[0] | with_zero[0], found, -1)


def _outlook(
    graph: Graph, kept: list[tuple[bool, ...]]
) -> tuple[tuple[bool, ...], tuple[bool, ...], tuple[int, ...]]:
    alive: set[int] = set()
    readers, is_cut, widths = graph.readers, [], []
    for value in range(len(readers)):
        alive.add(value)
        widths.append(sum(math.prod(graph.shape_of(v)) for v in alive))
        alive = {v for v in alive if v == value or max(readers[v], default=0) > value}
        is_cut.append(len(alive) == 1)
    mixes, widest = [False] * len(readers), list(widths)
    for value in reversed(range(len(readers) - 1)):
        onward = not is_cut[value + 1]
        mixes[value] = not all(kept[value + 1]) or (onward and mixes[value + 1])
        widest[value] = max(widths[value + 1], widest[value + 1] if onward else 0)
    return tuple(is_cut), tuple(mixes), tuple(widest)
