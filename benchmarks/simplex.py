"""Speed, error, memory and start-up of the simplex maps, with their peers in the same run.

pip install entmax
python benchmarks/simplex.py [dense awkward sparse small error memory start] [--threads N]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial

import mpmath
import numpy as np
import scipy.special
import torch

import tightmax as tm

LENGTHS = 3, 10, 32, 128, 1_000, 8_192, 128_000
DTYPES = np.float32, np.float64
RANDOM = np.random.default_rng(0)


def seconds(call, budget):
    """The median time of one call, after a pause in which the last contender's threads go idle."""
    time.sleep(0.01)
    call()
    times, stop = [], time.perf_counter() + budget
    while len(times) < 3 or time.perf_counter() < stop:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def scores(shape, dtype, spread=3):
    return (spread * RANDOM.standard_normal(shape, dtype=dtype)).astype(dtype)


def shape_for(length, inner, elements):
    """About `elements` scores, normalised along axis 1."""
    rows = max(elements // length, 2)
    width = min(rows, 196)
    return (rows // width, length, width) if inner else (rows, length)


def scipy_cross_entropy(x, target):
    return -np.take_along_axis(scipy.special.log_softmax(x, 1), target[:, None], 1)[:, 0]


def contenders(name, x):
    """tightmax on an array, tightmax on a tensor, torch and SciPy."""
    tensor, ours = torch.from_numpy(x).clone(), getattr(tm, name)
    if name != "cross_entropy":
        functions = ours, ours, getattr(torch, name), getattr(scipy.special, name)
        return [partial(f, a, 1) for f, a in zip(functions, (x, tensor, tensor, x), strict=True)]
    target = RANDOM.integers(x.shape[1], size=x.shape[:1] + x.shape[2:])
    classes = torch.from_numpy(target)
    return [
        partial(ours, x, target, 1),
        partial(ours, tensor, classes, 1),
        partial(torch.nn.functional.cross_entropy, tensor, classes, reduction="none"),
        partial(scipy_cross_entropy, x, target),
    ]


def compare(shapes, options):
    print(f"{'map':15}{'type':9}{'shape':21}array   tensor    torch    SciPy     copy  ratio")
    ratios = {}
    for dtype in DTYPES:
        for shape in shapes:
            x = scores(shape, dtype)
            copy = seconds(x.copy, options.budget / 4)
            for name in options.maps:
                times = [seconds(call, options.budget) for call in contenders(name, x)]
                ratio = min(times[2:]) / max(times[:2])
                ratios.setdefault(
                    (name, x.dtype.name, "inner" if x.ndim > 2 else "last"), []
                ).append(ratio)
                cells = "".join(f"{1e6 * t:9.1f}" for t in [*times, copy])
                print(f"{name:14} {x.dtype.name:8} {shape!s:17}{cells} {ratio:6.2f}", flush=True)
    ratios["all", "", ""] = [ratio for group in ratios.values() for ratio in group]
    for key, group in sorted(ratios.items()):
        mean = statistics.geometric_mean(group)
        print(f"{' '.join(key):30} geometric mean {mean:5.2f}, least {min(group):5.2f}")


def dense(options):
    """Microseconds. The ratio is the faster peer over the slower of tightmax's two inputs."""
    shapes = [
        shape_for(length, inner, elements)
        for elements in options.elements
        for inner in (False, True)
        for length in options.lengths
    ]
    compare(list(dict.fromkeys(shapes)), options)


def awkward(options):
    """Microseconds for narrow inner axes, and for too few rows to give each thread its own."""
    compare([(8_192, 10, 3), (1_024, 32, 8), (1, 512, 512), (1, 32_000, 8), (1, 128_000)], options)


def small(options):
    """Microseconds for calls so small that Python's overhead is most of the time."""
    compare([(1, 10), (64, 10), (1, 1_000), (64, 128), (32, 1_000)], options)


def sparse(options):
    """Forward and backward together, in microseconds, against the entmax package."""
    import entmax

    def both_ways(function, x, gradient):
        torch.autograd.grad(function(x), x, gradient)

    pairs = [
        ("sparsemax", tm.sparsemax, partial(entmax.sparsemax, dim=-1)),
        ("1.5-entmax", tm.entmax, partial(entmax.entmax15, dim=-1)),
    ]
    for dtype in DTYPES:
        for length in (length for length in options.lengths if length >= 128):
            for spread in 0.1, 3:  # a wide support and a narrow one
                shape = shape_for(length, False, 1 << 18)
                x = torch.from_numpy(scores(shape, dtype, spread)).requires_grad_()
                gradient = torch.randn_like(x)
                for name, *functions in pairs:
                    ours, peer = (
                        seconds(partial(both_ways, f, x, gradient), options.budget)
                        for f in functions
                    )
                    print(
                        f"{name:11} {dtype.__name__} {shape!s:12} spread {spread:3} "
                        f"{1e6 * ours:8.0f} {1e6 * peer:8.0f}  ratio {peer / ours:6.1f}"
                    )


def exact_log_softmax(row):
    values = [mpmath.mpf(float(value)) for value in row]
    peak = max(values)
    others = sorted(values)[:-1]
    log_sum = mpmath.log1p(mpmath.fsum(mpmath.exp(value - peak) for value in others))
    return [value - peak - log_sum for value in values]


def units_in_last_place(results, exact, dtype):
    return [
        float(abs(mpmath.mpf(float(result)) - truth) / float(np.spacing(dtype(abs(truth)))))
        for result, truth in zip(np.ravel(results), exact, strict=True)
    ]


def error(options):
    """Largest (and mean) error against mpmath, in units in the last place, denormals included."""
    from tightmax.simplex import definitions

    mpmath.mp.dps = 40
    for dtype in DTYPES:
        for spread in 1, 5, 25 if dtype is np.float32 else 200:
            x = scores((128, 128), dtype, spread)
            tensor, winners = torch.from_numpy(x), x.argmax(1)
            logs = [value for row in x for value in exact_log_softmax(row)]
            exact = {
                "softmax": [mpmath.exp(value) for value in logs],
                "log_softmax": logs,
                "cross_entropy": [-logs[128 * row + k] for row, k in enumerate(winners)],
            }
            wide = x.astype(np.float64), 1, 1.0, np  # as for a small array, which no kernel sees
            log_p = definitions.log_softmax(*wide).astype(dtype)
            results = {
                "softmax": (
                    tm.softmax(x),
                    definitions.softmax(*wide).astype(dtype),
                    tensor.softmax(1).numpy(),
                ),
                "log_softmax": (tm.log_softmax(x), log_p, tensor.log_softmax(1).numpy()),
                "cross_entropy": (
                    tm.cross_entropy(x, winners),
                    -log_p.max(1),
                    torch.nn.functional.cross_entropy(
                        tensor, torch.from_numpy(winners), reduction="none"
                    ).numpy(),
                ),
            }
            for name, three in results.items():
                line = f"{name:14} {dtype.__name__} spread {spread:3}"
                for label, result in zip(("kernel", "definition", "torch"), three, strict=True):
                    units = units_in_last_place(result, exact[name], dtype)
                    line += f"  {label} {max(units):8.3g} ({np.mean(units):7.2g})"
                print(line)


def memory(options):
    """Peak bytes allocated beyond the result, for 2,048 × 2,048 scores."""
    x = scores((2048, 2048), np.float32)
    target, mask, strided = np.arange(2048), x > -3, np.repeat(x, 2, axis=1)[:, ::2]
    calls = {
        "softmax": partial(tm.softmax, x),
        "softmax, inner axis": partial(tm.softmax, x, 0),
        "softmax, transposed": partial(tm.softmax, x.T),
        "softmax, strided": partial(tm.softmax, strided),
        "softmax, masked": partial(tm.softmax, x, where=mask),
        "softmax, float16": partial(tm.softmax, x.astype(np.float16)),
        "log_softmax": partial(tm.log_softmax, x),
        "cross_entropy": partial(tm.cross_entropy, x, target),
        "cross_entropy, masked": partial(tm.cross_entropy, x, target, where=mask),
        "sparsemax": partial(tm.sparsemax, x),
        "1.5-entmax": partial(tm.entmax, x),
        "stablemax": partial(tm.stablemax, x),
        "1.25-entmax": partial(tm.entmax, x[:256], 1.25),
    }
    for name, call in calls.items():
        call()
        tracemalloc.start()
        size = call().nbytes
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"{name:22} result {size:11,}  extra {peak - size:11,}")


def start(options):
    """Seconds for a whole process, with no kernel compiled beforehand."""
    large = "import numpy, tightmax; x = numpy.ones((256, 1000), 'f'); "
    programs = [
        ("one small call", "import tightmax; tightmax.softmax([1, 2])"),
        ("one large call", large + "tightmax.softmax(x)"),
        ("100 large calls, compiling", large + "[tightmax.softmax(x) for _ in range(100)]"),
        ("100 large calls, cached", large + "[tightmax.softmax(x) for _ in range(100)]"),
    ]
    with tempfile.TemporaryDirectory() as cache:
        for name, program in programs:
            begin = time.perf_counter()
            environment = {**os.environ, "NUMBA_CACHE_DIR": cache, "TIGHTMAX_KERNELS": ""}
            subprocess.run([sys.executable, "-c", program], check=True, env=environment)
            print(f"{name:28} {time.perf_counter() - begin:5.2f}")


def main():
    parts = {part.__name__: part for part in (dense, awkward, sparse, small, error, memory, start)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--budget", type=float, default=0.02, help="seconds for each timing")
    parser.add_argument("--elements", type=int, nargs="+", default=[1 << 18, 1 << 22])
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS)
    parser.add_argument("--maps", nargs="+", default=["softmax", "log_softmax", "cross_entropy"])
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    os.environ["TIGHTMAX_KERNELS"] = "always"  # load each in its warm-up call; see `start`
    torch.set_num_threads(options.threads)  # tightmax follows torch's setting
    print(f"{options.threads} threads, torch {torch.__version__}, SciPy {scipy.__version__}")
    for name in options.parts or parts:
        print(f"\n{name}: {parts[name].__doc__}")
        parts[name](options)


if __name__ == "__main__":
    main()
