"""Ordinary networks from VNN-COMP 2024: ACAS Xu, safenlp, dist_shift and collins_rul_cnn.

python benchmarks/general.py DATA
python benchmarks/general.py DATA --no-attack --timeout 10   # no sat instance becomes unsat
python benchmarks/general.py DATA --peer COMMAND             # another verifier, side by side
"""

from pathlib import Path

import suite

from tightmax.readers.tables import read_instances

TARGET, TARGET_TIMEOUT = 68, 60


def main():
    parser = suite.make_parser(__doc__, "general", timeout=TARGET_TIMEOUT)
    suite.add_instance_arguments(parser)
    parser.add_argument("--no-attack", action="store_true", help="the sat instances, attack off")
    args = parser.parse_args()

    instances = read_instances(args.data / "instances.csv")
    entries = suite.read_reference(args.data / "reference.csv")
    reference = {(entry["model"], entry["property"]): entry for entry in entries}

    def expected(entry):
        return reference[entry.model, entry.property]["verdict"]

    if args.peer:
        suite.compare_with_peer(args, "general", instances[:: args.every])
    if args.no_attack:
        unsafe = [instance for instance in instances if expected(instance) == "sat"]
        rows = suite.verified_rows(args, "general-no-attack", unsafe, attack=False)
    else:
        rows = suite.verified_rows(args, "general", instances)

    families = {}
    for row in rows:
        families.setdefault(Path(row.model).parts[0], []).append(row)
    table = []
    for family, group in (families | {"all": rows}).items():
        decided = [row for row in group if row.verdict in suite.DECIDED]
        counts = [sum(row.verdict == verdict for row in group) for verdict in suite.DECIDED]
        theirs = [float(reference[r.model, r.property]["abcrown_2024_seconds"]) for r in decided]
        times = suite.median(row.seconds for row in decided), suite.median(theirs)
        table.append([family, len(group), *counts, len(group) - len(decided), *times])
    timeout = max(row.timeout for row in rows)
    header = ["Family", "Instances", *suite.DECIDED, "Open", "Median s"]
    header.append("alpha-beta-CROWN's median s on the same (published, GPU)")
    suite.print_table(f"Verdicts at {timeout:g} s each", header, table)

    if others := [row for row in rows if row.verdict != expected(row)]:
        table = [
            [row.model, row.property, expected(row), row.verdict, row.margin] for row in others
        ]
        suite.print_table(
            "Not matched", ["Model", "Property", "Reference", "Ours", "Margin"], table
        )
    wrong = sum(row.verdict in suite.DECIDED for row in others)
    decided = sum(row.verdict in suite.DECIDED for row in rows)
    whole = len(rows) == len(instances) and timeout == TARGET_TIMEOUT
    targets = [
        (
            f"At least {TARGET} of 70 decided at {TARGET_TIMEOUT} s",
            f"{decided} of {len(rows)} at {timeout:g} s",
            decided >= TARGET if whole else None,
        ),
        ("No verdict against the reference", wrong, not wrong),
    ]
    suite.finish(targets + suite.limit_targets(rows))


if __name__ == "__main__":
    main()
