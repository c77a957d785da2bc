"""A limit on arithmetic. A file of a few bytes can ask for hours of it on tensors of legal size."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tightmax.errors import InputError

MAX_MULTIPLICATIONS = 2**35  # in all the matrix products and convolutions of one model

_spent: ContextVar[int | None] = ContextVar("spent", default=None)


@contextmanager
def limited_work() -> Iterator[None]:
    """Outside this, `spend` counts nothing."""
    token = _spent.set(0)
    try:
        yield
    finally:
        _spent.reset(token)


def spend(multiplications: int) -> None:
    """Call this before computing."""
    if (spent := _spent.get()) is None:
        return
    if spent + multiplications > MAX_MULTIPLICATIONS:
        raise InputError(
            f"its products are past the limit of {MAX_MULTIPLICATIONS:,} multiplications in all"
        )
    _spent.set(spent + multiplications)
