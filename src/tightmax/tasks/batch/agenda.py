"""The order of a run's jobs, where one job may spare many others."""

from collections import deque
from collections.abc import Mapping
from itertools import chain

from tightmax.tasks.batch.worker import Job

type Key = str | tuple[str, ...]


class Agenda:
    """Each of `shortcuts` returns a dictionary of values for some of the keys that it is under.

    Its other keys, or all of them if it fails, then have their own jobs next in line.
    """

    def __init__(
        self, work: Mapping[str, Job], shortcuts: Mapping[tuple[str, ...], Job] | None = None
    ) -> None:
        self.work, shortcuts = work, shortcuts or {}
        covered = set(chain(*shortcuts))
        self.waiting = deque[tuple[Key, Job]](shortcuts.items())
        self.waiting += ((key, job) for key, job in work.items() if key not in covered)

    def finish(self, key: Key, outcome: object) -> list[tuple[str, object]]:
        """The keys of `work` that this outcome settles, each with its own."""
        if isinstance(key, str):
            return [(key, outcome)]
        found = outcome if isinstance(outcome, dict) else {}
        self.waiting.extendleft((own, self.work[own]) for own in reversed(key) if own not in found)
        return list(found.items())
