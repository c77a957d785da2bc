"""Verify a list of instances."""

import contextlib
import math
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import Any

from tightmax.core.options import Deadline, Options
from tightmax.readers.files import PathLike
from tightmax.readers.selection import Selection
from tightmax.readers.tables import Instance, read_instances
from tightmax.readers.vnnlib.reader import MAX_BYTES, read_property
from tightmax.tasks.answers import answer
from tightmax.tasks.batch import execute
from tightmax.tasks.batch.agenda import Agenda
from tightmax.tasks.batch.journal import key_of, open_journal
from tightmax.tasks.batch.sources import Source, network
from tightmax.tasks.batch.worker import Failure, Job, attempt
from tightmax.tasks.startup import import_verifier

DEFAULT_TIMEOUT = 60.0
# How long a worker has to answer after its deadline before it is killed.
GRACE_SECONDS = 0.9


@dataclass(frozen=True)
class Row:
    """One instance's result. `peak_mb` is the most memory that its worker has held so far."""

    model: str
    property: str
    verdict: str
    seconds: float
    margin: float = -math.inf
    timeout: float = math.nan
    peak_mb: float = math.nan
    reason: str = ""


def run_instances(
    instances: PathLike | list[Instance],
    out: PathLike | None = None,
    *,
    timeout: float | None = None,
    output: str | int | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
    **options: Any,
) -> list[Row]:
    """A row for each instance, in order, also written to `out` as they finish.

    Rows already in `out` are kept, and those that were errors are tried again. `timeout` replaces
    each instance's own, and `output` chooses among each model's outputs.
    """
    chosen = Options(**options)
    Deadline.after(timeout)  # refuses a negative or NaN timeout
    listed = instances if isinstance(instances, list) else read_instances(instances)
    blanks: dict[str, partial[Row]] = {}
    work: dict[str, Job] = {}
    unreadable: dict[str, Failure] = {}
    source = cache(lambda path, *limit: attempt(partial(Source.of, path, *limit)))
    repeats: Counter[object] = Counter()
    for instance in listed:
        seconds = next(
            float(t) for t in (timeout, instance.timeout, DEFAULT_TIMEOUT) if t is not None
        )
        model, spec = instance.paths()
        files = source(model), source(spec, MAX_BYTES)
        sources = tuple(file for file in files if isinstance(file, Source))
        identity = instance.model, instance.property, seconds, *(file.digest for file in sources)
        identity += () if output is None else (str(output),)
        repeats[identity] += 1
        key = key_of(identity, repeats[identity], chosen.softmax, chosen.attack, chosen.branch)
        blanks[key] = partial(Row, instance.model, instance.property, timeout=seconds)
        if failures := [file for file in files if isinstance(file, Failure)]:
            unreadable[key] = failures[0]
        else:
            decide = partial(_decide, blanks[key], seconds, chosen, output)
            work[key] = Job(decide, seconds + GRACE_SECONDS, sources, _setup)

    names = {(instance.model, instance.property) for instance in listed}

    def retry(row: Row) -> bool:
        return row.verdict == "error" and (row.model, row.property) in names

    has_several_outputs = cache(Source.has_several_outputs)

    def migrate(key: str, release: str) -> str | None:
        """Release 0.1.0 could answer about the wrong one of several outputs."""
        is_suspect = release == "0.1.0" and key in work
        return None if is_suspect and has_several_outputs(work[key].sources[0]) else key

    with open_journal(out, Row, list(blanks), retry, overwrite, migrate) as journal:
        progress(len(journal.rows), len(blanks))
        left = {key: job for key, job in work.items() if key not in journal.rows}
        with contextlib.closing(execute(Agenda(left), jobs, scheduler, chosen)) as outcomes:
            for key, outcome in chain(unreadable.items(), outcomes):
                if isinstance(outcome, Failure):
                    verdict = "timed-out" if outcome.timed_out else "error"
                    outcome = blanks[key](verdict, round(outcome.seconds, 3), reason=outcome.reason)
                assert isinstance(outcome, Row)
                journal.add(key, outcome)
                progress(len(journal.rows), len(blanks))
    return [journal.rows[key] for key in blanks]


def _setup(*sources: Source) -> None:
    import_verifier()


def _decide(
    blank: partial[Row],
    timeout: float,
    options: Options,
    output: str | int | None,
    model: Source,
    spec: Source,
) -> Row:
    from tightmax.tasks.verify import verify

    started = time.monotonic()
    deadline = Deadline.after(timeout)
    with spec.unchanged() as path:
        query = read_property(path)
    net = network(model, Selection.of(query, output))
    result = verify(net, query, timeout=max(deadline.remaining, 0), **vars(options))
    return blank(
        answer(result),
        round(time.monotonic() - started, 3),
        margin=float(result.margin),
        peak_mb=_peak_megabytes(),
        reason=" ".join(dict.fromkeys([result.reason, *query.notes, *result.notes])),
    )


def _peak_megabytes() -> float:
    if sys.platform == "win32":
        return math.nan
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return round(peak / (2**20 if sys.platform == "darwin" else 2**10))
