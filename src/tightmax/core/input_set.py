"""The set of inputs, in the form that engines and attacks work on."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tightmax.core.interval import Interval
from tightmax.core.rounding import TINY, gamma, inflate, length, underflow

DUAL_NORM = {1: math.inf, 2: 2.0}


def total(batch: Tensor) -> Tensor:
    """Sum over all axes but the first."""
    return batch.reshape(len(batch), -1).sum(1)


def contract(batch: Tensor, tensor: Tensor) -> Tensor:
    """Dot product of each item of a batch with a tensor of one item's shape."""
    return batch.reshape(len(batch), -1) @ tensor.reshape(-1)


@dataclass(frozen=True, eq=False)
class Balls:
    """Balls in the ℓ1 or ℓ2 norm over `axes` (negative), in which only `free` entries move."""

    centre: Tensor
    radius: float
    norm: int
    axes: tuple[int, ...]
    free: Tensor

    def lengths(self, batch: Tensor, norm: float) -> Tensor:
        return torch.linalg.vector_norm(batch * self.free, norm, self.axes, keepdim=True)

    def steepest(self, slope: Tensor) -> Tensor:
        """The unit step along which `slope` rises most."""
        slope = slope * self.free
        if self.norm == 1:
            slope = slope * (slope.abs() == slope.abs().amax(self.axes, keepdim=True))
        size = self.lengths(slope, self.norm)
        return slope / torch.where(size > 0, size, 1.0)

    def project(self, batch: Tensor) -> Tensor:
        step = (batch - self.centre) * self.free
        if self.norm == 1:
            # Michelot's iteration for the soft threshold; the scaling below finishes the job.
            size, level = step.abs(), torch.zeros_like(self.lengths(step, 1))
            for _ in range(8):
                above = size > level
                excess = (size * above).sum(self.axes, keepdim=True) - self.radius
                level = (excess / above.sum(self.axes, keepdim=True).clamp_min(1)).relu()
            step = step.sign() * (size - level).relu()
        distance = self.lengths(step, self.norm)
        return self.centre + step * torch.where(distance > self.radius, self.radius / distance, 1.0)


@dataclass(frozen=True, eq=False)
class InputSet:
    """A box, cut by `balls` if there are any.

    Proofs cover `box`, which is rounded outward. Counterexamples come from `inner`, whose bounds
    are the nearest floats to those that the user gave.
    """

    box: Interval
    inner: Interval
    balls: Balls | None = None

    def __post_init__(self) -> None:
        if self.box.lower.dtype == torch.float64:
            object.__setattr__(self, "box", self.box.without_subnormals())

    @property
    def centre(self) -> Tensor:
        return self.box.midpoint if self.balls is None else self.balls.centre

    @cached_property
    def _spans(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        centre, magnitude = self.box.midpoint, self.box.magnitude
        rounding, lost = gamma(centre.numel()) * magnitude, underflow(magnitude) + TINY
        return centre, inflate(self.box.reach(centre) + rounding), rounding, lost

    def minimum(self, slope: Tensor) -> Tensor:
        """A lower bound on `slope·x` for each item of a batch, rounding included."""
        centre, radius, rounding, lost = self._spans
        found = contract(slope, centre) - contract(slope.abs(), radius)
        if self.balls is not None:
            balls = self.balls
            reach = (
                total(length(slope * balls.free, balls.axes, DUAL_NORM[balls.norm])) * balls.radius
            )
            loss = inflate(reach + contract(slope.abs(), rounding), centre.numel())
            found = torch.fmax(found, contract(slope, balls.centre) - loss)
        return found - lost

    def minimiser(self, slope: Tensor) -> Tensor:
        """An input at or near which `slope·x` is least, for each item of a batch."""
        if self.balls is None:
            return torch.where(slope > 0, self.inner.lower, self.inner.upper)
        return self.project(self.centre - self.balls.radius * self.balls.steepest(slope))

    def project(self, batch: Tensor) -> Tensor:
        if self.balls is not None:
            batch = self.balls.project(batch)
        return batch.clamp(self.inner.lower, self.inner.upper)

    def member_near(self, point: Tensor, dtype: np.dtype) -> np.ndarray | None:
        """An input of type `dtype` close to `point` and inside the set, if one is found.

        Where an entry's range holds no number of that type, as for a fixed decimal, the nearest
        one stands for it. Numbers of type bfloat16, which NumPy lacks, come back as float32.
        """
        lower, upper = (end.detach().cpu().numpy() for end in (self.inner.lower, self.inner.upper))
        point = self.project(point.double()[None])[0].detach()
        for shrink in (0.0, 1e-6, 1e-4, 1e-2, 1.0):
            wanted = torch.lerp(point, self.centre.detach(), shrink).cpu().numpy()
            with np.errstate(over="ignore"):
                nearest = np.asarray(wanted.clip(lower, upper)).astype(dtype)
            towards = np.where(nearest < lower, np.inf, np.where(nearest > upper, -np.inf, nearest))
            inward = np.nextafter(nearest, towards.astype(dtype))
            member = np.where((lower <= inward) & (inward <= upper), inward, nearest)
            member = member if member.dtype.kind == "f" else member.astype(np.float32)
            if np.isfinite(member).all() and self._within_balls(member):
                return member
        return None

    def _within_balls(self, member: np.ndarray) -> bool:
        if self.balls is None:
            return True
        step = torch.as_tensor(member).to(self.centre) - self.centre
        # In units of the radius, the squares that matter neither underflow nor overflow.
        shares = torch.where(step == 0, 0.0, step / self.balls.radius)
        lengths = self.balls.lengths(shares, self.balls.norm) * (1 + gamma(step.numel()))
        return bool((lengths <= 1).all())
