"""NumPy-like functions that lower a model to the graph operators."""
