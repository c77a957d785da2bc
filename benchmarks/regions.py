"""One call of `tm.bounds` on 100 regions, beside a call for each.

    python benchmarks/regions.py DATA

DATA holds tabular/. Each feature moves by 0.02 of its standard deviation, and each pixel of the
demo by 0.02. The difference is the largest between the two ways, as a share of the bound's width.
"""

import argparse
import gc
import itertools
import time
from pathlib import Path

import numpy as np

import tightmax as tm

COUNT, SIZE = 100, 0.02


def boxes(x: np.ndarray, radius: np.ndarray | float) -> list[tm.Box]:
    rows = itertools.islice(itertools.cycle(x.astype(np.float64)), COUNT)
    return [tm.Box(row - radius, row + radius) for row in rows]


def row(name: str, model: Path, regions: list[tm.Box], effort: int) -> str:
    net = tm.load(model)
    tm.bounds(net, regions[:2], effort=effort)
    gc.collect()  # the first full collection walks all that torch has imported
    started = time.perf_counter()
    together = tm.bounds(net, regions, effort=effort)
    between = time.perf_counter()
    apart = [tm.bounds(net, region, effort=effort) for region in regions]
    batch, calls = between - started, time.perf_counter() - between
    lower, upper = (
        np.array(ends) for ends in zip(*((b.lower, b.upper) for b in apart), strict=True)
    )
    misses = np.maximum(abs(together.lower - lower), abs(together.upper - upper)) / (upper - lower)
    cells = (
        name,
        effort,
        f"{calls:.1f}",
        f"{batch:.2f}",
        f"{calls / batch:.1f}",
        f"{misses.max():.0e}",
    )
    return "| " + " | ".join(map(str, cells)) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    folder = parser.parse_args().data / "tabular"
    images = np.load(next(tm.demo.MODEL.parent.glob("*.npz")))["x"]
    cases = [("demo", tm.demo.MODEL, boxes(images, SIZE))]
    for name in ("diabetes", "wine"):
        data = np.load(folder / f"{name}.npz")
        cases.append((name, folder / f"{name}.onnx", boxes(data["x"], SIZE * data["sd"])))
    print(
        "| Model | Effort | 100 calls, s | One call, s | Ratio | Difference |\n" + "|---" * 6 + "|"
    )
    for case, effort in itertools.product(cases, (1, 2)):
        print(row(*case, effort), flush=True)


if __name__ == "__main__":
    main()
