"""Softmax in a graph (`operator`, `logarithm`), and its relaxations, which need no network."""
