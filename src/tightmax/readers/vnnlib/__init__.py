"""The reader of VNN-LIB 1.0 and 2.0. It needs no torch."""

from tightmax.readers.vnnlib.reader import VERSIONS, parse_property, read_property

__all__ = ["VERSIONS", "parse_property", "read_property"]
