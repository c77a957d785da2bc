"""Division by the root mean square: the nonlinear step of LayerNorm and RMSNorm."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core import ellipsoids
from tightmax.core.interval import Interval
from tightmax.core.options import Options
from tightmax.core.rounding import gamma, inflate, round_down, round_up
from tightmax.ops.nonlinear import Flat, Linearisation, NonlinearOp, Ranges, Relaxed, Spread, reach
from tightmax.ops.tangents import Contraction, has_room_for_matrices, identity_for


def _mean(values: Tensor) -> Tensor:
    return values.mean(-1, keepdim=True)


@dataclass(frozen=True, eq=False)
class Normalize(NonlinearOp):
    """`x·s` with `s = (mean(x²) + eps)^(−1/2)`, over the last axis of length `d`.

    With `x = c + δ`, `mean(x²) = mean(c²) + 2c·δ/d + ‖δ‖²/d`, and the ellipsoid `LLᵀ` of `δ` bounds
    the last term. `s` is convex in that mean, so `s = s₀ + α·δ + ξ` with α along `c`, ξ small, and

        x·s = c·s₀ + (s₀δ + c·(α·δ)) + c·ξ + δ·ξ + δ·(α·δ).

    The last term lies in the ellipsoid scaled by `‖Lᵀα‖/2` and moved by `LLᵀα/2`. A row for which
    all that is wider than the ball `‖x·s‖ ≤ √d` takes the ball.
    """

    mixes = True

    eps: float

    def evaluate(self, *inputs: Tensor) -> Tensor:
        return inputs[0] * (_mean(inputs[0].square()) + self.eps).rsqrt()

    def influence(self, position: int, marks: Tensor) -> Tensor:
        return marks.sum(-1, keepdim=True)

    def is_defined_on(self, *inputs: Interval) -> bool:
        return self.eps > 0 or bool((self._energy(inputs[0]).lower > 0).all())

    def _energy(self, box: Interval) -> Interval:
        """Range of `mean(x²) + eps`."""
        steps = box.lower.shape[-1] + 4
        nearest = torch.maximum(box.lower, -box.upper).relu()
        return Interval(
            round_down(_mean(nearest.square()) + self.eps, steps),
            round_up(_mean(box.magnitude.square()) + self.eps, steps),
        )

    def interval(self, *inputs: Interval) -> Interval:
        return self._range(inputs[0], self._energy(inputs[0]))

    def _range(self, box: Interval, energy: Interval) -> Interval:
        small, large = energy.upper.rsqrt(), energy.lower.rsqrt()
        found = Interval(
            round_down(torch.minimum(box.lower * small, box.lower * large), 4),
            round_up(torch.maximum(box.upper * small, box.upper * large), 4),
        )
        limit = torch.full_like(box.lower, math.sqrt(box.lower.shape[-1]) * (1 + gamma(1)))
        return found.meet(Interval(-limit, limit))

    def relax(self, *inputs: Ranges, options: Options) -> Relaxed:
        (x,) = inputs
        c, size = x.centre, x.centre.shape[-1]
        if not has_room_for_matrices(c):
            box = self.interval(x.box)
            return Relaxed(box, None, Flat.of(inputs, box))
        factor, noise = x.ellipsoid(), gamma(2 * size + 16)
        span = ellipsoids.largest_singular_value(factor)[..., None]
        second = torch.fmin(span.square() / size, _mean(reach(x).square())) * (1 + noise)
        first = x.radius_of(Contraction.of_rows(c[..., None, :])) / size * (1 + noise)
        energy = self._energy(x.box).meet(self._energy_about(c, first, second))

        # s lies between the chord and the parallel tangent of q^(−1/2), on q's range.
        low, high = energy.lower.sqrt(), energy.upper.sqrt()
        slope = -1 / (low * high * (low + high))
        top = torch.maximum(1 / low - slope * energy.lower, 1 / high - slope * energy.upper)
        bottom = 1.5 * (-2 * slope) ** (1 / 3)
        base = _mean(c.square()) + self.eps + second / 2
        scale = slope * base + (top + bottom) / 2
        wobble = (top - bottom).abs() / 2 - slope * second / 2
        wobble = wobble + gamma(2 * size + 1024) * (
            top - slope * (base + _mean(x.magnitude.square()))
        )

        gradient = 2 * slope / size * c
        along = (gradient[..., None, :] @ factor)[..., 0, :]
        stretch = inflate(torch.linalg.vector_norm(along, dim=-1, keepdim=True) / 2 + wobble, size)
        centre = c * scale + (factor @ along[..., None])[..., 0] / 2
        eye = identity_for(c)
        matrix = scale[..., None] * eye + c[..., None] * gradient[..., None, :]
        extent = x.magnitude + torch.linalg.vector_norm(factor, dim=-1)
        error = noise * extent * (scale.abs() + wobble + size * _mean(gradient.abs() * extent))

        root = math.sqrt(size)
        length = torch.linalg.vector_norm(c, dim=-1, keepdim=True)
        near = stretch * span + wobble * length < root
        ball = torch.where(near[..., None], stretch[..., None] * factor, root * (1 + noise) * eye)
        linearisation = Linearisation.of(
            inputs,
            torch.where(near, centre, 0.0),
            (Contraction.of_rows(torch.where(near[..., None], matrix, 0.0)),),
            torch.where(near, error, 0.0),
            (Spread(torch.where(near, c * wobble, 0.0)[None], 1), Spread(ball.movedim(-1, 0), 2)),
        )
        return Relaxed(self._range(x.box, energy), linearisation, linearisation)

    def _energy_about(self, c: Tensor, first: Tensor, second: Tensor) -> Interval:
        """Range of `mean(x²) + eps`, given `|mean(c·δ)| ≤ first` and `mean(δ²) ≤ second`.

        By Cauchy-Schwarz, `mean(x²) ≥ mean(c·x)² / mean(c²)`.
        """
        steps = c.shape[-1] + 8
        least, most = round_down(_mean(c.square()), steps), round_up(_mean(c.square()), steps)
        return Interval(
            round_down((least - first).relu().square() / most + self.eps, 8),
            round_up(most + 2 * first + second + self.eps, 8),
        )
