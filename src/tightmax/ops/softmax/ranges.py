"""What is known of the scores, put in the finite forms that every method starts from."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tightmax.core.interval import Interval
from tightmax.core.rounding import LIBRARY_ULPS, gamma, round_down, round_up
from tightmax.ops.softmax.planes import chord_slope, exp_range

# Scores past ±HUGE count as unbounded. ABSENT stands for −inf without making NaN.
HUGE = 1e100
ABSENT = -8 * HUGE
# A key that always trails another by this much has probability under 2e-22. Planes leave it
# out: that is far below the `gamma(K)·max|weights|` which each of them gives up to rounding.
FAINT = 50.0
# A row gets a constant bound if a key that matters has a score past ±STEEP.
STEEP = 1e15


def centre_weights(centre: Tensor, keep: Tensor | None = None) -> Tensor:
    """Softmax of the centre in floats, with masked and vanishing entries exactly 0."""
    scores = torch.nan_to_num(centre, nan=-HUGE).clamp(-HUGE, HUGE)
    if keep is not None:
        scores = torch.where(keep, scores, ABSENT)
    weights = scores.softmax(-1)
    counted = weights > 2.0**-80
    return torch.where(counted if keep is None else counted & keep, weights, 0.0)


def jensen_shift(weights: Tensor, magnitude: Tensor) -> Tensor:
    """A number (..., 1) with `logsumexp(x) ≥ weights·x − shift` wherever `|x| ≤ magnitude`.

    By Jensen's inequality that is `Σ w log w`, for any weights that sum to 1. These miss 1 by
    rounding, which costs a share of `weights·|x|`.
    """
    logs = torch.where(weights > 0, weights, 1.0).log()
    rounding = gamma(2 * weights.shape[-1] + 2 * LIBRARY_ULPS)
    return (weights * (logs + rounding * (magnitude - logs + 2))).sum(-1, keepdim=True)


def tame(box: Interval) -> Interval:
    """A finite box on which softmax takes every value that it takes on `box`. NaN says nothing."""
    return Interval(
        torch.where(box.lower >= -HUGE, box.lower.clamp_max(HUGE), -2 * HUGE),
        torch.where(box.upper <= HUGE, box.upper.clamp_min(-HUGE), 2 * HUGE),
    )


def select(chosen: Tensor, box: Interval, other: float) -> Interval:
    """`box` where chosen, and the point `other` elsewhere."""
    return Interval(torch.where(chosen, box.lower, other), torch.where(chosen, box.upper, other))


@dataclass(frozen=True)
class Expansion:
    """The scores less their weighted mean: `z = x − weights·x + shift`, so `Σeᶻ ≥ 1`.

    That holds whether or not the weights are the centre's true softmax (see `jensen_shift`).
    Only the `active` keys take part; the rest are masked or faint, and have weight 0.
    """

    weights: Tensor  # (..., K)
    shift: Tensor  # (..., 1)
    active: Tensor  # (..., K); all false in a row that is unbounded
    logs: Interval  # of z; ABSENT for keys that are not active
    base: Tensor  # z − t, which is about log weights
    size: Tensor  # at least |x_j| + |x⁰_j| + weights·(|x| + |x⁰|) + |shift| + 1

    @cached_property
    def total(self) -> Tensor:
        """Upper bound on `Σeᶻ`, (..., 1); infinite where it might overflow.

        `weights·z` is `shift` up to rounding, so `Σeᶻ = Σ (e^{z_j} − κ w_j z_j) + κ·shift`
        for any κ, and each term is convex.
        """
        logs = select(self.active, self.logs, 0.0)
        fits = (logs.upper <= 300).all(-1, keepdim=True)
        logs = select(fits, logs, 0.0)
        ends = exp_range(logs).upper, exp_range(Interval(logs.lower, logs.lower)).upper
        secant = (chord_slope(logs) * self.active).sum(-1, keepdim=True)

        def bound(factor: Tensor | float) -> Tensor:
            slope = factor * self.weights
            terms = torch.maximum(ends[0] - slope * logs.upper, ends[1] - slope * logs.lower)
            error = gamma(2 * logs.lower.shape[-1] + 8) * (ends[0] + slope * self.size)
            return ((terms + error) * self.active).sum(-1, keepdim=True) + factor * self.shift

        return torch.where(fits, torch.minimum(bound(1.0), bound(secant)).clamp_min(1), math.inf)


@dataclass(frozen=True)
class ScoreRanges:
    """What is known of scores `x` of shape (..., K). Everything given holds at once.

    `keep` is false for masked keys, which get probability 0. `differences` (..., K, K) bounds
    `x_k − x_j` at `[j, k]`. `centre` is an expansion point `x⁰`, by default the midpoint, and
    `centred` bounds `t_j = δx_j − w·δx`, where `δx = x − x⁰` and `w = centre_weights(x⁰, keep)`.
    """

    box: Interval
    keep: Tensor | None = None
    differences: Interval | None = None
    centre: Tensor | None = None
    centred: Interval | None = None

    @property
    def keys(self) -> int:
        return self.box.lower.shape[-1]

    @cached_property
    def kept(self) -> Tensor:
        everything = torch.ones_like(self.box.lower, dtype=torch.bool)
        return everything if self.keep is None else everything & self.keep

    @cached_property
    def scores(self) -> Interval:
        """The box made finite, with masked keys at ABSENT. Enough for constant bounds."""
        return select(self.kept, tame(self.box), ABSENT)

    @cached_property
    def live(self) -> Tensor:
        """Keys that are neither masked nor faint."""
        leader = self.scores.lower.amax(-1, keepdim=True)
        return self.kept & (self.scores.upper - leader > -FAINT)

    @cached_property
    def sloped(self) -> Tensor:
        """Keys on which a plane may have a slope: the live ones, in rows where all are bounded."""
        return self._if_bounded(self.live)

    @cached_property
    def finite_box(self) -> Interval:
        """The box on the `sloped` keys, and 0 on the rest."""
        return select(self.sloped, self.scores, 0.0)

    @cached_property
    def point(self) -> Tensor:
        """Where planes are made tight: the point of `finite_box` nearest to the centre."""
        box = self.finite_box
        if self.centre is None:
            return box.midpoint
        return torch.fmin(torch.fmax(self.centre, box.lower), box.upper)

    @property
    def indices(self) -> Tensor:
        return torch.arange(self.keys, device=self.box.lower.device)

    def gaps(self, outputs: Tensor) -> Interval:
        """Finite range of `x_k − x_j` for each `j` in `outputs` (J,) or (..., J): (..., J, K)."""
        lower, upper = self.scores.lower, self.scores.upper
        own = outputs.expand(*lower.shape[:-1], -1)
        gaps = Interval(
            round_down(lower[..., None, :] - upper.gather(-1, own)[..., None]),
            round_up(upper[..., None, :] - lower.gather(-1, own)[..., None]),
        )
        if self.differences is not None:
            rows = own[..., None].expand_as(gaps.lower)
            given = Interval(
                self.differences.lower.gather(-2, rows), self.differences.upper.gather(-2, rows)
            )
            pairs = self.kept.gather(-1, own)[..., None] & self.kept[..., None, :]
            gaps = gaps.meet(select(pairs, tame(given), math.nan))
        return select(own[..., None] != self.indices, gaps, 0.0)

    @cached_property
    def expansion(self) -> Expansion:
        centre = self.scores.midpoint if self.centre is None else self.centre
        weights = centre_weights(centre, self.kept)
        active = self._if_bounded(self.live | (weights > 0), centre)
        box, centre = select(active, self.scores, 0.0), torch.where(active, centre, 0.0)

        def mean(values: Tensor) -> Tensor:
            return (weights * values).sum(-1, keepdim=True)

        magnitude = (box.magnitude + centre.abs()).detach()
        shift = jensen_shift(weights, magnitude)
        size = (magnitude + mean(magnitude) + shift.abs() + 1).detach()
        rounding = gamma(2 * self.keys + 8)
        own = weights * (box.upper - box.lower)
        logs = Interval(box.lower + own - mean(box.upper), box.upper - own - mean(box.lower))
        base = centre - mean(centre)
        if self.centred is not None:
            given = tame(self.centred)
            logs = logs.meet(Interval(given.lower + base, given.upper + base))
        logs = Interval(logs.lower + shift - rounding * size, logs.upper + shift + rounding * size)
        return Expansion(weights, shift, active, select(active, logs, ABSENT), base + shift, size)

    def _if_bounded(self, keys: Tensor, centre: Tensor | None = None) -> Tensor:
        bounded = self.scores.magnitude <= STEEP
        if centre is not None:
            bounded = bounded & (centre.abs() <= STEEP)
        return keys & (bounded | ~keys).all(-1, keepdim=True)
