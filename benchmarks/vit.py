"""The vision transformers of VNN-COMP 2024 (github.com/ChristopherBrix/vnncomp2024_benchmarks).

python benchmarks/vit.py DATA --timeout 10 --plot cactus.png
python benchmarks/vit.py DATA --processes       # whole processes: start-up, memory, timeout
python benchmarks/vit.py DATA --false-claims    # nothing false is proved
python benchmarks/vit.py DATA --peer COMMAND    # another verifier, side by side
"""

from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
import suite

from tightmax.core.properties import Case, Inequality, Property
from tightmax.readers.tables import read_instances
from tightmax.readers.vnnlib import read_property

# The least number of the 200 to prove, by timeout.
PROOF_TARGETS = {10: 170, 100: 180}
RADIUS_FACTORS = (0.01, 0.1, 0.5, 1, 2, 4)
# reference.csv rounds its margins to three decimals.
ROUNDING = 5e-4


def main():
    parser = suite.make_parser(__doc__, "vit", timeout=10)
    suite.add_instance_arguments(parser)
    parser.add_argument("--plot", type=Path, help="write a cactus plot here")
    parser.add_argument("--processes", action="store_true", help="only time whole processes")
    parser.add_argument("--false-claims", action="store_true", help="only try false claims")
    parser.add_argument("--count", type=int, default=3, help="instances of each model, for those")
    args = parser.parse_args()

    instances = read_instances(args.data / "instances.csv")
    groups = by_model(instances[:: args.every]).values()
    few = [instance for group in groups for instance in group[: args.count]]
    if args.peer:
        suite.compare_with_peer(args, "vit", few)
    elif args.processes:
        time_processes(few, args.timeout)
    elif args.false_claims:
        try_false_claims(few, args.timeout)
    else:
        tabulate(args, suite.verified_rows(args, "vit", instances), len(instances))


def by_model(entries):
    groups = {}
    for entry in entries:
        groups.setdefault(Path(entry.model).stem, []).append(entry)
    return groups


def proofs(rows):
    return [row for row in rows if row.verdict == "unsat"]


def tabulate(args, rows, total):
    reference = {r["property"]: r for r in suite.read_reference(args.data / "reference.csv")}
    timeout = max(row.timeout for row in rows)
    table = []
    for model, group in (by_model(rows) | {"all": rows}).items():
        seconds = [row.seconds for row in proofs(group)]
        published = sum(reference[row.property]["abcrown_2024"] == "unsat" for row in group)
        within = [sum(value <= limit for value in seconds) for limit in (1, 10)]
        others = dict(Counter(row.verdict for row in group if row.verdict != "unsat"))
        table.append([model, len(group), len(seconds), *within, suite.median(seconds), published])
        table[-1].append(", ".join(f"{count} {verdict}" for verdict, count in others.items()))
    header = ["Model", "Instances", "Proved", "Within 1 s", "Within 10 s", "Median s"]
    header += ["alpha-beta-CROWN 2024 (GPU, 100 s)", "The rest"]
    suite.print_table(f"Proofs at {timeout:g} s each", header, table)

    missed, speedup = compare_with_abcrown(args.data, rows, reference)
    if args.plot:
        plot_cactus(args.plot, rows, reference)

    proved, median = len(proofs(rows)), suite.median(row.seconds for row in proofs(rows))
    excess = max(row.margin - float(reference[row.property]["attack_margin"]) for row in rows)
    targets = [
        (
            f"At least {count} of 200 proved at {limit} s",
            f"{proved} of {len(rows)} at {timeout:g} s",
            proved >= count if len(rows) == total and timeout == limit else None,
        )
        for limit, count in PROOF_TARGETS.items()
    ]
    targets += [
        ("Median under 1 s a proof, at 10 s", median, median < 1 if timeout == 10 else None),
        ("No margin above the attack's (largest excess)", excess, excess <= ROUNDING),
        (
            "Every published proof of alpha-beta-CROWN is matched at 100 s",
            f"missed {', '.join(missed) or 'none'}",
            (False if timeout >= 100 else None) if missed else (len(rows) == total or None),
        ),
        ("On those, a median of at least 10 times less time", speedup, speedup >= 10),
    ]
    suite.finish(targets + suite.limit_targets(rows))


