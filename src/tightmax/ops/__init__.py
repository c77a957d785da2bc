"""The operators of the graph. `REGISTRY` enrols each one in the soundness tests and the docs."""

from tightmax.ops.affine import Centre, Conv, Dense, Scale, Shift
from tightmax.ops.base import LinearOp as LinearOp
from tightmax.ops.base import Op
from tightmax.ops.curves import (
    Erf,
    Exp,
    Gelu,
    GeluTanh,
    Log,
    Reciprocal,
    Sigmoid,
    Silu,
    Softplus,
    Sqrt,
    Square,
    Tanh,
)
from tightmax.ops.movement import Add, Gather, Permute, Reshape, Scatter, Sum
from tightmax.ops.nonlinear import NonlinearOp as NonlinearOp
from tightmax.ops.normalize import Normalize
from tightmax.ops.products import MatMul, Multiply
from tightmax.ops.relu import Relu
from tightmax.ops.softmax.logarithm import LogSoftmax
from tightmax.ops.softmax.operator import Softmax

REGISTRY: tuple[type[Op], ...] = (
    *(Reshape, Permute, Gather, Scatter, Sum, Add),
    *(Shift, Scale, Dense, Centre, Conv),
    *(Relu, Sigmoid, Tanh, Erf, Gelu, GeluTanh, Silu, Softplus),
    *(Exp, Log, Sqrt, Reciprocal, Square),
    *(Multiply, MatMul, Softmax, LogSoftmax, Normalize),
)
