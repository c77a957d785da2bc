"""Certified and attacked radii of the models of sst_models.py, beside the baseline of crown.py.

    python benchmarks/sst_radii.py DATA --depths 1
    python benchmarks/sst_radii.py DATA --methods tightmax
    python benchmarks/sst_radii.py DATA --methods baseline --warm

It takes the first test sentences of at most 16 words that each model gets right, and moves one or
two words, drawn with a fixed seed. Both methods use the same root finder, unless `--warm` gives the
baseline a guess from earlier rows. That halves its time, which is hours on the deep models.
"""

import json
import math
import multiprocessing
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from itertools import product
from pathlib import Path

import crown
import numpy as np
import sst_models
import torch

import tightmax as tm
from tightmax.core.budget import Budget
from tightmax.core.options import Options
from tightmax.core.tensors import cast
from tightmax.ops import Softmax
from tightmax.search.bracket import Bracket
from tightmax.search.radius import MAX_PASSES, RadiusSearch
from tightmax.tasks import questions

MOST_WORDS, NORMS, METHODS = 16, (1, 2, math.inf), ("tightmax", "baseline")


def cells(ids: torch.Tensor, number: int) -> list[tuple[tuple[int, ...], float]]:
    tokens = random.Random(number).sample(range(ids.shape[1]), 2)
    return list(product((tuple(tokens[:1]), tuple(tokens)), NORMS))


def mask(net, tokens: tuple[int, ...]) -> torch.Tensor:
    return torch.isin(torch.arange(net.input_shape[1]), torch.tensor(tokens))


def search_for(net, label, tokens, norm, args) -> RadiusSearch:
    ball = tm.Ball(net.example, 1, norm, mask(net, tokens))
    question, options = questions.about_label(net, ball, label), Options(device=args.device)
    return RadiusSearch(
        questions.as_problem(question, options)[0],
        lambda radius: replace(ball, radius=radius).input_set(net.input_shape),
        lambda region, point: replace(question, region=region).replay(point),
        options,
        Budget(),
    )


def bracket_for(search: RadiusSearch) -> Bracket:
    """It starts at a quarter of our own first try, which is near the baseline's usual result."""
    depth = sum(isinstance(node.op, Softmax) for node in search.problem.graph.nodes)
    margin, linear = search.margins.min(keepdims=True), search.linear.min(keepdims=True)
    return Bracket(margin, linear, min(linear[0], search.scale) / 8 / 1.9**depth, 0.02, MAX_PASSES)


def ours(net, label, asked, args) -> list[dict]:
    """The attack is not timed, since the baseline has none."""
    rows = []
    for tokens, norm in asked:
        search = search_for(net, label, tokens, norm, args)
        search.attack(Budget())
        settings = {"label": label, "effort": 1, "attack": False, "device": args.device}
        found = tm.certified_radius(net, net.example, norm, mask(net, tokens), **settings)
        rows.append({"radius": found.certified, "seconds": found.seconds, "passes": found.passes})
        rows[-1]["attacked"] = search.attacked
    return rows


class Steps:
    """A search from a good guess, in steps of 5% that double. It ends within one step."""

    def __init__(self, guess: float) -> None:
        self.radius, self.safe, self.unsafe, self.outcomes = guess, 0.0, math.inf, []

    @property
    def is_open(self) -> bool:
        return self.unsafe > 1.0501 * self.safe

    def record(self, margins: np.ndarray) -> None:
        margin = float(margins.min())
        self.outcomes.append(margin > 0)
        step = 1.05 ** (2 ** max(len(self.outcomes) - 2, 0))
        if margin > 0:
            self.safe = self.radius
            self.radius = min(self.safe * step, math.sqrt(self.safe * self.unsafe))
        else:
            self.unsafe = self.radius
            self.radius = max(self.unsafe / step, math.sqrt(self.safe * self.unsafe))


@torch.no_grad()
def baseline(net, label, asked, args, guesses: list[float] | None) -> list[dict]:
    """Its radius is the middle of the last bracket, and its time that of `shi` alone."""
    graph = search_for(net, label, *asked[0], args).problem.graph  # the same for every cell
    graph, centre = cast((graph, net.example), torch.float32, args.device)

    def step(bracket, cell, softmax):
        region = crown.Region(*cell, bracket.radius, softmax)
        bracket.record(np.array([crown.Crown(graph, centre, region).margin]))

    rows, correction = [], 1.0
    for number, cell in enumerate(asked):
        if guesses:
            bracket = Steps(correction * guesses[number])
        else:
            bracket = bracket_for(search_for(net, label, *cell, args))
        started = time.perf_counter()
        while bracket.is_open:
            step(bracket, cell, "shi")
        rows.append({"seconds": time.perf_counter() - started, "passes": len(bracket.outcomes)})
        rival = Steps(bracket.unsafe)
        step(rival, cell, "lin")
        while rival.safe and rival.is_open:
            step(rival, cell, "lin")
        best = rival if rival.safe else bracket
        radius = math.sqrt(best.safe * best.unsafe)
        rows[-1] |= {"radius": radius, "softmax": "lin" if rival.safe else "shi"}
        correction = radius / guesses[number] if guesses else 1.0
    return rows


