"""Checks a loaded graph against the model's own runtime."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tightmax import ops
from tightmax.core.budget import Budget
from tightmax.core.graph import Graph, Network
from tightmax.core.options import Deadline
from tightmax.core.sets import InputSet
from tightmax.core.settings import exact_subnormals
from tightmax.errors import UnsupportedError
from tightmax.graph.extension import pieces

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
_NEVER = Deadline()


class MismatchError(UnsupportedError):
    """The model runs, but does not compute what was read from it."""


@dataclass(frozen=True)
class Difference:
    """An input at which the model's output is further from the graph's than rounding explains."""

    point: Tensor
    ours: float
    theirs: float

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


def check_region(network: Network, *regions: InputSet, deadline: Deadline = _NEVER) -> None:
    check(network, *map(landmarks, regions), deadline=deadline)


def check(network: Network, *groups: Tensor, deadline: Deadline = _NEVER) -> None:
    for difference in filter(None, mismatches(network, groups, deadline)):
        raise MismatchError(f"{difference}")


@torch.no_grad()
def landmarks(region: InputSet) -> Tensor:
    """The centre, the lowest and the highest corner, and two opposite corners at random."""
    centre = region.project(region.centre[None])
    slope = centre.new_tensor(np.random.default_rng(0).normal(size=centre.shape))
    slopes = torch.cat([torch.ones_like(slope), slope])
    return torch.cat([centre, region.minimiser(torch.cat([slopes, -slopes]))])


def mismatches(
    network: Network, groups: Sequence[Tensor], deadline: Deadline = _NEVER
) -> Iterator[Difference | None]:
    """For each group of inputs, such as a region's landmarks, its first difference or None.

    Inputs are taken as near as the model's type has them. `OutOfTime` is raised between
    evaluations: what was yielded by then stands, and nothing is known of the other groups.
    """
    with np.errstate(over="ignore"):
        typed = [points.detach().cpu().numpy().astype(network.dtype) for points in groups]
    distinct = [{x.tobytes(): x for x in points if np.isfinite(x).all()} for points in typed]
    inputs = np.array([x for points in distinct for x in points.values()], np.float64)
    batches = pieces(network.graph, torch.from_numpy(inputs))
    outcomes = (found for batch in batches for found in _compare(network, batch, deadline))
    for points in distinct:
        yield next(filter(None, [next(outcomes) for _ in points]), None)


def _compare(network: Network, points: Tensor, deadline: Deadline) -> list[Difference | None]:
    theirs = np.empty((len(points), *network.output_shape))
    for index, x in enumerate(points.numpy().astype(network.dtype)):
        deadline.check()
        output = np.array(network.original(np.asarray(x)), dtype=np.float64)
        if output.shape != network.output_shape:
            raise MismatchError(
                f"the model's own output has shape {list(output.shape)}, but it was read as "
                f"{list(network.output_shape)}"
            )
        theirs[index] = output
    return _differences(network, points, torch.from_numpy(theirs).view(len(points), -1), deadline)


@exact_subnormals()
@torch.no_grad()
def _differences(
    network: Network, points: Tensor, theirs: Tensor, deadline: Deadline
) -> list[Difference | None]:
    """Each output is judged alone, so that a large one hides nothing."""
    budget, limits = Budget(deadline=deadline), torch.finfo(network.coarsest)
    with budget.watch_pass(network.graph):
        ours = network.graph.evaluate(points).reshape_as(theirs)
    # Even a float64 model has constants and kernels that are good to float32 only.
    precision = max(limits.eps, torch.finfo(torch.float32).eps)
    room = _ROOM if limits.bits > 16 else _ROOM_IN_16_BITS
    # Where the graph has no value, no bound is found either.
    defined, sizes = ours.isfinite(), ours.abs().nan_to_num(0, 0, 0)
    sizes = sizes.maximum(sizes.amax(1, keepdim=True).clamp(max=1))
    excess = (ours - theirs).abs() - room * precision * sizes
    unexplained, graph = defined & ~(excess <= 0), network.stepwise or network.graph
    for seed in range(_SIMULATIONS):
        if not len(left := unexplained.any(1).nonzero()[:, 0]):
            break
        for rows in pieces(graph, left):
            with budget.watch_pass(graph):
                noisy = _noisy(graph, points[rows], _EXCESS * precision, limits, seed)
            reach = room / _EXCESS * (noisy - ours[rows]).abs()
            unexplained[rows] &= noisy.isfinite() & ~(excess[rows] <= reach)
    shown = excess.where(unexplained, 0).nan_to_num(torch.inf).argmax(1).tolist()
    return [
        Difference(points[i], float(ours[i, shown[i]]), float(theirs[i, shown[i]])) if bad else None
        for i, bad in enumerate(unexplained.any(1).tolist())
    ]


def _noisy(graph: Graph, batch: Tensor, precision: float, limits: torch.finfo, seed: int) -> Tensor:
    """Flat outputs when each step errs, underflows and overflows as it might in the model."""
    random, values = torch.Generator().manual_seed(seed // 2), [batch]
    for node in graph.nodes:
        inputs = [values[index] for index in node.inputs]
        value = node.op.evaluate(*inputs)
        if (size := _size_of_terms(node.op, inputs, value, limits)) is not None:
            noise = torch.randn(node.shape, generator=random, dtype=torch.float32) * (-1) ** seed
            # Subnormal numbers may be flushed, but not those of a 16-bit type.
            floor = limits.tiny if limits.bits == 16 else limits.tiny / limits.eps
            drift = 1 if limits.bits == 16 else max(_terms(node.op, inputs) / _SHORT_SUM, 1)
            value = value + (drift * size + floor) * precision * noise
            value = torch.where(size > limits.max, value * torch.inf, value)
        values.append(value)
    return values[-1].reshape(len(batch), -1)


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
