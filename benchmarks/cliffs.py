"""Whether a bound loosens gradually as a model grows, with the default memory.

    python benchmarks/cliffs.py [--radius R] [--only TEXT]

One token moves in an ℓ2 ball. Each cell is a size, and the bound's width over the tangent's.
"""

import argparse
import time
from itertools import pairwise

import torch
from budgets import Encoder
from torch import nn

import tightmax as tm


class Normalised(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 3)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(x).mean(1))


TOKENS, WIDTHS = (4, 8, 16, 32, 56, 57, 128, 256, 512), (32, 64, 128, 256, 512, 768, 1024, 2048)
SWEEPS = {
    "LayerNorm, width 768, by tokens": [(Normalised, 768, tokens) for tokens in TOKENS],
    "LayerNorm, 16 tokens, by width": [(Normalised, width, 16) for width in WIDTHS],
    "Encoder, width 64, by tokens": [(Encoder, 64, tokens) for tokens in TOKENS],
    "Encoder, width 768, by tokens": [(Encoder, 768, tokens) for tokens in TOKENS],
    "Encoder, 8 tokens, by width": [(Encoder, width, 8) for width in WIDTHS],
}


def ratio(kind: type[nn.Module], width: int, tokens: int, radius: float) -> float:
    torch.manual_seed(0)
    model, x = kind(width).eval(), torch.randn(1, tokens, width)
    ball = tm.Ball(x, radius, 2, torch.arange(tokens) == 1)
    found = tm.bounds(tm.load(model, x), ball, effort=1)
    (slope,) = torch.autograd.grad(model(x.requires_grad_())[0, 0], x)
    return float((found.upper - found.lower)[0, 0] / (2 * radius * slope[0, 1].norm()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--radius", type=float, default=0.01)
    parser.add_argument("--only", default="", help="sweeps whose name has this text")
    args = parser.parse_args()
    print("| Sweep | Largest step | Seconds | Size: ratio |\n" + "|---" * 4 + "|")
    for name, sizes in SWEEPS.items():
        if args.only in name:
            started, ratios = time.monotonic(), [ratio(*size, args.radius) for size in sizes]
            step = max(after / before - 1 for before, after in pairwise(ratios))
            steps = TOKENS if name.endswith("tokens") else WIDTHS
            cells = ", ".join(f"{n}: {r:.3f}" for n, r in zip(steps, ratios, strict=True))
            print(
                f"| {name} | {step:.1%} | {time.monotonic() - started:.0f} | {cells} |", flush=True
            )


if __name__ == "__main__":
    main()
