"""Matrix products and Einstein sums."""

import math
import string

from tightmax import ops
from tightmax.errors import InputError
from tightmax.graph.builder.arithmetic import total
from tightmax.graph.builder.constants import apply, weight
from tightmax.graph.builder.movement import (
    broadcast,
    permute,
    rearrange,
    reshape,
    squeeze,
    swap_axes,
    unsqueeze,
)
from tightmax.graph.builder.values import (
    Value,
    checked,
    common_shape,
    is_discrete,
    is_fixed,
    rank_of,
    shape_of,
)
from tightmax.graph.builder.work import spend

# Products of integers are about this much slower than those of floats.
_INTEGER_COST = 16


def matmul(left: Value, right: Value) -> Value:
    """As `numpy.matmul`."""
    a, b = shape_of(left), shape_of(right)
    if not a or not b or a[-1] != b[-min(len(b), 2)]:
        raise InputError(f"shapes {list(a)} and {list(b)} do not fit a matrix product")
    if len(b) == 1:
        return squeeze(matmul(left, unsqueeze(right, [1])), [-1])
    if len(a) == 1:
        return squeeze(matmul(unsqueeze(left, [0]), right), [-2])
    batch = common_shape(a[:-2], b[:-2])
    shape = checked((*batch, a[-2], b[-1]))
    work = math.prod(shape) * a[-1]
    if is_fixed(left) and not is_fixed(right):
        return swap_axes(matmul(swap_axes(right), swap_axes(left)))
    spend(work * _INTEGER_COST if is_discrete(left) and is_discrete(right) else work)
    left = broadcast(left, (*batch, *a[-2:]))
    if math.prod(b[:-2]) == 1 and is_fixed(right):
        right = reshape(right, b[-2:])
    if is_fixed(right):
        return apply(ops.Dense(weight(right)), shape, left)
    return apply(ops.MatMul(), shape, left, broadcast(right, (*batch, *b[-2:])))


# An operand of an Einstein sum, with one letter per axis.
Term = tuple[Value, str]


def einsum(equation: str, operands: list[Value]) -> Value:
    """As `numpy.einsum`. Operands are contracted from left to right."""
    inputs, output = _letters(equation, [rank_of(x) for x in operands])
    terms = [_without_repeats(term) for term in zip(operands, inputs, strict=True)]
    result = terms[0]
    for position, term in enumerate(terms[1:], 2):
        later = output + "".join(letters for _, letters in terms[position:])
        result = _contract(result, term, later)
    x, letters = _summed(result, output)
    return permute(x, [letters.index(letter) for letter in output])


def _letters(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The letters of each input and of the output, with every ellipsis written out."""
    left, arrow, output = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    problem = InputError(f"the equation {equation!r} does not fit operands with {ranks} axes")
    if len(terms) != len(ranks):
        raise problem
    extras = [r - len(term.replace("...", "")) for r, term in zip(ranks, terms, strict=True)]
    spare = "".join(map(chr, range(256, 256 + max(extras))))
    inputs = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, extras, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in string.ascii_letters if left.count(c) == 1))
    output = output.replace("...", spare)
    if list(map(len, inputs)) != ranks or not set(output) <= set("".join(inputs)):
        raise problem
    return inputs, output


def _without_repeats(term: Term) -> Term:
    """Take the diagonal wherever a letter stands twice."""
    x, letters = term
    for first, letter in enumerate(letters):
        second = letters.find(letter, first + 1)
        if second > 0:
            break
    else:
        return term
    x = rearrange(x, lambda tensor: tensor.diagonal(0, first, second))
    return _without_repeats((x, letters.replace(letter, "", 2) + letter))


def _summed(term: Term, wanted: str) -> Term:
    x, letters = term
    axes = [axis for axis, letter in enumerate(letters) if letter not in wanted]
    return total(x, axes, keep_axes=False), "".join(c for c in letters if c in wanted)


def _contract(left: Term, right: Term, later: str) -> Term:
    if is_fixed(left[0]):
        left, right = right, left
    (a, first), (b, second) = _summed(left, later + right[1]), _summed(right, later + left[1])
    batch = [c for c in first if c in second and c in later]
    inner = [c for c in first if c in second and c not in later]
    rows = [c for c in first if c not in second]
    columns = [c for c in second if c not in first]
    a = permute(a, [first.index(c) for c in batch + rows + inner])
    b = permute(b, [second.index(c) for c in batch + inner + columns])
    cut_a, cut_b = len(batch) + len(rows), len(batch) + len(inner)
    shared = common_shape(shape_of(a)[cut_a:], shape_of(b)[len(batch) : cut_b])
    row_shape, column_shape = shape_of(a)[len(batch) : cut_a], shape_of(b)[cut_b:]
    a = broadcast(a, shared)
    b = broadcast(b, shared + column_shape)
    # A weight that serves every row leaves the rows' own axes as they are.
    kept = row_shape if is_fixed(b) and not batch else (math.prod(row_shape),)
    a = reshape(a, (*shape_of(a)[: len(batch)], *kept, math.prod(shared)))
    b = reshape(b, (*shape_of(b)[: len(batch)], math.prod(shared), math.prod(column_shape)))
    product = matmul(a, b)
    shape = (*shape_of(product)[: len(batch)], *row_shape, *column_shape)
    return reshape(product, shape), "".join(batch + rows + columns)
