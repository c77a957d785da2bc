"""The radius within which a network keeps its class, bracketed from both sides."""

import contextlib
import math
import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from tightmax.core.budget import Budget
from tightmax.core.display import Displayed
from tightmax.core.graph import Network
from tightmax.core.options import Deadline, Options, OutOfTime
from tightmax.core.regions import Axis, Ball
from tightmax.core.settings import standard_settings
from tightmax.errors import InputError
from tightmax.ops import Softmax
from tightmax.readers import agreement
from tightmax.search.radius import RadiusSearch
from tightmax.tasks import questions
from tightmax.tasks.verify import GRACE, WORST_POINTS


@dataclass(frozen=True, eq=False)
class Radius(Displayed):
    """The class stays `label` on the ball of radius `certified`, and not on that of `attacked`.

    `attacked` is infinite if no attack succeeded. Otherwise it is the distance to `counterexample`,
    of which the original model made `output`. `passes` counts the radii that were tried, and
    `notes` say if more memory would help.
    """

    certified: float
    attacked: float
    label: int
    counterexample: np.ndarray | None = field(default=None, repr=False)
    output: np.ndarray | None = field(default=None, repr=False)
    passes: int = 0
    seconds: float = 0.0
    timed_out: bool = False
    notes: tuple[str, ...] = ()


@standard_settings()
def certified_radius(
    net: Any,
    x: Any,
    norm: float = 2,
    where: Any = None,
    *,
    label: Any = None,
    axis: Axis = "auto",
    clip: tuple[Any, Any] | None = None,
    effort: int = 3,
    tolerance: float = 0.02,
    timeout: float | None = 300,
    **options: Any,
) -> Radius:
    """Bracket the largest radius of `Ball(x, radius, norm, where)` on which one class leads.

    Args:
        net: A network from `load`, or the path of an ONNX file.
        x, norm, where, axis, clip: As for `Ball`.
        label: The class that must lead. The default is the one that leads at `x`.
        effort: How far the search of `verify` may go at each radius: 0 is interval arithmetic,
            1 its first round, and 3 all of it.
        tolerance: The search stops within this share of the largest radius that it proves.
        timeout: Seconds after which the bracket so far comes back.
        options: `softmax`, `attack`, `branch`, `device` and `memory`.
    """
    started, deadline = time.monotonic(), Deadline.after(timeout)
    net, effort = questions.as_network(net), questions.checked_effort(effort)
    chosen = questions.checked_options(**options)
    if not 0 < tolerance < 1:
        raise InputError(f"tolerance must lie between 0 and 1, not {tolerance}")
    ball = Ball(x, 1.0, norm, where, axis, clip)
    unit = ball.input_set(net.input_shape)
    if not (unit.inner.upper > unit.inner.lower).any():
        raise InputError("nothing can move: where or clip leaves no entry of x free")
    budget = Budget.of(net.graph, chosen.memory, deadline)
    centre = replace(ball, radius=0).input_set(net.input_shape).inner.lower.detach()
    if label is None:
        label = np.argmax(net.original(centre.numpy().astype(net.dtype)))
    found = Radius(0.0, math.inf, questions.as_label(label, net), timed_out=True)
    with contextlib.suppress(OutOfTime):
        begun, grace = time.monotonic(), Deadline(deadline.moment + GRACE)
        agreement.check(net, centre[None], deadline=grace)
        # The last comparison with the original has up to ten points.
        spare = max(10 * (time.monotonic() - begun) - GRACE, 0)
        budget = budget.until(Deadline(deadline.moment - spare))
        search = _attacked(net, ball, found.label, chosen, budget, budget.deadline.share(0.25))
        depth = sum(isinstance(node.op, Softmax) for node in search.problem.graph.nodes)
        ended = search.prove(effort, tolerance, depth)
        found = replace(found, attacked=search.attacked, passes=search.passes, notes=budget.notes)
        if (witness := search.witness) is not None:
            found = replace(found, counterexample=witness.input, output=witness.output)
        region = search.region_of(search.certified)
        worst = region.project(search.worst[:WORST_POINTS].cpu())
        broken = [torch.as_tensor(witness.input)[None]] if witness else []
        agreement.check(net, agreement.landmarks(region), worst, *broken, deadline=grace)
        found = replace(found, certified=search.certified, timed_out=not ended)
    return replace(found, seconds=time.monotonic() - started)


def _attacked(
    net: Network, ball: Ball, label: int, options: Options, budget: Budget, until: Deadline
) -> RadiusSearch:
    """The search on the balls like this one, after its attack."""
    question = questions.about_label(net, ball, label)
    search = RadiusSearch(
        questions.as_problem(question, options)[0],
        lambda radius: replace(ball, radius=radius).input_set(net.input_shape),
        lambda region, point: replace(question, region=region).replay(point),
        options,
        budget,
    )
    if options.attack and until.remaining > 0:
        if float(ball.norm) == 1:  # its steps change one entry each, and often stall
            round_ball = replace(ball, norm=2)
            witness = _attacked(net, round_ball, label, options, budget, until.share(0.5)).witness
            if witness is not None:
                point = torch.as_tensor(witness.input).double()
                search.try_point(point, 2 * float((point - search.centre.cpu()).abs().sum()))
        search.attack(budget.until(until))
    return search
