"""Check a loaded graph against the model's own runtime."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tightmax import ops
from tightmax.core.graph import Graph
from tightmax.errors import UnsupportedError
from tightmax.readers.loaded import LoadedNetwork

# A difference counts as rounding up to this many times what simulated rounding causes.
_ROOM = 64


class MismatchError(UnsupportedError):
    """The model runs, but does not compute what was read from it."""


def check_agreement(network: LoadedNetwork, stepwise: Graph, precision: float) -> None:
    """Refuse a network that differs from its original by more than rounding can explain.

    `stepwise` is the graph before simplification, and `precision` is the machine epsilon of the
    model's coarsest type. Two inputs must disagree, since one can be ill-conditioned by chance.
    """
    random = torch.Generator().manual_seed(0)
    differences = []
    for probe in _probes(network, random):
        x = probe.numpy().astype(network.dtype)
        theirs = torch.tensor(np.asarray(network.original(x), dtype=np.float64))
        if tuple(theirs.shape) != network.output_shape:
            raise MismatchError(
                f"the model's own output has shape {list(theirs.shape)}, but it was read as "
                f"{list(network.output_shape)}"
            )
        if theirs.isnan().any() and (layer := _empty_softmax(network.graph)):
            raise MismatchError(
                f"the model's own output is NaN: the mask of {layer!r} hides a whole row"
            )
        batch = torch.tensor(x, dtype=torch.float64)[None]
        with torch.no_grad():
            ours = network.graph.evaluate(batch)[0]
            comparable = ours.isfinite() & theirs.isfinite()
            if not comparable.any():
                continue
            difference = (ours - theirs)[comparable].abs().max()
            allowed = max(_ROOM * precision, 1e-6) * ours[comparable].abs().max()
            if difference <= allowed:
                return
            noise = torch.stack([_noisy(stepwise, batch, precision, random) for _ in range(4)])
        if not difference > allowed + _ROOM * (noise - ours)[:, comparable].abs().max():
            return
        differences.append(float(difference))
    if len(differences) > 1:
        raise MismatchError(
            f"the graph that was read differs from the model's own output by {max(differences):.3g}"
            ", which is more than rounding explains, so no verdict on it could be trusted"
        )


def _probes(network: LoadedNetwork, random: torch.Generator) -> Iterator[Tensor]:
    shape = network.input_shape
    yield torch.randn(shape, generator=random, dtype=torch.float64)
    yield torch.rand(shape, generator=random, dtype=torch.float64)
    if network.example is None:
        yield torch.rand(shape, generator=random, dtype=torch.float64) / 8
    else:
        yield network.example.detach().cpu().double()


def _empty_softmax(graph: Graph) -> str | None:
    for node in graph.nodes:
        keep = node.op.keep if isinstance(node.op, ops.Softmax) else None
        if keep is not None and not keep.any(-1).all():
            return node.name
    return None


def _noisy(graph: Graph, batch: Tensor, precision: float, random: torch.Generator) -> Tensor:
    """The output when each step errs as it might in the model's own precision."""
    values = [batch]
    for node in graph.nodes:
        value = node.op.evaluate(*(values[index] for index in node.inputs))
        size = value.abs()
        if isinstance(node.op, ops.Dense | ops.Conv):
            size = node.op.absolute(values[node.inputs[0]].abs())
        elif isinstance(node.op, ops.Sigmoid | ops.Softplus | ops.Gelu | ops.GeluTanh | ops.Silu):
            size = size + 1  # Runtimes approximate these to an absolute error.
        noise = torch.randn(value.shape, generator=random, dtype=torch.float64)
        values.append(value + (size + precision**5) * precision * noise)
    return values[-1][0]
