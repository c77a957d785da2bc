"""ONNX's file format: bytes to a model, and its tensors and attributes to Python values."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, helper

from tightmax.errors import InputError, UnsupportedError
from tightmax.graph.builder.values import checked
from tightmax.readers.files import MEGABYTE, read_bytes
from tightmax.readers.onnx.support import MAX_BYTES, MAX_FIELDS, MAX_NODES
from tightmax.readers.onnx.wire import has_more_fields

# A protocol buffer of ONNX's schema.
Message = Any

# ONNX's numbers for the element types that NumPy has too, the complex ones aside.
_TYPES = {*range(1, 14)} - {TensorProto.STRING}


def parse_model(data: bytes, path: Path) -> Message:
    """The model in a file's content. `path` names it in messages."""
    model = ModelProto()
    if has_more_fields(data, model.DESCRIPTOR, MAX_FIELDS):
        raise InputError(
            f"{path}: it is not an ONNX model, or is over the limit of {MAX_FIELDS:,} fields"
        )
    try:
        model.ParseFromString(data)
    except DecodeError:
        cause = "it is cut short, damaged or of another format"
        if data.startswith(b"PK"):
            cause = "it is a zip archive; load a PyTorch checkpoint yourself and pass the module"
        elif data.startswith(b"version https://git-lfs"):
            cause = "it is a Git LFS pointer; fetch the model with git lfs pull"
        raise InputError(
            f"{path}: its {len(data):,} bytes are not an ONNX model: {cause}"
        ) from None
    if not model.graph.output or not model.opset_import:
        missing = "opset" if model.graph.output else "graph"
        raise InputError(f"{path}: it has no {missing}, so it is cut short or not an ONNX model")
    if len(model.graph.node) > MAX_NODES:
        raise InputError(f"{path}: the model is over the limit of {MAX_NODES:,} nodes")
    return model


def read_model(path: Path) -> Message:
    """The model, with its external data read into it."""
    data = read_bytes(path, MAX_BYTES)
    model, room = parse_model(data, path), MAX_BYTES - len(data)
    for tensor in stored_tensors(model):
        if tensor.data_location == tensor.EXTERNAL:
            try:
                room -= _read_external(tensor, path.parent, room)
            except (OSError, ValueError, RuntimeError) as error:
                cause = getattr(error, "strerror", None) or str(error)
                raise InputError(f"{path}, external data of {tensor.name!r}: {cause}") from None
    return model


def subgraphs(node: Message) -> Iterator[Message]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def stored_tensors(message: Message) -> Iterator[Message]:
    """Every tensor in a message, however deep."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
    elif message.DESCRIPTOR.name != "ValueInfoProto":
        for field, value in message.ListFields():
            if field.message_type is not None:
                for child in [value] if hasattr(value, "ListFields") else value:
                    yield from stored_tensors(child)


def _read_external(tensor: Message, folder: Path, room: int) -> int:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    source = (folder / location).resolve()
    if not source.is_relative_to(folder.resolve()):
        raise ValueError(f"{location!r} is outside the model's folder")
    if not source.is_file():
        raise ValueError(f"there is no file {location!r} in the model's folder")
    size, offset = source.stat().st_size, int(entries.get("offset", 0))
    length = int(entries.get("length", size - offset))
    if not 0 <= offset <= offset + length <= size:
        raise ValueError(f"{location!r} has {size:,} bytes and lacks {offset} to {offset + length}")
    if length > room:
        raise ValueError(f"the model is over the limit of {MAX_BYTES // MEGABYTE} MB")
    with source.open("rb") as file:
        file.seek(offset)
        tensor.raw_data = file.read(length)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    return length


def dtype_of(code: int) -> np.dtype:
    if code not in _TYPES:
        names = TensorProto.DataType
        name = names.Name(code).lower() if code in names.values() else code
        raise UnsupportedError(f"the element type {name} is not supported")
    return helper.tensor_dtype_to_np_dtype(code)


def array_of(message: Message) -> np.ndarray:
    dtype, shape = dtype_of(message.data_type), tuple(message.dims)
    if raw := message.raw_data:
        array = np.frombuffer(raw, dtype, len(raw) // dtype.itemsize).copy()
    else:
        array = np.array(getattr(message, helper.tensor_dtype_to_field(message.data_type)))
        array = array.astype("<u2" if dtype == np.float16 else dtype).view(dtype)
    if array.size != math.prod(shape) or min(shape, default=0) < 0:
        raise InputError(f"it holds {array.size} values, but its shape is {list(shape)}")
    return array.reshape(shape if array.size else checked(shape))


def attribute_of(message: Message) -> Any:
    match message.type:
        case message.FLOAT | message.INT | message.GRAPH | message.FLOATS | message.INTS:
            return helper.get_attribute_value(message)
        case message.STRING:
            return message.s.decode()
        case message.TENSOR:
            return array_of(message.t)
    raise UnsupportedError(f"the attribute {message.name!r} has a type that is not supported")
