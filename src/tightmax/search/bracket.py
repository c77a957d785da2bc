"""Finding the radius at which a margin falls to zero, in few tries."""

import math
from dataclasses import dataclass, field

import numpy as np

# A try that loses more than this multiple of the margin says little about where the root is.
_FAR = 1.5
# Radii within this factor are near.
_NEAR = 2


@dataclass
class Bracket:
    """Every clause's margin was above zero at radius `safe`, and some was not at `unsafe`.

    Each step follows the clause that looks set to fail first. If a try at `r` loses the share
    `lost` of its margin, a linear loss would leave `r/lost − r` to go. That distance falls to zero
    almost linearly in `r`, even where the margin itself falls off a cliff, so secant steps work on
    it. Once both ends are near, the margins there are interpolated. Bisection takes over where
    either fails.
    """

    margins: np.ndarray  # at radius 0
    linear: np.ndarray  # the radii at which their tangents there fall to zero; infinite if unknown
    radius: float  # the next to try
    tolerance: float
    most_tries: int
    unsafe: float = math.inf
    safe: float = 0.0
    outcomes: list[bool] = field(default_factory=list)
    losses: dict[float, np.ndarray] = field(default_factory=dict)  # by radius
    reached: np.ndarray = field(init=False)  # the largest radius at which each clause had a margin

    def __post_init__(self) -> None:
        self.reached = np.zeros(len(self.margins))

    @property
    def is_open(self) -> bool:
        wide = self.safe * (1 + self.tolerance) < self.unsafe
        return wide and bool(self.margins.min() > 0) and len(self.outcomes) < self.most_tries

    def record(self, found: np.ndarray) -> None:
        """Take in the margins at `radius`. NaN counts as unsafe."""
        holds = (found > 0) & (found < math.inf)
        self.reached = np.maximum(self.reached, np.where(holds, self.radius, 0))
        self.outcomes.append(bool(self.reached.min() >= self.radius))
        if self.outcomes[-1]:
            self.safe = self.radius
        else:
            self.unsafe = self.radius
        with np.errstate(all="ignore"):
            losses = self.losses[self.radius] = np.nan_to_num(1 - found / self.margins, nan=np.inf)
        losses = self.losses.get(self.safe, losses)
        clause = int(np.where(self.reached < self.unsafe, losses, -np.inf).argmax())
        self.radius = self._next(
            {r: float(lost[clause]) for r, lost in self.losses.items()}, clause
        )

    def _next(self, losses: dict[float, float], clause: int) -> float:
        stride, linear = 1.5 * min(2 ** len(self.outcomes), 64), float(self.linear[clause])
        if not self.safe:
            guess = (
                _extrapolated(losses, linear, self.unsafe) if len(self.outcomes) < 2 else math.inf
            )
            return 0.8 * guess if guess < self.unsafe else self.unsafe / stride
        lost, middle = losses[self.safe], math.sqrt(self.safe * self.unsafe)
        beyond = losses.get(self.unsafe, math.inf)
        if self.unsafe < _NEAR * self.safe and 1 <= beyond < math.inf:
            share = (1 - lost) / (beyond - lost)
            stalled = len(set(self.outcomes[-3:])) == 1
            guess = middle if stalled else self.safe + share * (self.unsafe - self.safe)
        else:
            # The margin often levels out past the root, so safe radii are the better guide.
            guess = _extrapolated(losses, linear, self.safe)
            if not guess < self.unsafe * (1 + self.tolerance):
                guess = middle
            if self.unsafe > _NEAR * self.safe:
                streak = [*self.outcomes[::-1], False].index(False)
                guess = max(guess, self.safe * (1 + 0.2 * streak * (1 - lost)))
            guess = min(guess, self.safe * (stride if lost < 0.1 else _NEAR * 0.99))
        # Landing just across the root from the nearer end closes the bracket.
        gap = min(1 + 0.95 * self.tolerance, middle / self.safe)
        return min(max(guess, self.safe * gap), self.unsafe / gap)


def _extrapolated(losses: dict[float, float], linear: float, up_to: float) -> float:
    tries = sorted(item for item in losses.items() if item[0] <= up_to)
    distances = [(radius, radius / lost - radius) for radius, lost in tries if 0 < lost < _FAR]
    if distances and linear == math.inf:
        linear = sum(distances[0])
    return _secant([(0.0, linear), *distances])


def _secant(points: list[tuple[float, float]]) -> float:
    """Where the line through the last two points falls to zero."""
    if len(points) < 2 or not points[-2][1] > points[-1][1]:
        return math.inf
    (near, before), (far, after) = points[-2:]
    return near + (far - near) * before / (before - after)
