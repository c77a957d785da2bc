"""Choosing the one region, out of many, that a report looks at closely."""

from dataclasses import replace

import numpy as np

from tightmax.core.graph import Network
from tightmax.core.properties import Property
from tightmax.core.regions import Ball
from tightmax.core.results import Result
from tightmax.tasks.certify import Certification


def telling_case(spec: Property, result: Result) -> Property:
    """The property on the region that holds the counterexample, or else the lowest bound."""
    if len(spec.cases) < 2:
        return spec
    if result.counterexample is not None:
        x = result.counterexample.ravel()
        case = min(spec.cases, key=lambda case: np.abs(x - x.clip(case.lower, case.upper)).max())
    else:
        owners = [case for case in spec.cases for _ in case.clauses]
        pairs = zip(result.margins, owners, strict=False)
        case = min(pairs, key=lambda pair: pair[0].certified, default=(None, spec.cases[0]))[1]
    return replace(spec, cases=(case,))


def telling_input(
    net: Network,
    x: np.ndarray,
    result: Certification,
    eps: float,
    norm: float,
    clip: tuple[float, float] | None,
) -> tuple[str, tuple[Network, Ball, int]]:
    """A heading and the arguments of `verify` for an undecided input, else a broken one."""
    item = min(result.items, key=lambda i: (i.clean == 0, i.certified, -i.attacked))
    ball = Ball(x[item.index].reshape(net.input_shape), eps, norm=norm, axis=None, clip=clip)
    return f"A closer look at input {item.index}, with label {item.label}", (net, ball, item.label)
