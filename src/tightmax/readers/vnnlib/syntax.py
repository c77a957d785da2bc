"""S-expressions, and the way from a faulty one back to its line and column."""

import re
from itertools import islice

from tightmax.errors import InputError

MAX_DEPTH = 100
MAX_EXPRESSIONS = 2_000_000

# A parenthesis, a comment, a word with its [indices], a string, or any other single character.
_TOKEN = re.compile(r'[()]|[^\s();"\[]+(?:\[[^][();]*\])?|;.*|\[[^][();]*\]|"[^"]*"|\S')


class Expression(list):
    """A parenthesised list of words and expressions. `start` counts the tokens before it."""

    __slots__ = ("start",)
    start: int

    @property
    def head(self) -> str:
        return self[0] if self and isinstance(self[0], str) else ""


class Fault(Exception):
    """What is wrong, at which token (None for the whole file), and which error to report it as."""

    def __init__(self, token: int | None, cause: str, kind: type[InputError] = InputError) -> None:
        self.token, self.cause, self.kind = token, cause, kind

    def located(self, source: str, text: str) -> InputError:
        if self.token is None:
            return self.kind(f"{source}: {self.cause}")
        offset = next(islice(_TOKEN.finditer(text), self.token, None)).start()
        line = text.count("\n", 0, offset) + 1
        column = offset - text.rfind("\n", 0, offset)
        return self.kind(f"{source}, line {line}, column {column}: {self.cause}")


def quote(item: "str | Expression") -> str:
    """A short, printable form of part of a file, for a message."""
    text = item if isinstance(item, str) else f"({item.head} ...)"
    return repr(text if len(text) <= 40 else text[:37] + "...")


def parse(text: str) -> list[Expression]:
    """The top-level expressions of a text."""
    if text.count("(") > MAX_EXPRESSIONS:
        raise Fault(None, f"the file is over the limit of {MAX_EXPRESSIONS:,} expressions")
    current = top = Expression()
    outer: list[Expression] = []
    for number, token in enumerate(_TOKEN.findall(text)):
        if token == "(":
            if len(outer) == MAX_DEPTH:
                raise Fault(number, f"parentheses nest deeper than the limit of {MAX_DEPTH}")
            inner = Expression()
            inner.start = number
            current.append(inner)
            outer.append(current)
            current = inner
        elif token == ")":
            if not outer:
                raise Fault(number, "this ')' closes nothing")
            current = outer.pop()
        elif token[0] != ";":
            if not outer:
                raise Fault(number, f"expected '(' but found {quote(token)}; is this VNN-LIB?")
            current.append(token)
    if outer:
        raise Fault(top[-1].start, "this '(' is never closed; is the file cut short?")
    return top
