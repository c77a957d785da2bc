"""Bounds on softmax, one file per method. They need no network."""

from tightmax.relaxations.api import softmax_curves, softmax_interval, softmax_planes

__all__ = ["softmax_curves", "softmax_interval", "softmax_planes"]
