"""Certified accuracy, negative log-likelihood or Brier score over a data set."""

import contextlib
import hashlib
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import batched
from typing import TYPE_CHECKING, Any

import numpy as np

from tightmax.core.display import Displayed
from tightmax.core.machine import available_cores
from tightmax.core.options import Deadline, Options
from tightmax.errors import InputError, TightmaxError
from tightmax.readers.files import PathLike
from tightmax.readers.pixels import check_scale
from tightmax.readers.selection import Selection
from tightmax.readers.tables import check_data, read_data
from tightmax.tasks.batch import Outcomes, execute
from tightmax.tasks.batch.agenda import Agenda
from tightmax.tasks.batch.journal import key_of, open_journal
from tightmax.tasks.batch.sources import Source, network
from tightmax.tasks.batch.worker import Failure, Job, attempt
from tightmax.tasks.startup import import_verifier

if TYPE_CHECKING:
    from tightmax.core.graph import Network
    from tightmax.core.regions import Ball

SCORES = ("accuracy", "nll", "brier")
KINDS = ("logits", "probabilities", "log-probabilities")
# How long a worker has to answer after its deadline before it is killed.
GRACE_SECONDS = 5.0
# The most inputs in a batch, and the most numbers in them.
BATCH_INPUTS, BATCH_NUMBERS = 128, 2**20
# A batch gets this share of its inputs' time, and at most these seconds.
BATCH_SHARE, BATCH_SECONDS = 0.1, 10.0


@dataclass(frozen=True)
class Item:
    """One input. Its true worst score lies between `certified` and `attacked`.

    A job that failed has an `error` and no scores. Such an item stands only in a results file.
    """

    index: int
    label: int
    certified: float = math.nan
    attacked: float = math.nan
    clean: float = math.nan
    seconds: float = 0.0
    error: str = ""


@dataclass(frozen=True)
class Certification(Displayed):
    """Means over the data: proved for the whole of each ball, under attack, and unperturbed.

    `notes` are things that the user should hear with them, such as a lack of memory.
    """

    score: str
    certified: float
    attacked: float
    clean: float
    items: tuple[Item, ...] = field(repr=False)
    notes: tuple[str, ...] = ()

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
    selection: Selection
    kinds: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Sample:
    index: int
    x: np.ndarray
    label: int


type _Scored = tuple[Item, tuple[str, ...]]  # with its notes


