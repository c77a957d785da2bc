"""Finding the radius at which a margin falls to zero, in few tries."""

import math
from dataclasses import dataclass, field

# A try that loses more than this multiple of the margin says little about where the root is.
_FAR = 1.5


@dataclass
class Bracket:
    """The margin was above zero at radius `safe`, and was not at `unsafe`.

    If a try at `r` loses the share `lost` of the margin, a linear loss would leave `r/lost − r` to
    go. That distance falls to zero almost linearly in `r`, even where the margin itself falls off a
    cliff, so secant steps work on it. Bisection takes over where they fail.
    """

    margin: float  # at radius 0
    linear: float  # the radius at which the margin's tangent there falls to zero
    radius: float  # the next to try
    tolerance: float
    most_tries: int
    unsafe: float = math.inf
    safe: float = 0.0
    outcomes: list[bool] = field(default_factory=list)
    distances: dict[float, float] = field(default_factory=dict)  # by radius

    @property
    def is_open(self) -> bool:
        wide = self.safe * (1 + self.tolerance) < self.unsafe
        return wide and self.margin > 0 and len(self.outcomes) < self.most_tries

    def record(self, found: float) -> None:
        """Take in the margin at `radius`. NaN counts as unsafe."""
        self.outcomes.append(0 < found < math.inf)
        if self.outcomes[-1]:
            self.safe = self.radius
        else:
            self.unsafe = self.radius
        if 0 < (lost := 1 - found / self.margin) < _FAR:
            self.distances[self.radius] = self.radius / lost - self.radius
        self.radius = self._next()

    def _next(self) -> float:
        known = sorted(({0.0: self.linear} | self.distances).items())
        stride = 1.5 * min(2 ** len(self.outcomes), 64)
        # The margin often levels out past the root, so safe radii are the better guide.
        guess = _secant([point for point in known if point[0] <= self.safe])
        limit = self.unsafe * (1 + self.tolerance) if self.safe else self.unsafe
        if not guess < limit and self.outcomes[-2:] != [False, False]:
            guess = _secant([point for point in known if point[0] <= self.unsafe])
        if not self.safe:
            return 0.8 * guess if guess < limit else self.unsafe / stride
        if self.outcomes[-5:] == [True] * 5 or not guess < limit:
            return min(math.sqrt(self.safe * self.unsafe), self.safe * stride)
        if self.unsafe > 2 * self.safe and self.distances.get(self.safe, 0) > self.safe / 2:
            guess = max(guess, 1.1 * self.safe)
        # Landing just across the root from the nearer end closes the bracket.
        gap = min(1 + 0.95 * self.tolerance, math.sqrt(self.unsafe / self.safe))
        return min(max(guess, self.safe * gap), self.unsafe / gap, self.safe * stride)


def _secant(points: list[tuple[float, float]]) -> float:
    """Where the line through the last two points falls to zero."""
    if len(points) < 2 or not points[-2][1] > points[-1][1]:
        return math.inf
    (near, before), (far, after) = points[-2:]
    return near + (far - near) * before / (before - after)
