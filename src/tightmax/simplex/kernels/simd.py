"""A vector of floats as a numba type, with arithmetic, loads and stores.

Numba's own vectoriser needs fast-math to reorder sums, and fast-math assumes that NaN and
infinity never occur. Explicit vectors keep IEEE semantics. They are plain LLVM vectors, so any
processor runs them. A number beside a vector is broadcast.

Each intrinsic is numba's usual pair: a signature, and a function that emits LLVM instructions.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from tightmax.simplex.kernels.compiling import intrinsic

VECTOR_BYTES = 64  # one cache line; where registers are narrower, LLVM interleaves several
BLOCK_ROWS = 256  # the most rows that a kernel sees at once

# Names for annotations in compiled code, whose real types numba infers.
Vec = Any
Pointer = Any

_INT = ir.IntType(32)


class Vector(types.Type):
    """VECTOR_BYTES of floats, or twice as many after `joined`."""

    def __init__(self, dtype: Any, size: int = VECTOR_BYTES) -> None:
        self.dtype = dtype
        self.lanes = 8 * size // dtype.bitwidth
        self.element = ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType()
        self.floats = ir.VectorType(self.element, self.lanes)
        self.integers = ir.VectorType(ir.IntType(dtype.bitwidth), self.lanes)
        self.fraction_width = self.integers([23 if dtype.bitwidth == 32 else 52] * self.lanes)
        self.suffix = f"v{self.lanes}f{dtype.bitwidth}"
        super().__init__(f"Vector({self.suffix})")


class Mask(types.Type):
    """One truth value for each lane of a vector."""

    def __init__(self, vector: Vector) -> None:
        self.vector = vector
        super().__init__(f"Mask({vector.suffix})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.floats)


@register_model(Mask)
class _MaskModel(models.PrimitiveModel):
    def __init__(self, manager: Any, mask: Mask) -> None:
        super().__init__(manager, mask, ir.VectorType(ir.IntType(1), mask.vector.lanes))


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call to one of LLVM's built-in functions."""
    function = builder.module.globals.get(name) or ir.Function(
        builder.module, ir.FunctionType(result, [a.type for a in arguments]), name
    )
    return builder.call(function, arguments)


def _shuffle(builder: Any, value: Any, order: Any) -> Any:
    indices = ir.Constant(ir.VectorType(_INT, len(order)), list(order))
    return builder.shuffle_vector(value, value, indices)


def _splat(builder: Any, scalar: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), None)
    return _shuffle(builder, builder.insert_element(empty, scalar, _INT(0)), [0] * lanes)


def _vector_among(*kinds: Any) -> Any:
    vectors = (kind.vector if isinstance(kind, Mask) else kind for kind in kinds)
    return next((kind for kind in vectors if isinstance(kind, Vector)), None)


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Turn emit(builder, vector type, *operands) into a code generator that broadcasts numbers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = _vector_among(*signature.args)
        operands = [
            _splat(builder, context.cast(builder, value, kind, vector.dtype), vector.lanes)
            if isinstance(kind, types.Number)
            else value
            for value, kind in zip(arguments, signature.args, strict=True)
        ]
        return emit(builder, vector, *operands)

    return generate


def _define_operator(function: Any, emit: Callable[..., Any], compares: bool = False) -> None:
    def result_type(left: Any, right: Any) -> Any:
        vector = _vector_among(left, right)
        return Mask(vector) if compares and vector is not None else vector

    type_callable(function)(lambda context: result_type)
    for pair in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(function, *pair)(_lanewise(emit))


_define_operator(operator.add, lambda b, _, x, y: b.fadd(x, y))
_define_operator(operator.sub, lambda b, _, x, y: b.fsub(x, y))
_define_operator(operator.mul, lambda b, _, x, y: b.fmul(x, y))
_define_operator(operator.truediv, lambda b, _, x, y: b.fdiv(x, y))
_define_operator(operator.lt, lambda b, _, x, y: b.fcmp_ordered("<", x, y), compares=True)
_define_operator(operator.gt, lambda b, _, x, y: b.fcmp_ordered(">", x, y), compares=True)
_define_operator(operator.eq, lambda b, _, x, y: b.fcmp_ordered("==", x, y), compares=True)


def _builtin(name: str) -> Callable[..., Any]:
    return lambda b, vector, *xs: call_llvm(b, f"llvm.{name}.{vector.suffix}", vector.floats, *xs)


