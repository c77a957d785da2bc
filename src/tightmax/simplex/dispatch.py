"""Chooses how a map is evaluated: by a kernel, by its definition, or in the form for export."""

import math
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tightmax.simplex import definitions, sparse
from tightmax.simplex.pieces import can_be_cut, in_pieces
from tightmax.simplex.scores import (
    MILD_TEMPERATURES,
    Array,
    Scores,
    check_target_range,
    is_exporting,
    is_tensor,
)
from tightmax.simplex.weights import Weight, log_weights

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
_calls: Counter[str] = Counter()
_launch: Any = None


def _wants_kernel(name: str, size: int) -> bool:
    if _calls[name] >= _MANY:
        return True
    policy = os.environ.get("TIGHTMAX_KERNELS")
    if policy == "never" or os.environ.get("NUMBA_DISABLE_JIT", "0") != "0":
        return False
    _calls["large"] += size >= _LARGE
    at_once = policy == "always" or size >= _HUGE or (size >= _LARGE and _calls["large"] > 1)
    _calls[name] += _MANY if at_once else 1
    return _calls[name] >= _MANY


def run_kernel(name: str, *arguments: Any) -> Array:
    """kernels.launch.run, imported on first use."""
    global _launch
    if _launch is None:
        from tightmax.simplex.kernels import launch

        _launch = launch
    return _launch.run(name, *arguments)


def _goes_in_pieces(scores: Scores, target: Array) -> bool:
    """Whether the scores are many, and neither autograd nor a tracer has to see them whole."""
    x = scores.values
    if not is_tensor(x):
        return scores.xp is np and can_be_cut(x, scores.axis)
    from tightmax.simplex import tensors

    ordinary = tensors.suit_kernels(x, scores.mask, target) and not tensors.learns(x, target)
    return ordinary and can_be_cut(x, scores.axis)


def _frugally(
    function: Callable[[Scores, Array], Array], scores: Scores, target: Array = None
) -> Array:
    """function(scores, target), in pieces where that is possible."""

    def on_piece(values: Array, mask: Array, target: Array) -> Array:
        return function(replace(scores, values=values, mask=mask), target)

    with scores.quietly():
        if _goes_in_pieces(scores, target):
            return in_pieces(on_piece, scores.values, scores.mask, target, scores.axis, scores.xp)
        return function(scores, target)


def _on_array(run: Callable[..., Array], name: str, scores: Scores, target: Array) -> Array:
    return run(name, scores.values, scores.axis, scores.temperature, scores.mask, target)


def _by_kernel(name: str, scores: Scores, target: Array = None) -> Array:
    """The result, or None if no kernel applies."""
    x = scores.values
    if not MILD_TEMPERATURES[0] < scores.temperature < MILD_TEMPERATURES[1]:
        return None
    if scores.xp is np:
        if not (x.size and x.itemsize <= 8 and _wants_kernel(name, x.size)):
            return None
        run: Callable[..., Array] = _on_array
    elif is_tensor(x):
        import tightmax.simplex.tensors as tensors  # several times faster than `from … import`

        if not (tensors.suit_kernels(x, scores.mask, target) and _wants_kernel(name, x.numel())):
            return None
        run = tensors.by_kernel
    else:
        return None
    if x.itemsize < 4:  # kernels need a float32 copy
        return _frugally(partial(run, run_kernel, name), scores, target)
    return run(run_kernel, name, scores, target)


def _apply(definition: Callable[..., Array], scores: Scores, _: None = None) -> Array:
    return definition(scores.masked(), scores.axis, scores.temperature, scores.xp)


def evaluate(name: str, scores: Scores) -> Array:
    """One of DEFINITIONS. Here and below, the result may be wider than the scores' float type."""
    result = _by_kernel(name, scores)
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
    result = _by_kernel("soft_cross_entropy" if soft else "cross_entropy", scores, target)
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
    return _frugally(lambda piece, part: finish(log_weights(weight, piece), part), scores, target)
