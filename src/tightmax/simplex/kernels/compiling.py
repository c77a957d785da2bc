"""How kernels are compiled and kept on disk."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from pickle import PickleError
from typing import Any

import numba
import numba.extending

# Untyped, because an intrinsic is called with other arguments than it is defined with.
intrinsic: Any = numba.extending.intrinsic

OPTIONS: dict[str, Any] = {"error_model": "numpy"}  # a division by zero never raises
_INTERNAL = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **OPTIONS}


def _named_apart(function: Any) -> Any:
    """Add the names of the functions that a closure calls to its own.

    Numba tells closures apart by a counter, which restarts in each process. Without this, kernels
    cached by different processes could hold different code under one symbol.
    """
    called = (cell.cell_contents for cell in function.__closure__ or ())
    names = " ".join(getattr(each, "__qualname__", "") for each in called)
    function.__qualname__ += "_" + hashlib.sha256(names.encode()).hexdigest()[:8]
    return function


def inlined(function: Any) -> Any:
    return numba.njit(forceinline=True, **_INTERNAL)(_named_apart(function))


def compiled(function: Any) -> Any:
    return numba.njit(**_INTERNAL)(_named_apart(function))


# Numba notices a change only in the file that defines a cached function, not in those it calls.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCES).hexdigest()[:12]


def cached(decorator: Any, signature: Any, function: Callable[..., Any], **options: Any) -> Any:
    """Compile with numba.njit or numba.cfunc, through the disk cache if one can be written."""
    function.__qualname__ = f"{function.__name__}_{_VERSION}"
    try:
        return decorator(signature, cache=True, **OPTIONS, **options)(function)
    except RuntimeError, OSError, EOFError, PickleError:  # read-only, full or damaged
        return decorator(signature, **OPTIONS, **options)(function)
