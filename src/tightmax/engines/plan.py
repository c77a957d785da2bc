"""How hard a bound tries."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Work is counted in numbers: generators or backward rows, times the entries that they pass.

    Attributes:
        relaxes: Whether to go past interval arithmetic.
        symbols: Past this much, the forward pass merges errors into ellipsoids.
        tightening: For each layer, on backward bounds for the entries whose relaxations lose most.
        tightening_steps: Of tuning, for those bounds.
        least_gain: They stop at a layer if the first few narrow their ranges by a smaller share.
        outputs: On backward bounds for the outputs, with each step of tuning counted.
        tuning_steps: The most for those.
    """

    relaxes: bool = True
    symbols: float = math.inf
    tightening: float = 0.0
    tightening_steps: int = 0
    least_gain: float = 0.0
    outputs: float = math.inf
    tuning_steps: int = 0


# By `effort`. The search's rounds climb the same ladder.
EFFORTS = (
    Plan(relaxes=False),
    Plan(symbols=1e5, outputs=1e8),
    Plan(symbols=1e5, tightening=1e8, least_gain=0.03, outputs=1e9, tuning_steps=15),
    Plan(tightening=1e9, tightening_steps=10, outputs=1e11, tuning_steps=50),
)
