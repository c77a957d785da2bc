"""The variables of a query. Element `i` of the input has the key `i`; of the output, `~i`."""

import math
import re

import numpy as np

from tightmax.core.properties import Variable
from tightmax.errors import UnsupportedError
from tightmax.readers.vnnlib.syntax import Expression, Fault, quote

MAX_ELEMENTS = 10_000_000
MAX_RANK = 32
ELEMENT_TYPES = ("real", "float16", "bfloat16", "float32", "float64")

_SCALAR = re.compile(r"([XY])_(0|[1-9][0-9]{0,8})")
_NAME = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
_INDICES = re.compile(r"\[\s*(?:[0-9]{1,9}\s*(?:,\s*[0-9]{1,9}\s*)*)?\]")


class Declarations:
    """What a file has declared so far."""

    def __init__(self) -> None:
        self.keys: dict[str, int] = {}
        self.network: str | None = None
        self._tensors: dict[str, Variable] = {}

    def declare_const(self, command: Expression) -> None:
        """Version 1.0: `(declare-const X_0 Real)`."""
        if self.network is not None:
            raise Fault(command.start, "declare-const (1.0) cannot go with declare-network (2.0)")
        if len(command) != 3 or command[2] != "Real" or not isinstance(command[1], str):
            raise Fault(command.start, "expected (declare-const NAME Real)")
        match = _SCALAR.fullmatch(name := command[1])
        if not match:
            raise Fault(command.start, f"{quote(name)} is not a name like X_0 or Y_0")
        if name in self.keys:
            raise Fault(command.start, f"{name} is declared twice")
        self.keys[name] = int(match[2]) if match[1] == "X" else ~int(match[2])

    def declare_network(self, command: Expression) -> None:
        """Version 2.0: `(declare-network f (declare-input X real [2]) (declare-output ...))`."""
        if self.network is not None:
            raise Fault(command.start, "only one network is supported", UnsupportedError)
        if self.keys:
            raise Fault(command.start, "declare-network (2.0) cannot go with declare-const (1.0)")
        if len(command) < 2 or not isinstance(command[1], str):
            raise Fault(command.start, "expected (declare-network NAME ...)")
        self.network = command[1]
        for part in command[2:]:
            if isinstance(part, str):
                raise Fault(command.start, f"expected a declaration but found {quote(part)}")
            if part.head not in ("declare-input", "declare-output") or part.head in self._tensors:
                cause = f"{quote(part)} is not supported: a network has one input and one output"
                raise Fault(part.start, cause, UnsupportedError)
            self._tensors[part.head] = _tensor(part)
        if len({tensor.name for tensor in self._tensors.values()}) != 2:
            raise Fault(command.start, "a network needs an input and an output, named differently")

    def key(self, word: str, place: Expression) -> int:
        """The key of a word such as `X_3` or `X[0,3]`."""
        if word in self.keys:
            return self.keys[word]
        name = word.partition("[")[0].rstrip()
        for role, tensor in self._tensors.items():
            if tensor.name == name:
                index = _indices(word[len(name) :].lstrip() or "[]", place)
                shape = tensor.shape
                if len(index) != len(shape) or any(map(int.__ge__, index, shape, strict=False)):
                    cause = f"{quote(word)} is not an element of {name}, of shape {list(shape)}"
                    raise Fault(place.start, cause)
                flat = 0
                for position, size in zip(index, shape, strict=True):
                    flat = flat * size + position
                self.keys[word] = flat if role == "declare-input" else ~flat
                return self.keys[word]
        raise Fault(place.start, f"{quote(word)} is neither a number nor a declared variable")

    def variables(self) -> tuple[Variable, Variable]:
        """The input and the output."""
        if self._tensors:
            return self._tensors["declare-input"], self._tensors["declare-output"]
        inputs = {key for key in self.keys.values() if key >= 0}
        outputs = {~key for key in self.keys.values() if key < 0}
        for name, indices in (("X", inputs), ("Y", outputs)):
            if max(indices, default=0) >= len(indices):
                missing = min(set(range(len(indices) + 1)) - indices)
                raise Fault(None, f"{name}_{missing} is never declared; is the file cut short?")
        return Variable("X", "real", (len(inputs),)), Variable("Y", "real", (len(outputs),))

    def input_name(self, flat: int) -> str:
        if not self._tensors:
            return f"X_{flat}"
        tensor = self._tensors["declare-input"]
        return f"{tensor.name}[{','.join(map(str, np.unravel_index(flat, tensor.shape)))}]"


def _tensor(part: Expression) -> Variable:
    words = [word for word in part[1:] if isinstance(word, str)]
    match = re.fullmatch(r'(\S+) (\w+)\s*(\[[^]]*\])(?: "([^"]+)")?', " ".join(words))
    if not match or len(words) != len(part) - 1 or not _NAME.fullmatch(match[1]):
        raise Fault(part.start, f"expected ({part.head} NAME TYPE [SIZE, ...])")
    name, element_type, shape = match[1], match[2].lower(), _indices(match[3], part)
    if element_type not in ELEMENT_TYPES:
        cause = f"the type {quote(element_type)} is not one of {', '.join(ELEMENT_TYPES)}"
        raise Fault(part.start, cause, UnsupportedError)
    if len(shape) > MAX_RANK or not 0 < math.prod(shape) <= MAX_ELEMENTS:
        cause = f"a tensor needs 1 to {MAX_ELEMENTS:,} elements, on at most {MAX_RANK} axes"
        raise Fault(part.start, cause)
    return Variable(name, element_type, shape, match[4])


def _indices(text: str, place: Expression) -> tuple[int, ...]:
    if not _INDICES.fullmatch(text):
        raise Fault(place.start, f"expected whole numbers, as in [0,2], but found {quote(text)}")
    return tuple(map(int, text[1:-1].replace(",", " ").split()))
