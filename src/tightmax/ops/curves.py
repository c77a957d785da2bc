"""Smooth functions of one variable. Each states its value, its derivative and where it bends."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor

from tightmax.core.batching import agreed, anywhere, largest
from tightmax.core.interval import Interval
from tightmax.core.rounding import LIBRARY_ULPS, TINY, gamma, term_size
from tightmax.ops.elementwise import Elementwise, Fan, FanLines, Lines
from tightmax.ops.tangent_lines import ChordAndTangents

_NOISE = gamma(4 * LIBRARY_ULPS)


class Curve(Elementwise):
    """For any slope `k`, the best intercept below is the least value of `f(x) − k·x`.

    On a concave piece that is at an end. On a convex piece, bisection on the derivative brackets
    it, and the tangent at the bracket's end bounds it. The line above is the same for `−f`.
    """

    # Where the curvature changes sign, and whether the leftmost piece is convex. An error of one
    # unit in these places, or in `turns`, moves a bound by far less than its rounding allowance.
    inflections: ClassVar[tuple[float, ...]] = ()
    starts_convex: ClassVar[bool] = True
    turns: ClassVar[tuple[float, ...]] = ()  # where the derivative is 0
    limits: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    # 1 where the derivative is accurate only in absolute terms, and the value only relative to x.
    coarse: ClassVar[int] = 0
    # A bound on |f‴|, for a curve with |f′| ≤ 2 and |f| ≤ 1 + |x|. Parabolas then follow it.
    jerk: ClassVar[float | None] = None

    @abstractmethod
    def derivative(self, x: Tensor) -> Tensor: ...

    def _noise(self, x: Tensor, value: Tensor) -> Tensor:
        """Bound on the error of a computed value."""
        return _NOISE * (value.abs() + self.coarse * x.abs().clamp_max(64)).detach() + TINY

    def interval(self, *inputs: Interval) -> Interval:
        (box,) = inputs
        inside = [torch.full_like(box.lower, x).clamp(box.lower, box.upper) for x in self.turns]
        points = torch.stack([box.lower, box.upper, *inside])
        values = self.evaluate(points)
        found = self._within_domain(box, values, self._noise(points, values))
        return found.meet(Interval(*(torch.full_like(box.lower, end) for end in self.limits)))

    def _domain(self, box: Interval) -> Tensor:
        return torch.ones_like(box.lower, dtype=torch.bool)

    def _within_domain(self, box: Interval, values: Tensor, noise: Tensor) -> Interval:
        """The hull of these values, or the whole line where `box` leaves the domain."""
        known = self._domain(box)
        return Interval(
            torch.where(known, (values - noise).amin(0), -math.inf),
            torch.where(known, (values + noise).amax(0), math.inf),
        )

    def is_defined_on(self, *inputs: Interval) -> bool:
        return agreed(self._domain(inputs[0]).all())

    def slopes(self, box: Interval) -> Interval:
        values = self.derivative(torch.stack(self._knots(box)))
        noise = _NOISE * (values.abs() + self.coarse) + TINY
        return self._within_domain(box, values, noise)

    def _knots(self, box: Interval) -> list[Tensor]:
        """The ends of the range's convex and concave pieces."""
        bends = [
            torch.full_like(box.lower, x).clamp(box.lower, box.upper) for x in self.inflections
        ]
        return [box.lower, *bends, box.upper]

    def lines(self, box: Interval, terms: int) -> Lines:
        lower, upper = box.lower, box.upper
        wide = upper - lower > 2.0**-26 * box.magnitude + TINY
        rise = self.evaluate(upper) - self.evaluate(lower)
        chord = rise / torch.where(wide, upper - lower, 1.0)
        left, middle, right = (self.derivative(lower.lerp(upper, t)) for t in (0.1, 0.5, 0.9))
        slope = torch.stack([left, torch.where(wide, chord, middle), right])
        below = Fan(slope, self._least(box, slope, 1)).widened(box, -1, terms)
        above = Fan(slope, -self._least(box, slope, -1)).widened(box, 1, terms)
        # An unbounded range, or one on which the curve overflows, gets level lines.
        finite = (below.intercept + above.intercept).isfinite().all(0) & self._domain(box)
        if anywhere(~finite):
            level, slope = self.interval(box), torch.where(finite, slope, 0.0)
            margin = gamma(terms + 8) * level.magnitude
            below = Fan(slope, torch.where(finite, below.intercept, level.lower - margin))
            above = Fan(slope, torch.where(finite, above.intercept, level.upper + margin))
        return FanLines(below, above)

    def _least(self, box: Interval, slope: Tensor, sign: int) -> Tensor:
        """Lower bound on `sign·(f(x) − slope·x)` over the box."""

        def height(x: Tensor) -> Tensor:
            value, line = self.evaluate(x), slope * x
            return sign * (value - line) - self._noise(x, value) - _NOISE * line.abs().detach()

        def tilt(x: Tensor) -> Tensor:
            return sign * (self.derivative(x) - slope)

        knots = self._knots(box)
        heights = [height(knot) for knot in knots]
        widest = (box.upper - box.lower).detach().nan_to_num(0, 0).max()
        halvings = (7 + (1 + widest).log2().ceil()).clamp_max(64)
        wanted = torch.arange(int(largest(halvings)), device=widest.device) < halvings
        for index, (start, end) in enumerate(pairwise(knots)):
            convex = self._is_convex(index, box, sign)
            if not anywhere(convex):
                continue
            low, high = start.expand_as(slope), end.expand_as(slope)
            for goes_on in wanted:
                middle = low / 2 + high / 2
                with torch.no_grad():
                    falling = tilt(middle) < 0
                low = torch.where(falling & goes_on, middle, low)
                high = torch.where(falling >= goes_on, high, middle)
            middle = low / 2 + high / 2
            # A tilt whose sign was misjudged is within its noise, over at most the whole piece.
            doubt = _NOISE * (self.derivative(middle).abs() + slope.abs() + self.coarse)
            fall = tilt(middle).abs() * (high - low) + 2 * doubt * (end - start)
            heights.append(torch.where(convex, height(middle) - fall, heights[0]))
        return torch.stack(heights).amin(0)

    def _is_convex(self, piece: int, box: Interval, sign: int) -> Tensor:
        """Whether `sign·f` is convex on that piece of each range."""
        convex = (piece % 2 == 0) == (self.starts_convex == (sign > 0))
        return torch.full_like(box.lower, convex, dtype=torch.bool)


