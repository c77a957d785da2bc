"""The softmax relaxations by name."""

from collections.abc import Callable
from enum import StrEnum

from tightmax.errors import InputError
from tightmax.ops.softmax.centred import Centred
from tightmax.ops.softmax.er import er_planes
from tightmax.ops.softmax.interval import ProbabilityBox
from tightmax.ops.softmax.joint import Joint
from tightmax.ops.softmax.lin import lin_planes
from tightmax.ops.softmax.lse import lse_planes
from tightmax.ops.softmax.planes import Relaxation
from tightmax.ops.softmax.ranges import ScoreRanges
from tightmax.ops.softmax.shi import shi_planes
from tightmax.ops.softmax.vertex import Vertex


class SoftmaxMethod(StrEnum):
    INTERVAL = "interval"
    SHI = "shi"
    LIN = "lin"
    ER = "er"
    LSE = "lse"
    VERTEX = "vertex"
    CENTRED = "centred"
    JOINT = "joint"


_BUILDERS: dict[SoftmaxMethod, Callable[[ScoreRanges], Relaxation]] = {
    SoftmaxMethod.INTERVAL: ProbabilityBox.of,
    SoftmaxMethod.SHI: shi_planes,
    SoftmaxMethod.LIN: lin_planes,
    SoftmaxMethod.ER: er_planes,
    SoftmaxMethod.LSE: lse_planes,
    SoftmaxMethod.VERTEX: Vertex.of,
    SoftmaxMethod.CENTRED: Centred.of,
    SoftmaxMethod.JOINT: Joint.of,
}


def parse_method(name: str) -> SoftmaxMethod:
    try:
        return SoftmaxMethod(name)
    except ValueError:
        choices = ", ".join(SoftmaxMethod)
        raise InputError(f"unknown softmax method {name!r}; choose one of {choices}") from None


def relax(method: SoftmaxMethod, ranges: ScoreRanges) -> Relaxation:
    """Precompute all of a method that does not depend on the weights."""
    return _BUILDERS[method](ranges)
