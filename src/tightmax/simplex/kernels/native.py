"""Raw addresses, atomic counters and calls through a function pointer, for compiled code."""

from typing import Any

from llvmlite import ir
from numba import types

from tightmax.simplex.kernels.compiling import intrinsic

_WORD = ir.IntType(64)
_WORDS = types.CPointer(types.int64)


@intrinsic
def pointer_to(_: Any, address: Any, dtype: Any) -> Any:
    result = types.CPointer(dtype.instance_type)
    return result(types.int64, dtype), lambda context, builder, _, xs: builder.inttoptr(
        xs[0], context.get_value_type(result)
    )


@intrinsic
def pointer_like(_: Any, address: Any, like: Any) -> Any:
    return like(types.int64, like), lambda c, builder, _, xs: builder.inttoptr(xs[0], xs[1].type)


@intrinsic
def advanced(_: Any, pointer: Any, count: Any) -> Any:
    return pointer(pointer, types.intp), lambda c, builder, _, xs: builder.gep(xs[0], [xs[1]])


@intrinsic
def as_indices(_: Any, pointer: Any) -> Any:
    return _WORDS(pointer), lambda c, builder, _, xs: builder.bitcast(xs[0], _WORD.as_pointer())


@intrinsic
def stack_address(_: Any, size: Any) -> Any:
    """The address of `size` bytes, a constant, that last until the calling function returns."""
    if not isinstance(size, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            room = builder.alloca(ir.IntType(8), size=size.literal_value)
        room.align = 64
        return builder.ptrtoint(room, _WORD)

    return types.int64(size), generate


@intrinsic
def atomic_add(_: Any, words: Any, index: Any, amount: Any) -> Any:
    """Add to words[index] and return what it held before."""

    def generate(context: Any, builder: Any, signature: Any, xs: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(xs[0], [xs[1]]), xs[2], "seq_cst")

    return types.int64(_WORDS, types.intp, types.int64), generate


@intrinsic
def atomic_read(_: Any, words: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, xs: Any) -> Any:
        return builder.load_atomic(builder.gep(xs[0], [xs[1]]), "seq_cst", 8)

    return types.int64(_WORDS, types.intp), generate


@intrinsic
def call_kernel(_: Any, address: Any, integers: Any, scale: Any) -> Any:
    """Call the C function at `address` with three pointers, three sizes and a scale."""

    def generate(context: Any, builder: Any, signature: Any, xs: Any) -> Any:
        values = [builder.extract_value(xs[1], index) for index in range(6)]
        values[:3] = [builder.inttoptr(value, _WORD.as_pointer()) for value in values[:3]]
        values.append(xs[2])
        kind = ir.FunctionType(_WORD, [value.type for value in values])
        return builder.call(builder.inttoptr(xs[0], kind.as_pointer()), values)

    return types.int64(types.int64, types.UniTuple(types.int64, 6), types.float64), generate
