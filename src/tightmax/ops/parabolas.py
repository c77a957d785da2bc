"""Parabolas with a cubic term, which follow a smooth curve over a short range."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.interval import Interval
from tightmax.core.rounding import LIBRARY_ULPS, gamma, inflate
from tightmax.ops.curves import Curve

# The error is sampled at the ends of this many cells, an even number.
CELLS = 20


@dataclass(frozen=True)
class Parabola:
    """`|f(centre + δ) − height − slope·δ − bend·δ² − twist·δ³| ≤ error`, within each range."""

    height: Tensor
    slope: Tensor
    bend: Tensor
    twist: Tensor
    error: Tensor

    @classmethod
    def of(cls, curve: Curve, centre: Tensor, box: Interval) -> Parabola:
        """Through four Chebyshev points.

        On two cells of width `h`, a function is at most 5/4 of the largest of its three samples,
        plus `h³/(9√3)` times its largest third derivative.
        """
        assert curve.jerk is not None
        middle = box.midpoint
        radius = box.reach(middle)
        near, wide = (radius.clamp_min(2.0**-9) * math.cos(math.pi * k / 8) for k in (3, 1))
        evens, odds = [], []
        for step in (near, wide):
            left, right = curve.evaluate(torch.stack([middle - step, middle + step]))
            evens.append((right + left) / 2)
            odds.append((right - left) / (2 * step))
        bend, twist = ((b - a) / (wide.square() - near.square()) for a, b in (evens, odds))
        level, tilt = evens[0] - bend * near.square(), odds[0] - twist * near.square()
        shift = centre - middle
        height = level + shift * (tilt + shift * (bend + shift * twist))
        slope, bend = tilt + shift * (2 * bend + 3 * shift * twist), bend + 3 * shift * twist

        knots = torch.linspace(-1, 1, CELLS + 1, dtype=centre.dtype, device=centre.device)
        points = middle + radius * knots.reshape(-1, *[1] * centre.dim())
        moves = points - centre
        misses = curve.evaluate(points) - height - moves * (slope + moves * (bend + moves * twist))
        # These curves have slopes below 2 and values below 1 + |x|.
        far = 1 + centre.abs() + middle.abs() + radius
        sizes = height.abs() + far * (3 + slope.abs() + far * (bend.abs() + far * twist.abs()))
        sampled = misses.abs().amax(0) + gamma(8 * LIBRARY_ULPS) * sizes
        between = (curve.jerk + 6 * twist.abs()) * (2 * radius / CELLS) ** 3 / 15
        return cls(height, slope, bend, twist, inflate(1.25 * sampled + between, 8))
