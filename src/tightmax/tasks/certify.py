"""Certified accuracy, negative log-likelihood or Brier score over a data set."""

import contextlib
import hashlib
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tightmax.core.options import Deadline, Options
from tightmax.errors import InputError
from tightmax.readers.files import PathLike
from tightmax.readers.tables import check_data, read_data
from tightmax.tasks.batch import Outcomes, execute
from tightmax.tasks.batch.journal import key_of, open_journal
from tightmax.tasks.batch.sources import Source, network
from tightmax.tasks.batch.worker import Failure, Job, attempt
from tightmax.tasks.startup import import_verifier

if TYPE_CHECKING:
    from tightmax.core.graph import Network

# What can be said of each score with no work at all: its worst value and its best.
SCORES = {"accuracy": (0.0, 1.0), "nll": (math.inf, 0.0), "brier": (2.0, 0.0)}
# How long a worker has to answer after its deadline before it is killed.
GRACE_SECONDS = 5.0


@dataclass(frozen=True)
class Item:
    """One input. Its true worst score lies between `certified` and `attacked`."""

    index: int
    label: int
    certified: float
    attacked: float
    clean: float = math.nan
    seconds: float = 0.0
    error: str = ""


@dataclass(frozen=True)
class Certification:
    """Means over the data: proved for the whole of each ball, under attack, and unperturbed."""

    score: str
    certified: float
    attacked: float
    clean: float
    items: tuple[Item, ...] = field(repr=False)

    def __str__(self) -> str:
        accuracy = self.score == "accuracy"
        style, side, other = (".1%", "least", "most") if accuracy else (".4f", "most", "least")
        # Round the guarantee away from the claim.
        scale = 1e3 if accuracy else -1e4
        certified = np.floor(self.certified * scale + 1e-9) / scale + 0.0
        return (
            f"Mean {self.score} over {len(self.items)} inputs\n"
            f"  clean      {self.clean:{style}}\n"
            f"  attacked   {self.attacked:{style}}  (the worst case is at {other} this)\n"
            f"  certified  {certified:{style}}  (the worst case is at {side} this)"
        )

    def _repr_html_(self) -> str:
        from tightmax.visual.report import display

        return display(self)


@dataclass(frozen=True)
class _Question:
    """What is asked of every input."""

    eps: float
    norm: float
    clip: tuple[float, float] | None
    score: str
    timeout: float
    options: Options
    data_name: str
    top_label: int


def certify(
    models: PathLike | Network | Sequence[PathLike | Network],
    data: PathLike | tuple[Any, Any],
    eps: float,
    *,
    norm: float = math.inf,
    clip: tuple[float, float] | None = None,
    score: str = "accuracy",
    timeout: float = 10,
    name: str = "the data",
    out: PathLike | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
    **options: Any,
) -> Certification:
    """Bound the mean worst-case `score` when each input may move by `eps`, staying within `clip`.

    Several `models` are an ensemble, which predicts the mean of their probabilities. `data` is a
    file, or arrays `(x, y)` that messages call `name`. `timeout` is for each input. Models given
    as paths run on all cores or on a Dask `scheduler`, and resume from `out`; loaded ones run in
    this process.
    """
    if isinstance(data, str | os.PathLike):
        name, (x, y) = os.fspath(data), read_data(data)
    else:
        x, y = check_data(*data, source=name)
    clip = None if clip is None else (float(clip[0]), float(clip[1]))
    asked = float(eps), float(norm), clip, score, float(timeout)
    question = _Question(*asked, Options(**options), name, int(y.max()))
    _check(question, x)
    members: list[Any] = list(models) if isinstance(models, list | tuple) else [models]
    if not members:
        raise InputError("certify needs at least one model")
    on_disk = all(isinstance(member, str | os.PathLike) for member in members)
    if not on_disk and (out or jobs or scheduler):
        raise InputError("out, jobs and scheduler need the models as paths to ONNX files")
    sources = tuple(map(Source.of, members)) if on_disk else ()

    method = question.options.softmax, question.options.attack, question.options.branch
    setting = asked, method, [source.digest for source in sources]
    indices = {
        key_of(setting, index, int(y[index]), hashlib.sha256(row.tobytes()).hexdigest()): index
        for index, row in enumerate(x)
    }

    def outcomes_of(left: dict[str, int]) -> Outcomes:
        samples = {key: (question, i, x[i], int(y[i])) for key, i in left.items()}
        if not on_disk:
            return _run_here(samples, members)
        limit = question.timeout + GRACE_SECONDS
        work = {
            k: Job(partial(_score_files, *s), limit, sources, _setup) for k, s in samples.items()
        }
        return execute(work, jobs, scheduler, question.options)

    with open_journal(out, Item, list(indices), lambda item: bool(item.error), overwrite) as log:
        progress(len(log.rows), len(x))
        left = {key: index for key, index in indices.items() if key not in log.rows}
        with contextlib.closing(outcomes_of(left)) as outcomes:
            for key, outcome in outcomes:
                log.add(key, _item(outcome, left[key], int(y[left[key]]), score))
                progress(len(log.rows), len(x))
    return _summary(score, tuple(log.rows[key] for key in indices))


