"""CPU kernels of the simplex maps. Importing any module below imports numba.

simd       a vector type for numba, which LLVM lowers to the processor's own instructions
elementary exp and log1p on vectors
native     addresses and atomic counters
compiling  numba's options and the disk cache
sweeps     one pass over a block of rows, in either memory layout
softmax    the kernels of softmax, log-softmax, log-sum-exp and cross-entropy
split      softmax and log-softmax with each row shared among threads
sparse     the kernels of sparsemax and 1.5-entmax
gradients  the backward kernels
tiles      transposes blocks whose rows would not fill a vector
driver     cuts an array into blocks and shares them among threads
team       keeps the worker threads
launch     the Python entry: loads kernels and lays arrays out for them
"""

import os
import threading

# Held while kernels are imported or compiled. A fork waits for it, because a child would inherit
# numba's and the importer's locks without the thread that releases them.
LOADING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOADING.acquire, after_in_parent=LOADING.release, after_in_child=LOADING.release
    )
