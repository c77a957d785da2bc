"""Readers of models and properties."""

from tightmax.readers.onnx.reader import load

__all__ = ["load"]
