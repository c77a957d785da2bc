"""`tightmax run`: many properties."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from tightmax.cli import flags
from tightmax.cli.terminal import progress_bar, say
from tightmax.core.options import Options


def run(
    instances: Annotated[Path, typer.Argument(help="A CSV file: model, property, timeout.")],
    out: Annotated[Path, typer.Option(help="The CSV file of results. A rerun resumes from it.")],
    timeout: Annotated[
        float | None, typer.Option(metavar="S", help="Seconds for each, in place of the file's.")
    ] = None,
    output: flags.Output = None,
    overwrite: flags.Overwrite = False,
    jobs: flags.Jobs = None,
    scheduler: flags.Scheduler = None,
    softmax: flags.Softmax = Options.softmax,
    attack: flags.Attack = Options.attack,
    branch: flags.Branch = Options.branch,
    device: flags.Device = Options.device,
    memory: flags.Memory = Options.memory,
) -> None:
    """Verify a list of instances on all cores, or on a cluster."""
    from tightmax.tasks.run import run_instances

    with progress_bar(resumable=True) as progress:
        rows = run_instances(
            instances,
            out,
            timeout=timeout,
            output=output,
            overwrite=overwrite,
            jobs=jobs,
            scheduler=scheduler,
            progress=progress,
            softmax=softmax,
            attack=attack,
            branch=branch,
            device=device,
            memory=memory,
        )
    for reason in list(dict.fromkeys(row.reason for row in rows if row.verdict == "error"))[:5]:
        say(f"warning: {reason}")
    counts = Counter(row.verdict for row in rows).most_common()
    print(f"{', '.join(f'{count} {verdict}' for verdict, count in counts)}. Results are in {out}")
