"""What the benchmarks on public data share: arguments, runs, tables and targets."""

import argparse
import csv
import math
import os
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tightmax.cli.terminal import progress_bar
from tightmax.readers.files import read_bytes
from tightmax.readers.onnx.support import MAX_BYTES
from tightmax.readers.tables import Instance, read_data
from tightmax.readers.vnnlib import read_property
from tightmax.tasks.batch.journal import key_of, open_journal, read_rows
from tightmax.tasks.certify import Item, certify
from tightmax.tasks.run import Row, run_instances

TIGHTMAX = [sys.executable, "-m", "tightmax"]
DECIDED = ("sat", "unsat")


def make_parser(description: str | None, name: str, timeout: float) -> argparse.ArgumentParser:
    def folder(text: str) -> Path:
        return Path(text, name) if Path(text, name).is_dir() else Path(text)

    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("data", type=folder, help=f"the folder {name}/, or the one that holds it")
    add("--timeout", type=float, default=timeout, help="seconds for each (default: %(default)s)")
    add("--every", type=int, default=1, metavar="N", help="take only every Nth instance or image")
    add("--out", type=Path, default=Path("build/benchmarks"), help="where results are kept")
    add("--resume", action="store_true", help="keep the rows of an earlier run in --out")
    add("--tabulate", action="store_true", help="run nothing: read the results in --out")
    add("--jobs", type=int, help="worker processes (default: one for each core)")
    add("--scheduler", help="the address of a Dask scheduler")
    return parser


def add_instance_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--results", type=Path, help="tabulate this output of `tightmax run`, and run nothing")
    add("--peer", metavar="COMMAND", help="run only a side-by-side comparison with this verifier")
    add("--peer-options", default="", help="added to the peer's command, as in ='--device cpu'")


