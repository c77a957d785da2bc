"""Finding the operators that are better bounded together. See `ops.deferred_errors`."""

from dataclasses import dataclass

from torch import Tensor

from tightmax.core.graph import Graph
from tightmax.ops import Dense, Multiply, Scale, Shift
from tightmax.ops.curves import Curve
from tightmax.ops.elementwise import Elementwise


@dataclass(frozen=True, eq=False)
class Fusion:
    """Wide layers whose one reader is a matrix that narrows their rows, by the value they make.

    Before a smooth one, each row also has an outline: one ball, which is drawn on the narrow side
    of the matrix that feeds it. `outlined` maps each value from there on to the one that it is
    drawn around, or to None where it is only carried on.
    """

    matrices: dict[int, Tensor]
    outlined: dict[int, int | None]

    @classmethod
    def of(cls, graph: Graph) -> Fusion:
        found = cls({}, {})
        for value, node in enumerate(graph.nodes, 1):
            if isinstance(node.op, Elementwise | Multiply) and len(graph.readers[value]) == 1:
                reader = graph.nodes[graph.readers[value][0] - 1].op
                matrix = reader.weight.value if isinstance(reader, Dense) else None
                if matrix is not None and matrix.dim() == 2 and matrix.shape[1] < len(matrix):
                    found.matrices[value] = matrix
                    if isinstance(node.op, Curve) and node.op.jerk is not None:
                        found.outlined.update(_outline(graph, node.inputs[0]))
        return found


def _outline(graph: Graph, value: int) -> dict[int, int | None]:
    """Back through shifts and scales to the dense layer, if nothing else reads them."""
    path: dict[int, int | None] = {}
    while value and len(graph.readers[value]) == 1:
        node = graph.nodes[value - 1]
        (source, *_) = node.inputs
        if isinstance(node.op, Dense):
            # A layer that narrows may add a deferred error, which its input lacks.
            narrows = node.shape[-1] < graph.shape_of(source)[-1]
            return path | {value: value if narrows else source}
        if not isinstance(node.op, Shift | Scale):
            break
        path[value], value = None, source
    return {}
