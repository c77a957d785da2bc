"""Certified scores of the three ensembles of Wei et al. 2023, on 100 MNIST images.

    python benchmarks/ensembles.py DATA

The networks are from github.com/NeuralNetworkVerification/bounding-softmax.
"""

import re
import statistics

import suite

IMAGES, MEMBERS, SECONDS = 100, 5, 5
# reference.csv rounds its scores to four decimals.
ROUNDING = 5e-5


def main():
    parser = suite.make_parser(__doc__, "ensembles", timeout=4.5)
    parser.add_argument("--only", default="", help="a pattern for rows, such as mnist-nll-0.016")
    args = parser.parse_args()
    entries = suite.read_reference(args.data / "reference.csv")
    table, done, shares, slack = [], [], [], []
    for entry in entries:
        ensemble, score, eps = entry["ensemble"], entry["score"], float(entry["eps"])
        models = [args.data / f"{ensemble}-{member}.onnx" for member in range(MEMBERS)]
        name = f"ensembles-{ensemble}-{score}-{eps}"
        if not re.search(args.only, name):
            continue
        items = suite.certified_items(args, name, models, eps, IMAGES, score=score).values()
        if not items:
            continue
        paper, attack = float(entry["paper_bound"]), float(entry["attack"])
        bound = statistics.fmean(item.certified for item in items)
        attacked = statistics.fmean(item.attacked for item in items)
        shares.append((paper - bound) / (paper - attack))
        slack.append(bound - attack)
        # The reference means are over all the images, so a subset cannot be set against them.
        closed = f"{shares[-1]:.0%}" if len(items) == IMAGES else ""
        seconds = statistics.fmean(item.seconds for item in items)
        table.append([ensemble, score, eps, len(items), paper, bound, attacked, attack, closed])
        table[-1].append(seconds)
        done += items
    if not done:
        raise SystemExit(f"{args.out} has no results for this --timeout and --every")
    header = ["Ensemble", "Score", "Radius", "Images", "Paper's bound", "Our bound", "Our attack"]
    header += ["Reference attack", "Gap closed", "Mean s"]
    suite.print_table("Mean worst-case scores", header, table)

    whole = len(done) == IMAGES * len(entries)
    slowest = max(item.seconds for item in done)
    crossed = sum(item.certified < item.attacked - 1e-5 for item in done)  # float32 replay
    errors = sum(bool(item.error) for item in done)
    least, lowest = min(shares), min(slack)
    suite.finish(
        [
            ("Every row closes half the gap (least)", least, least >= 0.5 if whole else None),
            ("No mean bound below the attack's", lowest, lowest >= -ROUNDING if whole else None),
            ("No image's bound below our own attack", crossed, not crossed),
            (f"At most {SECONDS} s an image", slowest, slowest <= SECONDS),
            ("No error rows", errors, not errors),
        ]
    )


if __name__ == "__main__":
    main()
