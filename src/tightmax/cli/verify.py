"""`tightmax verify`: one property of one model."""

import dataclasses
import os
import time
from pathlib import Path
from typing import Annotated

import typer

from tightmax.cli import flags, reporting
from tightmax.cli.terminal import print_json, say
from tightmax.cli.watchdog import watchdog
from tightmax.core.options import Deadline, Options
from tightmax.core.properties import Property
from tightmax.core.results import Result, Verdict
from tightmax.errors import InputError, UnsupportedError
from tightmax.readers.selection import Selection
from tightmax.tasks.answers import answer, competition_answer, standard_answer
from tightmax.tasks.saving import write_file
from tightmax.tasks.startup import import_verifier

# How long the search has to wind down after its deadline before the watchdog answers for it.
GRACE_SECONDS = 0.4


def verify(
    context: typer.Context,
    spec: Annotated[Path, typer.Argument(help="A VNN-LIB file, which states the unsafe set.")],
    network: Annotated[list[str], typer.Option(metavar="[NAME=]MODEL", help="The ONNX model.")],
    timeout: Annotated[float, typer.Option(metavar="S", help="Seconds, with start-up.")] = 60,
    results_file: Annotated[
        Path | None, typer.Option(help="Also write the answer here, in VNN-COMP's format.")
    ] = None,
    output: flags.Output = None,
    report: flags.Report = None,
    json: flags.Json = False,
    softmax: flags.Softmax = Options.softmax,
    attack: flags.Attack = Options.attack,
    branch: flags.Branch = Options.branch,
    device: flags.Device = Options.device,
    memory: flags.Memory = Options.memory,
) -> None:
    """Decide one property: unsat (proved), sat (refuted), unknown or timed-out."""
    started: float = context.obj
    options = Options(softmax=softmax, attack=attack, branch=branch, device=device, memory=memory)
    Deadline.after(timeout)  # refuses a negative or NaN timeout
    deadline = Deadline(started + timeout)
    name, model = _name_and_model(network)
    reporting.check(report, [spec, model, results_file])
    facts = {"Model": model, "Property": spec}
    if results_file:
        _claim(results_file, inputs=[spec, model])

    def announce(result: Result, query: Property | None) -> Result:
        result = dataclasses.replace(result, seconds=time.monotonic() - started)
        if results_file:
            write_file(results_file, competition_answer(result, query).encode())
        _print(result, query, json)
        if report:
            reporting.write(report, result, facts)
        return result

    late = Result(Verdict.UNKNOWN, f"The {timeout:g} s ran out before a verdict.", timed_out=True)
    with watchdog(deadline.moment + GRACE_SECONDS, lambda: announce(late, None)):
        from tightmax.readers.vnnlib import read_property

        query = read_property(spec)  # before torch loads, so that a bad file fails at once
        if name and query.network_name not in (None, name):
            raise InputError(f"{spec} declares the network {query.network_name!r}, not {name!r}")
        import_verifier()
        from tightmax.tasks.verify import verify as decide

        net = Selection.of(query, output).load(model)
        result = decide(net, query, timeout=max(deadline.remaining, 0), **vars(options))
    result = announce(result, query)
    if report:
        from tightmax.tasks.samples import telling_case

        question = net, telling_case(query, result)
        reporting.add_diagnosis(report, result, facts, question, options)


def _name_and_model(network: list[str]) -> tuple[str | None, Path]:
    if len(network) > 1:
        raise UnsupportedError("--network is given more than once, but a query has one network")
    name, equals, path = network[0].partition("=")
    if not equals or os.path.exists(network[0]):
        return None, Path(network[0])
    return name, Path(path)


def _claim(path: Path, inputs: list[Path]) -> None:
    """Fail early if the file cannot be written, and leave no stale verdict there after a crash."""
    if os.path.realpath(path) in [os.path.realpath(source) for source in inputs]:
        raise InputError(f"{path}: --results-file would overwrite an input")
    write_file(path, b"error\n")


def _print(result: Result, query: Property | None, json: bool) -> None:
    notes = list(dict.fromkeys([*(query.notes if query else ()), *result.notes]))
    if json:
        arrays = {"counterexample": result.counterexample, "output": result.output}
        print_json(
            {
                "verdict": answer(result),
                "reason": result.reason,
                "margin": float(result.margin),
                "seconds": round(result.seconds, 3),
                **{key: None if value is None else value.tolist() for key, value in arrays.items()},
                "notes": notes,
            }
        )
    else:
        print(standard_answer(result, query), end="", flush=True)
    say(f"{result.verdict.capitalize()} after {result.seconds:.1f} s. {result.reason}")
    for note in notes:
        say(f"warning: {note}")