def _larger(builder: Any, _: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a·b + c, with one rounding where the processor can."""
    return _vector_among(a, b, c)(a, b, c), _lanewise(_builtin("fmuladd"))


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    return x(x), _lanewise(_builtin("sqrt"))


@intrinsic
def magnitude(_: Any, x: Any) -> Any:
    return x(x), _lanewise(_builtin("fabs"))


@intrinsic
def larger(_: Any, a: Any, b: Any) -> Any:
    """The larger operand, or b if either is NaN."""
    return _vector_among(a, b)(a, b), _lanewise(_larger)


@intrinsic
def select(_: Any, mask: Any, a: Any, b: Any) -> Any:
    return mask.vector(mask, a, b), _lanewise(lambda builder, _, *xs: builder.select(*xs))


@intrinsic
def polynomial(_: Any, x: Any, coefficients: Any) -> Any:
    """Horner's rule over a tuple of coefficients, highest power first."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total = None
        for index in range(len(coefficients)):
            number = builder.extract_value(arguments[1], index)
            number = context.cast(builder, number, coefficients.dtype, x.dtype)
            term = _splat(builder, number, x.lanes)
            total = _builtin("fmuladd")(builder, x, total, arguments[0], term) if index else term
        return total

    return x(x, coefficients), generate


@intrinsic
def by_precision(_: Any, like: Any, single: Any, double: Any) -> Any:
    """`single` if the vector or pointer `like` holds float32, else `double`."""
    position = 1 if like.dtype.bitwidth == 32 else 2
    kinds = like, single, double
    return kinds[position](*kinds), lambda context, builder, signature, xs: xs[position]


@intrinsic
def low_bits_to_exponent(_: Any, x: Any) -> Any:
    """The power of two whose biased exponent is in the lowest bits of x."""

    def emit(builder: Any, vector: Vector, value: Any) -> Any:
        bits = builder.shl(builder.bitcast(value, vector.integers), vector.fraction_width)
        return builder.bitcast(bits, vector.floats)

    return x(x), _lanewise(emit)


@intrinsic
def binary_exponent(_: Any, x: Any) -> Any:
    """floor(log2 x) for a positive normal x."""
    bias = 127 if x.dtype.bitwidth == 32 else 1023

    def emit(builder: Any, vector: Vector, value: Any) -> Any:
        biased = builder.lshr(builder.bitcast(value, vector.integers), vector.fraction_width)
        narrow = ir.VectorType(_INT, vector.lanes)
        biased = builder.trunc(biased, narrow) if vector.dtype.bitwidth == 64 else biased
        exponent = builder.sub(biased, ir.Constant(narrow, [bias] * vector.lanes))
        return builder.sitofp(exponent, vector.floats)

    return x(x), _lanewise(emit)


def _join(builder: Any, low: Any, high: Any) -> Any:
    order = list(range(2 * low.type.count))
    return builder.shuffle_vector(low, high, ir.Constant(ir.VectorType(_INT, len(order)), order))


@intrinsic
def joined(_: Any, low: Any, high: Any) -> Any:
    """Two vectors as one, so that the instructions for the two are interleaved."""
    wide = Vector(low.dtype, 2 * VECTOR_BYTES)
    return wide(low, high), lambda context, builder, _, xs: _join(builder, *xs)


@intrinsic
def doubled_each(_: Any, vectors: Any) -> Any:
    """Each of a tuple of vectors joined to itself."""
    result = types.UniTuple(Vector(vectors.dtype.dtype, 2 * VECTOR_BYTES), len(vectors))

    def generate(context: Any, builder: Any, signature: Any, xs: Any) -> Any:
        each = (builder.extract_value(xs[0], index) for index in range(len(vectors)))
        return context.make_tuple(builder, result, [_join(builder, x, x) for x in each])

    return result(vectors), generate


@intrinsic
def halves(_: Any, wide: Any) -> Any:
    """The inverse of `joined`."""
    result, half = types.UniTuple(Vector(wide.dtype), 2), wide.lanes // 2

    def generate(context: Any, builder: Any, signature: Any, xs: Any) -> Any:
        parts = [_shuffle(builder, xs[0], range(start, start + half)) for start in (0, half)]
        return context.make_tuple(builder, result, parts)

    return result(wide), generate


def _across_lanes(combine: Callable[..., Any]) -> Callable[..., Any]:
    def emit(builder: Any, vector: Vector, value: Any) -> Any:
        half = vector.lanes // 2
        while half:
            low = _shuffle(builder, value, range(half))
            value = combine(builder, vector, low, _shuffle(builder, value, range(half, 2 * half)))
            half //= 2
        return builder.extract_element(value, _INT(0))

    return _lanewise(emit)


@intrinsic
def sum_of_lanes(_: Any, x: Any) -> Any:
    return x.dtype(x), _across_lanes(lambda builder, _, a, b: builder.fadd(a, b))


@intrinsic
def largest_lane(_: Any, x: Any) -> Any:
    return x.dtype(x), _across_lanes(_larger)


@intrinsic
def lanes(_: Any, pointer: Any) -> Any:
    """How many of the pointer's elements make a vector."""
    return types.intp(pointer), lambda context, *_: context.get_constant(
        types.intp, Vector(pointer.dtype).lanes
    )


@intrinsic
def filled(_: Any, pointer: Any, number: Any) -> Any:
    """A vector of the pointer's precision with `number` in every lane."""
    vector = Vector(pointer.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        scalar = context.cast(builder, arguments[1], number, vector.dtype)
        return _splat(builder, scalar, vector.lanes)

    return vector(pointer, number), generate


def _first_lanes(builder: Any, vector: Vector, count: Any) -> Any:
    positions = ir.Constant(vector.integers, list(range(vector.lanes)))
    count = builder.trunc(count, vector.integers.element)
    return builder.icmp_signed("<", positions, _splat(builder, count, vector.lanes))


@intrinsic
def first_lanes(_: Any, pointer: Any, count: Any) -> Any:
    """The mask of the first `count` lanes."""
    vector = Vector(pointer.dtype)
    return Mask(vector)(pointer, types.intp), lambda context, builder, _, xs: _first_lanes(
        builder, vector, xs[1]
    )


def _address(builder: Any, vector: Vector, pointer: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), vector.floats.as_pointer())


def _load(builder: Any, vector: Vector, pointer: Any, index: Any) -> Any:
    return builder.load(_address(builder, vector, pointer, index), align=1)


@intrinsic
def load(_: Any, pointer: Any, index: Any) -> Any:
    vector = Vector(pointer.dtype)
    return vector(pointer, types.intp), lambda c, builder, _, xs: _load(builder, vector, *xs)


@intrinsic
def store(_: Any, pointer: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(builder, value, *arguments[:2]), align=1)

    return types.void(pointer, types.intp, value), generate


@intrinsic
def prefetch(_: Any, pointer: Any, index: Any) -> Any:
    """Ask for memory that will be needed soon. It need not exist."""

    def generate(context: Any, builder: Any, signature: Any, xs: Any) -> None:
        address = builder.bitcast(builder.gep(xs[0], [xs[1]]), ir.IntType(8).as_pointer())
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, *map(_INT, (0, 3, 1)))

    return types.void(pointer, types.intp), generate


