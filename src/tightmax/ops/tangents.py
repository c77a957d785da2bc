"""Linear maps that linearisations are made of. No graph holds them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.rounding import gamma
from tightmax.ops.base import LinearOp

# A relaxation with a matrix for each row gives way to the output's range past this many entries.
MAX_ROW_MATRIX_ENTRIES = 2**25
# The letters of `matrix @ input`.
LEFT_PRODUCT = ("kj", "ik", "ij")


def has_room_for_matrices(rows: Tensor) -> bool:
    return rows.numel() * rows.shape[-1] <= MAX_ROW_MATRIX_ENTRIES


def identity_for(rows: Tensor) -> Tensor:
    return torch.eye(rows.shape[-1], dtype=rows.dtype, device=rows.device)


@dataclass(frozen=True, eq=False)
class Contraction(LinearOp):
    """An Einstein sum of the input and a matrix, in the letters of each and of the result."""

    mixes = True

    matrix: Tensor
    letters: tuple[str, str, str]

    @classmethod
    def of_rows(cls, matrix: Tensor) -> Contraction:
        """Each row (..., n) times a matrix (..., m, n) of its own."""
        return cls(matrix, ("n", "mn", "m"))

    def _contract(self, batch: Tensor, matrix: Tensor, source: str, target: str) -> Tensor:
        return torch.einsum(f"b...{source},...{self.letters[1]}->b...{target}", batch, matrix)

    def apply(self, *inputs: Tensor) -> Tensor:
        return self._contract(inputs[0], self.matrix, self.letters[0], self.letters[2])

    def transpose(self, weights: Tensor) -> tuple[Tensor, ...]:
        return (self._contract(weights, self.matrix, self.letters[2], self.letters[0]),)

    def absolute(self, *inputs: Tensor) -> Tensor:
        return self._contract(inputs[0], self.matrix.abs(), self.letters[0], self.letters[2])

    def rounding(self, *magnitudes: Tensor) -> Tensor:
        return gamma(max(self.matrix.shape[-2:])) * self.absolute(magnitudes[0][None])[0]


@dataclass(frozen=True, eq=False)
class Stretch(LinearOp):
    """Each row scaled by `along` in the direction of its `unit`, and by `across` in the others."""

    mixes = True

    unit: Tensor
    along: Tensor
    across: Tensor

    def apply(self, *inputs: Tensor) -> Tensor:
        return _scaled_plus_outer(inputs[0], self.across, self.unit, self.along - self.across)

    def transpose(self, weights: Tensor) -> tuple[Tensor, ...]:
        return (self.apply(weights),)

    def absolute(self, *inputs: Tensor) -> Tensor:
        gap = (self.along - self.across).abs()
        return _scaled_plus_outer(inputs[0], self.across.abs(), self.unit.abs(), gap)


def _scaled_plus_outer(batch: Tensor, scale: Tensor, vector: Tensor, gain: Tensor) -> Tensor:
    shares = torch.einsum("b...n,...n->b...", batch, gain * vector)
    return (batch * scale).addcmul_(shares[..., None], vector)
