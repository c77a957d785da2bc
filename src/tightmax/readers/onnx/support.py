"""What the ONNX reader accepts."""

OPSETS = (7, 29)
# These take floats, but not perturbed ones.
ON_CONSTANTS_ONLY = {"Ceil", "Cos", "Floor", "IsInf", "IsNaN", "Mod", "Round", "Sign", "Sin"}
ON_CONSTANTS_ONLY |= {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}

MAX_BYTES = 2**30  # of a model after decompression, with its external data
MAX_FIELDS = 2_000_000  # of the file: names, attributes, dimensions, whole tensors and so on
MAX_NODES = 50_000  # with each call of a function counted in full
MAX_DEPTH = 32  # of branches and function calls inside one another
