"""Softmax step by step, and what the same steps give in each float type."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import groupby
from numbers import Integral
from typing import Any

import numpy as np

from tightmax import simplex
from tightmax.core import numbers
from tightmax.core.display import Displayed
from tightmax.errors import InputError
from tightmax.simplex import definitions
from tightmax.simplex.scores import constant, is_tensor
from tightmax.teaching.maps import Map

FLOAT_TYPES = ("float16", "float32", "float64")


class Outcome(StrEnum):
    CORRECT = "correct"
    INEXACT = "inexact"
    OVERFLOW = "overflow"
    UNDERFLOW = "underflow"


@dataclass(frozen=True, eq=False)
class Trial:
    """exp((x − shift)/T) / sum, with every step rounded to one float type.

    `error` is the largest difference from the true probabilities. `safe_shifts` are the shifts at
    which the sum is finite and its largest term keeps all its digits. They are None if the scores
    themselves do not fit.
    """

    dtype: str
    shift: float
    probabilities: np.ndarray
    outcome: Outcome
    cause: str
    error: float
    safe_shifts: tuple[float, float] | None

    @property
    def verdict(self) -> str:
        return f"{self.outcome}: {self.cause}" if self.cause else str(self.outcome)


@dataclass(frozen=True, eq=False)
class Explanation(Displayed):
    """Every step from scores to probabilities. Arrays have one entry for each class.

    Weights (exponentials, for softmax) are kept as logarithms, since a bad shift takes them past
    float64. Sparse maps have none. `odds` are each probability over the largest.
    """

    map: Map
    labels: tuple[str, ...] = field(repr=False)
    scores: np.ndarray
    shift: float
    shifted: np.ndarray = field(repr=False)
    log_weights: np.ndarray | None = field(repr=False)
    log_sum: float | None = field(repr=False)
    probabilities: np.ndarray
    log_probabilities: np.ndarray = field(repr=False)
    target: int | None = None
    trials: tuple[Trial, ...] = field(default=(), repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False)

    @property
    def odds(self) -> np.ndarray:
        return self.probabilities / (self.probabilities.max() or 1.0)

    @property
    def cross_entropy(self) -> float | None:
        """−log of the target's probability, in nats."""
        return None if self.target is None else 0.0 - float(self.log_probabilities[self.target])

    def shown(self, top: int) -> np.ndarray:
        """All classes in order if they are few. Otherwise the `top` likeliest, and the target."""
        if not isinstance(top, Integral) or top < 1:
            raise InputError(f"top must be a whole number, 1 or more, not {top!r}")
        if len(self.scores) <= top:
            return np.arange(len(self.scores))
        best = np.lexsort((-self.scores, -self.probabilities))[:top]
        return best if self.target is None or self.target in best else np.append(best, self.target)

    def rest(self, top: int) -> tuple[int, float]:
        """How many classes `shown(top)` leaves out, and their total probability."""
        others = np.delete(self.probabilities, self.shown(top))
        return len(others), float(others.sum())

    def introduction(self) -> str:
        shift = numbers.score(self.shift)
        if self.map.name != "softmax":
            shifted = f" The scores are first shifted by M = {shift}." * bool(self.shift)
            return f"{self.map}: p = {self.map.formula}.{shifted}"
        exponent = "x - M" if self.map.temperature == 1 else "(x - M)/T"
        which = ", the largest score" if self.shift == self.scores.max() else ""
        return f"{self.map}: p = exp({exponent}) / sum, with the shift M = {shift}{which}."

    def remarks(self) -> list[str]:
        """What follows the table: the cross-entropy, the effect of a shift, and any notes."""
        lines, peak = [], float(self.scores.max())
        if self.target is not None and (nats := self.cross_entropy) is not None:
            lines.append(
                f"Cross-entropy for class {numbers.printable(self.labels[self.target])}: "
                f"-log {numbers.exponential(-nats)} = {numbers.number(nats)} nats "
                f"({numbers.number(nats / math.log(2))} bits)."
            )
        if self.trials and self.shift != peak:
            change = numbers.exponential((peak - self.shift) / self.map.temperature)
            lines.append(
                f"Against a shift by the largest score, M = {numbers.score(self.shift)} "
                f"multiplies every exp and the sum by {change}. That cancels, so the probabilities "
                "and the odds (each probability over the largest) are unchanged."
            )
        return [*lines, *self.notes]

    def trial_groups(self) -> dict[str, list[Trial]]:
        """The trials of each shift, under a heading."""
        groups = {}
        for shift, trials in groupby(self.trials, lambda trial: trial.shift):
            name = f"Shifted by {numbers.score(shift)}" if shift else "Unshifted"
            groups[name + ", the largest score" * bool(shift == self.scores.max())] = list(trials)
        return groups


