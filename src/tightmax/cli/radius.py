"""`tightmax radius`: certified and attacked radius of a sentence's tokens, or of one input."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tightmax.cli import flags, reporting
from tightmax.cli.terminal import print_json, say
from tightmax.core import numbers
from tightmax.core.options import Deadline, Options
from tightmax.errors import InputError

if TYPE_CHECKING:
    from tightmax.tasks.radius import Radius

# The fields of --json, and for --report the network, with each radius and its ball by name.
_Found = tuple[dict[str, Any], Any, dict[str, Any]]


def radius(
    context: typer.Context,
    model: Annotated[
        str,
        typer.Argument(help="A Hugging Face text classifier (name or folder), or an ONNX file."),
    ],
    sentence: Annotated[str | None, typer.Argument(help="For a text classifier.")] = None,
    word: Annotated[
        list[str] | None, typer.Option(help="Take only this token. It can be repeated.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(help="For an ONNX file: labelled inputs, as .npz or CSV.")
    ] = None,
    index: Annotated[int, typer.Option(min=0, help="Which input of --data, from 0.")] = 0,
    label_column: Annotated[
        str | None, typer.Option(help="In a CSV file: first, last, or a name in the header.")
    ] = None,
    output: flags.Output = None,
    norm: Annotated[float, typer.Option(help="The ball's norm: 1, 2 or inf.")] = 2,
    clip: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LOW HIGH", help="The range that inputs stay in."),
    ] = None,
    effort: Annotated[int, typer.Option(min=0, max=3, help="Of the search at each radius.")] = 3,
    tolerance: Annotated[float, typer.Option(help="Relative precision of the search.")] = 0.02,
    timeout: Annotated[
        float, typer.Option(metavar="S", help="Seconds in all, or for each token.")
    ] = 300,
    report: flags.Report = None,
    json: flags.Json = False,
    softmax: flags.Softmax = Options.softmax,
    attack: flags.Attack = Options.attack,
    branch: flags.Branch = Options.branch,
    device: flags.Device = Options.device,
    memory: flags.Memory = Options.memory,
) -> None:
    """Bracket how far each token's embedding, or one input, can move before the class changes."""
    if (sentence is None) == (data is None):
        raise InputError("give a sentence for a text classifier, or --data for an ONNX file")
    if word and sentence is None:
        raise InputError("--word goes with a sentence")
    if output and data is None:
        raise InputError("--output goes with an ONNX file")
    if norm not in (1, 2, math.inf):
        raise InputError(f"--norm must be 1, 2 or inf, not {norm:g}")
    options = Options(softmax=softmax, attack=attack, branch=branch, device=device, memory=memory)
    settings: dict[str, Any] = {"norm": norm, "clip": clip, "effort": effort}
    settings |= {"tolerance": tolerance, "timeout": timeout, **vars(options)}
    reporting.check(report, [Path(model), data])
    if data is None:
        found, net, radii = _of_sentence(model, sentence or "", word or [], settings, json)
    else:
        Deadline.after(timeout)  # refuses a negative or NaN timeout
        place, until = (data, index, label_column), Deadline(context.obj + timeout)
        found, net, radii = _of_input(model, output, *place, settings, until, json)
    for note in dict.fromkeys(note for each, _ in radii.values() for note in each.notes):
        say(f"warning: {note}")
    if json:
        print_json({"model": model, "norm": f"{norm:g}", **found})
    if report:
        facts = {"Model": model} | ({"Data": str(data)} if data else {"Sentence": sentence or ""})
        facts |= {"Label": str(found["label"])} if data else {"Class": found["class"]}
        reporting.write_radii(report, net, radii, facts, options)


def _of_sentence(
    model: str, text: str, words: list[str], settings: dict[str, Any], json: bool
) -> _Found:
    """Prints each row as it comes, since a large model takes minutes over one."""
    if model.lower().endswith((".onnx", ".onnx.gz")):
        raise InputError(f"{model}: an ONNX file has no tokenizer; give its input with --data")
    from tightmax.core.regions import Ball
    from tightmax.tasks.sentences import Sentence

    sentence, rows = Sentence.of(model, text), list[dict[str, Any]]()
    shown = {p: repr(sentence.tokens[p])[1:-1] for p in sentence.find(words)}
    width = max(5, *map(len, shown.values()))
    radii = {}
    for position, token in shown.items():
        found = sentence.radius(position, **settings)
        if not json:
            if not rows:
                name = sentence.classes[found.label]
                say(f"The class is {name}. Radii are ℓ{settings['norm']:g}, in embedding space.")
                print(f"{'token':{width}}  {_HEADER}")
            print(f"{token:{width}}  {_cells(found)}", flush=True)
        rows.append({"position": position, "token": sentence.tokens[position], **_fields(found)})
        where = [other == position for other in range(len(sentence.tokens))]
        ball = Ball(sentence.net.example, 0, settings["norm"], where, clip=settings["clip"])
        radii[f"token {position}, “{token}”"] = found, ball
    fields = {"label": found.label, "class": sentence.classes[found.label], "tokens": rows}
    return fields, sentence.net, radii


def _of_input(
    model: str,
    output: str | None,
    data: Path,
    index: int,
    column: str | None,
    settings: dict[str, Any],
    until: Deadline,
    json: bool,
) -> _Found:
    from tightmax.readers.pixels import check_scale
    from tightmax.readers.tables import read_data

    x, y = read_data(data, column)
    check_scale(x, settings["clip"], data)
    if index >= len(x):
        raise InputError(f"{data}: --index is {index}, but the inputs are 0 to {len(x) - 1}")
    from tightmax.core.regions import Ball
    from tightmax.readers import load
    from tightmax.tasks.radius import certified_radius

    net = load(model, output=output)
    settings = settings | {"timeout": max(until.remaining, 0)}
    found = certified_radius(net, x[index], label=y[index], axis=None, **settings)
    if not json:
        print(f"{_HEADER}\n{_cells(found)}")
    if not found.attacked:
        say(f"The model does not give input {index} its label, {found.label}.")
    ball = Ball(x[index], 0, settings["norm"], axis=None, clip=settings["clip"])
    return {"label": found.label, **_fields(found)}, net, {f"input {index}": (found, ball)}


_HEADER = f"{'certified':>10}  {'attacked':>10}  {'seconds':>7}"


def _cells(found: Radius) -> str:
    """Each radius is rounded away from the true one."""
    low = numbers.bound(found.certified, -1, 3)
    broken = numbers.bound(found.attacked, 1, 3) if math.isfinite(found.attacked) else "none"
    return f"{low:>10}  {broken:>10}  {found.seconds:7.1f}" + "  timed out" * found.timed_out


def _fields(found: Radius) -> dict[str, Any]:
    names = "certified", "attacked", "passes", "seconds", "timed_out", "notes"
    return {name: getattr(found, name) for name in names}
