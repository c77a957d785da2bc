"""Runs a module once, and records the operators that it calls."""

import math
import operator
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from numbers import Number
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from tightmax.errors import InputError, UnsupportedError
from tightmax.readers.loaded import first_line
from tightmax.readers.pytorch import rules
from tightmax.readers.pytorch.calls import Call
from tightmax.readers.pytorch.escapes import DEPENDS_ON_VALUES, Escapes
from tightmax.readers.pytorch.memory import Memory
from tightmax.readers.pytorch.steps import (
    Operator,
    Step,
    among,
    kind_of,
    may_draw,
    replaced,
    writes,
)
from tightmax.simplex.scores import being_read

# Token ids may pass through these on their way to the embedding table.
_PASSING = {*rules.RESHAPES, *rules.CASTS, "permute", "slice", "t", "transpose", "numpy_T"}
_CALLING = nn.Module._call_impl.__code__


class Tracer(TorchDispatchMode):
    """The input `name` is perturbed or, if it holds token ids, their first lookup is.

    After `run`, `source` is that step and `example` its value as a constant. `earlier` counts the
    lookups before it, and is None if the input itself is perturbed.
    """

    supports_higher_order_operators = True  # to refuse them by name

    def __init__(self, call: Call, name: str) -> None:
        super().__init__()
        self.call, self.name = call, name
        self.memory = Memory(self._step)
        self.example = Step.of(call.tensors[name])
        self.source: Step | None = None
        self.earlier: int | None = None
        self._names = {
            id(layer): name.replace("_orig_mod.", "") for name, layer in call.model.named_modules()
        }
        self._shown = ""
        self._refusal: InputError | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first call imports the compiler, which takes a second

    def run(self) -> dict[str, Step]:
        """The step of each output."""
        tensors = {name: x.clone() for name, x in self.call.tensors.items()}
        for name, x in tensors.items():
            self.memory.bind(x, self.example if name == self.name else Step.of(x.clone()))
        if tensors[self.name].is_floating_point():
            self._perturb(tensors[self.name])
        else:
            self.earlier = 0
        try:
            with self._recording(tensors[self.name].device):
                self.call.end_training()
                outputs = self.call(tensors)
        except Exception as error:  # The user's code can raise anything.
            frames = reversed(list(traceback.walk_tb(error.__traceback__)))
            raise self._refusal or InputError(
                f"{self._place(frames)} does not run: {first_line(error)}"
            ) from error
        if self._refusal:  # the module caught it
            raise self._refusal
        return {name: self.memory.read(x) for name, x in outputs.items()}

    @contextmanager
    def _recording(self, device: torch.device) -> Iterator[None]:
        with ExitStack() as undo:
            self.call.twins.memory = self.memory
            undo.callback(setattr, self.call.twins, "memory", None)
            undo.callback(being_read.reset, being_read.set(True))
            # Below autograd, whole layers arrive, and not the operators that they are made of.
            with (
                self.call.running(device),
                torch._C._AutoDispatchBelowAutograd(),
                Escapes(self.memory, self.refuse),
                self,
            ):
                yield

    def _layer(self, frames: Iterable[tuple[FrameType, int]] = ()) -> tuple[str, nn.Module]:
        """The innermost one that is being called. Hooks to track that would change the module."""
        for frame, _ in frames or traceback.walk_stack(sys._getframe()):
            if frame.f_code is _CALLING and id(layer := frame.f_locals["self"]) in self._names:
                return self._names[id(layer)], layer
        return "", self.call.model

    def _place(self, frames: Iterable[tuple[FrameType, int]] = ()) -> str:
        name, layer = self._layer(frames)
        return f"{f'layer {name!r}' if name else 'the model'} ({type(layer).__name__})"

    def refuse(self, cause: str) -> NoReturn:
        self._refusal = self._refusal or UnsupportedError(f"{self._place()}: {cause}")
        raise self._refusal

    def _perturb(self, x: Tensor) -> None:
        """The run goes on with NaN, so a value that leaves unseen cannot pass for a constant."""
        x.fill_(math.nan)
        self.source = Step(shapes=(tuple(x.shape),), dtypes=(x.dtype,))
        self.memory.write(x, self.source)

    def _step(self, function: Operator, args: list, kwargs: dict, result: Any) -> Step:
        results = among(result, Tensor)
        shapes, dtypes = tuple(tuple(x.shape) for x in results), tuple(x.dtype for x in results)
        shown = self._shown or kind_of(function)
        is_drawn = may_draw(function) and not rules.has_rule(function)
        return Step(function, args, kwargs, None, shapes, dtypes, self._layer()[0], shown, is_drawn)

    def __torch_dispatch__(
        self, func: Operator, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        try:
            return self._record(func, args, kwargs or {})
        except UnsupportedError as error:
            self.refuse(str(error))

    def _record(self, function: Operator, args: tuple, kwargs: dict) -> Any:
        kind = kind_of(function)
        if isinstance(function, torch._ops.HigherOrderOperator):
            raise UnsupportedError(f"unsupported operator: {kind}")
        if kind == "lift_fresh":  # a new tensor, from Python's numbers or on NumPy's memory
            self.memory.bind(args[0], Step.of(args[0].clone()))
            if not args[0].untyped_storage().resizable():
                self.memory.expose(args[0])
            return args[0]
        if torch.Tag.inplace_view in function.tags or kind in rules.QUERIES:
            for x in among(args, Tensor):
                self.memory.read(x)
            return function(*args, **kwargs)
        targets = self._targets(function, args, kwargs)
        operands, options = self._operands(kind, args, kwargs)
        inputs = among((operands, options), Step)
        moving = [x for x in inputs if x.moves]
        varies = any(x.varies for x in inputs)
        if varies and _reveals_values(function, operands):
            raise UnsupportedError(DEPENDS_ON_VALUES)
        parts = None
        if any(x.dtypes[0].is_floating_point for x in moving) and not rules.has_rule(function):
            parts = self._decomposed(function, args, kwargs)
            if targets and parts is not None:
                return parts
        # The operator itself runs too, since only its own result has the right views and strides.
        try:
            result = self._call(function, args, kwargs)
        except RuntimeError:
            if targets or not moving:
                raise
            result = _blank_result(function, args, kwargs)
        if varies and among(result, Number):
            raise UnsupportedError(DEPENDS_ON_VALUES)
        if parts is None:
            self._assign(function, operands, options, result, targets)
        else:
            for x, part in zip(among(result, Tensor), among(parts, Tensor), strict=True):
                self.memory.bind(x, self.memory.read(part))
        if kind == "embedding" and self.source is None:
            self._look_up(self.memory.read(result), result)
        return result

    def _call(self, function: Operator, args: tuple, kwargs: dict) -> Any:
        """It leaves the user's random numbers where they were."""
        if not may_draw(function):
            return function(*args, **kwargs)
        state, result = torch.get_rng_state(), function(*args, **kwargs)
        if not torch.equal(state, torch.get_rng_state()):
            torch.set_rng_state(state)
            self.call.draws_numbers = True
        return result

    def _targets(self, function: Operator, args: tuple, kwargs: dict) -> list[Tensor]:
        """The tensors that a call is about to write to."""
        names = [x.name for x in function._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        targets = among([given.get(x.name) for x in writes(function)], Tensor)
        if given.get("training") and given.get("running_mean") is not None:  # not in its schema
            raise UnsupportedError("it updates its statistics even in evaluation mode")
        for x in targets:
            self.memory.check_writable(x)
        return targets

    def _assign(
        self, function: Operator, operands: list, options: dict, result: Any, targets: list[Tensor]
    ) -> None:
        """Give each result its step."""
        results = among(result, Tensor)
        if {id(x) for x in targets} - {id(x) for x in results}:
            raise UnsupportedError(f"{kind_of(function)} writes to tensors that it does not return")
        whole = self._step(function, operands, options, results)
        for position, x in enumerate(results):
            step = whole if x is result else self._step(operator.getitem, [whole, position], {}, x)
            is_written = any(x is target for target in targets)
            (self.memory.write if is_written else self.memory.bind)(x, step)

    def _operands(self, kind: str, args: tuple, kwargs: dict) -> tuple[list, dict]:
        """Steps for the tensors. One that gives only its shape and type is no input."""

        def blank(x: Tensor) -> Step:
            return Step.of(torch.zeros((), dtype=x.dtype, device="cpu").expand(x.shape))

        unread = rules.unread_argument(kind)
        read = {True: blank, False: self.memory.read}
        operands = [replaced(x, Tensor, read[i == unread]) for i, x in enumerate(args)]
        return operands, {k: replaced(x, Tensor, read[k == "out"]) for k, x in kwargs.items()}

    def _decomposed(self, function: Operator, args: tuple, kwargs: dict) -> Any:
        """The results of torch's own way to write an operator with others, if it has one."""
        with ExitStack() as undo:
            undo.callback(setattr, self, "_shown", self._shown)
            self._shown = self._shown or kind_of(function)
            if kind_of(function) == "lstm":  # or it would be written as one opaque kernel
                undo.enter_context(torch.backends.mkldnn.flags(False, None, None, None))
            with self, torch._C._AutoDispatchBelowAutograd():
                result = function.decompose(*args, **kwargs)
                if result is NotImplemented and function in _decompositions():
                    result = _decompositions()[function](*args, **kwargs)
        return None if result is NotImplemented else result

    def _look_up(self, lookup: Step, embeddings: Tensor) -> None:
        ids = lookup.args[1]
        while ids.operator is not None and ids.kind in _PASSING:
            ids = ids.args[0]
        if ids is self.example:
            self.example = lookup
            self._perturb(embeddings)
        else:
            self.earlier = (self.earlier or 0) + 1


@cache
def _decompositions() -> Mapping[Operator, Callable[..., Any]]:
    return torch.export.default_decompositions()


def _blank_result(function: Operator, args: tuple, kwargs: dict) -> Any:
    """For an operator that rejects NaN, such as a check, a loss or a sampler beside the output."""
    device = among((args, kwargs), Tensor)[0].device
    shaped, named = replaced((args, kwargs), Tensor, lambda x: x.to("meta"))

    def filled(x: Tensor) -> Tensor:
        return torch.full_like(x, math.nan if x.is_floating_point() else 0, device=device)

    result = replaced(function(*shaped, **named), Tensor, filled)
    return tuple(result) if len(function._schema.returns) > 1 else result


def _reveals_values(function: Operator, operands: list) -> bool:
    """Whether the shape of the result depends on values, which Python could then read."""
    if kind_of(function) == "index":
        masks = (torch.bool, torch.uint8)
        return any(x.varies and x.dtypes[0] in masks for x in among(operands[1], Step))
    if kind_of(function) == "repeat_interleave":
        return isinstance(operands[-1], Step) and operands[-1].varies
    is_nonzero = function is torch.ops.aten.where.default
    return is_nonzero or torch.Tag.dynamic_output_shape in function.tags
