"""Many independent jobs, on local cores or on a Dask cluster. The caller needs no torch."""

from collections.abc import Generator

from tightmax.core.options import Options
from tightmax.errors import InputError, MissingExtraError
from tightmax.tasks.batch.agenda import Agenda
from tightmax.tasks.batch.local import default_workers, run_locally

Outcomes = Generator[tuple[str, object]]


def execute(agenda: Agenda, jobs: int | None, scheduler: str | None, options: Options) -> Outcomes:
    """Yield each job's key and its value (or `Failure`) as it finishes. Close this to stop."""
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs must be at least 1, not {jobs}")
    if options.softmax is not None:
        from tightmax.ops.softmax.methods import parse_method

        parse_method(options.softmax)  # one message, where every job would fail alike
    if scheduler is None:
        return run_locally(agenda, jobs or default_workers(agenda, options))
    if jobs is not None:
        raise InputError("give jobs or a scheduler, not both: a cluster runs one job per thread")
    try:
        from tightmax.tasks.batch.cluster import run_on_cluster
    except ModuleNotFoundError:
        raise MissingExtraError("Running on a Dask scheduler", "cluster") from None
    return run_on_cluster(agenda, scheduler)
