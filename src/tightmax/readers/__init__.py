"""Readers of models and properties."""

from tightmax.readers.models import load

__all__ = ["load"]
