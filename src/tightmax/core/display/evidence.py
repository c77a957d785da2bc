"""Choosing and arranging what a report shows of margins, slack, attention and a counterexample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_ROWS = 30
MAX_HEADS = 8  # in each layer
MAX_CELLS = 1_000_000  # in all heads together
MAX_SIDE = 1024
MAX_LISTED = 200_000


def closest(margins: Sequence[Any]) -> list[Any]:
    """The ways of failing that come nearest: those that were reached, then the lowest bounds.

    The one on which the attack got lowest is always among them.
    """
    rows = sorted(margins, key=lambda m: (min(m.attacked, 0), m.certified))
    lowest = min(rows, key=lambda m: m.attacked)
    return rows[:MAX_ROWS] if lowest in rows[:MAX_ROWS] else [*rows[: MAX_ROWS - 1], lowest]


def outcome(item: Any) -> str:
    """What became of one input whose accuracy was certified."""
    if item.certified == 1:
        return "proved"
    return "wrong" if item.clean == 0 else "refuted" if item.attacked == 0 else "unknown"


def by_operator(slack: Sequence[Any]) -> list[tuple[str, float]]:
    totals: dict[str, float] = {}
    for entry in slack:
        totals[entry.operator] = totals.get(entry.operator, 0.0) + entry.amount
    return sorted(totals.items(), key=lambda pair: -pair[1])


def by_layer(slack: Sequence[Any]) -> list[Any]:
    """The layers that lose most, in the order of the graph."""
    largest = sorted(range(len(slack)), key=lambda index: -slack[index].amount)[:MAX_ROWS]
    return [slack[index] for index in sorted(largest)]


@dataclass(frozen=True, eq=False)
class Head:
    """The certified range of one matrix of attention weights."""

    number: int
    lower: np.ndarray
    upper: np.ndarray


def heads(layers: Sequence[Any]) -> list[tuple[str, int, list[Head]]]:
    """Each layer's name, its number of heads, and the widest heads that there is room for."""
    found, room = [], MAX_CELLS // max(len(layers), 1)
    for layer in layers:
        shape = np.atleast_2d(layer.lower).shape[-2:]
        lower, upper = (np.reshape(end, (-1, *shape)) for end in (layer.lower, layer.upper))
        count = min(MAX_HEADS, room // math.prod(shape))
        widest = np.argsort((lower - upper).mean(axis=(1, 2)), kind="stable")[:count]
        chosen = [Head(int(n), lower[n], upper[n]) for n in sorted(widest)]
        found.append((layer.layer, len(lower), chosen))
    return found


def as_picture(values: np.ndarray) -> np.ndarray | None:
    """(rows, columns) or (rows, columns, 3), if the array can be laid out so."""
    values = np.squeeze(values).astype(float)
    side = math.isqrt(values.size)
    if values.ndim == 1 and side >= 8 and side**2 == values.size:
        values = values.reshape(side, side)
    elif values.ndim == 3 and values.shape[0] == 3:
        values = np.moveaxis(values, 0, -1)
    fits = values.ndim == 2 or (values.ndim == 3 and values.shape[2] == 3)
    return values if fits and max(values.shape) <= MAX_SIDE and values.size > 16 else None


def strongest_channel(change: np.ndarray) -> np.ndarray:
    """At each pixel, the change of the colour channel that moved most."""
    if change.ndim == 2:
        return change
    return np.take_along_axis(change, np.abs(change).argmax(-1)[..., None], -1)[..., 0]


def largest(values: np.ndarray, count: int) -> list[int]:
    """Flat positions: all of them if they are few, else those of the largest values."""
    flat = np.ravel(values)
    order = np.arange(flat.size) if flat.size <= count else np.argsort(-flat, kind="stable")
    return order[:count].tolist()


def listing(values: np.ndarray) -> str | None:
    """Every value, with the digits that read back exactly."""
    return str(np.ravel(values).tolist()) if values.size <= MAX_LISTED else None
