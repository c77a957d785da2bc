"""Time and memory of one bound, against a transformer's depth, width and length.

    python benchmarks/scaling.py

The model is that of sst_models.py with random weights, and one word moves in an ℓ2 ball. Each row
runs in a process of its own. Its width is shown as a multiple of the tangent's, which is near the
truth at so small a radius.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from sst_models import Sentiment

import tightmax as tm

RADIUS = 1e-4
# Depth, width and tokens.
SIZES = (
    *((depth, 64, 16) for depth in (1, 3, 6, 12)),
    *((3, width, 16) for width in (128, 256)),
    *((3, 64, tokens) for tokens in (32, 64, 128)),
)


def measure(depth: int, width: int, tokens: int, memory: float | None) -> str:
    torch.manual_seed(0)
    net = tm.load(Sentiment(100, depth, width, tokens), torch.randint(100, (1, tokens)))
    x = net.example.double()
    ball, started = tm.Ball(x, RADIUS, 2, torch.arange(tokens) == 1), time.process_time()
    found = tm.bounds(net, ball, effort=1, memory=memory)
    seconds, peak = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF)
    (slope,) = torch.autograd.grad(net.graph.evaluate(x.requires_grad_()[None])[0, 0, 0], x)
    ratio = (found.upper - found.lower)[0, 0] / (2 * RADIUS * slope[0, 1].norm())
    return (
        f"| {depth} | {width} | {tokens} | {seconds:.2f} | {peak.ru_maxrss // 1024} | {ratio:.3f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=3, action="append", help="depth, width, tokens")
    parser.add_argument("--memory", type=float, help="the budget, in gigabytes")
    args = parser.parse_args()
    print(
        "| Layers | Width | Tokens | CPU seconds | Peak MB | Bound ÷ tangent |\n" + "|---" * 6 + "|"
    )
    for size in args.size or SIZES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(measure, *size, args.memory).result(), flush=True)


if __name__ == "__main__":
    main()