@intrinsic
def load_first(_: Any, pointer: Any, index: Any, count: Any) -> Any:
    """Load `count` elements and touch no memory past them. The other lanes are zero."""
    vector = Vector(pointer.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(builder, vector, *arguments[:2])
        mask = _first_lanes(builder, vector, arguments[2])
        name = f"llvm.masked.load.{vector.suffix}.p0"
        return call_llvm(builder, name, vector.floats, address, _INT(1), mask, vector.floats(None))

    return vector(pointer, types.intp, types.intp), generate


@intrinsic
def store_first(_: Any, pointer: Any, index: Any, value: Any, count: Any) -> Any:
    """Store the first `count` lanes, fewer than all, as one piece for each bit of `count`.

    A masked store would be shorter to write, and is several times slower on AMD processors.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start, position, rest, number = arguments
        size = value.lanes // 2
        while size:
            piece = builder.and_(number, number.type(size))
            wanted = builder.icmp_signed("!=", piece, number.type(0))
            low = _shuffle(builder, rest, range(size))
            with builder.if_then(wanted):
                target = builder.bitcast(builder.gep(start, [position]), low.type.as_pointer())
                builder.store(low, target, align=1)
            rest = builder.select(wanted, _shuffle(builder, rest, range(size, 2 * size)), low)
            position = builder.add(position, piece)
            size //= 2

    return types.void(pointer, types.intp, value, types.intp), generate


def _for_each_pointer(pointers: Any, read: Callable[..., Any]) -> Any:
    vector = Vector(pointers.dtype.dtype)
    result = types.UniTuple(vector, len(pointers))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        each = (builder.extract_value(arguments[0], i) for i in range(len(pointers)))
        values = [read(builder, vector, pointer, arguments[1]) for pointer in each]
        return context.make_tuple(builder, result, values)

    return result(pointers, types.intp), generate


@intrinsic
def load_each(_: Any, pointers: Any, index: Any) -> Any:
    """A tuple of vectors, one loaded from each of a tuple of pointers."""
    return _for_each_pointer(pointers, _load)


@intrinsic
def broadcast_each(_: Any, pointers: Any, index: Any) -> Any:
    """A tuple of vectors, each filled with one element of one of a tuple of pointers."""
    return _for_each_pointer(
        pointers, lambda b, vector, p, i: _splat(b, b.load(b.gep(p, [i])), vector.lanes)
    )


@intrinsic
def per_row(_: Any, like: Any) -> Any:
    """Room on the stack for one number for each row of a block, and a vector to spare."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            room = builder.alloca(Vector(like.dtype).element, size=BLOCK_ROWS + VECTOR_BYTES)
        room.align = VECTOR_BYTES
        return room

    return like(like), generate
