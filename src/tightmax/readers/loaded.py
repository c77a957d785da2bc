"""What `load` returns, and the choices of input and output that both model readers make."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tightmax.core.graph import Network
from tightmax.errors import InputError, UnsupportedError

_FIXED_BY_NAME = re.compile(r"mask|position|token_type|segment|labels", re.IGNORECASE)


@dataclass(frozen=True)
class Ports:
    """Which input and output of its model a network is about, by the model's own names."""

    input: str
    output: str
    outputs: tuple[str, ...]  # all of them, in order
    output_type: str
    output_was_asked_for: bool
    is_file: bool


@dataclass(frozen=True, eq=False, repr=False)
class LoadedNetwork(Network):
    """`example` is the perturbed input's value in the example: for token ids, their embeddings."""

    example: Tensor | None
    rebuild: Callable[[Any], LoadedNetwork]
    ports: Ports

    def refresh(self, example_input: Any = None) -> LoadedNetwork:
        """The network of the model as it is now, with the same input and output.

        `example_input` replaces the whole example.
        """
        fresh = self.rebuild(example_input)
        if fresh.ports.output != self.ports.output:
            raise InputError(
                f"{self.name}: the output {self.ports.output!r} was loaded, but the outputs are "
                f"now {list(fresh.ports.outputs)}; load it again"
            )
        return fresh


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Of the floating-point types among these."""
    floats = (dtype for dtype in dtypes if dtype.is_floating_point)
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps)


def as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        return torch.from_numpy(np.array(value))
    except TypeError, ValueError:
        raise InputError(f"the example of input {name!r} is not an array of numbers") from None


def _chosen(names: Sequence[str], choice: str | int, option: str) -> str:
    if isinstance(choice, int) and -len(names) <= choice < len(names):
        return names[choice]
    if isinstance(choice, str) and choice in names:
        return choice
    if isinstance(choice, str) and choice in map(str, range(len(names))):  # as typed in a shell
        return names[int(choice)]
    raise InputError(f"{option}={choice!r} is none of {list(names)}, by name or by position")


def choose_input(dtypes: Mapping[str, torch.dtype], perturb: str | int | None) -> str:
    """The name of the input that varies, among the model's inputs in order."""
    if perturb is not None:
        return _chosen(list(dtypes), perturb, "perturb")
    numeric = [name for name, dtype in dtypes.items() if dtype != torch.bool]
    if not numeric:
        raise InputError("the model has no numeric input to perturb")
    return min(numeric, key=lambda name: bool(_FIXED_BY_NAME.search(name)))


def choose_output(names: Sequence[str], output: str | int | None) -> str:
    if not names:
        raise InputError("the model has no output tensor")
    if output is None:
        return "logits" if "logits" in names else names[0]
    return _chosen(names, output, "output")


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` in front of any error, and report a malformed operand as bad input."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}") from None
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        cause = first_line(error)
        raise InputError(f"{place}: its inputs or attributes are not valid ({cause})") from error
    except MemoryError:
        raise InputError(f"{place}: there is not enough memory to read it") from None


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300].translate(
        dict.fromkeys(range(32), " ")
    )


def unsupported_operators(places: Mapping[str, Sequence[str]], unit: str) -> UnsupportedError:
    """One message for all missing operators, given the nodes or layers that use each."""
    entries = []
    for kind, names in sorted(places.items()):
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        entries.append(f"{kind} ({unit} {names[0]!r}{more})")
    return UnsupportedError(f"unsupported operator{'s' * (len(entries) > 1)}: {', '.join(entries)}")
