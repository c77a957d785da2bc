"""A run of reshapes, permutations, scales and shifts, held as one step until it is needed."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from tightmax import ops
from tightmax.core.graph import Shape
from tightmax.graph.builder import constants
from tightmax.graph.builder.constants import fold, weight
from tightmax.graph.builder.movement import (
    broadcast,
    move_fixed,
    permute,
    positions,
    reshape,
    take,
)
from tightmax.graph.builder.rows import affine
from tightmax.graph.builder.values import Fixed, Value, Variable, label, shape_of


@dataclass(frozen=True, eq=False)
class Run:
    """`(base · factor + offset).flatten()[index]`, where `index` holds each position once.

    `owned` says that nothing else reads `base`, so its weights may be changed.
    """

    base: Variable
    index: Tensor
    name: str
    factor: Fixed | None = None
    offset: Fixed | None = None
    owned: bool = False

    @classmethod
    def of(cls, base: Variable, owned: bool = False) -> Run:
        return cls(base, positions(base.shape), base.name, owned=owned)

    @property
    def matrix(self) -> Fixed | None:
        """The weights of `base`, if it is a plain dense layer that may be changed."""
        op = self.base.op
        is_plain = isinstance(op, ops.Dense) and op.weight.value.dim() == 2
        return op.weight if self.owned and is_plain else None  # type: ignore[union-attr]

    @cached_property
    def variable(self) -> Variable:
        """The value, in as few operators as it takes."""
        merged = None if self.factor is None else self._scaled_weights(self.factor)
        scaled = affine(self.base, self.factor, None) if merged is None else merged
        return self._named(arrange(affine(scaled, None, self.offset), self.index))

    @cached_property
    def _moved(self) -> Variable:
        return self._named(arrange(self.base, self.index))

    def _named(self, x: Value) -> Variable:
        assert isinstance(x, Variable)
        label(x, self.name)
        return x

    def _scaled_weights(self, factor: Fixed) -> Variable | None:
        op = self.base.op
        if self.matrix is not None and _is_row(factor):
            return self._with_matrix(constants.multiply(self.matrix, _flat(factor, (-1,))))
        rank = len(self.base.shape)
        sizes = (1,) * (rank - len(shape_of(factor))) + shape_of(factor)
        if self.owned and isinstance(op, ops.Conv) and math.prod(sizes) == sizes[1]:
            kernel = constants.multiply(op.weight, _flat(factor, (-1, *[1] * (rank - 1))))
            return replace(self.base, op=replace(op, weight=weight(kernel)))
        return None

    def _with_matrix(self, matrix: Fixed) -> Variable:
        shape = (*self.base.shape[:-1], shape_of(matrix)[1])
        return Variable(ops.Dense(weight(matrix)), self.base.inputs, shape, self.base.name)

    def _beneath(self, constant: Fixed) -> Fixed:
        """A constant that broadcasts to the result, laid out to broadcast to `base`."""
        entries = positions(shape_of(constant)).expand(self.index.shape).flatten()
        placed = torch.empty_like(entries).index_copy_(0, self.index.flatten(), entries)
        return _pick(constant, placed.reshape(self.base.shape))

    def _above(self, constant: Fixed | None, index: Tensor) -> Fixed | None:
        """A constant that broadcasts to `base`, at the positions `index`."""
        if constant is None:
            return None
        return _pick(constant, positions(shape_of(constant)).expand(self.base.shape).take(index))

    def scaled(self, constant: Fixed) -> Run:
        factor = self._beneath(constant)
        offset = None if self.offset is None else constants.multiply(self.offset, factor)
        if self.factor is not None:
            factor = constants.multiply(self.factor, factor)
        return replace(self, factor=factor, offset=offset)

    def shifted(self, constant: Fixed) -> Run:
        offset = self._beneath(constant)
        if self.offset is not None:
            offset = constants.add(self.offset, offset)
        return replace(self, offset=offset)

    def _keeps_rows(self) -> bool:
        """Whether each row of the result is a whole row of `base`."""
        width = self.index.shape[-1]
        if self.base.shape[-1:] != (width,):
            return False
        return torch.equal(self.index, self.index[..., :1] // width * width + torch.arange(width))

    def through(self, dense: ops.Dense, name: str) -> Run | None:
        """This run followed by a dense layer that takes up its scale and shift."""
        if dense.weight.value.dim() != 2:
            return None
        inputs, outputs = dense.weight.value.shape
        if self._keeps_rows():
            x, factor, offset, rows = self.base, self.factor, self.offset, self.index[..., :1]
        else:
            factor, offset = (self._above(c, self.index) for c in (self.factor, self.offset))
            x, rows = self._moved, positions(self.index.shape)[..., :1]
        if factor is not None and not _is_row(factor):
            return None
        if offset is not None:
            offset = fold(dense, _widened(offset, inputs))
        if factor is not None:
            dense = ops.Dense(weight(constants.multiply(dense.weight, _flat(factor, (-1, 1)))))
        base = Variable(dense, (x,), (*x.shape[:-1], outputs), name)
        index = rows // inputs * outputs + torch.arange(outputs)
        return Run(base, index, name, offset=offset, owned=True)

    def centred(self) -> Run | None:
        """This run with the mean of each row removed, by centring the weights."""
        if self.matrix is None or not self._keeps_rows():
            return None
        if self.factor is not None and not _is_row(self.factor):
            return None
        matrix, offset = self.matrix, self.offset
        if self.factor is not None:
            matrix = constants.multiply(matrix, _flat(self.factor, (-1,)))
        if offset is not None:
            offset = fold(ops.Centre(), _widened(offset, self.base.shape[-1]))
        base = self._with_matrix(fold(ops.Centre(), matrix))
        return replace(self, base=base, factor=None, offset=offset)

    def selected(self, gather: ops.Gather) -> Run | None:
        """A selection of a dense layer's outputs, as the dense layer that makes only those."""
        if self.matrix is None:
            return None
        width, index = self.base.shape[-1], self.index.index_select(gather.axis, gather.index)
        columns, places = (index % width).unique(return_inverse=True)
        wanted = positions(self.base.shape)[..., columns]
        if len(columns) == width or not torch.equal(index.flatten().sort()[0], wanted.flatten()):
            return None
        base = self._with_matrix(move_fixed(self.matrix, lambda matrix: matrix[:, columns]))
        factor, offset = (self._above(c, wanted) for c in (self.factor, self.offset))
        return Run(base, index // width * len(columns) + places, self.name, factor, offset, True)


def _is_row(constant: Fixed) -> bool:
    return math.prod(shape_of(constant)[:-1]) == 1


def _flat(constant: Fixed, shape: Shape) -> Fixed:
    return move_fixed(constant, lambda tensor: tensor.reshape(shape))


def _widened(constant: Fixed, width: int) -> Fixed:
    return broadcast(constant, (width,))  # type: ignore[return-value]


def _pick(constant: Fixed, entries: Tensor) -> Fixed:
    """`constant.flatten()[entries]`, without the axes along which `entries` only repeats."""
    for axis in range(entries.dim()):
        first = entries.narrow(axis, 0, 1)
        entries = first if (entries == first).all() else entries
    while entries.dim() and len(entries) == 1:
        entries = entries[0]
    return move_fixed(constant, lambda tensor: tensor.take(entries))


def arrange(x: Value, index: Tensor) -> Value:
    """`x.flatten()[index]` for a permutation, with one Permute and the fewest Reshapes."""
    source, flat = shape_of(x), index.flatten()
    if torch.equal(flat, torch.arange(len(flat))):
        return reshape(x, index.shape)
    if (axes := _stored_order(index)) is not None:
        return _permuted(x, index.shape, axes)
    if (axes := _stored_order(flat.argsort().reshape(source))) is not None:
        units = [axis for axis, size in enumerate(source) if size == 1]
        return reshape(permute(x, units + axes), index.shape)
    sizes = _strided_sizes(flat)
    if sizes is not None and (axes := _stored_order(flat.reshape(sizes))) is not None:
        return reshape(_permuted(x, sizes, axes), index.shape)
    return take(x, index)


def _stored_order(index: Tensor) -> list[int] | None:
    """The order of the axes longer than 1 in which `index` counts up, if there is one."""
    flat, shape = index.flatten(), index.shape
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    axes.sort(key=lambda axis: -int(flat[math.prod(shape[axis + 1 :])]))
    units = [axis for axis, size in enumerate(shape) if size == 1]
    is_counting = torch.equal(index.permute(axes + units).flatten(), torch.arange(len(flat)))
    return axes if is_counting else None


def _permuted(x: Value, shape: Shape, axes: list[int]) -> Value:
    """`x` in `shape`, whose long axes it stores in the order `axes`."""
    source = shape_of(x)
    # Axes of length 1 go where `x` has them, which can save the Reshape.
    model = source if (len(source), source.count(1)) == (len(shape), shape.count(1)) else shape
    long, units = iter(axes), (axis for axis, size in enumerate(shape) if size == 1)
    stored = [next(units if size == 1 else long) for size in model]
    x = reshape(x, [shape[axis] for axis in stored])
    return permute(x, [stored.index(axis) for axis in range(len(shape))])


def _strided_sizes(flat: Tensor) -> Shape | None:
    """The coarsest shape in which `flat` could step evenly along each axis."""
    sizes: Shape = ()
    while len(flat) > 1:
        breaks = (flat != flat[1] * torch.arange(len(flat))).nonzero()
        size = int(breaks[0]) if len(breaks) else len(flat)
        if size < 2 or len(flat) % size:
            return None
        sizes, flat = (size, *sizes), flat[::size]
    return sizes
