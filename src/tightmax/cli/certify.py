"""`tightmax certify`: certified accuracy or score over a data set."""

import dataclasses
import math
from pathlib import Path
from typing import Annotated

import typer

from tightmax.cli import flags, reporting
from tightmax.cli.terminal import print_json, progress_bar, say
from tightmax.core.options import Options


def certify(
    models: Annotated[list[Path], typer.Argument(help="ONNX files. Several are an ensemble.")],
    data: Annotated[Path, typer.Option(help="An .npz file with arrays x and y, or a CSV file.")],
    eps: Annotated[float, typer.Option(help="The radius of the ball around each input.")],
    norm: Annotated[float, typer.Option(help="The ball's norm: 1, 2 or inf.")] = math.inf,
    clip: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LOW HIGH", help="The range that inputs stay in."),
    ] = None,
    score: Annotated[str, typer.Option(help="accuracy, nll or brier.")] = "accuracy",
    outputs: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KIND",
            help="logits, probabilities or log-probabilities, where that cannot be told. "
            "Give it once, or once for each model.",
        ),
    ] = None,
    output: flags.Output = None,
    timeout: Annotated[float, typer.Option(metavar="S", help="Seconds for each input.")] = 10,
    first: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Take only the first N inputs.")
    ] = None,
    label_column: Annotated[
        str | None, typer.Option(help="In a CSV file: first, last, or a name in the header.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="A CSV file with a row per input. A rerun resumes from it.")
    ] = None,
    overwrite: flags.Overwrite = False,
    report: flags.Report = None,
    json: flags.Json = False,
    jobs: flags.Jobs = None,
    scheduler: flags.Scheduler = None,
    softmax: flags.Softmax = Options.softmax,
    attack: flags.Attack = Options.attack,
    branch: flags.Branch = Options.branch,
    device: flags.Device = Options.device,
    memory: flags.Memory = Options.memory,
) -> None:
    """Bound a model's worst-case accuracy or score over a data set."""
    from tightmax.readers.tables import read_data
    from tightmax.tasks.certify import certify as certify_data

    reporting.check(report, [*models, data, out])
    x, y = read_data(data, label_column)
    with progress_bar(resumable=out is not None) as progress:
        result = certify_data(
            models,
            (x[:first], y[:first]),
            eps,
            norm=norm,
            clip=clip,
            score=score,
            outputs=outputs,
            output=output,
            timeout=timeout,
            name=str(data),
            out=out,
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
    for note in result.notes:
        say(f"warning: {note}")
    if json:
        print_json(dataclasses.asdict(result))
    else:
        print(result)
    if not report:
        return
    facts: dict[str, object] = {"Model": ", ".join(map(str, models)), "Data": data}
    facts["Perturbation"] = f"up to {eps:g} in {reporting.ball_words(norm, clip)}"
    reporting.write(report, result, facts)
    if score == "accuracy" and len(models) == 1:
        from tightmax.readers import load
        from tightmax.tasks.samples import telling_input

        heading, question = telling_input(
            load(models[0], output=output), x, result, eps, norm, clip
        )
        options = Options(
            softmax=softmax, attack=attack, branch=branch, device=device, memory=memory
        )
        reporting.add_example(report, result, facts, heading, question, timeout, options)
