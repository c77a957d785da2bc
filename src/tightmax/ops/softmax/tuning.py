"""The thorough form of `joint`: tuned slopes, many segments, and the best of every method."""

from functools import reduce

import torch
from torch import Tensor

from tightmax.core.ascent import Ascent
from tightmax.core.interval import Interval
from tightmax.core.rounding import TINY
from tightmax.ops.softmax.centred import Centred
from tightmax.ops.softmax.er import er_planes
from tightmax.ops.softmax.joint import Joint
from tightmax.ops.softmax.lin import lin_planes
from tightmax.ops.softmax.lse import lse_planes
from tightmax.ops.softmax.planes import Plane, dot
from tightmax.ops.softmax.ranges import ScoreRanges
from tightmax.ops.softmax.shi import shi_planes

STEPS = 30
BISECTIONS = 9
# Rows times keys times segments in one piece of work, so that it stays in a CPU's cache.
PIECE = 2**16
# The per-output methods cost K² on a dense row. Above this K they are tried on single outputs only.
DENSE_KEYS = 128


def tuned_planes(box: Interval, keep: Tensor, weights: Tensor) -> Plane:
    """Lower planes for a flat batch: `box` and `keep` are (B, K), and `weights` is (B, M, K)."""
    count, keys = weights.shape[-2:]
    segments = 64 if keys <= 8 else 32 if keys <= 32 else 16
    piece = PIECE if weights.is_cpu else 256 * PIECE
    rows = max(1, piece // (keys * segments))
    slopes, offsets = [], []
    batches = (t.split(max(1, rows // count)) for t in (box.lower, box.upper, keep, weights))
    for lower, upper, kept, batch in zip(*batches, strict=True):
        ranges = ScoreRanges(Interval(lower, upper), kept)
        coarse, fine = Joint.of(ranges, segments // 2), Joint.of(ranges, segments)
        parts = [fine.lower(w, tune_slope(coarse, w), BISECTIONS) for w in batch.split(rows, -2)]
        plane = Plane(
            torch.cat([p.slope for p in parts], -2), torch.cat([p.offset for p in parts], -1)
        )
        plane = _best_of_all(plane, ranges, batch)
        slopes.append(plane.slope)
        offsets.append(plane.offset)
    return Plane(torch.cat(slopes), torch.cat(offsets))


def tune_slope(joint: Joint, weights: Tensor, steps: int = STEPS) -> Tensor:
    """A slope that makes the plane high at the centre. The correction carries no gradient."""
    first = joint.first_slope(weights)
    with torch.no_grad():
        correction = _ascend(joint, weights, first, steps) - first
    return first + correction


def _ascend(joint: Joint, weights: Tensor, slope: Tensor, steps: int) -> Tensor:
    """Adam on the slope and the multipliers together. The height is concave in them."""
    pieces = joint.segments
    level, spread = joint.spread(weights)
    multiplier = level + torch.zeros_like(pieces.start)
    radius = (6 * joint.stretch.clamp_min(1).log()).sqrt()
    stride = ((weights - level).abs() + spread) * (joint.swing / (1 + radius))[..., None, :]
    decay = 0.02 ** (1 / max(steps, 1))
    slopes, multipliers = Ascent(0.1 * stride, decay), Ascent(0.3 * spread, decay)
    best, best_height = slope, torch.full_like(level[..., 0], -torch.inf)
    for step in range(steps):
        values, trends, lowest = pieces.dual(weights, slope, multiplier)
        least = values.amin((0, -1))
        height = least + dot(slope, joint.centre)
        best = torch.where((height > best_height)[..., None], slope, best)
        best_height = best_height.fmax(height)

        # Soften the minimum over ends and segments, in proportion to the gap that is left.
        softness = ((level - best_height[..., None]) * 0.3 * decay ** (step / 2)).clamp_min(TINY)
        advantage = (least[..., None] - values) / softness
        shares = advantage.clamp_min(-50).exp()
        shares /= shares.sum((0, -1), keepdim=True)
        worst = (shares[..., None] * lowest).sum((0, -2))
        worst += (shares * pieces.start).sum((0, -1))[..., None]
        slope = slope + slopes.step(joint.centre[..., None, :] - worst)
        share = (advantage[1] - advantage[0]).sigmoid()
        multiplier = multiplier + multipliers.step(trends[0].lerp(trends[1], share))
    return best


def _best_of_all(plane: Plane, ranges: ScoreRanges, weights: Tensor) -> Plane:
    plane = plane.higher(Centred.of(ranges).lower(weights), ranges.point)
    involved = weights != 0
    tried = (involved.sum(-1) == 1) | (ranges.keys <= DENSE_KEYS)
    outputs = ranges.indices[involved[tried].any(0)]
    if not len(outputs):
        return plane
    published = reduce(
        lambda best, other: best.tighter(other, ranges.point),
        (build(ranges, outputs) for build in (lse_planes, er_planes, lin_planes, shi_planes)),
    )
    return plane.higher(published.lower(weights[..., outputs]), ranges.point).where(tried, plane)
