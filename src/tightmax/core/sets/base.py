"""What a set of inputs must state."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tightmax.core.interval import Interval
from tightmax.core.rounding import TINY, gamma, inflate, underflow
from tightmax.core.tensors import contract


@dataclass(frozen=True, eq=False)
class Generators:
    """The set lies in `centre + radius·u`, where the entries of each group form a unit ball.

    `group` numbers the entries' groups, with −1 for a fixed one. `dual` is the balls' dual norm:
    1 if every entry is a group of its own.
    """

    radius: Tensor
    group: Tensor
    dual: float


@dataclass(frozen=True, eq=False)
class InputSet(ABC):
    """A part of a box. Methods take batches, with one leading axis.

    Proofs cover `box`, which is rounded outward. Counterexamples come from `inner`, whose bounds
    are the nearest floats to those that the user gave.
    """

    box: Interval
    inner: Interval

    def __post_init__(self) -> None:
        if self.box.lower.dtype == torch.float64:
            object.__setattr__(self, "box", self.box.without_subnormals())

    @property
    @abstractmethod
    def centre(self) -> Tensor: ...

    @property
    @abstractmethod
    def generators(self) -> Generators: ...

    @property
    def splittable(self) -> Tensor:
        """The flat entries along which a search may cut. A set that has any fills its box."""
        return self.box.lower.new_zeros(0, dtype=torch.long)

    @cached_property
    def _spans(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        centre, magnitude = self.box.midpoint, self.box.magnitude
        rounding, lost = gamma(centre.numel()) * magnitude, underflow(magnitude) + TINY
        return centre, inflate(self.box.reach(centre) + rounding), rounding, lost

    def minimum(self, slope: Tensor) -> Tensor:
        """A lower bound on `slope·x`, rounding included. By default, that on the box."""
        centre, radius, _, lost = self._spans
        return contract(slope, centre) - contract(slope.abs(), radius) - lost

    @abstractmethod
    def minimiser(self, slope: Tensor) -> Tensor:
        """An input at or near which `slope·x` is least."""

    @abstractmethod
    def steepest(self, slope: Tensor) -> Tensor:
        """The step from the centre to the boundary along which `slope·x` rises most."""

    def project(self, batch: Tensor) -> Tensor:
        """The nearest inputs of the set, or nearly so."""
        return batch.clamp(self.inner.lower, self.inner.upper)

    def norm_of(self, step: Tensor) -> Tensor:
        """The length of one step, in the norm of the set's shape."""
        return step.abs().max()

    def admits(self, point: Tensor) -> bool:
        """Whether one point of the box surely lies in the set."""
        return True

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
            if np.isfinite(member).all() and self.admits(torch.as_tensor(member).to(point)):
                return member
        return None
