"""One loss for each map. All share the arguments and conventions of `cross_entropy`."""

from collections.abc import Callable
from typing import Any

from tightmax.simplex import definitions, dispatch, sparse, weights
from tightmax.simplex.scores import Array, Scores, check_target_range, read_scores, read_target


def cross_entropy(
    logits: Any, target: Any, axis: int = -1, temperature: Any = 1.0, where: Any = None
) -> Array:
    """−log softmax(logits)[target]: one loss for each row, never the log of a rounded probability.

    target holds integer classes, shaped like logits without `axis`, or probabilities shaped like
    logits. A masked target has an infinite loss. The other arguments are those of `softmax`.
    """
    return _cross_entropy(read_scores(logits, axis, temperature, where), target)


def _cross_entropy(scores: Scores, target: Any) -> Array:
    return scores.in_own_type(dispatch.cross_entropy(scores, read_target(target, scores)))


def _family_loss(weight: weights.Weight, scores: Scores, target: Any) -> Array:
    return scores.in_own_type(dispatch.family(weight, scores, read_target(target, scores)))


def g_softmax_loss(
    logits: Any,
    target: Any,
    g: Callable[[Array], Array],
    axis: int = -1,
    temperature: Any = 1.0,
    where: Any = None,
    *,
    log: bool = False,
) -> Array:
    """−log g_softmax(logits)[target], computed from log g."""
    scores = read_scores(logits, axis, temperature, where)
    return _family_loss(weights.custom(g, log), scores, target)


def stablemax_loss(
    logits: Any, target: Any, axis: int = -1, temperature: Any = 1.0, where: Any = None
) -> Array:
    """−log stablemax(logits)[target], computed from log g."""
    scores = read_scores(logits, axis, temperature, where)
    return _family_loss(weights.STABLE, scores, target)


def taylor_softmax_loss(
    logits: Any,
    target: Any,
    axis: int = -1,
    temperature: Any = 1.0,
    where: Any = None,
    *,
    order: int = 2,
) -> Array:
    """−log taylor_softmax(logits)[target], computed from log g."""
    scores = read_scores(logits, axis, temperature, where)
    return _family_loss(weights.taylor(order), scores, target)


def spherical_softmax_loss(
    logits: Any,
    target: Any,
    axis: int = -1,
    temperature: Any = 1.0,
    where: Any = None,
    *,
    eps: float = 1e-6,
) -> Array:
    """−log spherical_softmax(logits)[target], computed from log g."""
    scores = read_scores(logits, axis, temperature, where)
    return _family_loss(weights.spherical(eps), scores, target)


def sigsoftmax_loss(
    logits: Any, target: Any, axis: int = -1, temperature: Any = 1.0, where: Any = None
) -> Array:
    """−log sigsoftmax(logits)[target], computed from log g."""
    scores = read_scores(logits, axis, temperature, where)
    return _family_loss(weights.SIGMOID_EXP, scores, target)


def sparsemax_loss(
    logits: Any, target: Any, axis: int = -1, temperature: Any = 1.0, where: Any = None
) -> Array:
    """The convex loss whose gradient is sparsemax(logits) − target."""
    return entmax_loss(logits, target, 2.0, axis, temperature, where)


def entmax_loss(
    logits: Any,
    target: Any,
    alpha: float = 1.5,
    axis: int = -1,
    temperature: Any = 1.0,
    where: Any = None,
) -> Array:
    """The convex loss whose gradient is entmax(logits) − target, and which is 0 where they agree.

    It stays finite where the target's probability is 0. At α = 1 it is the Kullback-Leibler
    divergence: cross-entropy less the target's entropy.
    """
    scores, alpha = read_scores(logits, axis, temperature, where), sparse.read_alpha(alpha)
    xp, axis, target = scores.xp, scores.axis, read_target(target, scores)
    if alpha == 1 and target.ndim < scores.values.ndim:
        return _cross_entropy(scores, target)
    check_target_range(target, scores)
    p, x = dispatch.entmax(scores, alpha), scores.masked()
    with scores.quietly():
        z = definitions.shifted(x, definitions.peak_of(x, axis, xp), scores.temperature, xp)
        return scores.in_own_type(sparse.loss(z, p, target, alpha, axis, xp))
