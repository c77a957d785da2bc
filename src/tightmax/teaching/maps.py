"""The maps onto the simplex by name, with what is needed to show them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tightmax import simplex
from tightmax.errors import InputError
from tightmax.simplex import weights


@dataclass(frozen=True)
class _Kind:
    formula: str
    # A map of the form g(x)/Σg(x) has its g here, as a function of the map's options.
    weight: Callable[..., weights.Weight] | None = None
    options: dict[str, float] = field(default_factory=dict)


_KINDS = {
    "softmax": _Kind("exp(x) / sum"),
    "sparsemax": _Kind("max(x - tau, 0), with tau such that the sum is 1"),
    "entmax": _Kind(
        "max((alpha-1) x - tau, 0) ^ (1/(alpha-1)), with tau such that the sum is 1",
        options={"alpha": 1.5},
    ),
    "stablemax": _Kind(
        "g(x) / sum, with g = 1 + x for x >= 0 and 1/(1 - x) below", lambda: weights.STABLE
    ),
    "sigsoftmax": _Kind("g(x) / sum, with g = exp(x) sigmoid(x)", lambda: weights.SIGMOID_EXP),
    "taylor_softmax": _Kind(
        "g(x) / sum, with g the Taylor polynomial of exp", weights.taylor, {"order": 2}
    ),
    "spherical_softmax": _Kind("g(x) / sum, with g = x^2 + eps", weights.spherical, {"eps": 1e-6}),
}
MAP_NAMES = tuple(_KINDS)


@dataclass(frozen=True)
class Map:
    """One map, with its temperature and its own options set."""

    name: str
    temperature: float
    options: dict[str, Any]

    @classmethod
    def named(cls, name: Any = "softmax", temperature: float = 1.0, **options: Any) -> Map:
        """`name` may be the map's function, or leave off `_softmax`. Options of None are unset."""
        name = str(getattr(name, "__name__", name)).lower().replace("-", "_")
        name = f"{name}_softmax" if f"{name}_softmax" in _KINDS else name
        if name not in _KINDS:
            raise InputError(f"unknown map {name!r}; choose one of {', '.join(_KINDS)}")
        given = {key: value for key, value in options.items() if value is not None}
        for key in given.keys() - _KINDS[name].options.keys():
            owner = next((other for other, kind in _KINDS.items() if key in kind.options), None)
            raise InputError(f"{key} is an option of {owner or 'no map'}, but the map is {name}")
        chosen = cls(name, temperature, _KINDS[name].options | given)
        chosen([0.0])  # the map itself checks the values
        return chosen

    def __call__(self, x: Any) -> np.ndarray:
        return getattr(simplex, self.name)(x, temperature=self.temperature, **self.options)

    def __str__(self) -> str:
        settings = {"temperature": self.temperature} if self.temperature != 1 else {}
        listed = ", ".join(f"{key} {value:g}" for key, value in (self.options | settings).items())
        return f"{self.name} ({listed})" if listed else self.name

    @property
    def formula(self) -> str:
        return _KINDS[self.name].formula

    @property
    def ignores_shifts(self) -> bool:
        return _KINDS[self.name].weight is None

    def gradient(self, x: Any) -> np.ndarray:
        """The Frobenius norm of the Jacobian, for each row of `x`."""
        return simplex.saturation(x, self.name, temperature=self.temperature, **self.options).gain

    def log_weights(self, x: np.ndarray) -> np.ndarray | None:
        """log g(x/temperature), or None for a map that subtracts a threshold instead."""
        scores = simplex.scores.read_scores(x, -1, self.temperature, None)
        if weight := _KINDS[self.name].weight:
            return weights.log_weights(weight(**self.options), scores).values
        with scores.quietly():
            return x / self.temperature if self.name == "softmax" else None
