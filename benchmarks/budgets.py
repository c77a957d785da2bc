"""Whether calls keep to their memory and their timeout, on models that strain both (Linux only).

    python benchmarks/budgets.py [DATA] [--only TEXT]

Each row runs in a process of its own. Memory is the peak above that of the loaded model. With the
folder that holds breadth/, TinyYOLO is included.
"""

import argparse
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import nn

import tightmax as tm

YOLO = "breadth/yolo_2023"


class Encoder(nn.Module):
    """A stock layer, the mean of its tokens, and three classes."""

    def __init__(self, width: int, activation: str = "gelu") -> None:
        super().__init__()
        heads = max(2, width // 64)
        self.layer = nn.TransformerEncoderLayer(
            width, heads, 4 * width, 0.0, activation, batch_first=True
        )
        self.head = nn.Linear(width, 3)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.layer(x).mean(1))


def classes(count: int, softmax: bool = True) -> tuple[nn.Module, torch.Tensor, float]:
    layers = nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, count), *[nn.Softmax(-1)] * softmax
    return nn.Sequential(*layers), torch.randn(1, 32), 0.02


def encoder(width: int, tokens: int) -> tuple[nn.Module, torch.Tensor, float]:
    return Encoder(width), torch.randn(1, tokens, width), 0.05


def convolutions() -> tuple[nn.Module, torch.Tensor, float]:
    layers = [nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8192, 10)), torch.rand(1, 3, 32, 32), 4e-3


MODELS = {
    "10,000 classes, Softmax": lambda: classes(10_000),
    "50,000 classes": lambda: classes(50_000, False),
    "width 64, 512 tokens": lambda: encoder(64, 512),
    "width 768, 128 tokens": lambda: encoder(768, 128),
    "width 2,048, 16 tokens": lambda: encoder(2048, 16),
    "convolutions": convolutions,
}
# The model, the call, `memory` and `timeout`.
ROWS = (
    *(("10,000 classes, Softmax", call, 0.2, 10) for call in ("verify", "bounds", "radius")),
    *(("50,000 classes", call, 0.5, 2) for call in ("verify", "bounds", "radius")),
    *(("width 64, 512 tokens", call, 1.5, 4) for call in ("verify", "bounds", "radius")),
    ("width 64, 512 tokens", "verify", 0.6, 40),
    ("width 768, 128 tokens", "verify", 1.5, 4),
    ("width 768, 128 tokens", "bounds", 0.5, 30),
    ("width 768, 128 tokens", "bounds", 0.7, 40),
    ("width 2,048, 16 tokens", "verify", 1.5, 20),
    ("width 2,048, 16 tokens", "radius", 1.5, 4),
    ("convolutions", "verify", 0.2, 20),
    ("convolutions", "bounds", 1.5, 5),
    ("TinyYOLO", "verify", 1.5, 60),
)


def kilobytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(data: Path, model: str, call: str, memory: float, timeout: float) -> str:
    torch.manual_seed(0)
    options = {"memory": memory, "timeout": timeout}
    if model == "TinyYOLO":
        net = tm.load(data / YOLO / "onnx/TinyYOLO.onnx.gz")
        spec, label = min((data / YOLO / "vnnlib").iterdir()), None
    else:
        module, x, radius = MODELS[model]()
        net, label = tm.load(module.eval(), x), int(module(x).argmax())
        spec = tm.Ball(x, radius, float("inf"))
    calls = {
        "verify": lambda: (
            tm.verify(net, spec, label, attack=model == "TinyYOLO", **options).verdict
        ),
        "bounds": lambda: "finite" * bool(tm.bounds(net, spec, **options).lower.isfinite().all()),
        "radius": lambda: f"{tm.certified_radius(net, x, **options).certified:.3g}",
    }
    _ = tm.verify, tm.bounds, tm.certified_radius  # their imports are no part of a call
    Path("/proc/self/clear_refs").write_text("5")
    loaded, started = kilobytes("VmRSS"), time.monotonic()
    try:
        outcome = calls[call]()
    except tm.InputError as error:
        outcome = f"refused: {error}"
    late, peak = time.monotonic() - started - timeout, (kilobytes("VmHWM") - loaded) * 1024e-9
    cells = model, call, memory, f"{peak / memory:.2f}", timeout, f"{late:+.2f}", outcome
    return "| " + " | ".join(map(str, cells)) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--only", default="", help="rows whose model's name has this text")
    args = parser.parse_args()
    print("| Model | Call | GB | Peak ÷ GB | Timeout | Seconds past it | Outcome |")
    print("|---" * 7 + "|")
    for row in ROWS:
        if args.only in row[0] and (args.data or row[0] != "TinyYOLO"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(pool.submit(measure, args.data, *row).result(), flush=True)


if __name__ == "__main__":
    main()
