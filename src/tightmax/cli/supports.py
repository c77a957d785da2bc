"""`tightmax supports`: the capability queries of the VNN-LIB solver interface."""

from collections.abc import Iterable
from typing import Annotated

import typer

from tightmax.errors import InputError

# The standard spells the query as an option, and it arrives here as the argument.
CONTEXT_SETTINGS = {"ignore_unknown_options": True}

_FIXED = {
    "--onnx-element-types": ["real"],  # no proof covers the rounding of a float type
    "--hidden-node-theories": ["NH"],
    "--multiple-input-output-theories": ["SIO"],
    "--multiple-network-theories": ["SNET"],
    "--multiple-node-comparison-theories": ["SNC", "MNC"],
    "--arithmetic-complexity-theories": ["BND", "OUTC", "LIN"],
    "--optimised-disjunctive-reasoning": ["false"],
    "--serialise-assignments": ["false"],
}
FLAGS = (
    "--vnnlib-versions",
    "--onnx-opset-versions",
    "--onnx-operators",
    *_FIXED,
)


def supports(flag: Annotated[str, typer.Argument(help=f"One of {', '.join(FLAGS)}.")]) -> None:
    """Say which queries and models can be verified, one item a line."""
    print(*_lines(flag), sep="\n")


def _lines(flag: str) -> Iterable[object]:
    if flag not in FLAGS:
        raise InputError(f"supports has no flag {flag!r}; choose from {', '.join(FLAGS)}")
    if flag in _FIXED:
        return _FIXED[flag]
    if flag == "--vnnlib-versions":
        from tightmax.readers.vnnlib import VERSIONS

        return VERSIONS[0], VERSIONS[-1]

    from tightmax.readers.onnx import support

    if flag == "--onnx-opset-versions":
        return min(support.OPSETS), max(support.OPSETS)
    from tightmax.readers.onnx.interpreter import supported_names

    return sorted(supported_names() - support.ON_CONSTANTS_ONLY)
