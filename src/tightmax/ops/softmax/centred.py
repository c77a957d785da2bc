"""Softmax expanded about a centre, with the weights applied before anything is relaxed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.batching import anywhere
from tightmax.core.interval import Interval
from tightmax.core.rounding import LIBRARY_ULPS, TINY, gamma, round_down, round_up
from tightmax.ops.softmax.interval import probability_range
from tightmax.ops.softmax.planes import Plane, chord_slope, dot, exp_intercept, exp_range, largest
from tightmax.ops.softmax.ranges import ScoreRanges, select
from tightmax.ops.softmax.vertex import Vertex

# Past e^OVERFLOW a term makes the plane useless, and the row takes the `vertex` bound.
OVERFLOW = 25.0


@dataclass(frozen=True)
class Centred:
    """With `q_j = p⁰_j e^{t_j}` and any `T ≥ c·p`:  `c·p ≥ T + Σ (c_j − T) q_j`.

    This holds because `p = q/Σq` and `Σq ≥ 1`. Each `q_j` is convex in `t_j`, so it gets a tangent
    where its coefficient is positive and the chord elsewhere. With `c` centred on `c·p⁰`,
    `Y = T − c·p⁰` and `φ(t) = eᵗ − 1 − t`, the right side is `Σ p⁰_j [c_j t_j + (c_j − Y) φ(t_j)]`.

    The code works with `z = log q` (see `Expansion`). Fields are (..., K) unless noted. A key that
    takes no part has `present` 0 and zeros elsewhere.
    """

    p0: Tensor
    present: Tensor
    start: Tensor  # least z
    width: Tensor  # of the range of z
    base: Tensor  # z at t = 0
    shift: Tensor  # (..., 1)
    floor: Tensor  # least q
    room: Tensor  # how far q can rise
    chord: Tensor  # q ≤ chord·(z − shift) + chord_offset
    chord_offset: Tensor
    tangent: Tensor  # q ≥ tangent·(z − shift) + tangent_offset, touching nearest t = 0
    tangent_offset: Tensor
    rounding: Tensor  # (..., 1): error of a plane per unit of the largest weight
    size: Tensor  # scale of the rounding errors in z
    least_share: Tensor  # (..., 1): least 1/Σq
    probabilities: Interval
    fallback: Vertex
    falls_back: bool  # whether any row does

    @classmethod
    def of(cls, ranges: ScoreRanges) -> Centred:
        expansion = ranges.expansion
        fits = (expansion.logs.upper <= OVERFLOW).all(-1, keepdim=True)
        active = expansion.active & fits
        logs = select(active, expansion.logs, 0.0)
        terms = select(active, exp_range(logs), 0.0)
        present, shift = active.to(logs.lower.dtype), expansion.shift
        chord = chord_slope(logs) * present
        base, size = expansion.base * present, expansion.size * present
        touch = base.clamp(logs.lower, logs.upper)
        tangent = touch.exp() * present
        # Each product in `lower` is a coefficient of at most twice the largest weight, times at
        # most the largest q, times a number within `size`.
        rounding = gamma(4 * ranges.keys + 2 * LIBRARY_ULPS) * (
            1 + 4 * (terms.upper * size).sum(-1, keepdim=True)
        )
        return cls(
            p0=expansion.weights,
            present=present,
            start=logs.lower,
            width=round_up(logs.upper - logs.lower) * present,
            base=base,
            shift=shift,
            floor=terms.lower,
            room=terms.upper - terms.lower,
            chord=chord,
            chord_offset=(exp_intercept(logs, chord) + chord * shift) * present,
            tangent=tangent,
            tangent_offset=tangent * (1 + shift - touch),
            rounding=rounding.detach(),
            size=size,
            least_share=round_down(1 / expansion.total).clamp_min(0),
            probabilities=probability_range(ranges),
            fallback=Vertex.of(ranges),
            falls_back=anywhere(~active.any(-1)),
        )

    def lines(
        self, weights: Tensor, position: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`(T, slope, offset)` with `(c_j − T)·q_j ≥ slope_j·(z_j − shift) + offset_j`.

        `position` (..., M, K) in [0, 1] places each tangent within the range of `t_j`.
        """
        ceiling = self._ceiling(weights, weights.amax(-1))
        excess = weights - ceiling[..., None]
        gain = excess.relu()
        loss = excess - gain
        if position is None:
            rising = gain * self.tangent[..., None, :]
            offset = gain * self.tangent_offset[..., None, :]
        else:
            touch = torch.addcmul(self.start[..., None, :], position, self.width[..., None, :])
            rising = gain * self.present[..., None, :] * touch.exp()
            offset = rising * ((1 + self.shift)[..., None] - touch)
        slope = torch.addcmul(rising, loss, self.chord[..., None, :])
        return ceiling, slope, torch.addcmul(offset, loss, self.chord_offset[..., None, :])

    def lower(self, weights: Tensor, position: Tensor | None = None) -> Plane:
        ceiling, on_logs, offsets = self.lines(weights, position)
        slope = torch.addcmul(
            on_logs, on_logs.sum(-1, keepdim=True), self.p0[..., None, :], value=-1
        )
        offset = offsets.sum(-1) + (ceiling - largest(weights) * self.rounding - TINY)
        if self.falls_back:
            sloped = self.present.amax(-1, keepdim=True) > 0
            offset = torch.where(sloped, offset, self.fallback.minimum(weights))
        return Plane(slope, offset)

    def _ceiling(self, weights: Tensor, top: Tensor) -> Tensor:
        """`T ≥ weights·p`, near the exact maximum and with no sorting.

        `h(y) = max Σ (c_j − y) q_j` is convex, falls, and is not negative at `y = c·p`. As
        `Σq ≥ 1`, `c·p ≤ y + h(y)⁺` for any `y`; one secant step on `h` improves on that. An error
        in `h` moves the plane by no more than itself, so `rounding` covers it.
        """
        mean, at_floor = dot(weights, self.p0), dot(weights, self.floor)
        floors = self.floor.sum(-1, keepdim=True)

        def surplus(level: Tensor) -> Tensor:
            return dot((weights - level[..., None]).relu(), self.room) + at_floor - level * floors

        # Raising the surplus only raises T. The least value is a normal number in float32 too.
        above = surplus(mean).clamp_min(2.0**-100)
        far = torch.minimum(mean + above, top)
        return torch.lerp(mean, far, above / (above - surplus(far).clamp_max(0)))

    def linearisation(self) -> tuple[Tensor, Tensor, Interval, Tensor]:
        """`(p0, slope, remainder, rounding)`, each (..., K), for a zonotope.

        `p − p0 = (I − p0·1ᵀ)(slope∘t + r)` for some `r` in `remainder`, to within `rounding`.
        The matrix sends `p0` to 0, so `r = (q − p0)/Σq − slope∘t` serves, with the slope that
        levels its upper ends. So does `r = p − p0` with slope 0; each row takes the narrower.
        """
        keys, p0, share = self.p0.shape[-1], self.p0, self.least_share
        start, end = self.start, self.start + self.width
        first, last = start.exp() - p0, end.exp() - p0
        first, last = torch.maximum(first, share * first), torch.maximum(last, share * last)
        wide = self.width > 1e-6
        slope = torch.where(wide, (last - first) / torch.where(wide, self.width, 1.0), self.chord)
        slope = slope.clamp_min(TINY)
        upper = torch.maximum(first - slope * (start - self.base), last - slope * (end - self.base))

        def least(factor: Tensor) -> Tensor:
            z = (slope.log() - factor.clamp_min(TINY).log()).clamp(start, end)
            return factor * (z.exp() - p0) - slope * (z - self.base)

        lower = torch.minimum(least(share), least(torch.ones_like(share)))
        error = gamma(4 * keys + 4 * LIBRARY_ULPS) * (end.exp() + p0 + slope) * self.size
        present = self.present > 0
        curved = select(present, Interval(lower - error, upper + error), 0.0)
        flat = self.probabilities.minus(p0)
        sloped = present.any(-1, keepdim=True) & (
            (curved.upper - curved.lower).sum(-1, keepdim=True)
            <= (flat.upper - flat.lower).sum(-1, keepdim=True)
        )
        remainder = Interval(
            torch.where(sloped, curved.lower, flat.lower),
            torch.where(sloped, curved.upper, flat.upper),
        )
        # Σp0 misses 1 by rounding, and faint keys are left out.
        return p0, slope * (sloped & present), remainder, gamma(2 * keys) * (p0 + 2.0**-16)