def certify(
    models: PathLike | Network | Sequence[PathLike | Network],
    data: PathLike | tuple[Any, Any],
    eps: float,
    *,
    norm: float = math.inf,
    clip: tuple[float, float] | None = None,
    score: str = "accuracy",
    outputs: str | Sequence[str] | None = None,
    output: str | int | None = None,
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

    Several `models` are an ensemble, which predicts the mean of their probabilities. `outputs`
    says whether they give "logits", "probabilities" or "log-probabilities", once for all or once
    for each; it is needed only where that cannot be told. `data` is a file, or arrays `(x, y)` that
    messages call `name`. `timeout` is for each input. Models given as paths run on all cores or on
    a Dask `scheduler`, and resume from `out`; loaded ones run in this process. `output`
    chooses among the outputs of models given as paths.
    """
    if isinstance(data, str | os.PathLike):
        name, (x, y) = os.fspath(data), read_data(data)
    else:
        x, y = check_data(*data, source=name)
    clip = None if clip is None else (float(clip[0]), float(clip[1]))
    limits = None if clip == (-math.inf, math.inf) else clip
    asked = float(eps), float(norm), limits, score, float(timeout)
    question = _Question(*asked, Options(**options), name, int(y.max()), Selection(output))
    check_scale(x, clip, name)
    x = x if x.dtype.kind == "f" else x.astype(np.float64)
    _check(question, x)
    members: list[Any] = list(models) if isinstance(models, list | tuple) else [models]
    stated = _stated_kinds(outputs, len(members))
    on_disk = all(isinstance(member, str | os.PathLike) for member in members)
    if not on_disk and (out or jobs or scheduler):
        raise InputError("out, jobs and scheduler need the models as paths to ONNX files")
    sources = tuple(map(Source.of, members)) if on_disk else ()
    # Loading needs torch, so one model's accuracy leaves it to the workers where it can.
    nets = cache(partial(_networks, sources or members, question, x[0]))

    method = question.options.softmax, question.options.attack, question.options.branch
    setting: tuple[object, ...] = method, [source.digest for source in sources]
    setting += () if output is None else (str(output),)
    if score != "accuracy" or len(members) > 1:
        from tightmax.tasks.outputs import kind_by_last_layer, kind_of

        kinds = tuple(kind_of(net, x, kind) for net, kind in zip(nets(), stated, strict=True))
        question = replace(question, kinds=kinds)
        if kinds != tuple(map(kind_by_last_layer, nets())):  # which the digests already fix
            setting += (kinds,)
    indices = {key: index for index, key in enumerate(_keys((asked, *setting), x, y))}
    # Release 0.1.0 filed an unlimited `clip` apart from none.
    as_typed = (*asked[:2], clip, *asked[3:]), *setting
    renamed = dict(zip(_keys(as_typed, x, y), indices, strict=True)) if clip != limits else {}

    def outcomes_of(left: dict[str, _Sample]) -> Outcomes:
        if not on_disk:
            return _run_here(_agenda(question, left, (), 1), nets())
        agenda = _agenda(question, left, sources, max(jobs or available_cores(), 1))
        return execute(agenda, jobs, scheduler, question.options)

    notes: tuple[str, ...] = ()
    with open_journal(
        out, Item, list(indices), _failed, overwrite, lambda key, _: renamed.get(key, key)
    ) as log:
        progress(len(log.rows), len(x))
        left = {k: _Sample(i, x[i], int(y[i])) for k, i in indices.items() if k not in log.rows}
        if not left:
            nets()  # no job will check that the stored rows answer a valid question
        with contextlib.closing(outcomes_of(left)) as outcomes:
            for key, outcome in outcomes:
                item, heard = _scored(outcome, nets, question, left[key])
                notes = notes or heard
                log.add(key, item)
                progress(len(log.rows), len(x))
                if out is None and _failed(item):
                    break  # nothing would keep the rest
    return _summary(score, tuple(log.rows[key] for key in indices if key in log.rows), notes, out)


def _keys(setting: tuple[object, ...], x: np.ndarray, y: np.ndarray) -> list[str]:
    digests = (hashlib.sha256(row.tobytes()).hexdigest() for row in x)
    return [key_of(setting, index, int(y[index]), digest) for index, digest in enumerate(digests)]


def _stated_kinds(outputs: str | Sequence[str] | None, models: int) -> list[str | None]:
    if not models:
        raise InputError("certify needs at least one model")
    stated: list[str | None] = [outputs] if isinstance(outputs, str) else [*(outputs or ())]
    stated = stated or [None]
    if unknown := [kind for kind in stated if kind not in (*KINDS, None)]:
        raise InputError(f"outputs must be one of {', '.join(KINDS)}, not {unknown[0]!r}")
    if len(stated) not in (1, models):
        raise InputError(f"outputs names {len(stated)} kinds; give one, or one for each model")
    return stated * (models // len(stated))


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


def _networks(members: Sequence[Any], question: _Question, x: np.ndarray) -> list[Network]:
    """The models, loaded here and checked against an input."""
    from tightmax.tasks.questions import as_network
    from tightmax.tasks.scores import check_members

    def loaded(member: Any) -> Network:
        if isinstance(member, Source):
            with member.unchanged() as path:
                return loaded(path)
        if isinstance(member, str | os.PathLike):
            return question.selection.load(member)
        if question.selection.output is not None:
            raise InputError("output goes with a path; a loaded network has its output already")
        return as_network(member)

    nets = list(map(loaded, members))
    check_members(nets)
    _fitted(x, nets[0], question)
    return nets


def _agenda(
    question: _Question, left: dict[str, _Sample], sources: tuple[Source, ...], workers: int
) -> Agenda:
    """A job for each input and, for accuracy, batches that come first: some for each worker."""

    def job(call: Callable[..., object], seconds: float) -> Job:
        call = partial(_on_files, call, question) if sources else call
        return Job(call, seconds + GRACE_SECONDS, sources, partial(_setup, question))

    work = {k: job(partial(_score, question, s), question.timeout) for k, s in left.items()}
    batches = {}
    if left and question.score == "accuracy":
        most = min(BATCH_INPUTS, max(BATCH_NUMBERS // next(iter(left.values())).x.size, 1))
        count = workers * math.ceil(len(left) / most / workers)
        size = math.ceil(len(left) / count)
        for batch in map(dict, batched(left.items(), size, strict=False)) if size > 1 else ():
            seconds = min(BATCH_SHARE * len(batch) * question.timeout, BATCH_SECONDS)
            batches[*batch] = job(partial(_screen, question, batch, seconds), seconds)
    return Agenda(work, batches)


def _run_here(agenda: Agenda, nets: list[Network]) -> Outcomes:
    while agenda.waiting:
        key, job = agenda.waiting.popleft()
        yield from agenda.finish(key, attempt(partial(job.function, nets)))


def _scored(
    outcome: Any, nets: Callable[[], list[Network]], question: _Question, sample: _Sample
) -> _Scored:
    """Bad input ends the run. A job stopped for time gets what can be had without a search."""
    if not isinstance(outcome, Failure):
        return outcome
    if outcome.bad_input:
        raise InputError(outcome.reason)
    if not outcome.timed_out:
        return Item(sample.index, sample.label, seconds=outcome.seconds, error=outcome.reason), ()
    options = Options(attack=False, memory=question.options.memory)
    item, _ = _score(replace(question, timeout=0.0, options=options), sample, nets())
    return replace(item, seconds=round(outcome.seconds, 3)), ()


def _failed(item: Item) -> bool:
    return bool(item.error) or any(map(math.isnan, (item.certified, item.attacked, item.clean)))


def _summary(
    score: str, items: tuple[Item, ...], notes: tuple[str, ...], out: PathLike | None
) -> Certification:
    if failed := list(filter(_failed, items)):
        others = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
        cause = failed[0].error or "the model's output is not a number"
        kept = f"\nThe finished rows are in {out}, and a rerun tries the rest again" if out else ""
        raise TightmaxError(
            f"input {failed[0].index}{others} failed, so there is no mean to give: {cause}{kept}"
        )
    return Certification(
        score,
        statistics.fmean(item.certified for item in items),
        statistics.fmean(item.attacked for item in items),
        statistics.fmean(item.clean for item in items),
        items,
        notes,
    )


def _setup(question: _Question, *sources: Source) -> None:
    import_verifier()
    for source in sources:
        network(source, question.selection)


def _on_files(call: Callable[..., object], question: _Question, *sources: Source) -> object:
    return call([network(source, question.selection) for source in sources])


def _score(question: _Question, sample: _Sample, nets: Sequence[Network]) -> _Scored:
    from tightmax.tasks.scores import worst_score

    started, ball = time.monotonic(), _ball(question, sample, nets[0])
    settings = {"timeout": question.timeout, "kinds": question.kinds, **vars(question.options)}
    found = worst_score(nets, ball, sample.label, question.score, **settings)
    values = float(found.certified), float(found.attacked), float(found.clean)
    seconds = round(time.monotonic() - started, 3)
    return Item(sample.index, sample.label, *values, seconds), found.notes


def _screen(
    question: _Question, batch: dict[str, _Sample], seconds: float, nets: Sequence[Network]
) -> dict[str, _Scored]:
    """The inputs that need no search."""
    from tightmax.tasks.scores import easy_accuracies

    started, deadline = time.monotonic(), Deadline.after(seconds)
    asked = [(_ball(question, sample, nets[0]), sample.label) for sample in batch.values()]
    found = easy_accuracies(nets, question.kinds, asked, question.options, deadline)
    share = round((time.monotonic() - started) / len(batch), 3)
    return {
        key: (Item(sample.index, sample.label, value, value, value, share), ())
        for place, (key, sample) in enumerate(batch.items())
        if (value := found.get(place)) is not None
    }


def _ball(question: _Question, sample: _Sample, net: Network) -> Ball:
    from tightmax.core.regions import Ball

    x = _fitted(sample.x, net, question)
    return Ball(x, question.eps, norm=question.norm, axis=None, clip=question.clip)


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
