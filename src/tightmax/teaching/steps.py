"""An explanation as columns of text, and those columns in the terminal."""

import shutil
import textwrap

import numpy as np
from rich.bar import Bar
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tightmax.core import numbers
from tightmax.teaching.explain import Explanation, Outcome, Trial
from tightmax.teaching.maps import Map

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

    paragraph(e.introduction())
    table = _steps_table(e, top)
    cells = max(8, min(BAR_CELLS, width - console.measure(table).maximum - 2))
    _print_table(console, _steps_table(e, top, cells, console.options.ascii_only))
    for line in e.remarks():
        paragraph(line)
    if not e.trials:
        return
    shown = e.shown(top)[:3] if len(e.scores) > 4 else e.shown(top)
    for heading, trials in e.trial_groups().items():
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
        words = Text.assemble("...  " * cut, (trial.verdict, style))
        table.add_row(
            f"  {trial.dtype}", *map(numbers.probability, trial.probabilities[shown]), words
        )
    return table
