"""Compute softmax, bound it, and prove properties of networks that contain it.

Names load on first use, so importing tightmax imports neither torch nor onnx.
"""

from importlib import import_module
from typing import Any

__version__ = "0.3.0"

_EXPORTS = {
    "errors": "TightmaxError InputError UnsupportedError",
    "simplex": (
        "softmax log_softmax logsumexp cross_entropy sparsemax entmax stablemax sigsoftmax "
        "spherical_softmax taylor_softmax g_softmax softmax_jvp entmax_jvp saturation Saturation "
        "sparsemax_loss entmax_loss stablemax_loss sigsoftmax_loss spherical_softmax_loss "
        "taylor_softmax_loss g_softmax_loss"
    ),
    "ops.softmax.api": "softmax_interval softmax_planes softmax_curves",
    "core.regions": "Box Ball",
    "core.results": "Result Verdict",
    "readers": "load",
    "tasks.bounds": "bounds",
    "tasks.verify": "verify",
    "tasks.radius": "certified_radius",
    "tasks.diagnosis": "diagnose",
    "tasks.certify": "certify",
    "teaching.explain": "explain",
    "tasks.report": "report",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
_MODULES = {"demo": "tasks.demo", "nn": "nn", "plot": "plot"}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"tightmax.{_MODULES[name]}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tightmax' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"tightmax.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_MODULES})
