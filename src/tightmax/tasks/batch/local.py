"""Jobs on this machine's cores."""

import os
import queue
from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from tightmax.core.machine import available_cores, installed_memory
from tightmax.core.options import Options
from tightmax.tasks.batch.agenda import Agenda, Key
from tightmax.tasks.batch.worker import Job, Worker

# In bytes: a process with torch, and what a loaded model takes for each byte of its files.
PROCESS, TIMES_FILES = 0.3e9, 6


def default_workers(agenda: Agenda, options: Options) -> int:
    """One for each core, as far as memory goes, or one in all for a GPU.

    `Budget.of` needs torch and the loaded model, so its default is estimated from the files' size.
    """
    sizes = (sum(source.size for source in job.sources) for job in agenda.work.values())
    size = max(sizes, default=0)
    budget = 1e9 * options.memory if options.memory else min(max(48 * size, 1.5e9), 8e9)
    fitting = installed_memory() / (PROCESS + TIMES_FILES * size + budget)
    return int(max(1, min(available_cores(), fitting))) if options.device == "cpu" else 1


def run_locally(agenda: Agenda, processes: int) -> Generator[tuple[str, object]]:
    """Spare cores become threads within each process, up to `OMP_NUM_THREADS`."""
    if not agenda.work:
        return
    cores = available_cores()
    count = min(processes, len(agenda.work))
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

    pool, running = ThreadPoolExecutor(count), dict[Future[object], Key]()
    try:
        while agenda.waiting or running:
            while agenda.waiting and len(running) < 2 * count:
                key, job = agenda.waiting.popleft()
                running[pool.submit(run, job)] = key
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield from agenda.finish(running.pop(future), future.result())
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.close()