def guessed(rows: list[dict], depth: int, number: int) -> list[float] | None:
    """The baseline's radii for a sentence: ours, scaled as in the sentences that it has done."""
    radii = {}
    for row in rows:
        if row["depth"] == depth:
            radii.setdefault((row["method"], row["sentence"]), []).append(row["radius"])
    done = [n for method, n in radii if method == "baseline" and ("tightmax", n) in radii]
    if not done or ("tightmax", number) not in radii:
        return None
    shares = [np.divide(radii["baseline", n], radii["tightmax", n]) for n in done]
    return (np.median(shares, 0) * radii["tightmax", number]).tolist()


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def run(task: tuple, args) -> list[dict]:
    method, depth, vocabulary, number, words, label = task
    torch.set_num_threads(1)
    ids = torch.tensor([words])
    net = tm.load(sst_models.trained(args.out, vocabulary, depth), ids)
    asked = cells(ids, number)
    if method == "tightmax":
        rows = ours(net, label, asked, args)
    else:
        guesses = guessed(read_rows(args.out / args.results), depth, number) if args.warm else None
        rows = baseline(net, label, asked, args, guesses)
    common = {"method": method, "depth": depth, "sentence": number}
    return [
        {**common, "words": len(tokens), "norm": f"{norm:g}", **row}
        for (tokens, norm), row in zip(asked, rows, strict=True)
    ]


def tasks(args) -> list[tuple]:
    vocabulary, splits = sst_models.read_splits(args.data)
    ids, labels = splits["test"]
    lengths = (ids != sst_models.PADDING).sum(1)
    short = ((lengths <= MOST_WORDS) & (lengths > 1)).nonzero()[: 10 * args.sentences + 20, 0]
    found = []
    for depth in args.depths:
        model = sst_models.trained(args.out, vocabulary, depth)
        right = short[sst_models.correct(model, ids[short, :MOST_WORDS], labels[short])]
        for method, n in product(args.methods, right[: args.sentences].tolist()):
            found.append(
                (method, depth, vocabulary, n, ids[n, : lengths[n]].tolist(), int(labels[n]))
            )
    return sorted(found, key=lambda task: task[3])  # so that a run cut short covers every cell


def tabulate(rows: dict[tuple, dict]) -> None:
    """Means over the sentences that both methods have done."""
    print(
        "| Layers | Words | Norm | Sentences | tightmax | Baseline | Ratio | Attacked (broken) ",
        end="",
    )
    print("| tightmax, s | Baseline, s |\n" + "|---" * 10 + "|")
    for cell in sorted({key[1:4] for key in rows}):
        numbers = {key[4] for key in rows if all((m, *cell, key[4]) in rows for m in METHODS)}
        if not numbers:
            continue
        own, other = ([rows[method, *cell, n] for n in numbers] for method in METHODS)
        radii, times = (
            [statistics.mean(row[name] for row in side) for side in (own, other)]
            for name in ("radius", "seconds")
        )
        broken = [row["attacked"] for row in own if row["attacked"] < math.inf]
        attacked = f"{statistics.mean(broken or [math.nan]):.3g} ({len(broken)})"
        figures = [*cell, len(numbers), *(f"{r:.3g}" for r in (*radii, radii[0] / radii[1]))]
        print("|", " | ".join(map(str, [*figures, attacked, *(f"{t:.2f}" for t in times)])), "|")


def main() -> None:
    parser = sst_models.make_parser(__doc__)
    add = parser.add_argument
    add("--sentences", type=int, default=20)
    add("--methods", nargs="*", choices=METHODS, default=METHODS, help="none: only tabulate")
    add("--jobs", type=int, default=1, help="worker processes")
    add("--warm", action="store_true", help="start the baseline's searches from a guess")
    add("--results", default="sst-radii.jsonl", help="a file in --out; a rerun resumes from it")
    args = parser.parse_args()
    path = args.out / args.results
    with path.open("a") as file:
        rows = read_rows(path)
        done = {(row["method"], row["depth"], row["sentence"]) for row in rows}
        waiting = [task for task in tasks(args) if (task[0], task[1], task[3]) not in done]
        with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
            for future in as_completed([pool.submit(run, task, args) for task in waiting]):
                found = future.result()
                print(*map(json.dumps, found), sep="\n", file=file, flush=True)
                rows += found
    names = "method", "depth", "words", "norm", "sentence"
    tabulate({tuple(row[name] for name in names): row for row in rows})


if __name__ == "__main__":
    main()
