"""Time and peak memory of every public function and command, at three sizes. Linux only.

    python benchmarks/everything.py                   # all of it, as Markdown
    python benchmarks/everything.py verify "load("    # only the rows whose names hold these

The sizes are a small input, a usual one, and one ten times larger. No download is needed. A
function's memory is its peak above what was held before; a command's is its largest process's.
"""

import argparse
import ctypes
import inspect
import io
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import suite

import tightmax as tm
from tightmax.cli import COMMANDS
from tightmax.readers.tables import read_data
from tightmax.readers.vnnlib import read_property
from tightmax.tasks import demo

SIZES = range(3)
ROWS = [(1, 10), (256, 1000), (2560, 1000)]
BOXES = [(1, 4), (64, 32), (640, 32)]
SCORES = [3, 1000, 10_000]
TOKENS, WIDTHS = [4, 16, 16], [8, 32, 102]
INPUTS = [5, 3072, 30_720]
IMAGES = [2, 1000, 10_000]
ITEMS = [1, 10, 100]
RADIUS = 1e-3


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def transformer(size):
    """An encoder layer and a linear head, with an input and that input's class."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    width = WIDTHS[size]
    layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, batch_first=True)
    module = nn.Sequential(layer, nn.Flatten(), nn.Linear(TOKENS[size] * width, 10)).eval()
    x = torch.from_numpy(normal(1, TOKENS[size], width))
    return module, x, int(module(x).argmax())


def query(x, label):
    lines = [f"(declare-const X_{i} Real)" for i in range(len(x))]
    lines += [f"(declare-const Y_{j} Real)" for j in range(10)]
    for i, value in enumerate(x.tolist()):
        lines += [f"(assert (>= X_{i} {value - RADIUS}))", f"(assert (<= X_{i} {value + RADIUS}))"]
    rivals = " ".join(f"(and (>= Y_{j} Y_{label}))" for j in range(10) if j != label)
    return "\n".join([*lines, f"(assert (or {rivals}))"])


def write_files():
    """Into the current folder. Each name ends in its size."""
    import torch

    demo.save(".")
    digits, labels = read_data(demo.DATA)
    for size in SIZES:
        module, x, label = transformer(size)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, (x,), f"model{size}.onnx", dynamo=False)
        Path(f"query{size}.vnnlib").write_text(query(x.numpy().ravel(), label))
        np.savez(f"input{size}.npz", x=x.numpy(), y=[label])
        chosen = np.arange(ITEMS[size]) % len(labels)
        np.savez(f"data{size}.npz", x=digits[chosen], y=labels[chosen])
        Path(f"list{size}.csv").write_text("digits.onnx,robust.vnnlib,60\n" * ITEMS[size])
        Path(f"long{size}.vnnlib").write_text(query(normal(INPUTS[size]), 0))
        np.savetxt(f"scores{size}.txt", normal(SCORES[size]), "%.4f")
        pixels = np.random.default_rng(0).integers(256, size=(IMAGES[size], 785))
        np.savetxt(f"images{size}.csv", pixels, "%d", ",")
        np.savez_compressed(f"images{size}.npz", x=pixels[:, 1:].astype("u1"), y=pixels[:, 0])


# Each family below yields a row's name and a call, for one size.


def simplex_calls(size):
    """Simplex maps: 1×10, 256×1,000 and 2,560×1,000 float32 scores; modules with their gradient"""
    import torch

    from tightmax import nn, simplex

    x = normal(*ROWS[size])
    known = {"target": np.zeros(len(x), int), "vector": x, "g": lambda x: 1 + x * x}

    def arguments(function):
        return {key: known[key] for key in inspect.signature(function).parameters if key in known}

    for name in tm.__all__:
        if inspect.isfunction(function := getattr(simplex, name, None)):
            yield f"{name}()", partial(function, x, **arguments(function))

    def step(module, *target):
        leaf = torch.from_numpy(x).requires_grad_()
        y = module(leaf, *target)
        y.backward(y.detach())

    for name, kind in vars(nn).items():
        if inspect.isclass(kind) and issubclass(kind, torch.nn.Module) and name[0] != "_":
            module = kind(known["g"]) if name.startswith("GSoftmax") else kind()
            target = [torch.from_numpy(known["target"])] * name.endswith("Loss")
            yield f"nn.{name}", partial(step, module, *target)


def bound_calls(size):
    """Bounds on softmax: 1 box of 4 logits, 64 of 32, and 640 of 32"""
    from tightmax.ops.softmax.methods import SoftmaxMethod

    x = normal(*BOXES[size]).astype(float)
    yield "softmax_interval()", partial(tm.softmax_interval, x - 1, x + 1)
    yield "softmax_curves()", partial(tm.softmax_curves, x, x - 1, x + 1)
    for method in SoftmaxMethod:
        yield f"softmax_planes({method})", partial(tm.softmax_planes, x - 1, x + 1, method)


def network_calls(size):
    """An encoder layer: 4 tokens of width 8, 16 of 32, and 16 of 102 (ten times the weights)"""
    module, x, label = transformer(size)
    net, ball = tm.load(f"model{size}.onnx"), tm.Ball(x, RADIUS, norm=np.inf)
    yield "load(ONNX)", partial(tm.load, f"model{size}.onnx")
    yield "load(module)", partial(tm.load, module, x)
    yield "Box()", partial(tm.Box, x - RADIUS, x + RADIUS)
    yield "Ball()", partial(tm.Ball, x, RADIUS, axis=-1)
    yield "bounds()", partial(tm.bounds, net, ball)
    yield "verify()", partial(tm.verify, net, ball, label)
    yield (
        "certified_radius()",
        partial(tm.certified_radius, net, x, where=np.arange(x.shape[1]) < 1, effort=1),
    )
    yield "diagnose()", partial(tm.diagnose, net, ball, label)
    yield "report()", partial(tm.report, tm.verify(net, tm.Ball(x, 9, norm=np.inf), label))


def data_calls(size):
    """Data sets: 1, 10 and 100 digits, on the demo's transformer"""
    net = tm.load("digits.onnx")
    for score in ("accuracy", "nll"):
        yield f"certify({score})", partial(tm.certify, net, f"data{size}.npz", RADIUS, score=score)


