"""The maps that users call. All share the arguments and conventions of `softmax`."""

from collections.abc import Callable
from typing import Any

from tightmax.errors import InputError
from tightmax.simplex import definitions, dispatch, weights
from tightmax.simplex.scores import Array, kind_of, read_scores
from tightmax.simplex.sparse import read_alpha


def softmax(x: Any, axis: int = -1, temperature: Any = 1.0, where: Any = None) -> Array:
    """exp(x)/Σexp(x) along an axis, without overflow.

    x            a list, NumPy array or torch tensor. The same kind of array and float type comes
                 back; a list gives a NumPy array, and integers give the library's default float.
    temperature  divides x first. A positive number, or an array that broadcasts to x.
    where        booleans that broadcast to x. A score where it is false, or a score of −inf,
                 gets probability 0 and no gradient. A row with no other score gives zeros.

    Scores of +inf share their row's mass. NaN makes its row NaN, unless it is masked.
    """
    scores = read_scores(x, axis, temperature, where)
    return scores.in_own_type(dispatch.evaluate("softmax", scores))


def log_softmax(x: Any, axis: int = -1, temperature: Any = 1.0, where: Any = None) -> Array:
    """log(softmax(x)), accurate where the probability rounds to 0 or 1. Masked scores give −inf."""
    scores = read_scores(x, axis, temperature, where)
    return scores.in_own_type(dispatch.evaluate("log_softmax", scores))


def logsumexp(
    x: Any, axis: int = -1, temperature: Any = 1.0, where: Any = None, *, keepdims: bool = False
) -> Array:
    """log Σexp(x/temperature) along an axis; −inf for a row that is empty or wholly masked."""
    scores = read_scores(x, axis, temperature, where)
    result = scores.in_own_type(dispatch.evaluate("logsumexp", scores))
    return scores.xp.expand_dims(result, axis=scores.axis) if keepdims else result


def sparsemax(x: Any, axis: int = -1, temperature: Any = 1.0, where: Any = None) -> Array:
    """The point of the simplex nearest to x. Scores far below the largest get exactly 0."""
    scores = read_scores(x, axis, temperature, where)
    return scores.in_own_type(dispatch.evaluate("sparsemax", scores))


def entmax(
    x: Any, alpha: float = 1.5, axis: int = -1, temperature: Any = 1.0, where: Any = None
) -> Array:
    """max((α − 1)x − τ, 0)^(1/(α−1)), with τ such that the sum is 1.

    α = 1 is softmax, α = 2 is sparsemax, and a larger α is sparser.
    """
    scores = read_scores(x, axis, temperature, where)
    return scores.in_own_type(dispatch.entmax(scores, read_alpha(alpha)))


def g_softmax(
    x: Any,
    g: Callable[[Array], Array],
    axis: int = -1,
    temperature: Any = 1.0,
    where: Any = None,
    *,
    log: bool = False,
) -> Array:
    """g(x)/Σg(x) for an elementwise function g ≥ 0 of your own.

    g receives an array of the same kind as x, with 1 in place of masked and infinite scores.
    With log=True it returns log g instead, which cannot overflow.
    """
    scores = read_scores(x, axis, temperature, where)
    return scores.in_own_type(dispatch.family(weights.custom(g, log), scores))


def stablemax(x: Any, axis: int = -1, temperature: Any = 1.0, where: Any = None) -> Array:
    """g(x)/Σg(x) with g = 1 + x for x ≥ 0 and 1/(1 − x) below. Gradients decay polynomially."""
    scores = read_scores(x, axis, temperature, where)
    return scores.in_own_type(dispatch.family(weights.STABLE, scores))


def taylor_softmax(
    x: Any, axis: int = -1, temperature: Any = 1.0, where: Any = None, *, order: int = 2
) -> Array:
    """g(x)/Σg(x) with g = Σ xᵏ/k! up to an even order. Very negative scores weigh much."""
    scores = read_scores(x, axis, temperature, where)
    return scores.in_own_type(dispatch.family(weights.taylor(order), scores))


def spherical_softmax(
    x: Any, axis: int = -1, temperature: Any = 1.0, where: Any = None, *, eps: float = 1e-6
) -> Array:
    """g(x)/Σg(x) with g = x² + eps. The sign of a score does not matter."""
    scores = read_scores(x, axis, temperature, where)
    return scores.in_own_type(dispatch.family(weights.spherical(eps), scores))


def sigsoftmax(x: Any, axis: int = -1, temperature: Any = 1.0, where: Any = None) -> Array:
    """g(x)/Σg(x) with g = exp(x)·sigmoid(x)."""
    scores = read_scores(x, axis, temperature, where)
    return scores.in_own_type(dispatch.family(weights.SIGMOID_EXP, scores))


def softmax_jvp(
    x: Any, vector: Any, axis: int = -1, temperature: Any = 1.0, where: Any = None
) -> Array:
    """Softmax's Jacobian at x times a vector: p·(vector − Σp·vector)/temperature.

    The Jacobian is symmetric, so this is also the vector-Jacobian product.
    """
    return entmax_jvp(x, vector, 1.0, axis, temperature, where)


def entmax_jvp(
    x: Any,
    vector: Any,
    alpha: float = 1.5,
    axis: int = -1,
    temperature: Any = 1.0,
    where: Any = None,
) -> Array:
    """α-entmax's Jacobian at x times a vector shaped like x."""
    scores, alpha = read_scores(x, axis, temperature, where), read_alpha(alpha)
    xp, shape = scores.xp, tuple(scores.values.shape)
    vector = scores.beside(vector, "vector")
    if tuple(vector.shape) != shape or kind_of(vector, xp) not in "fib":
        raise InputError(
            f"vector must be real numbers of shape {shape}, "
            f"not {vector.dtype} of shape {tuple(vector.shape)}"
        )
    p = dispatch.entmax(scores, alpha)
    with scores.quietly():
        # Dividing the vector as the scores were divided serves an array of temperatures too.
        scaled = read_scores(xp.astype(vector, p.dtype), axis, temperature, None)
        product = definitions.jacobian_product(p, scaled.values, alpha, scores.axis, xp)
        return scores.in_own_type(product / scaled.temperature)
