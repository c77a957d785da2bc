"""A product of ℓ1 or ℓ2 balls, cut by a box."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.rounding import gamma, inflate, length
from tightmax.core.sets.base import Generators, InputSet
from tightmax.core.tensors import contract, total

DUAL_NORM = {1: math.inf, 2: 2.0}


@dataclass(frozen=True, eq=False)
class BallSet(InputSet):
    """Balls of one `radius` about `origin`, over `axes` (negative). Only `free` entries move."""

    origin: Tensor
    radius: Tensor
    norm: int
    axes: tuple[int, ...]
    free: Tensor

    @property
    def centre(self) -> Tensor:
        return self.origin

    @property
    def generators(self) -> Generators:
        each = self.free.any(self.axes, keepdim=True)
        ball = torch.arange(each.numel(), device=each.device).reshape(each.shape)
        group = torch.where(self.free, ball, -1)
        return Generators(self.radius * self.free, group, DUAL_NORM[self.norm])

    def minimum(self, slope: Tensor) -> Tensor:
        _, _, rounding, lost = self._spans
        reach = total(length(slope * self.free, self.axes, DUAL_NORM[self.norm])) * self.radius
        loss = inflate(reach + contract(slope.abs(), rounding), rounding.numel())
        return torch.fmax(super().minimum(slope), contract(slope, self.origin) - loss - lost)

    def minimiser(self, slope: Tensor) -> Tensor:
        return self.project(self.origin - self.steepest(slope))

    def steepest(self, slope: Tensor) -> Tensor:
        slope = slope * self.free
        if self.norm == 1:
            slope = slope * (slope.abs() == slope.abs().amax(self.axes, keepdim=True))
        size = self._lengths(slope)
        return slope / torch.where(size > 0, size, 1.0) * self.radius

    def project(self, batch: Tensor) -> Tensor:
        step = (batch - self.origin) * self.free
        if self.norm == 1:
            # Michelot's iteration for the soft threshold; the scaling below finishes the job.
            size, level = step.abs(), torch.zeros_like(self._lengths(step))
            for _ in range(8):
                above = size > level
                excess = (size * above).sum(self.axes, keepdim=True) - self.radius
                level = (excess / above.sum(self.axes, keepdim=True).clamp_min(1)).relu()
            step = step.sign() * (size - level).relu()
        distance = self._lengths(step)
        share = torch.where(distance > self.radius, self.radius / distance, 1.0)
        return super().project(self.origin + step * share)

    def norm_of(self, step: Tensor) -> Tensor:
        return self._lengths(step).max()

    def admits(self, point: Tensor) -> bool:
        step = point - self.origin
        # In units of the radius, the squares that matter neither underflow nor overflow.
        shares = torch.where(step == 0, 0.0, step / self.radius)
        return bool(self.norm_of(shares) * (1 + gamma(step.numel())) <= 1)

    def _lengths(self, batch: Tensor) -> Tensor:
        return torch.linalg.vector_norm(batch * self.free, self.norm, self.axes, keepdim=True)
