"""`load`: from an ONNX file or a PyTorch module to a network."""

import os
from typing import TYPE_CHECKING, Any

from tightmax.errors import InputError

if TYPE_CHECKING:
    from tightmax.readers.loaded import LoadedNetwork


def load(
    model: Any,
    example_input: Any = None,
    *,
    perturb: str | int | None = None,
    output: str | int | None = None,
    trainable: bool = False,
) -> LoadedNetwork:
    """Read a model as a real function of one of its inputs.

    Args:
        model: The path of an ONNX file, which may be gzipped, or a `torch.nn.Module`.
        example_input: One array, a tuple of positional inputs or a mapping of named ones. It sets
            the shapes, and the values of the inputs that stay fixed. An ONNX file with one input
            needs none; its dynamic axes then have length 1.
        perturb: The name or position of the input that varies. The default is the first that is
            not a mask or a tensor of positions or segments. If it holds token ids, their
            embeddings vary in its place, and the network's `example` holds those.
        output: The name or position of the output. The default is `logits`, or else the first.
        trainable: Keep a module's parameters attached, so that bounds have gradients in them.
    """
    if isinstance(model, str | os.PathLike):
        if trainable:
            raise InputError("trainable=True needs a torch.nn.Module, not a file")
        from tightmax.readers.onnx.reader import load_file

        return load_file(model, example_input, perturb, output)
    from tightmax.readers.pytorch.reader import load_module

    return load_module(model, example_input, perturb, output, trainable)
