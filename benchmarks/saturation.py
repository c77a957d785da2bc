"""Does saturation slow learning, and which map helps? Needs scikit-learn for its digits.

    python benchmarks/saturation.py

Each task trains one matrix of weights, from a mild start and from one that saturates softmax.
All seeds and learning rates train at once, as a batch of independent models.
"""

import argparse
import math
from functools import partial

import torch
from sklearn.datasets import load_digits

import tightmax as tm

GOAL, EVERY, BATCH = 0.9, 5, 32  # held-out accuracy to reach; steps between looks; batch size
SPREADS = 1, 30  # the standard deviation of the scores at the start
RATES = {"SGD": [4.0**k for k in range(-2, 8)], "Adam": [4.0**k for k in range(-4, 3)]}


def unchanged(scores):
    return scores


def standardised(scores):
    return 3 * torch.nn.functional.layer_norm(scores, scores.shape[-1:])


# What is done to the scores first, the map, and its loss.
MAPS = {
    "softmax": (unchanged, tm.softmax, tm.cross_entropy),
    "softmax, temperature 30": (lambda scores: scores / 30, tm.softmax, tm.cross_entropy),
    "softmax, standardised": (standardised, tm.softmax, tm.cross_entropy),
    "stablemax": (unchanged, tm.stablemax, tm.stablemax_loss),
    "Taylor": (unchanged, tm.taylor_softmax, tm.taylor_softmax_loss),
    "spherical": (unchanged, tm.spherical_softmax, tm.spherical_softmax_loss),
    "sigsoftmax": (unchanged, tm.sigsoftmax, tm.sigsoftmax_loss),
    "1.5-entmax": (unchanged, tm.entmax, tm.entmax_loss),
    "sparsemax": (unchanged, tm.sparsemax, tm.sparsemax_loss),
}


class Retrieval:
    """Attention over 16 keys must fetch the value whose key, rotated, is the query."""

    shape = 16, 16
    unit = 16  # the scores' standard deviation under standard normal weights

    def __init__(self):
        self.rotation = torch.linalg.qr(torch.randn(self.shape)).Q
        self.held_out = self.draw(256)

    def draw(self, count):
        keys, answers = torch.randn(count, 16, 16), torch.randint(16, (count,))
        queries = keys[torch.arange(count), answers] @ self.rotation
        return torch.einsum("bq,bnk->qkbn", queries, keys).flatten(0, 1), answers

    def scores(self, weights, features):
        return torch.tensordot(weights.flatten(-2), features, 1)

    def loss(self, scores, answers, function, _):
        values = torch.randn(BATCH, 16, 8) / math.sqrt(8)
        fetched = torch.einsum("...bn,bnv->...bv", function(scores), values)
        return (fetched - values[torch.arange(BATCH), answers]).square().sum(-1)


class Digits:
    """A linear classifier of 8 × 8 digits, under the Brier score or the map's own loss."""

    shape = 64, 10

    def __init__(self, brier):
        images, labels = map(torch.tensor, load_digits(return_X_y=True))
        order = torch.randperm(len(labels))
        images = (images - images.mean(0))[order].float() / 16
        self.images, self.labels = images[400:], labels[order][400:]
        self.held_out = images[:400], labels[order][:400]
        self.unit, self.brier = images.square().sum(1).mean().sqrt(), brier

    def draw(self, count):
        chosen = torch.randint(len(self.labels), (count,))
        return self.images[chosen], self.labels[chosen]

    def scores(self, weights, images):
        return images @ weights

    def loss(self, scores, labels, function, own_loss):
        if self.brier:
            return (function(scores) - torch.eye(10)[labels]).square().sum(-1)
        return own_loss(scores, labels.expand(scores.shape[:-1]))


TASKS = {
    "Retrieval by attention": Retrieval,
    "Digits, Brier score": partial(Digits, brier=True),
    "Digits, the map's own loss": partial(Digits, brier=False),
}


def train(task, name, optimiser, seeds, steps):
    """Accuracy shaped (look, rate, spread, seed), and the saturated share at the worse start."""
    prepare, function, own_loss = MAPS[name]
    torch.manual_seed(1)  # every map meets the same starts and the same batches
    start = torch.randn(seeds, *task.shape) * torch.tensor(SPREADS).view(-1, 1, 1, 1) / task.unit
    groups = [{"params": [start.clone().requires_grad_()], "lr": rate} for rate in RATES[optimiser]]
    stepper = getattr(torch.optim, optimiser)(groups)
    inputs, answers = task.held_out
    saturated = tm.saturation(prepare(task.scores(start[-1], inputs)), function).saturated
    history = []
    for step in range(steps + 1):
        weights = torch.stack([group["params"][0] for group in groups])
        if step % EVERY == 0:
            scores = task.scores(weights.detach(), inputs)
            # The most probable class, which under two maps is not the one with the largest score.
            ranks = {"Taylor": (scores + 1).abs(), "spherical": scores.abs()}.get(name, scores)
            history.append((ranks.max(-1).indices == answers).float().mean(-1))
        batch, targets = task.draw(BATCH)
        losses = task.loss(prepare(task.scores(weights, batch)), targets, function, own_loss)
        stepper.zero_grad()
        losses.mean(-1).sum().backward()
        stepper.step()
    return torch.stack(history), saturated


def summary(history):
    """Median steps to the goal (and their range over seeds) at the best rate, else the accuracy."""
    reached = history >= GOAL
    steps = torch.where(reached.any(0), EVERY * reached.int().argmax(0), math.inf)
    medians, final = steps.median(-1).values, history[-1].median(-1).values
    if medians.min() == math.inf:
        return f"never ({final.max():.0%})"
    best = steps[medians.argmin()]
    return f"{best.median():.0f} ({best.min():.0f}–{best.max():.0f})".replace("inf", "never")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--task", type=int, choices=range(len(TASKS)), help="by default, all")
    options = parser.parse_args()
    torch.set_num_threads(1)
    columns = [f"{optimiser}, spread {spread}" for optimiser in RATES for spread in SPREADS]
    for number, (title, make_task) in enumerate(TASKS.items()):
        if options.task not in (None, number):
            continue
        torch.manual_seed(0)
        task = make_task()
        print(f"\n{title}: steps to {GOAL:.0%}\n")
        print(f"| Map | Saturated | {' | '.join(columns)} |\n{'|---' * (len(columns) + 2)}|")
        for name in MAPS:
            cells = []
            for optimiser in RATES:
                history, saturated = train(task, name, optimiser, options.seeds, options.steps)
                cells += [summary(each) for each in history.unbind(2)]
            print(f"| {name} | {saturated:.0%} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
