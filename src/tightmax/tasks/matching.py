"""Whether a network is the one that a VNN-LIB file declares."""

import math

from tightmax.core.graph import Network
from tightmax.core.properties import Property
from tightmax.errors import InputError
from tightmax.readers.loaded import LoadedNetwork


def check_match(net: Network, spec: Property) -> None:
    """Refuse another input or output, shape or type."""
    if isinstance(net, LoadedNetwork):
        _check_names(net, spec)
    output_type = net.ports.output_type if isinstance(net, LoadedNetwork) else net.dtype.name
    for kind, declared, shape, element_type in (
        ("input", spec.input, net.input_shape, net.dtype.name),
        ("output", spec.output, net.output_shape, output_type),
    ):
        given, wanted = ([size for size in s if size != 1] for s in (declared.shape, shape))
        if math.prod(given) != math.prod(wanted) or (
            len(given) > 1 < len(wanted) and given != wanted
        ):
            raise InputError(
                f"{spec.source} declares an {kind} of shape {list(declared.shape)} "
                f"({math.prod(given)} values), but that of {net.name} has shape {list(shape)} "
                f"({math.prod(shape)} values)"
            )
        if declared.element_type not in ("real", element_type):
            raise InputError(
                f"{spec.source} declares an {kind} of type {declared.element_type}, but that of "
                f"{net.name} is {element_type}"
            )


def _check_names(net: LoadedNetwork, spec: Property) -> None:
    ports = net.ports
    for kind, named, read in (
        ("input", spec.input.onnx_name, ports.input),
        ("output", spec.output.onnx_name, ports.output),
    ):
        # A module's only output has no name of its own.
        is_nameless = not ports.is_file and kind == "output" and len(ports.outputs) == 1
        if named not in (None, read) and not is_nameless:
            raise InputError(
                f"{spec.source} is about the {kind} {named!r}, but {net.name} was loaded with its "
                f"{kind} {read!r}"
            )
    if spec.output.onnx_name or ports.output_was_asked_for or len(ports.outputs) == 1:
        return
    # A 1.0 query means the first output. A 2.0 query without names must declare them all.
    if ports.output != ports.outputs[0] or (spec.version != "1.0" and ports.is_file):
        advice = "choose one with --output, or with output= in tightmax.load"
        raise InputError(
            f"{spec.source} does not say which of the outputs {list(ports.outputs)} of {net.name} "
            f"it is about; {advice}"
        )
