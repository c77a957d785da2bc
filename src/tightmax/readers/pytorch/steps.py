"""A run of a module, as steps that each make a new value and change none."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Operator = Any  # one overload of an operator of torch, such as `aten.add.Tensor`


def replaced(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Arguments or results, with `function` applied to each `kind` among them."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple):
        return [replaced(item, kind, function) for item in value]
    if isinstance(value, dict):
        return {key: replaced(item, kind, function) for key, item in value.items()}
    return value


def among(value: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    replaced(value, kind, found.append)
    return found


def writes(operator: Operator) -> list[Any]:
    """The arguments, as in its schema, that an operator writes to."""
    return [x for x in operator._schema.arguments if x.alias_info and x.alias_info.is_write]


def may_draw(operator: Operator) -> bool:
    """Random numbers. Some do so only with certain arguments, as dropout does."""
    return torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


def kind_of(operator: Operator) -> str:
    """`add` for `aten.add.Tensor` and `aten.add_.Tensor`. What is not from ATen keeps its name."""
    name = str(operator)
    if not name.startswith("aten.") or name == "aten.view.dtype":
        return name
    name = name.split(".")[1]
    return name if name.endswith("__") else name.removesuffix("_")


@dataclass(eq=False, repr=False)
class Step:
    """`operator(*args, **kwargs)`, whose arguments hold steps in the place of tensors.

    Without an operator, it is a `stored` tensor or else the perturbed input. `operator.getitem`
    picks one of several results. `shown` is the operator that the module called, of which this one
    may be a part. A step `moves` if it is computed from the perturbed input, and `is_drawn` if
    from random numbers.
    """

    operator: Operator = None
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    stored: Tensor | None = None
    shapes: tuple[tuple[int, ...], ...] = ()
    dtypes: tuple[torch.dtype, ...] = ()
    layer: str = ""
    shown: str = ""
    is_drawn: bool = False

    def __post_init__(self) -> None:
        self.inputs: list[Step] = among((self.args, self.kwargs), Step)
        is_source = self.operator is None and self.stored is None
        self.moves: bool = is_source or any(step.moves for step in self.inputs)
        self.is_drawn |= any(step.is_drawn for step in self.inputs)

    @classmethod
    def of(cls, x: Tensor) -> Step:
        return cls(stored=x, shapes=(tuple(x.shape),), dtypes=(x.dtype,))

    @property
    def varies(self) -> bool:
        return self.moves or self.is_drawn

    @property
    def kind(self) -> str:
        return kind_of(self.operator)
