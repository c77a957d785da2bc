"""The radius within which a network keeps its class, bracketed from both sides."""

import contextlib
import math
import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tightmax.core.tensors import cast
from tightmax.core.tensors import cast
from tightmax.core.display import Displayed
from tightmax.core.graph import Network
from tightmax.core.sets import InputSet
from tightmax.core.options import Deadline, Options, OutOfTime
from tightmax.core.regions import Axis, Ball
from tightmax.core.rounding import inflate
from tightmax.core.settings import standard_settings
from tightmax.engines.forward.independent_parts import Lanes
from tightmax.engines.intervals import Undefined
from tightmax.errors import InputError
from tightmax.ops import Softmax
from tightmax.readers import agreement
from tightmax.search.attack import attack
from tightmax.search.problem import Progress, Witness
from tightmax.tasks import questions
from tightmax.tasks.bounds import checked_effort, least_outputs, options_for
from tightmax.tasks.bracket import Bracket
from tightmax.tasks.verify import as_problem, nearest_points

MAX_PASSES = 40
ATTACK_ROUNDS, ATTACK_STARTS, ATTACK_STEPS = 12, 4, 10


@dataclass(frozen=True, eq=False)
class Radius(Displayed):
    """The class stays `label` on the ball of radius `certified`, and not on that of `attacked`.

    `attacked` is infinite if no attack succeeded. Otherwise it is the distance to `counterexample`,
    of which the original model made `output`. `passes` counts the bounds that were computed.
    """

    certified: float
    attacked: float
    label: int
    counterexample: np.ndarray | None = field(default=None, repr=False)
    output: np.ndarray | None = field(default=None, repr=False)
    passes: int = 0
    seconds: float = 0.0
    timed_out: bool = False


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
    effort: int = 1,
    tolerance: float = 0.02,
    timeout: float | None = 300,
    **options: Any,
) -> Radius:
    """Bracket the largest radius of `Ball(x, radius, norm, where)` on which one class leads.

    Args:
        net: A network from `load`, or the path of an ONNX file.
        x, norm, where, axis, clip: As for `Ball`.
        label: The class that must lead. The default is the one that leads at `x`.
        effort: Of each bound, as for `bounds`.
        tolerance: The search stops within this share of the largest radius that the bounds prove.
        timeout: Seconds after which the bracket so far comes back.
        options: `softmax`, `attack`, `device` and `memory`.
    """
    started, deadline = time.monotonic(), Deadline.after(timeout)
    net, effort = questions.as_network(net), checked_effort(effort)
    chosen = options_for(net, options)
    if not 0 < tolerance < 1:
        raise InputError(f"tolerance must lie between 0 and 1, not {tolerance}")
    search = RadiusSearch(net, Ball(x, 1.0, norm, where, axis, clip), label, chosen)
    if chosen.attack:
        with contextlib.suppress(OutOfTime):
            search.attack(deadline.share(0.25))
    bracket, last = search.bracket(tolerance), 0.0
    with contextlib.suppress(OutOfTime):
        while bracket.is_open and deadline.remaining > 0.8 * last:
            begun = time.monotonic()
            bracket.record(search.bound(bracket.radius, effort, deadline))
            last = time.monotonic() - begun
    search.check_reading(bracket.safe)
    witness = search.witness
    return Radius(
        bracket.safe,
        search.attacked,
        search.label,
        None if witness is None else witness.input,
        None if witness is None else witness.output,
        len(bracket.outcomes),
        time.monotonic() - started,
        bracket.is_open,
    )