def compare_with_abcrown(data, rows, reference):
    """Print the comparison. Return the published proofs that we miss, and the median speed-up."""
    runs = {
        f"{year} draw, published, GPU": {
            name: (entry[f"abcrown_{year}"], entry[f"abcrown_{year}_seconds"])
            for name, entry in reference.items()
            if entry[f"abcrown_{year}"]
        }
        for year in (2024, 2025)
    }
    either = {}
    for run in runs.values():
        for name, (verdict, seconds) in run.items():
            if verdict == "unsat":
                either[name] = verdict, min(float(seconds), either.get(name, ("", np.inf))[1])
    runs["Proved in either year, the faster time"] = either
    runs["2024 draw, 2 CPU cores"] = {
        entry["property"]: (entry["verdict"], entry["wall_seconds"])
        for entry in suite.read_reference(data / "abcrown_cpu.csv")
    }

    def compare(run):
        shared = [row for row in rows if row.property in run]
        theirs = [row for row in shared if run[row.property][0] == "unsat"]
        missed = [Path(row.property).stem for row in theirs if row.verdict != "unsat"]
        # An instance that we miss counts as no speed-up at all.
        ratios = [float(run[r.property][1]) / r.seconds * (r.verdict == "unsat") for r in theirs]
        return [len(shared), len(theirs), len(proofs(shared))], missed, suite.median(ratios)

    table = []
    for title, run in runs.items():
        counts, missed, speedup = compare(run)
        table.append([title, *counts, len(missed), speedup])
    header = ["alpha-beta-CROWN's run", "Shared", "It proved", "We proved", "Only it"]
    suite.print_table("Beside alpha-beta-CROWN at 100 s", [*header, "Median speed-up"], table)
    return compare(either)[1:]


def plot_cactus(path, rows, reference):
    from matplotlib.figure import Figure

    published = [reference[row.property] for row in rows]
    curves = {
        f"tightmax, CPU, {max(row.timeout for row in rows):g} s": [
            row.seconds for row in proofs(rows)
        ],
        "alpha-beta-CROWN, GPU, 100 s (published)": [
            float(entry["abcrown_2024_seconds"])
            for entry in published
            if entry["abcrown_2024"] == "unsat"
        ],
    }
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, seconds in curves.items():
        axes.plot(range(1, len(seconds) + 1), sorted(seconds), label=f"{label}: {len(seconds)}")
    axes.set(xlabel=f"Instances proved, of {len(rows)}", ylabel="Seconds for one instance")
    axes.set(yscale="log", xlim=(0, len(rows)), title="Vision transformers, VNN-COMP 2024 draw")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=130)


def time_processes(instances, timeout):
    runs = [suite.time_process(suite.TIGHTMAX, instance, timeout) for instance in instances]
    table = [[Path(run.property).stem, *run.figures()] for run in runs]
    suite.print_table(
        "Whole `tightmax verify` processes", ["Property", "Verdict", "s", "MB"], table
    )
    fastest = min((run.seconds for run in runs if run.verdict == "unsat"), default=np.inf)
    overshoot = max(0.0, *(run.seconds - np.ceil(timeout).item() for run in runs))
    peak = max(run.peak_mb for run in runs)
    suite.finish(
        [
            ("An easy instance in at most 3 s", fastest, fastest <= 3),
            ("No timeout passed by more than 1 s", overshoot, overshoot <= 1),
            ("Peak memory under 2 GB", f"{peak} MB", peak * 2**20 < 2e9),
        ]
    )


def try_false_claims(instances, timeout):
    """Claim a margin just past one that an attack reached, and verify with the attack off."""
    import tightmax as tm

    table = []
    for instance in instances:
        model, path = instance.paths()
        net, spec = tm.load(model), read_property(path)
        [case] = spec.cases
        centre, radius = (case.upper + case.lower) / 2, (case.upper - case.lower) / 2
        for factor in RADIUS_FACTORS:
            box = centre - factor * radius, centre + factor * radius
            outputs, reached = attack(net, *box, [clause[0].outputs for clause in case.clauses])
            threshold = reached + 1e-9
            unsafe = Inequality(outputs, {}, Fraction(threshold))
            claim = Property((Case(*box, *box, ((unsafe,),)),), spec.input, spec.output, "", "1.0")
            result = tm.verify(net, claim, attack=False, timeout=timeout)
            table.append([instance.property, factor, reached, result.margin, result.verdict])
    header = ["Property", "Radius factor", "Margin reached", "Bound minus claim", "Verdict"]
    suite.print_table("False claims", header, table)
    proved = sum(row[-1] == "proved" for row in table)
    suite.finish([("No false claim is proved", f"{proved} of {len(table)}", not proved)])


def attack(net, lower, upper, objectives, steps=40):
    """Projected gradient descent in float64, apart from the verifier's own attack."""
    import torch

    weights = torch.zeros(len(objectives), int(np.prod(net.output_shape)), dtype=torch.float64)
    for row, objective in zip(weights, objectives, strict=True):
        for index, weight in objective.items():
            row[index] = float(weight)

    def margins(x):
        return (net.graph.evaluate(x.reshape(-1, *net.input_shape)).flatten(1) * weights).sum(1)

    lower, upper = torch.tensor(lower), torch.tensor(upper)
    x = ((lower + upper) / 2).repeat(len(objectives), 1)
    for step in range(steps):
        [slope] = torch.autograd.grad(margins(x.requires_grad_()).sum(), x)
        x = (x.detach() - 0.5 * 0.9**step * (upper - lower) * slope.sign()).clamp(lower, upper)
    reached, best = margins(x).min(0)
    replayed = net.original(x[best].reshape(net.input_shape).numpy().astype(net.dtype))
    assert abs(weights[best].numpy() @ replayed.ravel() - reached.item()) < 1e-3
    return objectives[best], reached.item()


if __name__ == "__main__":
    main()
