"""The memory and the time that one call may use. Every step draws on the same budget."""

import contextlib
import math
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

from torch.overrides import TorchFunctionMode

from tightmax.core import numbers
from tightmax.core.batching import Disagreement, region_count
from tightmax.core.graph import Graph
from tightmax.core.machine import installed_memory
from tightmax.core.options import Deadline
from tightmax.core.tensors import PIECE
from tightmax.errors import InputError

GIGABYTE = 1e9
# By default a model gets this many times its weights, within these sizes and half of the machine.
TIMES_WEIGHTS, USUAL, AMPLE = 24, 1.5 * GIGABYTE, 8 * GIGABYTE
# Work this small is lost in what Python and torch take for themselves, and is never refused.
TRIFLE = 0.03 * GIGABYTE
# Multiplications in one step that cannot be interrupted: about a third of a second on two cores.
STEP_WORK = 2**33
MOST_REGIONS = 256


class Use(IntEnum):
    """The bytes of the budget that one number takes, with its scratch copies."""

    GENERATORS = 30
    ATTACK = 50
    DOMAINS = 64
    UNITS = 64
    MATRICES = 96
    BACKWARD = 120


@dataclass(frozen=True)
class Budget:
    """`free` of `memory` bytes are left for the step that holds this copy.

    All copies share `shortages`: by place, the bytes that a tighter bound there would have taken.
    """

    memory: float = USUAL
    deadline: Deadline = field(default_factory=Deadline)
    held: float = 0.0
    place: str = "the input"
    shortages: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, graph: Graph, gigabytes: float | None, deadline: Deadline) -> Budget:
        """Refuses a graph whose ranges and relaxations alone would not fit."""
        size = graph.size
        # A float32 copy of the weights, and scratch for the largest of them.
        weights = 4 * size.weights + 8 * size.largest_weight
        least = weights + 100 * size.heft + 300 * size.largest_heft
        # Room for a symbol for each entry of a token, in the widest layers.
        symbols = Use.GENERATORS * 3 * size.largest_heft * max(graph.input_shape[-1:], default=1)
        wanted = max(min(max(TIMES_WEIGHTS * 8 * size.weights, symbols, USUAL), AMPLE), 2 * least)
        memory = GIGABYTE * gigabytes if gigabytes else min(wanted, installed_memory() / 2)
        if least > max(memory, TRIFLE):
            limit = "memory is" if gigabytes else "by default it gets half of this machine's,"
            raise InputError(
                f"bounding this model takes at least {_gigabytes(least)} GB, and {limit} "
                f"{memory / GIGABYTE:.3g} GB; raise memory (--memory), or use a smaller input"
            )
        return cls(memory, deadline, min(weights, memory / 2))

    @property
    def free(self) -> float:
        """For one region of the batch. Holding ranges never takes the last quarter."""
        share = self.memory / region_count()
        return max(share - self.held, share / 4)

    def at(self, place: str, holding: float = 0.0) -> Budget:
        """For the work at a place, with that many more numbers in store."""
        return replace(self, place=place, held=self.held + 8 * holding)

    def until(self, deadline: Deadline) -> Budget:
        return replace(self, deadline=deadline)

    def count(self, use: Use, each: float) -> int:
        """How many items of `each` numbers fit."""
        return int(min(self.free / use / max(each, 1), 2**40))

    def passes(self, use: Use, graph: Graph) -> int:
        """How many vectors to take through a graph at once: at least one, and at most a step."""
        quick = min(4 * PIECE / graph.size.entries, STEP_WORK / graph.size.work) / region_count()
        return max(1, min(self.count(use, graph.size.entries), int(quick)))

    def regions(self, graph: Graph) -> int:
        """How many to bound at once. Only a small graph gains from it."""
        fitting = self.count(Use.GENERATORS, 32 * graph.size.entries)
        return max(1, min(fitting, PIECE // 2 // graph.size.entries, MOST_REGIONS))

    def allows(self, use: Use, amount: float) -> bool:
        """Whether that many numbers fit. If not, the caller loosens its bound, which is noted."""
        if use * amount <= self.free:
            return True
        if region_count() > 1:
            raise Disagreement
        wanted = use * amount + self.held
        self.shortages[self.place] = max(self.shortages.get(self.place, 0), wanted)
        return False

    def watch(self, amount: float) -> contextlib.AbstractContextManager[Any]:
        """Look at the clock now, and before each torch call if the work has many numbers."""
        self.deadline.check()
        is_long = amount * region_count() > PIECE and self.deadline.moment < math.inf
        return _Watch(self.deadline) if is_long else contextlib.nullcontext()

    def watch_pass(self, graph: Graph) -> contextlib.AbstractContextManager[Any]:
        """`watch`, for taking a few vectors through a graph."""
        return self.watch(graph.size.entries + graph.size.work / 64)

    @property
    def notes(self) -> tuple[str, ...]:
        if not self.shortages:
            return ()
        return (
            f"The memory budget of {self.memory / GIGABYTE:.3g} GB loosened the bounds, first at "
            f"{next(iter(self.shortages))}. More memory would help, and it takes at least "
            f"{_gigabytes(max(self.shortages.values()))} GB to lose nothing.",
        )


def _gigabytes(size: float) -> str:
    return numbers.bound(size / GIGABYTE, 1, 2)


class _Watch(TorchFunctionMode):
    def __init__(self, deadline: Deadline) -> None:
        self.deadline = deadline

    def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(call, "__name__", "") != "_set_grad_enabled":  # which may be undoing a change
            self.deadline.check()
        return call(*args, **kwargs or {})