def explain(
    scores: Any,
    labels: Sequence[Any] | None = None,
    *,
    shift: float | None = None,
    temperature: float = 1.0,
    target: int | str | None = None,
    map: Any = "softmax",
    **options: Any,
) -> Explanation:
    """Work through one row of scores. `target` is a label or a position, counted from 0.

    `shift` is subtracted from the scores first. By default softmax subtracts the largest, and the
    other maps nothing. `options` are the map's own: alpha, order or eps.
    """
    x, chosen = as_row(scores), Map.named(map, temperature, **options)
    names = as_labels(labels, len(x))
    if shift is not None and not math.isfinite(shift):
        raise InputError(f"the shift must be a finite number, not {shift}")
    is_softmax, peak = chosen.name == "softmax", float(x.max())
    if shift is None or (is_softmax and math.isinf(peak)):
        shift = peak if is_softmax else 0.0
    with np.errstate(all="ignore"):
        shifted = definitions.shifted(x, np.array(shift), 1.0, np)
        # Subtracting a huge shift would round the scores away, so it is skipped where it cancels.
        p = chosen(x if chosen.ignores_shifts else shifted)
        log_w = chosen.log_weights(shifted)
        if is_softmax:
            log_p = simplex.log_softmax(x, temperature=temperature)
        else:
            log_p = np.log(p) if log_w is None else simplex.log_softmax(log_w)
    shifts = dict.fromkeys((0.0, shift, peak)) if is_softmax and math.isfinite(peak) else ()
    return Explanation(
        chosen,
        names,
        x,
        float(shift),
        shifted,
        log_w,
        None if log_w is None else float(simplex.logsumexp(log_w)),
        p,
        log_p,
        None if target is None else _position(target, names),
        tuple(_trial(x, p, m, temperature, dtype) for m in shifts for dtype in FLOAT_TYPES),
        _notes(x, p, chosen, shift),
    )


def as_row(scores: Any) -> np.ndarray:
    """A list, array or tensor as one row of float64 scores."""
    try:
        values = np.asarray(constant(scores).tolist() if is_tensor(scores) else scores, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"the scores must be numbers: {error}") from None
    if not values.size or values.squeeze().ndim > 1:
        raise InputError(f"expected one row of scores, not an array of shape {values.shape}")
    if np.isnan(values).any():
        raise InputError(f"score {np.isnan(values).argmax()} is NaN")
    return values.ravel()


def as_labels(labels: Sequence[Any] | None, count: int) -> tuple[str, ...]:
    """A name for each class: its position, unless labels are given."""
    if labels is not None and len(labels) != count:
        raise InputError(f"there are {len(labels)} label(s) for {count} score(s)")
    return tuple(map(str, range(count) if labels is None else labels))


def _position(target: int | str, labels: tuple[str, ...]) -> int:
    if isinstance(target, str) and target in labels:
        if labels.count(target) > 1:
            raise InputError(f"several classes are called {target!r}; give a position instead")
        return labels.index(target)
    if str(target) in map(str, range(len(labels))):
        return int(target)
    raise InputError(
        f"the class {target!r} is no label, nor a position from 0 to {len(labels) - 1}"
    )


def _trial(x: np.ndarray, truth: np.ndarray, shift: float, temperature: float, name: str) -> Trial:
    narrow, limits = np.dtype(name).type, np.finfo(name)
    with np.errstate(all="ignore"):
        stored = x.astype(name)
        terms = np.exp((stored - narrow(shift)) / narrow(temperature))
        total = terms.sum()
        p = (terms / total).astype(np.float64)
        spare = simplex.logsumexp(x - x.max(), temperature=temperature) - math.log(limits.max)
        safe = x.max() + temperature * np.array([spare, -math.log(limits.smallest_normal)])
    error, fits = float(np.abs(p - truth).max()), np.isfinite(stored.max())
    if error <= max(16 * float(limits.eps), 1e-5) * truth.max():
        outcome, cause = Outcome.CORRECT, ""
    elif not fits:
        outcome, cause = Outcome.OVERFLOW, "the scores themselves do not fit"
    elif not np.isfinite(total):
        culprit = "the sum" if np.isfinite(terms).all() else "exp"
        outcome, cause = Outcome.OVERFLOW, f"{culprit} passes {limits.max:.2g}"
    elif terms.max() < limits.smallest_normal:
        cause = f"off by {error:.1g}" if total else "every exp rounds to 0"
        outcome = Outcome.UNDERFLOW
    else:
        outcome, cause = Outcome.INEXACT, f"off by {error:.1g}"
    return Trial(name, shift, p, outcome, cause, error, tuple(safe.tolist()) if fits else None)


def _notes(x: np.ndarray, p: np.ndarray, chosen: Map, shift: float) -> tuple[str, ...]:
    notes = []
    if x.max() == math.inf:
        notes.append("Scores of +inf share all the probability.")
    elif x.max() == -math.inf:
        notes.append("Every score is -inf, so every class is masked and none has any probability.")
    elif x.min() == -math.inf:
        notes.append("A score of -inf masks its class: the probability is exactly 0.")
    power = 1.0 if chosen.name == "sparsemax" else chosen.options.get("alpha", 1) - 1
    if power and np.isfinite(x.max()):
        cutoff = x.max() - chosen.temperature * p.max() ** power / power
        notes.append(f"Here a score of {cutoff:.6g} or less gets exactly 0.")
    if shift and not chosen.ignores_shifts:
        change = np.abs(p - chosen(x)).max()
        notes.append(
            f"Unlike softmax, {chosen.name} depends on the shift: "
            f"here it moves a probability by up to {change:.3g}."
        )
    return tuple(notes)
