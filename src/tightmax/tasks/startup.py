"""Import the verifier as quickly as Python allows."""

import gc
import os
import sys
from importlib import import_module


def import_verifier() -> None:
    """For processes of our own: it changes how the garbage collector treats what exists so far.

    torch creates a great many objects that live as long as the process. The collector would walk
    them again and again, both while they load and afterwards.
    """
    if "tightmax.tasks.verify" in sys.modules:
        return
    # Threads that spin while they wait make every small operation crawl on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    gc.disable()
    try:
        for module in ("tightmax.readers.onnx.reader", "tightmax.tasks.verify"):
            import_module(module)
        gc.freeze()
    finally:
        gc.enable()