def _check(question: _Question, x: np.ndarray) -> None:
    Deadline.after(question.timeout)  # refuses a negative or NaN timeout
    if question.score not in SCORES:
        raise InputError(f"score must be one of {', '.join(SCORES)}, not {question.score!r}")
    if not 0 <= question.eps < math.inf:
        raise InputError(f"eps must be a finite number, zero or more, not {question.eps}")
    if question.norm not in (1, 2, math.inf):
        raise InputError(f"norm must be 1, 2 or inf, not {question.norm:g}")
    low, high = question.clip or (-math.inf, math.inf)
    if not low <= high:
        raise InputError(f"clip needs its lower end first, not {low:g} and {high:g}")
    if (outside := (x < low) | (x > high)).any():
        place = np.unravel_index(outside.argmax(), x.shape)
        raise InputError(
            f"{question.data_name}: input {place[0]} has the value {x[place]}, outside the clip "
            f"range [{low:g}, {high:g}]; scale the data as the model expects it"
        )


def _item(outcome: object, index: int, label: int, score: str) -> Item:
    """Bad input is the same for every item, so it ends the run. Other failures prove nothing."""
    if isinstance(outcome, Item):
        return outcome
    assert isinstance(outcome, Failure)
    if outcome.bad_input:
        raise InputError(outcome.reason)
    return Item(index, label, *SCORES[score], seconds=outcome.seconds, error=outcome.reason)


def _summary(score: str, items: tuple[Item, ...]) -> Certification:
    clean = [item.clean for item in items if not math.isnan(item.clean)]
    return Certification(
        score,
        statistics.fmean(item.certified for item in items),
        statistics.fmean(item.attacked for item in items),
        statistics.fmean(clean or [math.nan]),
        items,
    )


def _run_here(samples: dict[str, Any], members: list[Any]) -> Outcomes:
    from tightmax.readers import load

    nets = [load(m) if isinstance(m, str | os.PathLike) else m for m in members]
    for key, sample in samples.items():
        yield key, attempt(partial(_score, nets, *sample))


def _setup(*sources: Source) -> None:
    import_verifier()
    for source in sources:
        network(source)


def _score_files(
    question: _Question, index: int, x: np.ndarray, label: int, *sources: Source
) -> Item:
    return _score([network(source) for source in sources], question, index, x, label)


def _score(
    nets: Sequence[Network], question: _Question, index: int, x: np.ndarray, label: int
) -> Item:
    from tightmax.core.regions import Ball
    from tightmax.tasks.scores import worst_score

    started = time.monotonic()
    x = _fitted(x, nets[0], question)
    ball = Ball(x, question.eps, norm=question.norm, axis=None, clip=question.clip)
    options = vars(question.options)
    found = worst_score(nets, ball, label, question.score, timeout=question.timeout, **options)
    values = float(found.certified), float(found.attacked), float(found.clean)
    return Item(index, label, *values, round(time.monotonic() - started, 3))


def _fitted(x: np.ndarray, net: Network, question: _Question) -> np.ndarray:
    """`x` in the model's shape. Axes are added, dropped or flattened, but never reordered."""
    given, wanted = ([size for size in s if size != 1] for s in (x.shape, net.input_shape))
    if x.size != math.prod(wanted) or (given != wanted and min(len(given), len(wanted)) > 1):
        raise InputError(
            f"{question.data_name}: each input has shape {list(x.shape)}, "
            f"but {net.name} takes {list(net.input_shape)}"
        )
    if question.top_label >= (classes := math.prod(net.output_shape)):
        raise InputError(
            f"{question.data_name}: there is a label {question.top_label}, "
            f"but the classes of {net.name} are 0 to {classes - 1}"
        )
    return x.reshape(net.input_shape)
