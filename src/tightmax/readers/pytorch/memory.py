"""Which step each tensor holds now, given that views share memory and operators write to it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tightmax.errors import UnsupportedError
from tightmax.readers.pytorch.steps import Step

aten = torch.ops.aten


def is_ordinary(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested and torch._C._has_storage(x)


@dataclass(frozen=True)
class Layout:
    """Where a tensor's entries lie in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    kind: tuple[torch.dtype, bool, bool]  # a view may also conjugate or negate them

    @property
    def dtype(self) -> torch.dtype:
        return self.kind[0]

    @classmethod
    def of(cls, x: Tensor) -> Layout:
        kind = x.dtype, x.is_conj(), x.is_neg()
        return cls(tuple(x.shape), x.stride(), int(x.storage_offset()), kind)

    def view(self, storage: Tensor) -> Tensor:
        return storage.as_strided(self.shape, self.strides, self.offset)


@dataclass(eq=False)
class _Block:
    """One storage. `whole` is the value of the first tensor that was seen in it."""

    storage: torch.UntypedStorage
    layout: Layout
    whole: Step
    views: dict[Layout, Step]  # those read since the last write
    is_ours: bool  # and not a tensor of the user's that has no twin
    originals: dict[tuple[int, Layout], Step] = field(default_factory=dict)  # by a twin's `id`
    is_written: bool = False
    is_exposed: bool = False  # to NumPy, which writes unseen

    def positions(self, layout: Layout) -> Step | None:
        """The flat position in `whole` of each entry of a view, if all lie in it."""
        if layout.kind != self.layout.kind:
            return None
        size = self.storage.nbytes() // layout.dtype.itemsize
        places, own = torch.full((size,), -1, device="cpu"), self.layout.shape
        slots = self.layout.view(torch.arange(size, device="cpu"))
        places[slots] = torch.arange(math.prod(own), device="cpu").reshape(own)
        index = layout.view(places).clone()
        return None if (index < 0).any() else Step.of(index)


class Memory:
    """The storages are the real ones, so a view is whatever torch made a view.

    `derive` makes the step of an operator's call, given a tensor like its result.
    """

    def __init__(self, derive: Callable[..., Step]) -> None:
        self._derive = derive
        self._blocks: dict[int, _Block] = {}

    def _block(self, x: Tensor) -> _Block | None:
        return self._blocks.get(id(x.untyped_storage()))

    def bind(self, x: Tensor, step: Step, is_ours: bool = True) -> Step:
        """`x` is a new result or view, and has the value of `step`."""
        if x.layout != torch.strided or x.is_nested:
            raise UnsupportedError("sparse and nested tensors are not supported")
        layout, storage = Layout.of(x), x.untyped_storage()
        block = self._blocks.setdefault(id(storage), _Block(storage, layout, step, {}, is_ours))
        return block.views.setdefault(layout, step)

    def is_new(self, x: Tensor) -> bool:
        """Whether `x` is an ordinary tensor whose memory the run has not yet seen."""
        return is_ordinary(x) and self._block(x) is None

    def adopt(self, twin: Tensor, original: Tensor) -> None:
        """The step holds the original, so that gradients can reach it."""
        if (block := self._block(twin)) is None:
            self.bind(twin, Step.of(original))
            block = self._blocks[id(twin.untyped_storage())]
        block.originals[id(twin), Layout.of(twin)] = Step.of(original)

    def read(self, x: Tensor) -> Step:
        if x.layout != torch.strided or (block := self._block(x)) is None:
            return self.bind(x, Step.of(x if x.requires_grad else x.clone()), is_ours=False)
        layout = Layout.of(x)
        if block.is_exposed:
            return Step.of(x.clone())
        if not block.is_written and (id(x), layout) in block.originals:
            return block.originals[id(x), layout]
        if layout not in block.views:
            if (index := block.positions(layout)) is not None:
                block.views[layout] = self._derive(aten.take.default, [block.whole, index], {}, x)
            elif block.whole.moves:
                raise UnsupportedError("it reads a perturbed tensor's memory as another tensor")
            else:
                return Step.of(x.clone())
        return block.views[layout]

    def check_writable(self, x: Tensor) -> None:
        self.read(x)
        if (block := self._block(x)) is not None and not block.is_ours:
            raise UnsupportedError("it writes to a tensor that cannot be copied first")

    def write(self, x: Tensor, step: Step) -> None:
        """An operator has put the value of `step` into `x`."""
        block, layout = self._block(x), Layout.of(x)
        if block is None or not math.prod(block.layout.shape):  # `out=` gave it its size
            self._blocks.pop(id(x.untyped_storage()), None)
            self.bind(x, step)
            return
        if block.is_exposed and step.moves:
            raise UnsupportedError("it writes perturbed values to memory that NumPy shares")
        if layout == block.layout:
            block.whole = step
        elif (index := block.positions(layout)) is not None:
            like = torch.empty(block.layout.shape, dtype=layout.dtype, device="meta")
            block.whole = self._derive(aten.put.default, [block.whole, index, step], {}, like)
        else:
            raise UnsupportedError("it writes to a tensor's memory as another tensor")
        block.views, block.is_written = {block.layout: block.whole, layout: step}, True

    def expose(self, x: Tensor) -> None:
        """From now on, the values of this constant may change without an operator."""
        self.read(x)
        if (block := self._block(x)) is not None:
            if block.whole.moves:
                raise UnsupportedError("it shares a perturbed tensor's memory with NumPy")
            block.is_exposed = True
