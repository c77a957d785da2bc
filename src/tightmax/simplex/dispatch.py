"""Chooses how a map is evaluated: by a kernel, by its definition, or in the form for export."""

import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tightmax.simplex import definitions, sparse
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

# Loading a kernel takes far longer than one small call, so it waits for a large call or for many.
_LARGE = 1 << 14
_MANY = 500
_calls: Counter[str] = Counter()
_launch: Any = None


def _wants_kernel(name: str, size: int) -> bool:
    if _calls[name] >= _MANY:
        return True
    policy = os.environ.get("TIGHTMAX_KERNELS")
    if policy == "never":
        return False
    _calls[name] += _MANY if size >= _LARGE or policy == "always" else 1
    return _calls[name] >= _MANY


def run_kernel(name: str, *arguments: Any) -> Array:
    """kernels.launch.run, imported on first use."""
    global _launch
    if _launch is None:
        from tightmax.simplex.kernels import launch

        _launch = launch
    return _launch.run(name, *arguments)


def _by_kernel(name: str, scores: Scores, target: Array = None) -> Array:
    """The result, or None if no kernel applies."""
    x = scores.values
    if not MILD_TEMPERATURES[0] < scores.temperature < MILD_TEMPERATURES[1]:
        return None
    if scores.xp is np:
        if x.size and x.itemsize <= 8 and _wants_kernel(name, x.size):
            return run_kernel(name, x, scores.axis, scores.temperature, scores.mask, target)
    elif is_tensor(x):
        from tightmax.simplex import tensors

        if tensors.suit_kernels(x, scores.mask, target) and _wants_kernel(name, x.numel()):
            return tensors.by_kernel(run_kernel, name, scores, target)
    return None


def _by_definition(definition: Callable[..., Array], scores: Scores) -> Array:
    with scores.quietly():
        return definition(scores.masked(), scores.axis, scores.temperature, scores.xp)


def evaluate(name: str, scores: Scores) -> Array:
    """One of DEFINITIONS. Here and below, the result may be wider than the scores' float type."""
    result = _by_kernel(name, scores)
    if result is not None:
        return result
    if name in ("softmax", "log_softmax") and is_exporting(scores.values):
        from tightmax.simplex import tensors

        return tensors.export_softmax(scores, log=name == "log_softmax")
    return _by_definition(DEFINITIONS[name], scores)


def entmax(scores: Scores, alpha: float) -> Array:
    name = (
        "softmax"
        if alpha == 1
        else "entmax15"
        if alpha == 1.5
        else "sparsemax"
        if alpha == 2
        else None
    )
    if name is None:
        return _by_definition(partial(sparse.entmax, alpha=alpha), scores)
    return evaluate(name, scores)


def g_softmax(weight: Weight, scores: Scores) -> Array:
    if is_exporting(scores.values):
        from tightmax.simplex import tensors

        return tensors.export_family(weight, scores)
    return evaluate("softmax", log_weights(weight, scores))


def cross_entropy(scores: Scores, target: Array) -> Array:
    soft = target.ndim == scores.values.ndim
    result = _by_kernel("soft_cross_entropy" if soft else "cross_entropy", scores, target)
    if result is not None:
        return result
    check_target_range(target, scores)
    log_p = evaluate("log_softmax", scores)
    with scores.quietly():
        return 0.0 - definitions.expectation(log_p, target, scores.axis, scores.xp)
