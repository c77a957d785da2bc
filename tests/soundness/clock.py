"""Deadlines that count steps, so that a search does the same work on any machine."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from unittest import mock

from tightmax.core.options import Deadline


@dataclass(frozen=True)
class _Countdown(Deadline):
    looks: Iterator[int] = field(kw_only=True)

    @property
    def remaining(self):
        return next(self.looks, 0)


def after_batches(count):
    """Branching looks at its deadline once for each batch of domains."""
    return _Countdown(looks=iter(range(count, 0, -1)))


def counted_branching(batches):
    """Give each spell of branching this many batches in place of its seconds."""
    return mock.patch.object(Deadline, "within", lambda *_: after_batches(batches))
