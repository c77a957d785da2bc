"""Certified accuracy of the three attention networks of Wei et al. 2023, on 500 MNIST images.

    python benchmarks/attention.py DATA
    python benchmarks/attention.py DATA --methods           # every method, with no branching
    python benchmarks/attention.py DATA --methods er joint

The networks are from github.com/NeuralNetworkVerification/bounding-softmax. The paper's own runs
used other weights, so its counts are a guide and our shi, er and lse the like-for-like baseline.
"""

from pathlib import Path

import suite

IMAGES, TARGET, SECONDS = 500, 3800, 2
METHODS = ("interval", "shi", "lin", "er", "lse", "vertex", "centred", "joint", "default")


def main():
    parser = suite.make_parser(__doc__, "attention", timeout=1.8)
    parser.add_argument("--methods", nargs="*", choices=METHODS, help="(default: all of them)")
    args = parser.parse_args()
    entries = suite.read_reference(args.data / "reference.csv")
    columns = {"tightmax": {}}
    if args.methods is not None:
        columns = {
            method: {"softmax": None if method == "default" else method, "branch": False}
            for method in args.methods or METHODS
        }

    table, done, unsound = [], {column: [] for column in columns}, 0
    for entry in entries:
        model, eps = Path(entry["model"]), float(entry["eps"])
        counts = []
        for column, options in columns.items():
            name = f"attention-{model.stem}-{eps}-{column}"
            items = suite.certified_items(args, name, [args.data / model], eps, IMAGES, **options)
            certified = {index for index, item in items.items() if item.certified == 1}
            unsound += len(certified & set(map(int, entry["broken_images"].split())))
            counts.append(len(certified) if items else "")
            done[column] += items.values()
        taken = set(range(0, IMAGES, args.every))
        ceiling = len(taken - set(map(int, entry["broken_images"].split())))
        paper = max(int(value) for key, value in entry.items() if key.startswith("paper_"))
        table.append([model.stem, eps, len(taken), *counts, ceiling, paper])

    totals = [sum(row[i] or 0 for row in table) for i in range(2, len(table[0]))]
    times = [suite.median(item.seconds for item in items) for items in done.values()]
    table += [["Total", "", *totals], ["Median s", "", "", *times, "", ""]]
    header = ["Network", "Radius", "Images", *columns, "Attack ceiling", "Paper's best, of 500"]
    title = "Images certified" + ("" if args.methods is None else ", with no branching")
    suite.print_table(title, header, table)

    items = [item for column in done.values() for item in column]
    slowest = max((item.seconds for item in items), default=0.0)
    errors = sum(bool(item.error) for item in items)
    targets = [
        ("No broken image is certified", unsound, not unsound),
        (f"At most {SECONDS} s an image", slowest, slowest <= SECONDS),
        ("No error rows", errors, not errors),
    ]
    if args.methods is None:
        met = totals[1] >= TARGET if len(items) == IMAGES * len(entries) else None
        targets.append(
            (f"At least {TARGET} of 4500 certified", f"{totals[1]} of {len(items)}", met)
        )
    suite.finish(targets)


if __name__ == "__main__":
    main()
