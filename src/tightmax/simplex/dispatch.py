"""Chooses how a map is evaluated: by a kernel, by its definition, or in the form for export."""

import math
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np

from tightmax.simplex import definitions, kernels, sparse
from tightmax.simplex.pieces import PIECE, can_be_cut, in_pieces
from tightmax.simplex.scores import (
    MILD_TEMPERATURES,
    Array,
    Scores,
    check_target_range,
    is_exporting,
    is_tensor,
)
from tightmax.simplex.weights import Weight, log_weights, quick_log_weights

DEFINITIONS: dict[str, Callable[..., Array]] = {
    "softmax": definitions.softmax,
    "log_softmax": definitions.log_softmax,
    "logsumexp": definitions.logsumexp,
    "sparsemax": partial(sparse.entmax, alpha=2.0),
    "entmax15": partial(sparse.entmax, alpha=1.5),
}

# Loading a kernel takes half a second, and compiling it some seconds more. So it waits for a huge
# call, for the second large call of the process, or for many small ones.
_HUGE, _LARGE, _MANY = 1 << 22, 1 << 14, 500
demand: Counter[str] = Counter()  # the calls so far


def _kernels_are_off() -> bool:
    never = os.environ.get("TIGHTMAX_KERNELS") == "never"
    return never or os.environ.get("NUMBA_DISABLE_JIT", "0") != "0"


def _wants_kernel(name: str, size: int) -> bool:
    if demand[name] >= _MANY:
        return True
    if _kernels_are_off():
        return False
    demand["large"] += size >= _LARGE
    at_once = size >= _HUGE or (size >= _LARGE and demand["large"] > 1)
    demand[name] += _MANY if at_once or os.environ.get("TIGHTMAX_KERNELS") == "always" else 1
    return demand[name] >= _MANY


@cache
def _launch() -> Any:
    with kernels.LOADING:
        return import_module("tightmax.simplex.kernels.launch")


def _goes_in_pieces(scores: Scores, target: Array) -> bool:
    """Whether the scores are many, and neither autograd nor a tracer has to see them whole."""
    x = scores.values
    if not is_tensor(x):
        return scores.xp is np and can_be_cut(x, scores.axis)
    from tightmax.simplex import tensors

    ordinary = tensors.suit_kernels(x, scores.mask, target) and not tensors.learns(x, target)
    return ordinary and can_be_cut(x, scores.axis)


def _frugally(
    function: Callable[[Scores, Array], Array],
    scores: Scores,
    target: Array = None,
    growth: int = 32,
) -> Array:
    """function(scores, target), in pieces where that is possible.

    The function's temporary arrays take up to `growth` times the memory of its scores.
    """

    def on_piece(values: Array, mask: Array, target: Array) -> Array:
        return function(replace(scores, values=values, mask=mask), target)

    with scores.quietly():
        if not _goes_in_pieces(scores, target):
            return function(scores, target)
        x = scores.values
        most = min(math.prod(x.shape) // growth, PIECE)
        return in_pieces(on_piece, x, scores.mask, target, scores.axis, scores.xp, most)


def _on_array(launch: Any, name: str, scores: Scores, other: Array) -> Array:
    return launch.run(name, scores.values, scores.axis, scores.temperature, scores.mask, other)


def by_kernel(name: str, scores: Scores, other: Array = None) -> Array:
    """The result, or None if no kernel applies. `other` is a target or an arriving gradient."""
    x = scores.values
    if not MILD_TEMPERATURES[0] < scores.temperature < MILD_TEMPERATURES[1]:
        return None
    if scores.xp is np:
        if not (x.size and x.itemsize <= 8 and _wants_kernel(name, x.size)):
            return None
        run: Callable[..., Array] = _on_array
    elif is_tensor(x):
        import tightmax.simplex.tensors as tensors  # several times faster than `from … import`

        if not tensors.suit_kernels(x, scores.mask, other):
            return None
        if tensors.learns(x, other):
            import tightmax.simplex.autograd as autograd

            unsuited = name == "soft_cross_entropy" or _kernels_are_off()
            maps = autograd.Maps(evaluate, cross_entropy, by_kernel)
            return None if unsuited else autograd.recorded(maps, name, scores, other)
        if not _wants_kernel(name, x.numel()):
            return None
        run = tensors.run_kernel
    else:
        return None
    if x.itemsize < 4:  # kernels need a float32 copy
        return _frugally(partial(run, _launch(), name), scores, other, growth=8)
    return run(_launch(), name, scores, other)


def _apply(definition: Callable[..., Array], scores: Scores, _: None = None) -> Array:
    return definition(scores.masked(), scores.axis, scores.temperature, scores.xp)


def evaluate(name: str, scores: Scores) -> Array:
    """One of DEFINITIONS. Here and below, the result may be wider than the scores' float type."""
    result = by_kernel(name, scores)
    if result is not None:
        return result
    if name in ("softmax", "log_softmax") and is_exporting(scores.values):
        from tightmax.simplex import tensors

        return tensors.export_softmax(scores, log=name == "log_softmax")
    return _frugally(partial(_apply, DEFINITIONS[name]), scores)


def entmax(scores: Scores, alpha: float) -> Array:
    for name, value in definitions.ALPHAS.items():
        if alpha == value:
            return evaluate(name, scores)
    return _frugally(partial(_apply, partial(sparse.entmax, alpha=alpha)), scores)


def _defined_cross_entropy(scores: Scores, target: Array) -> Array:
    check_target_range(target, scores)
    if target.ndim == scores.values.ndim and getattr(scores.values, "requires_grad", False):
        log_p = evaluate("log_softmax", scores)  # its kernel has a gradient, unlike the soft loss's
    else:
        log_p = _apply(definitions.log_softmax, scores)
    return 0.0 - definitions.expectation(log_p, target, scores.axis, scores.xp)


def cross_entropy(scores: Scores, target: Array) -> Array:
    soft = target.ndim == scores.values.ndim
    result = by_kernel("soft_cross_entropy" if soft else "cross_entropy", scores, target)
    return _frugally(_defined_cross_entropy, scores, target) if result is None else result


def _softmax(scores: Scores, _: None) -> Array:
    return evaluate("softmax", scores)


def family(weight: Weight, scores: Scores, target: Array = None) -> Array:
    """g(x)/Σg(x), or its cross-entropy if there is a target."""
    if target is None and is_exporting(scores.values):
        from tightmax.simplex import tensors

        return tensors.export_family(weight, scores)
    finish: Callable[..., Array] = _softmax if target is None else cross_entropy
    # A user's g may hold parameters that are learnt, or shaped like the whole input.
    if weight.from_user or not _goes_in_pieces(scores, target):
        return finish(log_weights(weight, scores), target)
    # The pieces count as one call.
    if not _wants_kernel(
        "softmax" if target is None else "cross_entropy", math.prod(scores.values.shape)
    ):
        finish = partial(_apply, definitions.softmax) if target is None else _defined_cross_entropy

    def on_piece(piece: Scores, part: Array) -> Array:
        return finish(quick_log_weights(weight, piece), part)

    return _frugally(on_piece, scores, target, growth=14)
