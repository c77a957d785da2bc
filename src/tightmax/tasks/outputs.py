"""Whether a classifier's outputs are logits, probabilities or log-probabilities."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tightmax import ops
from tightmax.core.graph import Graph, Network
from tightmax.core.settings import standard_settings
from tightmax.errors import InputError
from tightmax.graph.extension import Extension, split_head

# A model is tried on this many inputs, and on each again with noise of these multiples of its size.
SAMPLES, NOISE = 16, (0.1, 3.0, 100.0)
# Clipped probabilities miss a sum of 1 by up to `ROUGHLY`, and rounded ones by up to `EXACTLY`.
ROUGHLY, EXACTLY = 1e-2, 1e-9


@dataclass(frozen=True)
class Classifier:
    """A network, and the `kind` of its outputs."""

    net: Network
    kind: str

    @property
    def logits(self) -> Graph | None:
        """The graph whose softmax is the probabilities, if there is one."""
        before, head = split_head(self.net.graph)
        if isinstance(head, ops.Softmax if self.kind == "probabilities" else ops.LogSoftmax):
            return before
        return self.net.graph if self.kind == "logits" else None

    def add_probabilities(self, built: Extension) -> int:
        """As a vector."""
        if (logits := self.logits) is not None:
            return built.add(ops.Softmax(), built.reshape(built.include(logits), -1))
        output = built.reshape(built.include(self.net.graph), -1)
        return output if self.kind == "probabilities" else built.add(ops.Exp(), output)

    def probabilities_of(self, outputs: np.ndarray) -> Tensor:
        output = torch.tensor(outputs).double().flatten()
        if self.kind == "logits":
            return output.softmax(0)
        return output if self.kind == "probabilities" else output.exp()


def kind_by_last_layer(net: Network) -> str:
    return "probabilities" if isinstance(split_head(net.graph)[1], ops.Softmax) else "logits"


@standard_settings()
@torch.no_grad()
def kind_of(net: Network, data: np.ndarray, stated: str | None = None) -> str:
    """The `stated` kind if it fits the outputs on `data`, or else the kind that they show.

    Probabilities can be made in countless ways, but they remain probabilities however far the
    input moves, and logits do not. Outputs that show only some of the signs raise an error.
    """
    if stated == "logits" or (stated is None and split_head(net.graph)[1]):
        return stated or kind_by_last_layer(net)
    x = data[np.linspace(0, len(data) - 1, SAMPLES).round().astype(int)].astype(np.float64)
    near = _outputs(net, x)
    if stated:
        if not _in_unit_range(near if stated == "probabilities" else np.exp(near.clip(max=1))):
            span = f"{near.min():.3g} to {near.max():.3g}"
            raise InputError(f"the outputs of {net.name} run from {span}, so they are not {stated}")
        return stated
    noise = np.random.default_rng(0).normal(size=x.shape) * max(np.abs(x).max(), 1)
    seen = np.concatenate([near, *(_outputs(net, x + scale * noise) for scale in NOISE)])
    exponentials = np.exp(seen.clip(max=1))
    if _sum_to_one(exponentials, EXACTLY):
        return "logits"  # their softmax is their exponential
    if _sum_to_one(exponentials, ROUGHLY):
        return "log-probabilities"
    if _sum_to_one(seen, ROUGHLY):
        return "probabilities"
    fractional = ((near > 0) & (near < 1)).any()
    # Logits may stay between 0 and 1 by chance, but they do not stop just at 0.
    stops_at_zero = _in_unit_range(seen) and seen.min() <= ROUGHLY
    if (fractional and (stops_at_zero or _sum_to_one(near, ROUGHLY))) or (
        _are_confined(seen) and not _ends_in_signed_weights(net.graph)
    ):
        raise InputError(
            f"cannot tell whether the outputs of {net.name} are logits or probabilities: they run "
            f"from {seen.min():.3g} to {seen.max():.3g}, but are not always a distribution. Say "
            "which with --outputs (outputs= in Python): logits to apply softmax to them, or "
            "probabilities or log-probabilities to score them as they are"
        )
    return "logits"


def _outputs(net: Network, inputs: np.ndarray) -> np.ndarray:
    """A row for each input on which the graph is defined."""
    batches = torch.from_numpy(inputs).reshape(len(inputs), 1, *net.input_shape)
    rows = np.stack([net.graph.evaluate(batch).flatten().numpy() for batch in batches])
    return rows[(rows < np.inf).all(axis=1)]


def _in_unit_range(rows: np.ndarray) -> bool:
    return bool(((rows >= -ROUGHLY) & (rows <= 1 + ROUGHLY)).all())


def _sum_to_one(rows: np.ndarray, tolerance: float) -> bool:
    return _in_unit_range(rows) and bool((np.abs(rows.sum(axis=1) - 1) <= tolerance).all())


def _are_confined(rows: np.ndarray) -> bool:
    """As are separate sigmoids or a part of a softmax, their logarithms, and percentages."""
    multiple = rows.sum(axis=1).max()
    shares = multiple > 0 and _sum_to_one(rows / multiple, ROUGHLY)
    return shares or _in_unit_range(rows) or bool((rows <= ROUGHLY).all())


def _ends_in_signed_weights(graph: Graph) -> bool:
    """The usual last layer of logits, whose outputs can stay in any range by chance."""
    for node in reversed(graph.nodes):
        if isinstance(node.op, ops.Dense | ops.Conv):
            return bool(node.op.weight.value.min() < 0 < node.op.weight.value.max())
        if not isinstance(node.op, ops.Shift | ops.Scale | ops.Reshape):
            break
    return False