def reader_calls(size):
    """Files: properties of 5, 3,072 and 30,720 inputs; 2, 1,000 and 10,000 images of 784 pixels"""
    yield "VNN-LIB", partial(read_property, f"long{size}.vnnlib")
    yield "CSV data", partial(read_data, f"images{size}.csv")
    yield ".npz data", partial(read_data, f"images{size}.npz")


def picture_calls(size):
    """Explanations and plots, drawn to PNG: 3, 1,000 and 10,000 scores"""
    from matplotlib import pyplot

    def drawn(plot, *arguments):
        plot(*arguments)
        pyplot.savefig(io.BytesIO(), format="png")
        pyplot.close()

    x = normal(SCORES[size])
    yield "explain()", partial(tm.explain, x)
    yield "plot.scores()", partial(drawn, tm.plot.scores, x)
    if not size:
        curve = {eps: tm.certify(tm.load("digits.onnx"), "data0.npz", eps) for eps in (0, RADIUS)}
        fixed = {"surface": (), "gradient": (), "maps": (), "simplex": (x,)}
        fixed |= {"bounds": ([0, 0], [1, 2]), "certified_accuracy": (curve,)}
        for name, arguments in fixed.items():
            yield f"plot.{name}()", partial(drawn, getattr(tm.plot, name), *arguments)


def command_calls(size):
    """Commands, as whole processes, on the inputs above"""
    verify = f"verify query{size}.vnnlib --network model{size}.onnx"
    lines = {
        "explain": f"explain --file scores{size}.txt",
        "verify": verify,
        "verify --report": f"{verify} --report report.html",
        "radius": f"radius model{size}.onnx --data input{size}.npz --norm inf --effort 1",
        "run": f"run list{size}.csv --out results.csv --overwrite",
        "certify": f"certify digits.onnx --data data{size}.npz --eps {RADIUS}",
    }
    if not size:
        lines |= {name: name for name in ("--version", "--help", "demo")}
        lines |= {"supports": "supports --onnx-operators"}
        lines |= {"explore": "explore --no-browser --port 0"}
    for name, line in lines.items():
        yield f"tightmax {name}", line.split()


def measure_command(arguments):
    """`explore` is timed until it prints its address."""
    started = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*suite.TIGHTMAX, *arguments], **pipes) as process:
        serves = arguments[0] == "explore"
        printed = process.stdout.readline() if serves else process.stdout.read()
        if serves:
            os.kill(process.pid, signal.SIGKILL)
        _, status, usage = os.wait4(process.pid, 0)
    if not printed or (status and not serves):
        sys.exit(f"tightmax {' '.join(arguments)} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def measure_function(call):
    """The median of the calls in 0.1 s, or of one."""

    def megabytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    ctypes.CDLL(None).malloc_trim(0)  # so that memory freed earlier does not hide the peak
    Path("/proc/self/clear_refs").write_text("5")
    before, times = megabytes("VmRSS"), []
    while sum(times) < 0.1:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times), max(megabytes("VmHWM") - before, 0)


def measure_family(family, words):
    """Each row's figures at each size, and the names of all its rows."""
    rows, names = {}, set()
    for size in SIZES:
        for name, call in family(size):
            names.add(name)
            if not any(word in name for word in words):
                continue
            if callable(call) and (not size or family is simplex_calls):
                call()  # imports and compiled kernels load on first use
            measure = measure_function if callable(call) else measure_command
            rows.setdefault(name, []).append(measure(call))
            print(name, size, "{:.3g} s, {:.0f} MB".format(*rows[name][-1]), file=sys.stderr)
    return rows, names


def print_family(family, rows):
    def duration(seconds):
        scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
        return f"{float(f'{seconds * scale:.2g}'):g} {unit}"

    table = []
    for name, figures in rows.items():
        seconds, peaks = zip(*figures, strict=True)
        times = [*map(duration, seconds), "", ""][:3]
        growth = f"{seconds[2] / seconds[1]:.1f}" if len(seconds) == 3 else ""
        table.append([f"`{name}`", *times, growth, ", ".join(f"{peak:.0f}" for peak in peaks)])
    header = ["Call", "Small", "Usual", "Ten times", "Growth", "Peak MB"]
    title, _, inputs = family.__doc__.partition(": ")
    suite.print_table(title + f"\n\nSizes: {inputs}." * bool(inputs), header, table)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", default=[""])
    words = parser.parse_args().words
    os.environ["MPLBACKEND"] = "Agg"
    families = [simplex_calls, bound_calls, network_calls, data_calls, reader_calls, picture_calls]
    covered = set()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        # A child's peak memory starts at its parent's, so this process stays small.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_files).result()
            found = [(f, *pool.submit(measure_family, f, words).result()) for f in families]
        found.append((command_calls, *measure_family(command_calls, words)))
    for family, rows, names in found:
        covered |= {name.partition("(")[0] for name in names}
        if rows:
            print_family(family, rows)
    public = {name for name in tm.__all__ if name.islower()} | {f"tightmax {c}" for c in COMMANDS}
    if missing := sorted(public - covered):
        sys.exit(f"no row times {', '.join(missing)}")


if __name__ == "__main__":
    main()
