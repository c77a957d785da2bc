"""Jobs on a Dask cluster. Their files travel with them, so workers need no shared file system.

A Dask process that cannot unpickle a task drops out without a word. So tasks and answers are made
of bytes and of the standard library's functions, and tightmax is first imported within the task.
"""

import contextlib
import dataclasses
import logging
import operator
import pickle
import threading
import warnings
from collections import Counter
from collections.abc import Generator, Iterator
from pathlib import Path
from pkgutil import resolve_name

from dask.task_spec import Task
from distributed import Client, Future, KilledWorker, as_completed, get_worker

from tightmax.errors import InputError, TightmaxError
from tightmax.tasks.batch.agenda import Agenda, Key
from tightmax.tasks.batch.build import BUILD
from tightmax.tasks.batch.sources import Parcel, Source
from tightmax.tasks.batch.worker import Failure, Job, Worker

CONNECT_SECONDS = 10

# On a Dask worker, each thread keeps a child process, and with it the models that it has loaded.
_thread = threading.local()
_unpacking = threading.Lock()


def run_on_cluster(agenda: Agenda, address: str) -> Generator[tuple[str, object]]:
    """Dask itself reruns the jobs of a lost worker. A worker with other code stops the run."""
    if not agenda.work:
        return
    with _quiet_dask():
        try:
            client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None
        try:
            if not client.nthreads():
                logging.getLogger(__name__).warning("Waiting for a worker to join %s", address)
            yield from _outcomes(client, agenda)
        except TightmaxError:
            raise
        except Exception as error:  # which kind depends on what the client was doing just then
            lost = f"lost the scheduler at {address} ({type(error).__name__})"
            raise TightmaxError(f"{lost}; run again to resume") from error
        finally:
            with contextlib.suppress(OSError):
                client.close()


@contextlib.contextmanager
def _quiet_dask() -> Iterator[None]:
    """Its log has a traceback for each broken connection."""
    loggers = map(logging.getLogger, ("distributed", "distributed.client"))
    with contextlib.ExitStack() as stack:
        for logger in loggers:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL + 1)
        yield


def _outcomes(client: Client, agenda: Agenda) -> Iterator[tuple[str, object]]:
    """Keep a few jobs queued for each thread."""
    users = Counter(source for job in agenda.work.values() for source in job.sources)
    parcels: dict[Source, Future] = {}

    def finish(key: Key, outcome: object) -> Iterator[tuple[str, object]]:
        for settled, own in agenda.finish(key, outcome):
            for source in agenda.work[settled].sources:
                users[source] -= 1
                if not users[source]:
                    parcels.pop(source, None)
            yield settled, own

    def submit(job: Job) -> Future:
        for source in job.sources:
            if source not in parcels:
                parcels[source] = _send(client, source.pack())
        files = [parcels[source] for source in job.sources]
        entry = Task(None, resolve_name, f"{__name__}:{_answer.__name__}")
        bare = pickle.dumps(dataclasses.replace(job, sources=()))
        return client.submit(operator.call, entry, BUILD, bare, *files, pure=False)

    waiting, running = agenda.waiting, dict[Future, Key]()
    finished = as_completed(loop=client.loop)
    while waiting or running:
        room = 4 * max(sum(client.nthreads().values()), 2)
        while waiting and len(running) < room:
            key, job = waiting.popleft()
            try:
                future = submit(job)
            except InputError as error:
                yield from finish(key, Failure(str(error), bad_input=True))
            else:
                running[future] = key
                finished.add(future)
        if running:
            future = next(finished)
            yield from finish(running.pop(future), _outcome(client, future))


def _send(client: Client, parcel: Parcel) -> Future:
    """As a task: scattered data would vanish with its worker, but a task can be run again."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.submit(bytes, pickle.dumps(parcel), pure=False)


def _outcome(client: Client, future: Future) -> object:
    try:
        return pickle.loads(future.result())
    except KilledWorker:
        return Failure("several Dask workers died while they held this job")
    except Exception as error:
        if future.status != "error":  # not the task's, but the connection's
            raise
        _require_our_build(client)
        return Failure(f"a Dask worker could not run the job: {error!r}")


def _require_our_build(client: Client) -> None:
    builds = client.run(resolve_name, "tightmax.tasks.batch.build:BUILD", on_error="return")
    for worker, build in builds.items():
        if build != BUILD and not isinstance(build, OSError):  # which means that it has left
            found = build if isinstance(build, str) else f"no tightmax or another one ({build})"
            raise TightmaxError(
                f"the Dask worker at {worker} has {found}, but this is {BUILD}; "
                "install the same there, restart the worker, and run again to resume"
            )


def _answer(build: str, job: bytes, *parcels: bytes) -> bytes:
    """The worker's side."""
    if build != BUILD:
        raise ImportError(f"it has {BUILD}, not {build}")
    return pickle.dumps(_run(pickle.loads(job), *map(pickle.loads, parcels)))


def _run(job: Job, *parcels: Parcel) -> object:
    folder = Path(get_worker().local_directory, "tightmax")
    try:
        with _unpacking:
            sources = tuple(parcel.unpack(folder) for parcel in parcels)
    except (OSError, InputError) as error:
        return Failure(f"a Dask worker cannot store the job's files: {error}")
    if not hasattr(_thread, "worker"):
        _thread.worker = Worker()
    outcome = _thread.worker.run(dataclasses.replace(job, sources=sources))
    if isinstance(outcome, Failure):
        reason = outcome.reason
        for source, parcel in zip(sources, parcels, strict=True):
            reason = reason.replace(str(source.path), parcel.origin)
        return dataclasses.replace(outcome, reason=reason)
    return outcome
