"""The table of ONNX operators.

A rule takes a node's inputs by position (None for an omitted one) and its attributes by keyword,
so an attribute that it does not know is refused and never ignored. It may also ask for `opset`
and for `outputs`, the number of them. Several outputs come back as a tuple.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tightmax.graph.builder.values import Value, exact

RULES: dict[str, Callable[..., Any]] = {}


def rule[Rule: Callable[..., Any]](name: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES[name] = function
        return function

    return register


def single(number: float) -> float:
    """An attribute's default as a file would store it."""
    return float(np.float32(number))


def integers(x: Value | list[int] | None, role: str) -> list[int]:
    """A setting that is an attribute in early opsets and an input in later ones."""
    if x is None or isinstance(x, list):
        return x or []
    return [int(number) for number in exact(x, role).flatten().tolist()]
