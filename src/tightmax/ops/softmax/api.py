"""Bounds on softmax over a box of scores, for NumPy arrays, torch tensors and lists."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tightmax.core.interval import Interval
from tightmax.core.rounding import FLOOR, gamma
from tightmax.core.settings import exact_subnormals
from tightmax.errors import InputError
from tightmax.ops.softmax import er, lse
from tightmax.ops.softmax.arrays import NORMAL32, Array, Kind, as_tensor, broadcast, refuse
from tightmax.ops.softmax.interval import probability_range
from tightmax.ops.softmax.methods import SoftmaxMethod, parse_method, relax
from tightmax.ops.softmax.planes import Plane, dot
from tightmax.ops.softmax.ranges import HUGE, ScoreRanges
from tightmax.ops.softmax.tuning import tuned_planes
from tightmax.ops.softmax.vertex import Vertex

# The most entries in one working array, which then takes 2 GB.
MAX_ENTRIES = 2**28
_PER_OUTPUT = {SoftmaxMethod.SHI, SoftmaxMethod.LIN, SoftmaxMethod.ER, SoftmaxMethod.LSE}

Curve = Callable[[ScoreRanges, Tensor], Tensor]
_CURVES: dict[str, tuple[list[Curve], Curve]] = {
    "er": ([er.lower_curve], er.upper_curve),
    "lse": ([lse.lower_curve, lse.lower_star_curve], lse.upper_curve),
    "lse1": ([lse.lower_curve], lse.upper_curve),
    "lse2": ([lse.lower_star_curve], lse.upper_curve),
}


class SoftmaxBounds(NamedTuple):
    """`lower ≤ softmax(x) ≤ upper`, elementwise."""

    lower: Array
    upper: Array


@dataclass(frozen=True)
class BoundingPlane:
    """`slope·x + offset`, with `slope` (..., M, K) and `offset` (..., M).

    `side` is −1 for a lower bound and +1 for an upper one.
    """

    slope: Array
    offset: Array
    side: int

    @exact_subnormals()
    def __call__(self, x: Array) -> Array:
        """The plane at `x` (..., K), rounded away from softmax: (..., M)."""
        slope, offset = as_tensor(self.slope, "slope"), as_tensor(self.offset, "offset")
        point = as_tensor(x, "x")
        kind = Kind.of([slope, point], [x, self.slope])
        _check_rows(point, "x", slope.shape[-1])
        broadcast(planes=slope.shape[:-2], x=point.shape[:-1])
        slope, offset, point = (kind.take(t) for t in (slope, offset, point))
        # A masked score may be −inf. Its slope is 0, and it has no effect.
        point = torch.where(point.isfinite() | (slope != 0).any(-2), point, 0.0)
        error = gamma(slope.shape[-1]) * (dot(slope.abs(), point.abs()) + offset.abs() + FLOOR)
        value = dot(slope, point) + offset + self.side * error.detach()
        return kind.give(kind.up(value) if self.side > 0 else kind.down(value))


class SoftmaxPlanes(NamedTuple):
    """`lower(x) ≤ weights @ softmax(x) ≤ upper(x)` for every `x` in the box."""

    lower: BoundingPlane
    upper: BoundingPlane


@exact_subnormals()
def softmax_interval(lower: Array, upper: Array, *, where: Array = None) -> SoftmaxBounds:
    """The exact range of each output of softmax over `lower ≤ x ≤ upper`, rounded outward.

    Shapes are (..., K). An entry is masked, and has probability 0, if `where` is false there or
    its upper end is −inf. The kind and float type of the arrays given come back.
    """
    ranges, kind = _read_box(lower, upper, where)
    return _give_bounds(probability_range(ranges), kind)


@exact_subnormals()
def softmax_planes(
    lower: Array,
    upper: Array,
    method: str = "joint",
    weights: Array = None,
    *,
    where: Array = None,
) -> SoftmaxPlanes:
    """Planes below and above `weights @ softmax(x)` over `lower ≤ x ≤ upper`.

    The box is (..., K), masked as in `softmax_interval`. `weights` is (..., M, K), or (K,) for one
    row, and by default the identity. `method` is `interval`, `shi`, `lin`, `er`, `lse`, `vertex`,
    `centred` or `joint`, which is the tightest at the midpoint and the slowest. The planes are
    finite, and hold despite rounding.
    """
    chosen = parse_method(method)
    ranges, kind = _read_box(lower, upper, where, weights)
    if weights is None or chosen in _PER_OUTPUT:
        _check_size(*ranges.kept.shape, ranges.keys)
    rows = _read_weights(weights, ranges, kind)
    count, both = rows.shape[-2], torch.cat([rows, -rows], -2)
    if chosen is SoftmaxMethod.JOINT and both.numel() and ranges.kept.numel():
        plane = _tuned(ranges, both)
    else:
        plane = relax(chosen, ranges).lower(both)
    plane = _rounded_to_type(plane, ranges, both, kind)
    slope, offset = plane.slope, plane.offset
    return SoftmaxPlanes(
        BoundingPlane(kind.give(slope[..., :count, :]), kind.give(offset[..., :count]), -1),
        BoundingPlane(kind.give(0 - slope[..., count:, :]), kind.give(0 - offset[..., count:]), 1),
    )


@exact_subnormals()
def softmax_curves(
    x: Array, lower: Array, upper: Array, method: str = "lse", *, where: Array = None
) -> SoftmaxBounds:
    """A convex function below softmax and a concave one above it, at points `x` of the box.

    `method` is `er`, `lse1` or `lse2` (the two lower bounds of `lse`, with their shared upper
    bound), or `lse` for the larger of those two. The arrays broadcast together to (..., K).
    """
    if not isinstance(method, str) or method not in _CURVES:
        raise InputError(f"unknown softmax curve {method!r}; choose one of {', '.join(_CURVES)}")
    ranges, kind = _read_box(lower, upper, where, x)
    point = as_tensor(x, "x")
    _check_rows(point, "x", ranges.keys)
    shape = broadcast(box=ranges.kept.shape, x=point.shape)
    _check_size(*shape, *shape[-1:] if method == "er" else ())
    point = kind.take(point)
    refuse(ranges.kept & point.isnan(), "x is NaN")
    outside = (point < ranges.box.lower) | (point > ranges.box.upper)
    refuse(ranges.kept & outside, "x is outside the box")

    scores = ranges.scores
    point = torch.where(ranges.kept, point.clamp(-2 * HUGE, 2 * HUGE), scores.lower)
    below, above = _CURVES[method]
    least = torch.stack([curve(ranges, point) for curve in below]).amax(0)
    curved = ranges.kept & (point.amax(-1, keepdim=True).abs() < HUGE)
    flat = probability_range(ranges)
    most = above(ranges, point).clamp_max(1)
    found = Interval(torch.where(curved, least, flat.lower), torch.where(curved, most, flat.upper))
    return _give_bounds(found, kind)


def _read_box(
    lower: Array, upper: Array, where: Array, other: Array = None
) -> tuple[ScoreRanges, Kind]:
    low, high = as_tensor(lower, "lower"), as_tensor(upper, "upper")
    keep = as_tensor(True if where is None else where, "where")
    if keep.dtype != torch.bool:
        raise InputError("where must be boolean: true for the scores that take part")
    kind = Kind.of([low, high], [lower, upper, other, where])
    shapes = {"lower": low.shape, "upper": high.shape}
    shape = broadcast(**shapes, **({} if where is None else {"where": keep.shape}))
    if not shape or not shape[-1]:
        raise InputError(f"the box must have shape (..., K) with K ≥ 1, not {tuple(shape)}")
    low, high = kind.take(low).expand(shape), kind.take(high).expand(shape)
    keep = keep.to(low.device)
    refuse(keep & low.isnan(), "lower is NaN")
    refuse(keep & high.isnan(), "upper is NaN")
    refuse(keep & (low > high), "lower is above upper")
    return ScoreRanges(Interval(low, high), keep & (high > -math.inf)), kind


def _read_weights(weights: Array, ranges: ScoreRanges, kind: Kind) -> Tensor:
    if weights is None:
        return kind.take(torch.eye(ranges.keys, dtype=torch.float64))
    rows = kind.take(as_tensor(weights, "weights"))
    _check_rows(rows, "weights", ranges.keys)
    limit = min(HUGE, torch.finfo(kind.dtype).max / 2)
    refuse(rows.isnan(), "weights is NaN")
    refuse(rows.abs() > limit, f"weights is beyond ±{limit:.3g}")
    rows = torch.atleast_2d(rows)
    _check_size(*broadcast(boxes=ranges.kept.shape[:-1], weights=rows.shape[:-2]), *rows.shape[-2:])
    return rows


def _check_rows(value: Tensor, name: str, keys: int) -> None:
    if value.shape[-1:] != (keys,):
        raise InputError(
            f"{name} has shape {tuple(value.shape)}, but its last axis must match the {keys} scores"
        )


def _check_size(*shape: int) -> None:
    if math.prod(shape) > MAX_ENTRIES:
        raise InputError(
            f"this needs arrays of shape {shape}, past the limit of {MAX_ENTRIES:,} entries; "
            "pass fewer boxes at a time, or a few rows of weights with method 'joint'"
        )


def _tuned(ranges: ScoreRanges, weights: Tensor) -> Plane:
    batch = torch.broadcast_shapes(ranges.kept.shape[:-1], weights.shape[:-2])
    shape = weights.shape[-2:]
    lower, upper, keep = (
        t.expand(*batch, -1).reshape(-1, ranges.keys)
        for t in (ranges.box.lower, ranges.box.upper, ranges.kept)
    )
    rows = weights.expand(*batch, *shape).reshape(-1, *shape)
    plane = tuned_planes(Interval(lower, upper), keep, rows)
    return Plane(plane.slope.view(*batch, *shape), plane.offset.view(*batch, shape[0]))


def _rounded_to_type(plane: Plane, ranges: ScoreRanges, weights: Tensor, kind: Kind) -> Plane:
    """A lower plane whose numbers fit the caller's type. The offset pays for the slope's change."""
    if kind.dtype == torch.float64:
        return plane
    fits = plane.slope.abs().amax(-1) <= torch.finfo(kind.dtype).max
    exact = plane.slope * fits[..., None]
    slope = torch.where(exact.abs() < NORMAL32, exact - exact.detach(), exact)
    slope = slope.to(kind.dtype).double()
    box, change = ranges.scores, (exact - slope).detach()
    paid = dot(change.clamp_min(0), box.lower) + dot(change.clamp_max(0), box.upper)
    error = gamma(ranges.keys) * (dot(change.abs(), box.magnitude) + plane.offset.abs())
    offset = kind.down(plane.offset + (paid - error).detach())
    rounded, fits = Plane(slope, offset), fits & offset.isfinite()
    if fits.all():
        return rounded
    constant = kind.down(Vertex.of(ranges).minimum(weights))
    return rounded.where(fits, Plane.constant(constant, ranges.keys))


def _give_bounds(found: Interval, kind: Kind) -> SoftmaxBounds:
    return SoftmaxBounds(kind.give(kind.down(found.lower)), kind.give(kind.up(found.upper)))