def read_reference(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def results_path(args: argparse.Namespace, name: str) -> Path:
    args.out.mkdir(parents=True, exist_ok=True)
    return args.out / f"{name}-{args.timeout:g}s-every{args.every}.csv"


def verified_rows(args: argparse.Namespace, name: str, instances: list[Instance], **options):
    """The results of a list of instances, from a run or from a file."""
    if args.results or args.tabulate:
        return list(read_rows(args.results or results_path(args, name), Row).values())
    with progress_bar(resumable=False) as progress:
        return run_instances(
            instances[:: args.every],
            results_path(args, name),
            progress=progress,
            **_run_settings(args),
            **options,
        )


def certified_items(
    args: argparse.Namespace, name: str, models: list[Path], eps: float, count: int, **options
) -> dict[int, Item]:
    """The results on the first `count` MNIST test images, by their place in the test set."""
    path = results_path(args, name)
    if args.tabulate:
        items = tuple(read_rows(path, Item).values()) if path.exists() else ()
    else:
        print(f"Running {name}", file=sys.stderr, flush=True)
        x, y = read_data(args.data.resolve().parent / "mnist500.npz")
        data = x[: count : args.every], y[: count : args.every]
        settings = _run_settings(args) | options
        items = certify(models, data, eps, clip=(0, 1), out=path, **settings).items
    return {item.index * args.every: item for item in items}


def _run_settings(args: argparse.Namespace) -> dict[str, object]:
    place = {"jobs": args.jobs, "scheduler": args.scheduler}
    return {"timeout": args.timeout, "overwrite": not args.resume, **place}


def median(values) -> float:
    return statistics.median(list(values) or [math.nan])


def print_table(title: str, header: list[str], rows: list[list[object]]) -> None:
    """As Markdown."""
    print(f"\n## {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        cells = (f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join('' if cell == 'nan' else cell for cell in cells)} |", flush=True)


def finish(targets: list[tuple[str, object, bool | None]]) -> None:
    """Print each target, its figure and whether it is met (None: cannot tell), and exit."""
    words = {True: "met", False: "**missed**", None: "not judged by this run"}
    rows = [[target, figure, words[met]] for target, figure, met in targets]
    print_table("Targets", ["Target", "Measured", "Result"], rows)
    sys.exit(any(met is False for _, _, met in targets))


def limit_targets(rows: list[Row]) -> list[tuple[str, object, bool | None]]:
    peak = float(np.nanmax([0, *(row.peak_mb for row in rows)]))
    overshoot = max(row.seconds - row.timeout for row in rows)
    errors = sum(row.verdict == "error" for row in rows)
    return [
        ("Peak memory of a worker under 2 GB", f"{peak:.0f} MB", peak * 2**20 < 2e9),
        ("No timeout passed by more than 1 s", f"{max(overshoot, 0):.2f} s", overshoot <= 1),
        ("No error rows", errors, not errors),
    ]


@dataclass(frozen=True)
class Process:
    model: str
    property: str
    verdict: str
    seconds: float
    peak_mb: int

    def figures(self) -> list[object]:
        return [self.verdict, self.seconds, self.peak_mb]


def time_process(command: list[str], instance: Instance, timeout: float, options=()) -> Process:
    """One whole process on the standard command line, given uncompressed files."""
    with tempfile.TemporaryDirectory() as folder:
        model, spec, log = (Path(folder, name) for name in ("model.onnx", "query.vnnlib", "log"))
        for copy, original in zip((model, spec), instance.paths(), strict=True):
            copy.write_bytes(read_bytes(original, MAX_BYTES))
        network = f"{read_property(spec).network_name or 'N'}={model}"
        query = ["verify", str(spec), "--network", network, "--timeout", str(math.ceil(timeout))]
        with log.open("w") as output:
            started = time.monotonic()
            process = subprocess.Popen(
                [*command, *query, *options],
                stdout=output,
                stderr=subprocess.DEVNULL,
                cwd=folder,  # for whatever else a tool writes
                start_new_session=True,
            )
            timer = threading.Timer(2 * timeout + 30, os.killpg, (process.pid, signal.SIGKILL))
            timer.start()
            try:
                _, process.returncode, usage = os.wait4(process.pid, 0)
            except KeyboardInterrupt:
                os.killpg(process.pid, signal.SIGKILL)
                raise
            finally:
                timer.cancel()
        seconds = time.monotonic() - started
        first_line = log.read_text().partition("\n")[0].strip()
    figures = first_line[:20] or "no answer", round(seconds, 2), usage.ru_maxrss // 1024
    return Process(instance.model, instance.property, *figures)


def timed_processes(
    path: Path, command: list[str], instances: list[Instance], timeout: float, options, keep: bool
) -> list[Process]:
    """One process at a time. With `keep`, those that `path` already holds do not run again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    keys = [key_of(command, options, timeout, i.model, i.property) for i in instances]
    stored = list(read_rows(path, Process)) if keep and path.exists() else []
    order = list(dict.fromkeys(stored + keys))
    with open_journal(path, Process, order, lambda row: False, overwrite=not keep) as journal:
        for key, instance in zip(keys, instances, strict=True):
            if key not in journal.rows:
                journal.add(key, time_process(command, instance, timeout, options))
                print(path.stem, journal.rows[key], file=sys.stderr, flush=True)
    return [journal.rows[key] for key in keys]


def compare_with_peer(args: argparse.Namespace, name: str, instances: list[Instance]) -> None:
    """Both tools on each instance. The peer's results are kept, so it runs only once on each."""
    peer, options = shlex.split(args.peer), shlex.split(args.peer_options)
    peer[0] = os.path.abspath(shutil.which(peer[0]) or sys.exit(f"{peer[0]}: no such program"))
    paths = (args.out / f"{name}-{tool}-processes.csv" for tool in ("peer", "tightmax"))
    theirs = timed_processes(next(paths), peer, instances, args.timeout, options, keep=True)
    ours = timed_processes(next(paths), TIGHTMAX, instances, args.timeout, [], keep=args.resume)
    rows = [
        [Path(a.model).stem, Path(a.property).stem, *a.figures(), *b.figures()]
        for a, b in zip(ours, theirs, strict=True)
    ]
    rows.append(["Decided, median s, most MB", "", *_totals(ours), *_totals(theirs)])
    header = ["Model", "Property", "tightmax", "s", "MB", "Peer", "s", "MB"]
    title = f"Side by side with `{Path(peer[0]).name}`, {args.timeout:g} s each"
    print_table(title, header, rows)
    pairs = zip(ours, theirs, strict=True)
    clashes = sum({a.verdict, b.verdict} == set(DECIDED) for a, b in pairs)
    finish([("No verdict contradicts the peer's", clashes, not clashes)])


def _totals(runs: list[Process]) -> list[object]:
    seconds = [run.seconds for run in runs if run.verdict in DECIDED]
    return [len(seconds), median(seconds), max(run.peak_mb for run in runs)]