class RadiusSearch:
    """Bounds and attacks on the balls that differ from one ball in their radius."""

    @torch.no_grad()
    def __init__(self, net: Network, ball: Ball, label: Any, options: Options) -> None:
        self.ball, self.options = ball, options
        unit = ball.input_set(net.input_shape)
        if not (unit.inner.upper > unit.inner.lower).any():
            raise InputError("nothing can move: where or clip leaves no entry of x free")
        self.centre = replace(ball, radius=0).input_set(net.input_shape).inner.lower.detach()
        agreement.check(net, self.centre[None])
        if label is None:
            label = np.argmax(net.original(self.centre.numpy().astype(net.dtype)))
        self.label = questions.as_label(label, net)
        self.question = questions.about_label(net, ball, self.label)
        problem = as_problem(self.question, options)[0]
        self.problem = replace(problem, enough=lambda attacked: math.inf)
        self.lanes = Lanes.of(problem.graph, problem.region.centre.device)
        self.attacked = math.inf
        self.witness: Witness | None = None
        self.worst = self.centre[None][:0]  # the attack's latest points
        self.margin, self.linear_radius = self._first_order()
        # The radius of a ball about as large as the entries that it moves.
        sizes = self.centre.abs() * (unit.inner.upper > unit.inner.lower)
        size = sizes[sizes > 0].mean() if unit.balls is None else unit.balls.lengths(sizes, 2).max()
        self.scale = float(size) if size > 0 else 1.0
        if not self.margin > 0:
            self._replay(self.centre, 0.0)

    def region(self, radius: float) -> InputSet:
        return replace(self.ball, radius=radius).input_set(self.question.net.input_shape)

    def check_reading(self, radius: float) -> None:
        """Compare the graph with the original on this ball, also the way that the attack went."""
        region = self.region(radius)
        points = torch.cat([agreement.landmarks(region), region.project(self.worst)])
        agreement.check(self.question.net, points)

    def _on_device(self, radius: float) -> InputSet:
        return cast(self.region(radius), torch.float64, self.options.device)

    def _first_order(self) -> tuple[float, float]:
        """The margin at the centre, and the radius at which its tangent falls to zero."""
        centre = self.centre.to(self.options.device)[None]
        with torch.enable_grad():
            margin = self.problem.graph.evaluate(centre.requires_grad_()).min()
        slope = torch.autograd.grad(margin, centre)[0]
        fall = float((slope * (centre - self.problem.region.minimiser(slope))).sum())
        radius = margin.item() / fall if fall > 0 else 1.0
        return margin.item(), radius if 1e-100 < radius < 1e100 else 1.0

    def bracket(self, tolerance: float) -> Bracket:
        """For the bounds. They lose about half of their radius to each layer of attention."""
        depth = sum(isinstance(node.op, Softmax) for node in self.problem.graph.nodes)
        start = min(self.linear_radius, self.attacked, self.scale) / 2 / 1.9**depth
        return Bracket(self.margin, self.linear_radius, start, tolerance, MAX_PASSES, self.attacked)

    @torch.no_grad()
    def bound(self, radius: float, effort: int, deadline: Deadline) -> float:
        graph, region = self.problem.graph, self._on_device(radius)
        with contextlib.suppress(Undefined):
            least = least_outputs(graph, region, effort, self.options, deadline, self.lanes)
            return float(least.min())
        return -math.inf

    @torch.no_grad()
    def attack(self, deadline: Deadline) -> None:
        """Each round starts from the worst inputs of the one before, scaled to its own radius."""
        centre, rough = self.centre.to(self.options.device), cast(self.problem.graph, torch.float32)
        steps = centre.new_zeros(len(self.problem.clauses), *centre.shape)
        start = min(self.linear_radius, self.scale)
        if float(self.ball.norm) == 1 and (step := self._round_attack(deadline)) is not None:
            start, steps = self.attacked / 2, steps + step.to(steps) / self.attacked * 2
        bracket = Bracket(
            self.margin, self.linear_radius, start, 0.02, ATTACK_ROUNDS, self.attacked
        )
        while bracket.is_open:
            deadline.check()
            radius = bracket.radius
            problem = replace(self.problem, graph=rough, region=self._on_device(radius))
            progress = Progress(problem)
            progress.worst = progress.problem.region.project(centre + radius * steps)
            attack(progress, ATTACK_STARTS, ATTACK_STEPS, deadline, len(bracket.outcomes))
            steps, self.worst = (progress.worst - centre) / radius, nearest_points(progress).cpu()
            least, clause = progress.attacked.min(0)
            broken = least <= 0 and self._shorten(progress, progress.worst[clause], radius)
            # A tie in float32 that the original model does not confirm breaks nothing.
            bracket.record(float(least) if broken else max(float(least), 1e-9 * self.margin))

    def _round_attack(self, deadline: Deadline) -> Tensor | None:
        """The move to an ℓ2 counterexample. Steps in ℓ1 change one entry each, and often stall."""
        search = RadiusSearch(
            self.question.net, replace(self.ball, norm=2), self.label, self.options
        )
        with contextlib.suppress(OutOfTime):
            search.attack(deadline.share(0.5))
        if search.witness is None or not search.attacked:
            return None
        point = torch.as_tensor(search.witness.input).double()
        step = point - self.centre
        return step if self._replay(point, 2 * float(step.abs().sum())) else None

    def _shorten(self, progress: Progress, point: Tensor, radius: float) -> bool:
        """Replay the nearest inputs on the way to `point` that seem to change the class."""
        centre = self.centre.to(point)
        shares = torch.tensor([0.125, 0.25, 0.5, 0.7, 0.85, 0.93, 0.97, 1.0]).to(point)
        points = centre + shares.reshape(-1, *[1] * centre.dim()) * (point - centre)
        seem_to = progress.margins(points).amin(1) <= 0
        seem_to[-1] = True
        return any(self._replay(candidate, radius) for candidate in points[seem_to])

    def _replay(self, point: Tensor, radius: float) -> bool:
        region = self.region(radius)
        witness = replace(self.question, region=region).replay(point)
        if witness is None:
            return False
        moves = region.inner.upper > region.inner.lower
        step = (torch.as_tensor(witness.input).double() - self.centre) * moves
        balls = region.balls
        length = (step.abs() if balls is None else balls.lengths(step, balls.norm)).max()
        distance = min(radius, float(inflate(length, step.numel())))
        if distance < self.attacked:
            self.attacked, self.witness = distance, witness
        return True