class Bowl(Curve):
    """A curve that is convex, or concave, on any range in its domain."""

    @abstractmethod
    def point_of_slope(self, slope: Tensor, box: Interval) -> Tensor:
        """Roughly where the derivative has this value."""

    def _chord(self, box: Interval) -> tuple[Tensor, Tensor]:
        """Its slope, and the point of the range that is furthest from it."""
        lower, upper = box.lower, box.upper
        wide = upper - lower > 2.0**-26 * box.magnitude + TINY
        slope = (self.evaluate(upper) - self.evaluate(lower)) / torch.where(wide, upper - lower, 1)
        slope = torch.where(wide, slope, self.derivative(box.midpoint))
        point = self.point_of_slope(slope.detach(), box).clamp(lower, upper)
        return slope, torch.where(point.isfinite(), point, box.midpoint).detach()

    def split_point(self, box: Interval) -> Tensor:
        least, most = (box.lower.lerp(box.upper, share) for share in (0.05, 0.95))
        return self._chord(box)[1].clamp(least, most).clamp(box.lower, box.upper)

    def lines(self, box: Interval, terms: int) -> Lines:
        chord, middle = self._chord(box)
        side = 2 * self._is_convex(0, box, 1).to(chord.dtype) - 1
        points = torch.stack([box.lower, box.upper, middle])
        values, slopes = self.evaluate(points), self.derivative(points)
        heights = side * (values - chord * points)
        error = self._line_error(values, chord, box, terms)
        # The tangent at `middle` is not quite parallel to the chord.
        tilt = (slopes[2] - chord).abs() + _NOISE * slopes[2].abs()
        near = heights[2] - error[2] - tilt * (box.upper - box.lower) * (1 + _NOISE)
        far = (heights + error)[:2].amax(0)
        if not agreed(((near + far + slopes.sum(0)).isfinite() & self._domain(box)).all()):
            return super().lines(box, terms)
        intercepts = Interval(torch.where(side > 0, near, -far), torch.where(side > 0, far, -near))
        return ChordAndTangents(self._tangents, terms, box, middle, side, chord, intercepts)

    def _tangents(
        self, point: Tensor, box: Interval, side: Tensor, terms: int
    ) -> tuple[Tensor, Tensor]:
        value, slope = self.evaluate(point), self.derivative(point)
        intercept = torch.addcmul(value, slope, point, value=-1)
        if point.dtype == torch.float64:
            intercept = intercept - side * self._line_error(value, slope, box, terms)
        return slope, intercept

    def _line_error(self, value: Tensor, slope: Tensor, box: Interval, terms: int) -> Tensor:
        """Of a line through a computed value with a computed slope, and of its later use."""
        sizes = value.abs() + 2 * term_size(slope, box.magnitude)
        return ((2 * _NOISE + gamma(terms + 8)) * sizes + TINY).detach()


