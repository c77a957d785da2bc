"""Train the demo's transformer, and write it and a few test images into the package.

    python scripts/train_demo.py

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and
C. Kaynak, UCI Machine Learning Repository, CC BY 4.0), scaled to [0, 1].
"""

from pathlib import Path

import numpy as np
import onnx
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

FOLDER = Path(__file__).parents[1] / "src/tightmax/tasks/demo"
WIDTH, HEADS, TOKENS = 16, 2, 4
EPOCHS, HELD_OUT, SHIPPED = 60, 300, 20
TRAINING_RADIUS = 0.06


class Transformer(nn.Module):
    """One block of self-attention over the four quarters of an 8×8 image."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(16, WIDTH)
        self.position = nn.Parameter(0.1 * torch.randn(TOKENS, WIDTH))
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 32), nn.ReLU(), nn.Linear(32, WIDTH))
        self.classify = nn.Linear(TOKENS * WIDTH, 10)

    def forward(self, image: Tensor) -> Tensor:
        quarters = image.reshape(-1, 2, 4, 2, 4).transpose(2, 3).reshape(-1, TOKENS, 16)
        x = self.embed(quarters) + self.position
        q, k, v = (
            layer(x).reshape(-1, TOKENS, HEADS, WIDTH // HEADS).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        weights = torch.softmax(q @ k.transpose(2, 3) * (WIDTH // HEADS) ** -0.5, dim=-1)
        x = x + self.mix((weights @ v).transpose(1, 2).reshape(-1, TOKENS, WIDTH))
        return self.classify((x + self.mlp(x)).flatten(1))


def train(x: Tensor, y: Tensor) -> Transformer:
    """Adversarial training with one gradient step, so that there is something to prove."""
    model = Transformer()
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-3, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, EPOCHS)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(x)).split(128):
            clean = x[batch].requires_grad_()
            loss = nn.functional.cross_entropy(model(clean), y[batch])
            [slope] = torch.autograd.grad(loss, clean)
            shifted = (x[batch] + TRAINING_RADIUS * slope.sign()).clamp(0, 1)
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(shifted), y[batch]).backward()
            optimiser.step()
        schedule.step()
    return model.eval()


def export(model: nn.Module, example: Tensor, path: Path) -> None:
    program = torch.onnx.export(
        model, (example,), input_names=["image"], output_names=["logits"], verbose=False
    )
    proto = program.model_proto
    graph = proto.graph
    # The exporter records stack traces, with the paths of this checkout.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
    graph.ClearField("value_info")
    onnx.save(proto, path)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    x = torch.tensor(digits.images / 16, dtype=torch.float32)[order]
    y = torch.tensor(digits.target)[order]
    model = train(x[HELD_OUT:], y[HELD_OUT:])
    accuracy = (model(x[:HELD_OUT]).argmax(1) == y[:HELD_OUT]).float().mean()
    print(f"Accuracy on {HELD_OUT} held-out images: {accuracy:.1%}")
    export(model, x[:1], FOLDER / "digits.onnx")
    np.savez_compressed(FOLDER / "digits.npz", x=x[:SHIPPED].numpy(), y=y[:SHIPPED].numpy())


if __name__ == "__main__":
    main()
