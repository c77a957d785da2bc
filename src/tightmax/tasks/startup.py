"""Import the verifier as quickly as Python allows."""

import gc
import sys
from importlib import import_module


def import_verifier() -> None:
    """For processes of our own: it changes how the garbage collector treats what exists so far.

    torch creates a great many objects that live as long as the process. The collector would walk
    them again and again, both while they load and afterwards.
    """
    if "tightmax.tasks.verify" in sys.modules:
        return
    gc.disable()
    try:
        for module in ("tightmax.readers.onnx.reader", "tightmax.tasks.verify"):
            import_module(module)
        gc.freeze()
    finally:
        gc.enable()
