"""Jobs on a Dask cluster. Their files travel with them, so workers need no shared file system."""

import dataclasses
import logging
import threading
import warnings
from collections.abc import Generator, Mapping
from concurrent.futures import CancelledError
from itertools import islice
from pathlib import Path

from distributed import Client, Future, KilledWorker, as_completed, get_worker

from tightmax.errors import InputError, TightmaxError
from tightmax.tasks.batch.sources import Parcel, Source
from tightmax.tasks.batch.worker import Failure, Job, Worker

CONNECT_SECONDS = 10

# On a Dask worker, each thread keeps a child process, and with it the models that it has loaded.
_thread = threading.local()
_unpacking = threading.Lock()


def run_on_cluster(work: Mapping[str, Job], address: str) -> Generator[tuple[str, object]]:
    """Keep a few jobs queued for each thread. Dask itself reruns those of a lost worker."""
    if not work:
        return
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    waiting = iter(work.items())
    last_user = {source: key for key, job in work.items() for source in job.sources}
    parcels: dict[Source, Future] = {}
    running: dict[Future, str] = {}

    def submit(key: str, job: Job) -> Future:
        for source in job.sources:
            if source not in parcels:
                parcels[source] = _send(client, source.pack())
        files = [parcels[source] for source in job.sources]
        future = client.submit(_run, dataclasses.replace(job, sources=()), *files, pure=False)
        for source in job.sources:
            if last_user[source] == key:
                parcels.pop(source, None)
        running[future] = key
        return future

    try:
        finished = as_completed(loop=client.loop)
        if not client.nthreads():
            logging.getLogger(__name__).warning("Waiting for a worker to join %s", address)
        while True:
            room = 4 * max(sum(client.nthreads().values()), 2) - len(running)
            finished.update([submit(*entry) for entry in islice(waiting, max(room, 0))])
            if not running:
                return
            future = next(finished)
            yield running.pop(future), _outcome(future)
    except OSError, CancelledError:
        raise TightmaxError(f"lost the scheduler at {address}; run again to resume") from None
    finally:
        client.close()


def _send(client: Client, parcel: Parcel) -> Future:
    """As a task: scattered data would vanish with its worker, but a task can be run again."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.submit(_hold, parcel, pure=False)


def _hold(parcel: Parcel) -> Parcel:
    return parcel


def _outcome(future: Future) -> object:
    try:
        return future.result()
    except KilledWorker:
        return Failure("several Dask workers died while they held this job")


def _run(job: Job, *parcels: Parcel) -> object:
    folder = Path(get_worker().local_directory, "tightmax")
    try:
        with _unpacking:
            sources = tuple(parcel.unpack(folder) for parcel in parcels)
    except OSError as error:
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
