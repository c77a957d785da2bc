"""Jobs on this machine's cores."""

import os
import queue
from collections.abc import Generator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed

from tightmax.core.machine import available_cores
from tightmax.tasks.batch.worker import Job, Worker


def run_locally(work: Mapping[str, Job], processes: int | None) -> Generator[tuple[str, object]]:
    """Spare cores become threads within each process, up to `OMP_NUM_THREADS`."""
    if not work:
        return
    cores = available_cores()
    count = min(processes or cores, len(work))
    allowed = os.environ.get("OMP_NUM_THREADS", "")
    threads = min(cores // count, int(allowed) if allowed.isdecimal() else cores)
    workers = [Worker(max(1, threads)) for _ in range(count)]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(job: Job) -> object:
        worker = idle.get()
        try:
            return worker.run(job)
        finally:
            idle.put(worker)

    pool = ThreadPoolExecutor(count)
    try:
        keys = {pool.submit(run, job): key for key, job in work.items()}
        for future in as_completed(keys):
            yield keys[future], future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.close()
