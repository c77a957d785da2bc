"""CPU kernels of the simplex maps. Importing any module here imports numba.

simd       a vector type for numba, which LLVM lowers to the processor's own instructions
elementary exp and log1p on vectors
native     addresses and atomic counters
compiling  numba's options and the disk cache
sweeps     one pass over a block of rows, in either memory layout
softmax    the kernels of softmax, log-softmax, log-sum-exp and cross-entropy
sparse     the kernels of sparsemax and 1.5-entmax
gradients  the backward kernels
driver     cuts an array into blocks and shares them among threads
team       keeps the worker threads
launch     the Python entry: loads kernels and lays arrays out for them
"""
