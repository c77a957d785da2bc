"""Deadlines that count steps, so that a search does the same work on any machine."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from unittest import mock

from tightmax.core.options import Deadline
from tightmax.search import radius

_AGES = 1e9


@dataclass(frozen=True)
class _Countdown(Deadline):
    looks: Iterator[int] = field(kw_only=True)

    @property
    def remaining(self):
        return next(self.looks, 0)


def after_batches(count):
    """Branching looks at its deadline once for each batch of domains."""
    return _Countdown(looks=iter(range(count, 0, -1)))


@contextlib.contextmanager
def counted_branching(batches):
    """Give each spell of branching this many batches in place of its seconds.

    A try at a radius gets all the time that it needs.
    """

    def within(deadline, seconds):
        return deadline if seconds == _AGES else after_batches(batches)

    with (
        mock.patch.object(Deadline, "within", within),
        mock.patch.object(radius, "PATIENCE", _AGES),
    ):
        yield
