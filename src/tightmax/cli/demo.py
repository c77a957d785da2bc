"""`tightmax demo`: a proof and a counterexample on the transformer in the package."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from tightmax.core.results import Result, Verdict

_SHADES = " .:-=+*#%@"


def demo(
    save: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the demo's files here instead, to try yourself."),
    ] = None,
) -> None:
    """Prove one property of a small transformer, and refute another."""
    from tightmax.tasks import demo as files
    from tightmax.tasks.startup import import_verifier

    if save:
        names = ", ".join(path.name for path in files.save(save))
        model = save / files.MODEL.name
        print(f"Wrote {names} to {save}. Try:")
        print(f"  tightmax verify {save / 'robust.vnnlib'} --network {model}")
        print(f"  tightmax run {save / 'instances.csv'} --out results.csv")
        print(f"  tightmax certify {model} --data {save / files.DATA.name} --eps 0.05 --clip 0 1")
        return

    image, label = files.example()
    print(f"A small transformer reads 8x8 handwritten digits. Here is a {label}:\n")
    print(_picture(image), flush=True)
    import_verifier()
    from tightmax.readers import load
    from tightmax.readers.vnnlib import parse_property
    from tightmax.tasks.verify import verify

    net = load(files.MODEL)
    for radius in files.RADII.values():
        print(
            f"If every pixel may change by {radius:.0%} of its range, is it always read as {label}?"
        )
        print(_explain(verify(net, parse_property(files.property_text(radius))), label), flush=True)
    print("To try it yourself, start with: tightmax demo --save demo")


def _explain(result: Result, label: int) -> str:
    if result.verdict == Verdict.PROVED:
        return (
            f"  Yes: proved in {result.seconds:.2f} s. On every such image, the score of {label} "
            f"beats all others by {np.floor(result.margin * 100) / 100:.2f} or more.\n"
        )
    if result.counterexample is None or result.output is None:
        return f"  Unknown. {result.reason}\n"
    scores = result.output.ravel()
    rival = next(int(digit) for digit in np.argsort(-scores) if digit != label)
    return (
        f"  No: here is a counterexample, found in {result.seconds:.2f} s. The model reads it as "
        f"{rival} (score {scores[rival]:.2f}, against {scores[label]:.2f} for {label}).\n\n"
        + _picture(result.counterexample)
    )


def _picture(image: np.ndarray) -> str:
    levels = np.rint(image.reshape(8, 8) * (len(_SHADES) - 1)).astype(int)
    return "".join("    " + "".join(2 * _SHADES[level] for level in row) + "\n" for row in levels)
