"""Sets of inputs, in the form that engines and searches work on. `InputSet` is their protocol."""

from tightmax.core.sets.balls import BallSet
from tightmax.core.sets.base import InputSet
from tightmax.core.sets.box import BoxSet

__all__ = ["BallSet", "BoxSet", "InputSet"]
