"""The Lagrangian dual behind `joint`, on pieces of the range of logsumexp."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.interval import Interval
from tightmax.core.rounding import LIBRARY_ULPS, TINY, gamma, round_down, round_up
from tightmax.ops.softmax.planes import chord_slope, exp_range, largest
from tightmax.ops.softmax.ranges import ABSENT, STEEP, select

# Further out than any end of a range.
BEYOND = 100 * STEEP


@dataclass(frozen=True)
class Segments:
    """The range of `s = logsumexp(z)` cut into S pieces, and what each implies for `z`.

    Fields are (..., 1, S, K), in terms of `v = z − start`, the first `s` of the piece.
    """

    start: Tensor  # (..., 1, S)
    decay: Tensor  # (..., 1, 1): at most e^{−length of a piece}
    present: Tensor  # (..., 1, 1, K): 1 for the keys that take part
    span: Interval  # of v
    secant: Tensor  # slope of exp's chord on the span

    @classmethod
    def cut(
        cls, box: Interval, used: Tensor, total: Interval, logs: Interval, count: int
    ) -> Segments:
        """`total` (..., 1) bounds `s`, and `logs` bounds `z − s`."""
        steps = torch.arange(count + 1, dtype=box.lower.dtype, device=box.lower.device) / count
        knots = torch.lerp(total.lower, total.upper, steps)
        length = round_up(knots.diff(dim=-1).amax(-1, keepdim=True))[..., None]
        start, decay = knots[..., :-1], round_down((-length).exp(), LIBRARY_ULPS)
        span = Interval(box.lower[..., None, :], box.upper[..., None, :]).minus(start[..., None])
        span = span.meet(
            Interval(logs.lower[..., None, :], round_up(logs.upper[..., None, :] + length))
        )
        # The terms e^v add up to between 1 and 1/decay, so each makes up what the others cannot.
        used = used[..., None, :]
        capped = Interval(span.lower.clamp_max(length), span.upper.clamp_max(0))
        terms = select(used, exp_range(capped), 0.0)
        slack = gamma(4 * box.lower.shape[-1])
        most = (1 + slack) / decay - (terms.lower.sum(-1, keepdim=True) - terms.lower) * (1 - slack)
        least = 1 - slack + terms.upper - (1 + slack) * terms.upper.sum(-1, keepdim=True)
        lower = round_down(least.clamp_min(TINY).log(), LIBRARY_ULPS)
        upper = round_up(most.clamp_min(TINY).log(), LIBRARY_ULPS)
        span = span.meet(Interval(torch.where(least > TINY, lower, ABSENT), upper))
        # A piece that comes out empty holds no point, so any range will do for it.
        span = select(used, Interval(torch.minimum(span.lower, span.upper), span.upper), 0.0)
        return cls(
            start[..., None, :],
            decay,
            used[..., None, :].to(start.dtype),
            Interval(span.lower[..., None, :, :], span.upper[..., None, :, :]),
            chord_slope(span)[..., None, :, :],
        )

    def dual(
        self, weights: Tensor, slope: Tensor, multiplier: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`g` at both ends of each piece, its derivative in ν, and the minimising `v`.

        Takes (..., M, K) twice and (..., M, S). Gives (2, ..., M, S) twice and (2, ..., M, S, K).
        """
        factor = torch.stack([torch.ones_like(multiplier), self.decay.expand_as(multiplier)])
        excess = (weights[..., None, :] - multiplier[..., None]) * self.present
        curve, line = excess * factor[..., None], slope[..., None, :]
        with torch.no_grad():
            # `curve·eᵛ − line·v` is least at `log(line/curve)` if both are positive, and otherwise
            # at the end to which its chord falls. `where` and log(0) would each cost ten products.
            least = torch.finfo(line.dtype).tiny
            stationary = line.clamp_min(least).log_() - excess.clamp_min(least).log_()
            at_end = torch.minimum(line, excess).sign_().sub_(1).mul_(BEYOND)
            falling = torch.addcmul(line, curve, self.secant, value=-1)
            target = at_end.copysign(falling).add_(stationary).sub_(factor.log()[..., None])
        lowest = target.clamp(self.span.lower, self.span.upper)
        terms = lowest.exp()
        value = torch.addcmul(curve * terms, line, lowest, value=-1).sum(-1)
        value = value + multiplier - slope.sum(-1, keepdim=True) * self.start
        return value, 1 - factor * (terms.detach() * self.present).sum(-1), lowest

    def error(self, weights: Tensor, slope: Tensor, multiplier: Tensor) -> Tensor:
        """Rounding error of `dual`'s value, from the magnitudes of its terms: (..., M, S)."""
        mass = 1 + (self.span.upper.exp() * self.present).sum(-1)
        reach = (self.span.magnitude + self.start.abs()[..., None] + 1)[..., 0, :, :]
        terms = (largest(weights)[..., None] + multiplier.abs()) * mass + slope.abs() @ reach.mT
        return gamma(2 * weights.shape[-1] + 4 * LIBRARY_ULPS) * terms.detach() + TINY
