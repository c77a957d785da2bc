"""Tensor functions that build the graph. Both model readers lower their operators to these.

Each works on constants, which it folds, and on perturbed tensors, for which it records operators.
"""
