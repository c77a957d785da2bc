"""A result in the words and formats of the VNN-LIB standard and of VNN-COMP."""

import numpy as np

from tightmax.core.properties import Property
from tightmax.core.results import Result, Verdict


def answer(result: Result) -> str:
    """`sat`, `unsat`, `unknown` or `timed-out`. A query states the unsafe set: unsat is safe."""
    if result.verdict == Verdict.UNKNOWN:
        return "timed-out" if result.timed_out else "unknown"
    return "unsat" if result.verdict == Verdict.PROVED else "sat"


def standard_answer(result: Result, spec: Property | None) -> str:
    """The answer and, after `sat`, each variable's header and values."""
    lines = [answer(result)]
    if spec and result.verdict == Verdict.REFUTED:
        for variable, values in ((spec.input, result.counterexample), (spec.output, result.output)):
            shape = ",".join(map(str, variable.shape))
            lines += [f"{variable.name} {variable.element_type} [{shape}]", *_decimals(values)]
    return "\n".join(lines) + "\n"


def competition_answer(result: Result, spec: Property | None) -> str:
    """The content of a VNN-COMP result file."""
    if answer(result) == "timed-out":
        return "timeout\n"
    if not spec or spec.version != "1.0" or result.verdict != Verdict.REFUTED:
        return standard_answer(result, spec)
    pairs = [
        f"({name}_{index} {value})"
        for name, values in (("X", result.counterexample), ("Y", result.output))
        for index, value in enumerate(_decimals(values))
    ]
    return "sat\n(" + "\n ".join(pairs) + ")\n"


def _decimals(values: np.ndarray | None) -> list[str]:
    """Plain decimals that read back as the same numbers, in float64 or the model's own type."""
    flat = np.asarray(values, dtype=np.float64).ravel()
    return [np.format_float_positional(value, trim="0") for value in flat]
