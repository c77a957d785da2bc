"""An explanation as columns of text, and those columns in the terminal."""

import math
import shutil
import textwrap
from itertools import groupby

import numpy as np
from rich.bar import Bar
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tightmax.core import numbers
from tightmax.tasks.explain import Explanation, Outcome, Trial
from tightmax.tasks.maps import Map

BAR_CELLS = 20


def columns(e: Explanation, shown: np.ndarray) -> dict[str, list[str]]:
    """Each step's heading, and its text for each class shown and then for the sum over all."""
    is_softmax, scaled = e.map.name == "softmax", e.map.temperature != 1
    steps = {"score x": [*map(numbers.score, e.scores[shown]), ""]}
    argument = "x"
    if e.shift or is_softmax:
        argument = "x - M"
        steps[argument] = [*map(numbers.score, e.shifted[shown]), ""]
    if scaled:
        argument = "x/T" if argument == "x" else "(x - M)/T"
        with np.errstate(over="ignore"):
            steps[argument] = [*map(numbers.number, e.shifted[shown] / e.map.temperature), ""]
    if e.log_weights is not None and e.log_sum is not None:
        heading = "exp" if is_softmax else "weight g"
        steps[heading] = list(map(numbers.exponential, [*e.log_weights[shown], e.log_sum]))
    if not is_softmax:
        usual = Map.named("softmax", e.map.temperature)(e.scores)
        steps["(softmax)"] = [*map(numbers.probability, usual[shown]), ""]
    elif e.shift != e.scores.max():
        steps["odds"] = [*map(numbers.number, e.odds[shown]), ""]
    shares = [*e.probabilities[shown], e.probabilities.sum()]
    return steps | {"probability": list(map(numbers.probability, shares))}


def introduction(e: Explanation) -> str:
    if e.map.name != "softmax":
        shifted = f" The scores are first shifted by M = {numbers.score(e.shift)}." * bool(e.shift)
        return f"{e.map}: p = {e.map.formula}.{shifted}"
    exponent = "x - M" if e.map.temperature == 1 else "(x - M)/T"
    which = ", the largest score" if e.shift == e.scores.max() else ""
    return (
        f"{e.map}: p = exp({exponent}) / sum, with the shift M = {numbers.score(e.shift)}{which}."
    )


def remarks(e: Explanation) -> list[str]:
    """What follows the table: the cross-entropy, the effect of a shift, and any notes."""
    lines = []
    if e.target is not None and e.cross_entropy is not None:
        p = numbers.exponential(-e.cross_entropy)
        lines.append(
            f"Cross-entropy for class {numbers.printable(e.labels[e.target])}: -log {p} = "
            f"{numbers.number(e.cross_entropy)} nats "
            f"({numbers.number(e.cross_entropy / math.log(2))} bits)."
        )
    if e.trials and e.shift != e.scores.max():
        change = numbers.exponential((float(e.scores.max()) - e.shift) / e.map.temperature)
        lines.append(
            f"Against a shift by the largest score, M = {numbers.score(e.shift)} multiplies every "
            f"exp and the sum by {change}. That cancels, so the probabilities and the odds "
            "(each probability over the largest) are unchanged."
        )
    return [*lines, *e.notes]


def trial_groups(e: Explanation) -> dict[str, list[Trial]]:
    """The trials of each shift, under a heading."""
    groups = {}
    for shift, trials in groupby(e.trials, lambda trial: trial.shift):
        name = f"Shifted by {numbers.score(shift)}" if shift else "Unshifted"
        groups[name + ", the largest score" * bool(shift == e.scores.max())] = list(trials)
    return groups


def verdict(trial: Trial) -> str:
    return f"{trial.outcome}: {trial.cause}" if trial.cause else str(trial.outcome)


def safe_shifts(trial: Trial) -> str:
    if trial.safe_shifts is None:
        return "none"
    low, high = trial.safe_shifts
    digits = next((n for n in range(3, 10) if abs(low) < 10.0 ** (n - 2) * (high - low)), 10)
    return f"{numbers.bound(low, +1, digits)} to {numbers.bound(high, -1, digits)}"


def print_steps(e: Explanation, top: int) -> None:
    """Write to stdout. Tables keep every digit, even in a narrow terminal."""
    width = min(shutil.get_terminal_size().columns, 100)
    console = Console(width=1000, markup=False, emoji=False, highlight=False)

    def paragraph(text: str) -> None:
        console.print(textwrap.fill(text, width, break_on_hyphens=False), end="\n\n")

    paragraph(introduction(e))
    table = _steps_table(e, top)
    cells = max(8, min(BAR_CELLS, width - console.measure(table).maximum - 2))
    _print_table(console, _steps_table(e, top, cells, console.options.ascii_only))
    for line in remarks(e):
        paragraph(line)
    if not e.trials:
        return
    shown = e.shown(top)[:3] if len(e.scores) > 4 else e.shown(top)
    for heading, trials in trial_groups(e).items():
        console.print(Text(f"{heading}, in each float type:", style="bold"))
        _print_table(console, _trials_table(trials, shown, len(shown) < len(e.scores)))
    if e.shift != e.scores.max():
        windows = (f"{trial.dtype} {safe_shifts(trial)}" for trial in e.trials[:3])
        paragraph(f"Safe shifts: {', '.join(windows)}. Below, exp overflows; above, it underflows.")


def _print_table(console: Console, table: Table) -> None:
    console.print(table)
    console.print()


def _steps_table(e: Explanation, top: int, cells: int = 0, plain: bool = False) -> Table:
    shown, (others, mass) = e.shown(top), e.rest(top)
    steps = columns(e, shown)
    headings = [Column(heading, justify="right") for heading in steps]
    table = Table("  class", *headings, "", box=None, pad_edge=False)

    def bar(share: float) -> Bar | Text:
        if plain or not cells:
            return Text("#" * round(share * cells))
        return Bar(1, 0, share, width=cells, color="blue")

    *rows, total = zip(*steps.values(), strict=True)
    for index, row in zip(shown, rows, strict=True):
        name = f"{'>' if index == e.target else ' '} {numbers.printable(e.labels[index], 28)}"
        table.add_row(Text(name), *row, bar(e.probabilities[index]))
    if others:
        blanks = [""] * (len(steps) - 1)
        table.add_row(f"  {others:,} more", *blanks, numbers.probability(mass), bar(mass))
    table.add_row("  sum", *total, style="bold")
    return table


def _trials_table(trials: list[Trial], shown: np.ndarray, cut: bool) -> Table:
    values = [Column(justify="right", min_width=6) for _ in shown]
    table = Table(Column(), *values, Column(), box=None, pad_edge=False, show_header=False)
    for trial in trials:
        style = "" if trial.outcome is Outcome.CORRECT else "bold yellow"
        words = Text.assemble("...  " * cut, (verdict(trial), style))
        table.add_row(
            f"  {trial.dtype}", *map(numbers.probability, trial.probabilities[shown]), words
        )
    return table
