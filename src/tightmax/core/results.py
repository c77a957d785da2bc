"""What a verification returns."""

from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

from tightmax.core.display import Displayed


class Verdict(StrEnum):
    PROVED = "proved"
    REFUTED = "refuted"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Margin:
    """How far one way of failing (a rival class, or a clause of a property) is from happening.

    The true worst margin lies between `certified` and `attacked`, the latter to float32 accuracy.
    It is safe above zero.
    """

    name: str
    certified: float
    attacked: float


@dataclass(frozen=True, eq=False)
class Result(Displayed):
    """A verdict and its evidence.

    `margin` is a certified lower bound on the worst margin, −inf where none was reached.
    `counterexample` is shaped like the model's input, and `output` is what the original model
    made of it. `reason` says in plain words why the verdict is what it is.
    """

    verdict: Verdict
    reason: str
    margin: float = -np.inf
    counterexample: np.ndarray | None = field(default=None, repr=False)
    output: np.ndarray | None = field(default=None, repr=False)
    margins: tuple[Margin, ...] = field(default=(), repr=False)
    timed_out: bool = False
    seconds: float = 0.0
    notes: tuple[str, ...] = ()
