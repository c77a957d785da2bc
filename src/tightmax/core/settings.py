"""Keeps the caller's torch settings away from our arithmetic."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# torch gives each of its threads at least this many entries of a tensor.
_GRAIN = 2**15
_THREAD = threading.local()


@contextmanager
def standard_settings() -> Iterator[None]:
    """torch as it starts, but for the choice of recording gradients. Also a decorator.

    The default float type stays: it belongs to the user's module, and our code never reads it.
    """
    with ExitStack() as undo:
        if torch.is_inference_mode_enabled():
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(torch.no_grad())
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                undo.enter_context(torch.autocast(device, enabled=False))
        if torch.get_default_device().type != "cpu":
            undo.enter_context(torch.device("cpu"))
        if sys.float_info.min / 2 == 0:
            torch.set_flush_denormal(False)
            undo.callback(torch.set_flush_denormal, True)
        undo.enter_context(_PROCESS_WIDE)
        yield


@contextmanager
def exact_subnormals() -> Iterator[None]:
    """`standard_settings` for code that reads a user's numbers, and takes some results as exact.

    Worker threads that started under `set_flush_denormal(True)` flush for good. Bounds allow for
    that, but a test for zero cannot, so this thread then works alone.
    """
    with standard_settings(), ExitStack() as undo:
        is_nested = getattr(_THREAD, "is_exact", False)
        undo.callback(setattr, _THREAD, "is_exact", is_nested)
        _THREAD.is_exact, threads = True, torch.get_num_threads()
        if threads > 1 and not is_nested and _some_thread_flushes(threads):
            torch.set_num_threads(1)
            undo.callback(torch.set_num_threads, threads)
        yield


def _some_thread_flushes(threads: int) -> bool:
    least = torch.ones(1, dtype=torch.int32).view(torch.float32).expand(threads * _GRAIN)
    return not (least + least).view(torch.int32)[::_GRAIN].all()


class _ProcessWide:
    """The settings that all threads share. The last call to end puts them back."""

    def __init__(self) -> None:
        self._lock, self._calls, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._calls += 1
            if torch.is_anomaly_enabled():  # it turns a NaN in an attack's gradient into an error
                self._undo.enter_context(torch.autograd.set_detect_anomaly(False))
            backends: Any = torch.backends
            kinds = [backends.mkldnn.matmul, backends.mkldnn.conv]
            if torch.cuda.is_initialized():  # TF32, cuDNN's default, would look like a misread
                kinds += [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
            for kind in kinds:
                if (precision := kind.fp32_precision) not in ("none", "ieee"):
                    kind.fp32_precision = "ieee"
                    self._undo.callback(setattr, kind, "fp32_precision", precision)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._calls -= 1
            if not self._calls:
                self._undo.close()


_PROCESS_WIDE = _ProcessWide()
