"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Option

_METHOD, _SCALE = "Method", "Scale"

Json = Annotated[bool, Option("--json", help="Print one JSON object instead.")]
Report = Annotated[
    Path | None, Option(metavar="F.html", help="Also write a report, as one self-contained page.")
]
Output = Annotated[
    str | None,
    Option(
        metavar="NAME", help="Which output of a model with several, by name or position from 0."
    ),
]
Softmax = Annotated[
    str | None,
    Option(
        metavar="METHOD",
        help="interval, shi, lin, er, lse, vertex, centred or joint. Default: the tighter per row.",
        rich_help_panel=_METHOD,
    ),
]
Attack = Annotated[bool, Option(help="Search for counterexamples.", rich_help_panel=_METHOD)]
Branch = Annotated[bool, Option(help="Split what bounds leave open.", rich_help_panel=_METHOD)]
Device = Annotated[str, Option(help="A torch device: cpu or cuda.", rich_help_panel=_METHOD)]
Memory = Annotated[
    float | None,
    Option(
        metavar="GB",
        help="Memory budget of each process. Default: 1.5 to 8, by the model and the machine.",
        rich_help_panel=_METHOD,
    ),
]
Jobs = Annotated[
    int | None,
    Option(min=1, help="Worker processes. Default: one for each core.", rich_help_panel=_SCALE),
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.", rich_help_panel=_SCALE)
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Discard the results in --out and start again.")
]
