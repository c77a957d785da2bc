"""The choices that a caller can make, passed down as one frozen value."""

import math
import time
from dataclasses import dataclass

from tightmax.errors import InputError


@dataclass(frozen=True)
class Options:
    """`softmax` names a relaxation, and `memory` is in gigabytes. None leaves the choice to us."""

    softmax: str | None = None
    attack: bool = True
    branch: bool = True
    device: str = "cpu"
    memory: float | None = None

    def __post_init__(self) -> None:
        if self.memory is not None and not self.memory > 0:
            raise InputError(f"memory must be a positive number of gigabytes, not {self.memory}")


class OutOfTime(Exception):
    """The budget ran out. Tasks turn this into `unknown`."""


@dataclass(frozen=True)
class Deadline:
    """A moment on the `time.monotonic` clock."""

    moment: float = math.inf

    @classmethod
    def after(cls, seconds: float | None) -> Deadline:
        if seconds is None:
            return cls()
        if not seconds >= 0:
            raise InputError(f"timeout must be a number of seconds, zero or more, not {seconds}")
        return cls(time.monotonic() + seconds)

    @property
    def remaining(self) -> float:
        return self.moment - time.monotonic()

    def share(self, fraction: float) -> Deadline:
        """An earlier deadline that leaves the rest of the time for other work."""
        return Deadline(time.monotonic() + fraction * self.remaining)

    def within(self, seconds: float) -> Deadline:
        """This deadline, or one that many seconds from now if that is sooner."""
        return Deadline(min(self.moment, time.monotonic() + seconds))

    def check(self) -> None:
        if self.remaining <= 0:
            raise OutOfTime
