"""Checks a loaded graph against the model's own runtime."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tightmax import ops
from tightmax.core.graph import Graph, Network
from tightmax.core.sets import InputSet
from tightmax.core.settings import exact_subnormals
from tightmax.errors import UnsupportedError

# A difference counts as rounding up to this many times what simulated rounding causes. Kernels
# for 16-bit types sum in float32, so they stay further below the simulation.
_ROOM, _ROOM_IN_16_BITS = 64, 4
# The simulation errs this many times too much, to reach past the kinks that a run can cross.
_EXCESS = 4
_SIMULATIONS = 16
# In a longer sum of equal terms, the roundings all lean one way and outgrow that room.
_SHORT_SUM = 256
# Runtimes approximate these to an absolute error.
_APPROXIMATED = ops.Sigmoid | ops.Softplus | ops.Gelu | ops.GeluTanh | ops.Silu | ops.LogSoftmax


class MismatchError(UnsupportedError):
    """The model runs, but does not compute what was read from it."""


@dataclass(frozen=True)
class Difference:
    """An input at which the model's output is further from the graph's than its last digits."""

    point: Tensor
    ours: float
    theirs: float
    is_rounding: bool

    def __str__(self) -> str:
        return (
            f"the graph that was read differs from the model's own output ({self.ours:.6g} against "
            f"{self.theirs:.6g}) by more than rounding explains, so nothing can be claimed"
        )


def check_load(network: Network, example: Tensor | None) -> None:
    """Refuse a network that differs from its original at the example or at a random input."""
    random, shape = np.random.default_rng(0), network.input_shape
    normal, large = random.normal(size=(2, *shape))
    arrays = normal, random.uniform(size=shape), 16 * large, -16 * large
    probes = [torch.from_numpy(np.asarray(x)) for x in arrays]
    if example is not None:
        probes.insert(0, example.detach().cpu().double())
    check(network, torch.stack(probes))


def check_region(network: Network, region: InputSet) -> None:
    check(network, landmarks(region))


def check(network: Network, points: Tensor) -> None:
    for difference in differences(network, points):
        if not difference.is_rounding:
            raise MismatchError(f"{difference}")


@torch.no_grad()
def landmarks(region: InputSet) -> Tensor:
    """The centre, the lowest and the highest corner, and two opposite corners at random."""
    centre = region.project(region.centre[None])
    slope = centre.new_tensor(np.random.default_rng(0).normal(size=centre.shape))
    slopes = torch.cat([torch.ones_like(slope), slope])
    return torch.cat([centre, region.minimiser(torch.cat([slopes, -slopes]))])


def differences(network: Network, points: Tensor) -> Iterator[Difference]:
    """Run both at each of a batch of inputs, as near as the model's type has them."""
    with np.errstate(over="ignore"):
        typed = points.detach().cpu().numpy().astype(network.dtype)
    distinct = {x.tobytes(): np.asarray(x) for x in typed if np.isfinite(x).all()}
    for x in distinct.values():
        theirs = torch.from_numpy(np.array(network.original(x), dtype=np.float64))
        if tuple(theirs.shape) != network.output_shape:
            raise MismatchError(
                f"the model's own output has shape {list(theirs.shape)}, but it was read as "
                f"{list(network.output_shape)}"
            )
        if found := _difference(network, torch.from_numpy(x.astype(np.float64)), theirs):
            yield found


@exact_subnormals()
@torch.no_grad()
def _difference(network: Network, point: Tensor, theirs: Tensor) -> Difference | None:
    """Each output is judged alone, so that a large one hides nothing."""
    ours, limits = network.graph.evaluate(point[None])[0], torch.finfo(network.coarsest)
    # Even a float64 model has constants and kernels that are good to float32 only.
    precision = max(limits.eps, torch.finfo(torch.float32).eps)
    room = _ROOM if limits.bits > 16 else _ROOM_IN_16_BITS
    # Where the graph has no value, no bound is found either.
    defined, sizes = ours.isfinite(), ours.abs().nan_to_num(0, 0, 0)
    excess = (ours - theirs).abs() - room * precision * sizes.maximum(sizes.max().clamp(max=1))
    unexplained = defined & ~(excess <= 0)
    if not unexplained.any():
        return None
    for seed in range(_SIMULATIONS):
        shown = int(torch.where(unexplained, excess, 0).nan_to_num(torch.inf).argmax())
        noisy = _noisy(network.stepwise or network.graph, point, _EXCESS * precision, limits, seed)
        unexplained &= noisy.isfinite() & ~(excess <= room / _EXCESS * (noisy - ours).abs())
        if not unexplained.any():
            break
    values = float(ours.flatten()[shown]), float(theirs.flatten()[shown])
    return Difference(point, *values, is_rounding=not unexplained.any())


def _noisy(graph: Graph, point: Tensor, precision: float, limits: torch.finfo, seed: int) -> Tensor:
    """The output when each step errs, underflows and overflows as it might in the model."""
    random, values = torch.Generator().manual_seed(seed // 2), [point[None]]
    for node in graph.nodes:
        inputs = [values[index] for index in node.inputs]
        value = node.op.evaluate(*inputs)
        if (size := _size_of_terms(node.op, inputs, value, limits)) is not None:
            noise = torch.randn(value.shape, generator=random, dtype=torch.float32) * (-1) ** seed
            # Subnormal numbers may be flushed, but not those of a 16-bit type.
            floor = limits.tiny if limits.bits == 16 else limits.tiny / limits.eps
            drift = 1 if limits.bits == 16 else max(_terms(node.op, inputs) / _SHORT_SUM, 1)
            value = value + (drift * size + floor) * precision * noise
            value = torch.where(size > limits.max, value * torch.inf, value)
        values.append(value)
    return values[-1][0]


def _terms(op: object, inputs: list[Tensor]) -> int:
    """The length of the sum behind each entry."""
    match op:
        case ops.Sum():
            return op.size
        case ops.Conv():
            return op.weight.value[0].numel()
    return inputs[0].shape[-1] if isinstance(op, ops.Op) and op.mixes else 1


def _size_of_terms(
    op: object, inputs: list[Tensor], value: Tensor, limits: torch.finfo
) -> Tensor | None:
    """What the rounding of one step is relative to. None if the step only moves values."""
    match op:
        case ops.Reshape() | ops.Permute() | ops.Gather() | ops.Scatter():
            return None
        case ops.Dense() | ops.Conv() | ops.Sum() | ops.Centre():
            return op.absolute(inputs[0].abs())
        case ops.MatMul():
            return op.evaluate(*(x.abs() for x in inputs))
        case ops.Normalize():
            squares = inputs[0].square().sum(-1, keepdim=True)
            is_lost = (squares > max(limits.max, 3e38)) | (squares + op.eps < limits.tiny * 1e3)
            return torch.where(is_lost, torch.inf, value.abs())
    return value.abs() + isinstance(op, _APPROXIMATED)
