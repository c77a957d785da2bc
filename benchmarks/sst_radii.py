"""Certified and attacked radii of the models of sst_models.py, beside the baseline of crown.py.

    python benchmarks/sst_radii.py DATA --device cuda --jobs 8 --together
    python benchmarks/sst_radii.py DATA --sentences 1           # like-for-like times on one core

It takes the first test sentences of at most 16 words that each model gets right, and moves one or
two words, drawn with a fixed seed. Both methods use the same root finder. The baseline's radius is
that of the better of `shi` and `lin`, and its time that of the quicker.
"""

import json
import math
import multiprocessing
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product

import crown
import sst_models
import torch

import tightmax as tm
from tightmax.core.casting import cast
from tightmax.core.options import Deadline, Options
from tightmax.tasks.radius import RadiusSearch

MOST_WORDS, NORMS, METHODS = 16, (1, 2, math.inf), ("tightmax", "baseline")


def cells(ids: torch.Tensor, number: int) -> list[tuple[tuple[int, ...], float]]:
    tokens = random.Random(number).sample(range(ids.shape[1]), 2)
    return list(product((tuple(tokens[:1]), tuple(tokens)), NORMS))


def mask(net, tokens: tuple[int, ...]) -> torch.Tensor:
    return torch.isin(torch.arange(net.input_shape[1]), torch.tensor(tokens))


def search_for(net, label, tokens, norm, args) -> RadiusSearch:
    ball = tm.Ball(net.example, 1, norm, mask(net, tokens))
    return RadiusSearch(net, ball, label, Options(device=args.device))


def ours(net, label, asked, args) -> list[dict]:
    """The attack is not timed, since the baseline has none."""
    rows = []
    for tokens, norm in asked:
        search = search_for(net, label, tokens, norm, args)
        search.attack(Deadline())
        found = tm.certified_radius(
            net, net.example, norm, mask(net, tokens), label=label, attack=False, device=args.device
        )
        rows.append({"radius": found.certified, "seconds": found.seconds, "passes": found.passes})
        rows[-1]["attacked"] = search.attacked
    return rows


@torch.no_grad()
def baseline(net, label, asked, args) -> list[dict]:
    searches = {}
    for cell in asked:
        search = search_for(net, label, *cell, args)
        for name in ("shi", "lin"):
            searches[*cell, name] = search.bracket(0.02)
            searches[*cell, name].radius /= 4  # nearer to its usual result, so it wastes no passes
    graph, centre = cast((search.problem.graph, net.example), torch.float32, args.device)
    seconds = dict.fromkeys(searches, 0.0)
    while waiting := [key for key, search in searches.items() if search.is_open]:
        keys, started = waiting if args.together else waiting[:1], time.perf_counter()
        regions = [crown.Region(*key[:2], searches[key].radius, key[2]) for key in keys]
        margins = crown.Crown(graph, centre, regions).margins.tolist()
        for key, found in zip(keys, margins, strict=True):
            searches[key].record(found)
            seconds[key] += (time.perf_counter() - started) / len(keys)
    return [
        {
            "radius": max(searches[*cell, name].safe for name in ("shi", "lin")),
            "seconds": min(seconds[*cell, name] for name in ("shi", "lin")),
            "passes": min(len(searches[*cell, name].outcomes) for name in ("shi", "lin")),
        }
        for cell in asked
    ]


def run(task: tuple, args) -> list[dict]:
    method, args.depth, vocabulary, number, words, label = task
    torch.set_num_threads(1)
    ids = torch.tensor([words])
    net = tm.load(sst_models.trained(args.out, vocabulary, args.depth), ids)
    asked = cells(ids, number)
    rows = (ours if method == "tightmax" else baseline)(net, label, asked, args)
    common = {"method": method, "depth": args.depth, "sentence": number}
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
    add("--together", action="store_true", help="batch the baseline's 12 searches of a sentence")
    add("--results", default="sst-radii.jsonl", help="a file in --out; a rerun resumes from it")
    args = parser.parse_args()
    path = args.out / args.results
    with path.open("a") as file:
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        done = {(row["method"], row["depth"], row["sentence"]) for row in rows}
        waiting = [task for task in tasks(args) if (task[0], task[1], task[3]) not in done]
        with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
            for found in pool.map(partial(run, args=args), waiting):
                print(*map(json.dumps, found), sep="\n", file=file, flush=True)
                rows += found
    names = "method", "depth", "words", "norm", "sentence"
    tabulate({tuple(row[name] for name in names): row for row in rows})


if __name__ == "__main__":
    main()
