"""Random networks with planted counterexamples: none may be proved, and no bound may miss a value.

python benchmarks/false_proofs.py 10000
python benchmarks/false_proofs.py 1 --first 4242    # one trial again, by its seed
python benchmarks/false_proofs.py 300 --large       # hundreds of inputs, and the real rounds
python benchmarks/false_proofs.py 300 --mutants     # broken relaxations must be caught
"""

import argparse
import math
import sys
import time
from collections import Counter
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from soundness.large_trials import TASKS, run_large_trial
from soundness.mutants import MUTANTS
from soundness.trials import READERS, STAGES, run_trial

from tightmax import ops


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("count", type=int, help="how many networks")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument(
        "--large", action="store_true", help="verdicts, radii and scores at full size"
    )
    kind.add_argument("--mutants", action="store_true", help="break relaxations, one at a time")
    args = parser.parse_args()
    torch.set_num_threads(1)
    seeds = range(args.first, args.first + args.count)
    if args.mutants:
        passed = catch_mutants(seeds)
    elif args.large:
        passed = try_seeds(run_large_trial, large_rows, seeds)
    else:
        passed = try_seeds(run_trial, small_rows, seeds)
    sys.exit(0 if passed else 1)


def try_seeds(trial, own_rows, seeds):
    started, outcomes = time.process_time(), []
    for seed in seeds:
        outcomes.append(found := trial(seed))
        for line in dict.fromkeys(filter(None, [*found.faults, found.crash, found.refusal])):
            print(f"seed {seed}: {line}", flush=True)
    stages = Counter(stage for found in outcomes for stage in found.stages)
    rows = {
        "Networks": len(seeds),
        "With a false proof or a missed value": sum(bool(found.faults) for found in outcomes),
        "On which the search failed": sum(bool(found.crash) for found in outcomes),
        "With a finite bound": sum(found.gap < math.inf for found in outcomes),
        **own_rows(outcomes),
        **{f"Reached {stage}": stages[stage] for stage in STAGES},
        "CPU ms a network": round(1000 * (time.process_time() - started) / len(seeds)),
    }
    for title, number in rows.items():
        print(f"{title:<42}{number:>7}")
    return not any(found.faults or found.crash for found in outcomes)


def small_rows(outcomes):
    read = Counter(found.reader for found in outcomes if not found.refusal)
    operators = Counter(name for found in outcomes for name in found.operators)
    rarest = min((kind.__name__ for kind in ops.REGISTRY), key=operators.__getitem__)
    return {
        "Within a relative 1e-6 of a proof": sum(found.gap < 1e-6 for found in outcomes),
        **{f"Read from {reader}": read[reader] for reader in READERS if reader},
        "Refused by a reader": sum(bool(found.refusal) for found in outcomes),
        f"With the rarest operator, {rarest}": operators[rarest],
    }


def large_rows(outcomes):
    rows = {}
    for task in dict(TASKS):
        gaps = [found.gap for found in outcomes if found.task == task]
        rows[f"Task {task}"] = len(gaps)
        rows[f"Task {task}, within 1% of the truth"] = sum(gap < 0.01 for gap in gaps)
    return rows


def catch_mutants(seeds):
    caught = 0
    for name, mutant in MUTANTS.items():
        with mutant.applied():
            seed = next((seed for seed in seeds if run_trial(seed).faults), None)
        print(f"{name}: {'not caught' if seed is None else f'caught at seed {seed}'}", flush=True)
        caught += seed is not None
    return caught == len(MUTANTS)


if __name__ == "__main__":
    main()
