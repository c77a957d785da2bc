"""Parabolas that follow a smooth curve, to within an error of third order."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.interval import Interval
from tightmax.core.rounding import LIBRARY_ULPS, gamma, inflate
from tightmax.ops.curves import Curve

# The error is sampled at the ends of this many cells, an even number.
CELLS = 12


@dataclass(frozen=True)
class Parabola:
    """`|f(centre + δ) − height − slope·δ − bend·δ²| ≤ error`, for each entry, within its range."""

    height: Tensor
    slope: Tensor
    bend: Tensor
    error: Tensor

    @classmethod
    def of(cls, curve: Curve, centre: Tensor, box: Interval) -> "Parabola":
        """Through three Chebyshev points.

        On two cells of width `h`, a function is at most 5/4 of the largest of its three samples,
        plus `h³/(9√3)` times its largest third derivative. The parabola has none.
        """
        assert curve.jerk is not None
        middle = box.midpoint
        radius = box.reach(middle)
        step = (radius * math.sqrt(0.75)).clamp_min(2.0**-14)
        left, level, right = curve.evaluate(torch.stack([middle - step, middle, middle + step]))
        bend, tilt = (left + right - 2 * level) / (2 * step.square()), (right - left) / (2 * step)
        shift = centre - middle
        height, slope = level + shift * (tilt + shift * bend), tilt + 2 * bend * shift

        knots = torch.linspace(-1, 1, CELLS + 1, dtype=centre.dtype, device=centre.device)
        points = middle + radius * knots.reshape(-1, *[1] * centre.dim())
        moves = points - centre
        misses = curve.evaluate(points) - height - moves * (slope + moves * bend)
        # These curves have slopes below 2 and values below 1 + |x|.
        far = 1 + centre.abs() + middle.abs() + radius
        sizes = height.abs() + far * (3 + slope.abs() + far * bend.abs())
        sampled = misses.abs().amax(0) + gamma(8 * LIBRARY_ULPS) * sizes
        between = curve.jerk * (2 * radius / CELLS) ** 3 / 15
        return cls(height, slope, bend, inflate(1.25 * sampled + between, 8))
