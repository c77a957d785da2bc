"""Choosing a semidefinite certificate, by playing it against a distribution of inputs.

Each variable is a short unit vector (Burer and Monteiro, 2003), whose first entry is its mean. That
gives each unit's argument a mean and a variance. The unit's worst distribution with those moments
has two or three atoms, and the derivatives of its value are the best parabola. The vectors descend
on the parabolas while the parabolas average their best replies. Nothing here needs to be exact.
"""

import torch
from torch import Tensor

from tightmax.core.options import Deadline
from tightmax.core.tensors import cast
from tightmax.search.condensed.problem import Condensed
from tightmax.search.condensed.semidefinite import Certificate, Lifted

RANK = 16
# The weight of a new best reply in the average falls from the first to the second.
FIRST_RATE, LAST_RATE = 0.5, 0.03


@torch.no_grad()
def choose_certificate(lifted: Lifted, steps: int, deadline: Deadline) -> Certificate:
    lifted = cast(lifted, torch.float32)
    problem, matrix, centre = lifted.problem, lifted.matrix, lifted.centre
    generator = torch.Generator().manual_seed(0)
    vectors = torch.randn(RANK, matrix.shape[1], generator=generator, dtype=torch.float32)
    vectors, weights = _normalised(lifted, vectors.to(matrix))
    weights = torch.zeros_like(weights)
    feeders = slice(len(lifted.slope), len(lifted.slope) + len(lifted.feeding))
    # Value, tilt and bend per unit of weight, for a positive weight and for a negative one.
    parabolas = centre.new_zeros(3, 2, problem.units)
    shares = centre.new_ones(int(problem.group.max()))
    for step in range(steps):
        deadline.check()
        moved = vectors @ matrix.T
        mean = moved[0]
        value, slope, bend = _best_replies(problem, centre + mean, moved[1:].square().sum(0))
        rate = 1.0 if step == 0 else FIRST_RATE * (LAST_RATE / FIRST_RATE) ** (step / steps)
        parabolas.lerp_(torch.stack([value, slope - 2 * bend * mean, bend]), rate)

        gains = problem.weight[0] * _by_sign(problem.weight[0], value) + problem.gain[0]
        gains = gains + problem.pull[0] * (centre + mean)
        gains = gains.new_zeros(len(shares) + 1).index_add(0, problem.group, gains)
        shares.lerp_((gains[1:] > 0).float(), min(rate, 0.2))

        stiffness = 2 * weights[lifted.ball[feeders]]
        tilt, bend, prices = _priced(lifted, parabolas, problem.shares(shares), mean, stiffness)
        pulls = 2 * bend * moved
        pulls[0] += tilt
        gradient = pulls @ matrix
        gradient[0] += lifted.linear_part(prices)
        uphill, lengths = _normalised(lifted, gradient)
        vectors, weights = _normalised(lifted, vectors / 2 - uphill)[0], lengths / 2
    return Certificate(tilt, bend, prices, shares, weights)


def _normalised(lifted: Lifted, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The vectors scaled to length 1 in each ball, and those lengths."""
    squares = vectors.new_zeros(int(lifted.ball.max()) + 1)
    lengths = squares.index_add(0, lifted.ball, vectors.square().sum(0)).sqrt()
    return vectors / (lengths + 1e-18)[lifted.ball], lengths


def _by_sign(weight: Tensor, pair: Tensor) -> Tensor:
    return torch.where(weight >= 0, pair[..., 0, :], pair[..., 1, :])


def _priced(
    lifted: Lifted, parabolas: Tensor, shares: Tensor, mean: Tensor, stiffness: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`(tilt, bend, prices)`, last stage first: a residue costs what it does to later units.

    A price also holds the residue's own mean at the value that its unit gives it.
    """
    problem = lifted.problem
    centres, scales = (torch.zeros_like(mean) for _ in range(2))
    centres[lifted.feeding] = lifted.residue_centre
    radius = lifted.residue_radius + 1e-18
    scales[lifted.feeding] = stiffness / radius
    radii = torch.ones_like(mean).index_copy(0, lifted.feeding, radius)
    prices, tilt, bend = (torch.zeros_like(mean) for _ in range(3))
    own, pull = shares * problem.weight[0], shares * problem.pull[0]
    for stage in reversed(problem.stages):
        span = stage.span
        value = _by_sign(own[span] + prices[span], parabolas[0, :, span])
        prices[span] += scales[span] * ((value - centres[span]) / radii[span]).clamp(-0.98, 0.98)
        weight = own[span] + prices[span]
        tilt[span], bend[span] = weight * _by_sign(weight, parabolas[1:, :, span])
        tilt[span] += pull[span]
        prices += (tilt[span] + 2 * bend[span] * mean[span]) @ problem.on_residues[span]
    return tilt, bend, prices[lifted.feeding]


def _best_replies(problem: Condensed, mean: Tensor, variance: Tensor) -> tuple[Tensor, ...]:
    """The least and the largest mean residue (2, U), and their derivatives in the two moments."""
    lower, width = problem.ranges.lower, problem.ranges.upper - problem.ranges.lower + 1e-12
    cut = (problem.split_points(problem.ranges) - lower) / width
    # In the range's own coordinates, from 0 to 1.
    m = ((mean - lower) / width).clamp(0.01, 0.99).repeat(2, 1)
    v = (variance / width.square()).clamp_min(1e-4).minimum(0.98 * m * (1 - m))
    with torch.enable_grad():
        m, v = m.requires_grad_(), v.requires_grad_()
        least, most = m - v / (1 - m), m + v / m
        mirrored = (cut - (v + (m - cut).square()).sqrt()).clamp_min(0).minimum(least)
        left = torch.stack([torch.zeros_like(m), least, mirrored])
        right = m + v / (m - left)
        middle = cut.clamp(least, most)
        values = problem.residues(lower + width * torch.cat([left, right, middle[None]]))
        pairs = values[:3].lerp(values[3:6], (m - left) / (right - left))
        at_start = (v + (m - middle) * (m - 1)) / middle
        at_end = (v + (m - middle) * m) / (1 - middle)
        triple = values[6] + at_start * (values[0] - values[6]) + at_end * (values[4] - values[6])
        options = torch.cat([pairs, triple[None]])
        value = torch.stack([options[:, 0].min(0).values, options[:, 1].max(0).values])
        slope, bend = torch.autograd.grad(value.sum(), (m, v))
    found = value.detach(), slope / width, bend / width.square()
    return tuple(part.nan_to_num(0.0, 0.0, 0.0) for part in found)
