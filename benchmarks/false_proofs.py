"""Random networks with planted counterexamples: none may be proved, and no bound may miss a value.

python benchmarks/false_proofs.py 10000
python benchmarks/false_proofs.py 1 --first 4242    # one trial again, by its seed
python benchmarks/false_proofs.py 300 --mutants     # broken relaxations must be caught
"""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from soundness.mutants import MUTANTS
from soundness.trials import STAGES, run_trial

from tightmax import ops


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("count", type=int, help="how many networks")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first")
    parser.add_argument("--mutants", action="store_true", help="break relaxations, one at a time")
    args = parser.parse_args()
    torch.set_num_threads(1)
    seeds = range(args.first, args.first + args.count)
    sys.exit(0 if (catch_mutants if args.mutants else try_seeds)(seeds) else 1)


def try_seeds(seeds):
    started, counts = time.process_time(), Counter()
    for seed in seeds:
        outcome = run_trial(seed)
        for line in dict.fromkeys(filter(None, [*outcome.faults, outcome.crash])):
            print(f"seed {seed}: {line}", flush=True)
        counts.update([*outcome.stages, *outcome.operators])
        counts.update(faults=bool(outcome.faults), crashes=bool(outcome.crash))
        counts.update(finite=outcome.gap < float("inf"), close=outcome.gap < 1e-6)
    rarest = min((kind.__name__ for kind in ops.REGISTRY), key=counts.__getitem__)
    rows = {
        "Networks": len(seeds),
        "With a false proof or a missed value": counts["faults"],
        "On which the search failed": counts["crashes"],
        "With a finite bound": counts["finite"],
        "Within a relative 1e-6 of a proof": counts["close"],
        **{f"Reached {stage}": counts[stage] for stage in STAGES},
        f"With the rarest operator, {rarest}": counts[rarest],
        "CPU ms a network": round(1000 * (time.process_time() - started) / len(seeds)),
    }
    for title, number in rows.items():
        print(f"{title:<42}{number:>7}")
    return not (counts["faults"] or counts["crashes"])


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