@dataclass(frozen=True, eq=False)
class Exp(Bowl):
    """`eˣ`."""

    limits = (0.0, math.inf)

    def evaluate(self, *inputs: Tensor) -> Tensor:
        return inputs[0].exp()

    def point_of_slope(self, slope: Tensor, box: Interval) -> Tensor:
        return slope.log()

    def derivative(self, x: Tensor) -> Tensor:
        return x.exp()


@dataclass(frozen=True, eq=False)
class Log(Bowl):
    """`log x`, for `x > 0`."""

    starts_convex = False

    def evaluate(self, *inputs: Tensor) -> Tensor:
        return inputs[0].log()

    def point_of_slope(self, slope: Tensor, box: Interval) -> Tensor:
        return 1 / slope

    def derivative(self, x: Tensor) -> Tensor:
        return 1 / x

    def _domain(self, box: Interval) -> Tensor:
        return box.lower > 0


@dataclass(frozen=True, eq=False)
class Sqrt(Bowl):
    """`√x`, for `x ≥ 0`."""

    starts_convex = False

    def evaluate(self, *inputs: Tensor) -> Tensor:
        return inputs[0].sqrt()

    def point_of_slope(self, slope: Tensor, box: Interval) -> Tensor:
        return (2 * slope) ** -2

    def derivative(self, x: Tensor) -> Tensor:
        return x.rsqrt() / 2

    def _domain(self, box: Interval) -> Tensor:
        return box.lower >= 0


@dataclass(frozen=True, eq=False)
class Reciprocal(Bowl):
    """`1/x`, for `x ≠ 0`."""

    def evaluate(self, *inputs: Tensor) -> Tensor:
        return 1 / inputs[0]

    def point_of_slope(self, slope: Tensor, box: Interval) -> Tensor:
        return (-slope).rsqrt() * box.lower.sign()

    def derivative(self, x: Tensor) -> Tensor:
        return -(1 / x).square()

    def _domain(self, box: Interval) -> Tensor:
        return (box.lower > 0) | (box.upper < 0)

    def _is_convex(self, piece: int, box: Interval, sign: int) -> Tensor:
        return sign * box.lower > 0


@dataclass(frozen=True, eq=False)
class Square(Bowl):
    """`x²`."""

    turns = (0.0,)
    limits = (0.0, math.inf)

    def evaluate(self, *inputs: Tensor) -> Tensor:
        return inputs[0].square()

    def point_of_slope(self, slope: Tensor, box: Interval) -> Tensor:
        return slope / 2

    def derivative(self, x: Tensor) -> Tensor:
        return 2 * x


