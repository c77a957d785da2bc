"""The one optimiser behind every tuned slope and multiplier."""

from dataclasses import dataclass

from torch import Tensor


@dataclass
class Ascent:
    """Adam's steps (Kingma and Ba, 2015), with short memories that suit a piecewise linear goal.

    Their size starts at `rate`, which may differ by entry, and shrinks by `decay` each time.
    """

    rate: Tensor | float
    decay: float
    mean: Tensor | None = None
    power: Tensor | None = None

    def step(self, gradient: Tensor) -> Tensor:
        gradient = gradient.nan_to_num(0.0, 0.0, 0.0)
        if self.mean is None or self.power is None:
            self.mean, self.power = gradient, gradient.square()
        else:
            self.mean = self.mean.lerp(gradient, 0.4)
            self.power = self.power.lerp(gradient.square(), 0.1)
            self.rate = self.rate * self.decay
        return (self.power + 1e-30).rsqrt_().mul_(self.mean) * self.rate
