"""From a VNN-LIB file to a `Property`."""

import gc
import math
import os

from tightmax.core.properties import Inequality, Property
from tightmax.errors import UnsupportedError
from tightmax.readers.files import MEGABYTE, PathLike, read_text
from tightmax.readers.vnnlib.cases import gather
from tightmax.readers.vnnlib.declarations import Declarations
from tightmax.readers.vnnlib.formulas import Bound, Expander, Formula
from tightmax.readers.vnnlib.syntax import Expression, Fault, parse, quote

VERSIONS = ("1.0", "2.0")
MAX_BYTES = 64 * MEGABYTE

# SMT-LIB commands that generators leave in their files. None changes what a query means.
_IGNORED = ("set-logic", "set-info", "set-option", "check-sat", "get-model", "exit")


def read_property(path: PathLike) -> Property:
    """Read a VNN-LIB 1.0 or 2.0 file, gzipped or not. Numbers keep their exact decimal value."""
    return parse_property(read_text(path, MAX_BYTES), os.fspath(path))


def parse_property(text: str, source: str = "<text>") -> Property:
    """Read VNN-LIB from a string. `source` names it in messages."""
    collecting = gc.isenabled()
    gc.disable()  # it would walk the growing tree again and again, and the tree has no cycles
    try:
        return _interpret(parse(text), source)
    except Fault as fault:
        raise fault.located(source, text) from None
    finally:
        if collecting:
            gc.enable()


def _interpret(commands: list[Expression], source: str) -> Property:
    if not commands:
        raise Fault(None, "the file has no declarations or assertions")
    names = Declarations()
    expander = Expander(names)
    common: list[Bound] = []
    others: list[Formula] = []
    for command in commands:
        head = command.head
        if head == "assert":
            if len(command) != 2:
                raise Fault(command.start, "assert takes exactly one formula")
            formula = expander.expand(command[1], command)
            if len(formula) != 1:
                others.append(formula)
                continue
            # Bounds that always hold stay out of the expansion, which would copy them many times.
            for atom in formula[0]:
                if isinstance(atom, Inequality):
                    others.append([(atom,)])
                else:
                    common.append(atom)
        elif head == "declare-const":
            names.declare_const(command)
        elif head == "declare-network":
            names.declare_network(command)
        elif head == "vnnlib-version":
            if len(command) != 2 or command[1] not in [f"<{version}>" for version in VERSIONS]:
                raise Fault(command.start, "the version must be <1.0> or <2.0>", UnsupportedError)
        elif head not in _IGNORED:
            raise Fault(command.start, f"unknown command {quote(command)}")

    x, y = names.variables()
    cases = gather(common, expander.all_of(others, None), math.prod(x.shape), names)
    if cases and not expander.mentions_output:
        raise Fault(None, "no assertion constrains an output; is the file cut short?")
    notes = []
    if not cases:
        notes.append(
            "The input region is empty: the assertions contradict each other, "
            "so the verdict says nothing about the network."
        )
    if types := sorted({x.element_type, y.element_type} - {"real"}):
        notes.append(
            f"The file declares {' and '.join(types)}, but a proof is over the real numbers: "
            "it does not cover the rounding of a floating-point run."
        )
    version = "1.0" if names.network is None else "2.0"
    return Property(cases, x, y, source, version, names.network, tuple(notes))
