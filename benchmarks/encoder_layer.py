"""How much wider the bounds on a stock encoder layer are than the range that an attack finds.

    python benchmarks/encoder_layer.py

The classifier is one `nn.TransformerEncoderLayer` of width 32 with GELU and PyTorch's own
initialisation, the mean over 8 tokens, and a dense layer. Every entry of the input moves.
"""

import argparse
import math
import time

import torch
from torch import nn

import tightmax as tm

TARGETS = {0.01: 2, 0.1: 10}


class Classifier(nn.Module):
    def __init__(self, hidden: int, norm_first: bool = False) -> None:
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(
            32, 4, hidden, activation="gelu", batch_first=True, norm_first=norm_first
        )
        self.head = nn.Linear(32, 2)

    def forward(self, x):
        return self.head(self.layer(x).mean(1))


def attacked_widths(model: nn.Module, x: torch.Tensor, radius: float, steps: int = 40):
    """Signed gradient steps towards each end of each output."""
    signs = torch.cat([torch.eye(2), -torch.eye(2)])
    points = x.repeat(4, 1, 1)
    for step in range(steps):
        slope = torch.autograd.grad((model(points.requires_grad_()) * signs).sum(), points)[0]
        points = points.detach() + radius * (1 - step / steps) / 2 * slope.sign()
        points = points.clamp(x - radius, x + radius)
    return (model(points) * signs).sum(0).detach().double()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = parser.parse_args().seeds
    print(
        "| Feed-forward | Radius | Mean ratio | Worst ratio | Target | Seconds |\n"
        + "|---" * 6
        + "|"
    )
    for hidden in (64, 2048):
        ratios, seconds = {radius: [] for radius in TARGETS}, dict.fromkeys(TARGETS, 0.0)
        for seed in range(seeds):
            torch.manual_seed(seed)
            model, x = Classifier(hidden).eval(), torch.randn(1, 8, 32)
            net = tm.load(model, x)
            for radius in TARGETS:
                started = time.perf_counter()
                found = tm.bounds(net, tm.Ball(x, radius, math.inf))
                seconds[radius] += (time.perf_counter() - started) / seeds
                widths = (found.upper - found.lower)[0]
                ratios[radius] += (widths / attacked_widths(model, x, radius)).tolist()
        for radius, own in ratios.items():
            figures = f"{sum(own) / len(own):.2f} | {max(own):.2f} | {TARGETS[radius]}"
            print(f"| {hidden} | {radius} | {figures} | {seconds[radius]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
