"""S-expressions, and the way from a faulty one back to its line and column."""

import re

from tightmax.errors import InputError

MAX_DEPTH = 100
MAX_EXPRESSIONS = 2_000_000
MAX_WORDS = 5_000_000

# After any space: a list of plain words (taken whole, for speed), a parenthesis, a word with its
# [indices], a run of comments, bare indices, a string, any other single character, or the end.
_TOKEN = re.compile(
    r'\s*+(\([^();"\[]*+\)|[()]|[^\s();"\[]+(?:\s*+\[[^][();]*+\])?|;.*+(?:\s*+;.*+){0,1000}'
    r'|\[[^][();]*+\]|"[^"]*+"|\S|\Z)'
)


class Expression(list):
    """A parenthesised list of words and expressions. `start` is its offset in the text."""

    __slots__ = ("start",)
    start: int

    @property
    def head(self) -> str:
        return self[0] if self and isinstance(self[0], str) else ""


class Fault(Exception):
    """What is wrong, at which offset (None for the whole file), and which error to report it as."""

    def __init__(self, offset: int | None, cause: str, kind: type[InputError] = InputError) -> None:
        self.offset, self.cause, self.kind = offset, cause, kind

    def located(self, source: str, text: str) -> InputError:
        if self.offset is None:
            return self.kind(f"{source}: {self.cause}")
        line = text.count("\n", 0, self.offset) + 1
        column = self.offset - text.rfind("\n", 0, self.offset)
        return self.kind(f"{source}, line {line}, column {column}: {self.cause}")


def quote(item: str | Expression) -> str:
    """A short, printable form of part of a file, for a message."""
    text = item if isinstance(item, str) else f"({item.head} ...)"
    return repr(text if len(text) <= 40 else text[:37] + "...")


def parse(text: str) -> list[Expression]:
    """The top-level expressions of a text."""
    if text.count("(") > MAX_EXPRESSIONS:
        raise Fault(None, f"the file is over the limit of {MAX_EXPRESSIONS:,} expressions")
    current = top = Expression()
    outer: list[Expression] = []
    words = 0
    for match in _TOKEN.finditer(text):
        if not (token := match[1]):
            break
        if token[0] == "(":
            if len(outer) == MAX_DEPTH:
                raise Fault(
                    match.start(1), f"parentheses nest deeper than the limit of {MAX_DEPTH}"
                )
            inner = Expression(token[1:-1].split(maxsplit=MAX_WORDS))
            words += len(inner)
            inner.start = match.start(1)
            current.append(inner)
            if token == "(":
                outer.append(current)
                current = inner
        elif token == ")":
            if not outer:
                raise Fault(match.start(1), "this ')' closes nothing")
            current = outer.pop()
        elif token[0] != ";":
            if not outer:
                raise Fault(match.start(1), f"expected '(' but found {quote(token)}")
            current.append(token)
            words += 1
        if words > MAX_WORDS:
            raise Fault(match.start(1), f"the file is over the limit of {MAX_WORDS:,} words")
    if outer:
        raise Fault(top[-1].start, "this '(' is never closed; is the file cut short?")
    return top