@dataclass(frozen=True, eq=False)
class Softplus(Bowl):
    """`log(1 + eˣ)`."""

    jerk = 0.1
    limits = (0.0, math.inf)

    def evaluate(self, *inputs: Tensor) -> Tensor:
        return torch.logaddexp(inputs[0], torch.zeros_like(inputs[0]))

    def point_of_slope(self, slope: Tensor, box: Interval) -> Tensor:
        return slope.logit()

    def derivative(self, x: Tensor) -> Tensor:
        return x.sigmoid()


@dataclass(frozen=True, eq=False)
class Sigmoid(Curve):
    """`1/(1 + e⁻ˣ)`."""

    inflections = (0.0,)
    limits = (0.0, 1.0)
    jerk = 0.13

    def evaluate(self, *inputs: Tensor) -> Tensor:
        return inputs[0].sigmoid()

    def derivative(self, x: Tensor) -> Tensor:
        return x.sigmoid() * (-x).sigmoid()


@dataclass(frozen=True, eq=False)
class Tanh(Curve):
    """The hyperbolic tangent."""

    inflections = (0.0,)
    jerk = 2.01
    limits = (-1.0, 1.0)

    def evaluate(self, *inputs: Tensor) -> Tensor:
        return inputs[0].tanh()

    def derivative(self, x: Tensor) -> Tensor:
        return 4 * (2 * x).sigmoid() * (-2 * x).sigmoid()


@dataclass(frozen=True, eq=False)
class Erf(Curve):
    """The error function."""

    inflections = (0.0,)
    jerk = 2.26
    limits = (-1.0, 1.0)
    coarse = 1

    def evaluate(self, *inputs: Tensor) -> Tensor:
        return inputs[0].erf()

    def derivative(self, x: Tensor) -> Tensor:
        return 2 / math.sqrt(math.pi) * (-x.square()).exp()


@dataclass(frozen=True, eq=False)
class Gelu(Curve):
    """`x·Φ(x)`, with `Φ` the normal distribution function."""

    inflections = (-math.sqrt(2), math.sqrt(2))
    starts_convex = False
    turns = (-0.7517915246935645,)
    limits = (-0.17, math.inf)
    jerk = 0.8
    coarse = 1

    def evaluate(self, *inputs: Tensor) -> Tensor:
        return torch.nn.functional.gelu(inputs[0])

    def derivative(self, x: Tensor) -> Tensor:
        return (1 + (x / math.sqrt(2)).erf() + x * (-x.square() / 2).exp() * _SQRT_2_OVER_PI) / 2


_SQRT_2_OVER_PI = math.sqrt(2 / math.pi)


@dataclass(frozen=True, eq=False)
class GeluTanh(Curve):
    """`x·(1 + tanh(√(2/π)·(x + 0.044715x³)))/2`."""

    inflections = (-1.4185040087908284, 1.4185040087908284)
    starts_convex = False
    turns = (-0.7524614220710163,)
    limits = (-0.171, math.inf)
    jerk = 0.8
    coarse = 1

    def evaluate(self, *inputs: Tensor) -> Tensor:
        return torch.nn.functional.gelu(inputs[0], approximate="tanh")

    def derivative(self, x: Tensor) -> Tensor:
        inner = 2 * _SQRT_2_OVER_PI * x * (1 + 0.044715 * x.square())
        growth = 2 * _SQRT_2_OVER_PI * x * (1 + 3 * 0.044715 * x.square())
        return inner.sigmoid() * (1 + growth * (-inner).sigmoid())


@dataclass(frozen=True, eq=False)
class Silu(Curve):
    """`x/(1 + e⁻ˣ)`."""

    inflections = (-2.3993572805154675, 2.3993572805154675)
    starts_convex = False
    turns = (-1.2784645427610738,)
    limits = (-0.279, math.inf)
    jerk = 0.32
    coarse = 1

    def evaluate(self, *inputs: Tensor) -> Tensor:
        return inputs[0] * inputs[0].sigmoid()

    def derivative(self, x: Tensor) -> Tensor:
        return x.sigmoid() * (1 + x * (-x).sigmoid())
