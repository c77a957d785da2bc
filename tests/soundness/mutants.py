"""Relaxations that are slightly wrong on purpose, to show that the tests can fail."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from unittest import mock

from tightmax import ops
from tightmax.core import ellipsoids
from tightmax.core.interval import Interval
from tightmax.engines.forward.zonotope import Zonotope
from tightmax.ops.products import Mixture
from tightmax.ops.softmax import centred
from tightmax.ops.spreads import DiagonalSpread, Spread


@dataclass(frozen=True)
class Mutant:
    """`change` spoils what `owner.attribute` returns, which breaks `operator`."""

    operator: type
    owner: object
    attribute: str
    change: Callable

    def applied(self):
        function = getattr(self.owner, self.attribute)

        def spoilt(*arguments, **options):
            return self.change(function(*arguments, **options))

        return mock.patch.object(self.owner, self.attribute, spoilt)


def _raised_lower_lines(lines):
    rise = 0.01 * (lines.above.intercept[1] - lines.below.intercept[1])
    return replace(lines, below=replace(lines.below, intercept=lines.below.intercept + rise))


def _smaller_product_error(relaxed):
    return replace(relaxed, planes=replace(relaxed.planes, error=0.99 * relaxed.planes.error))


def _narrower_range(relaxed):
    cut = 0.001 * (relaxed.box.upper - relaxed.box.lower)
    return replace(relaxed, box=Interval(relaxed.box.lower + cut, relaxed.box.upper))


def _scaled(spread, factor):
    name = "generators" if isinstance(spread, Spread) else "radii"
    return replace(spread, **{name: factor * getattr(spread, name)})


def _smaller_spreads(relaxed):
    linear = relaxed.linearisation
    spreads = tuple(_scaled(own, 0.9) for own in linear.spreads)
    linear = replace(linear, spreads=spreads)
    return replace(relaxed, linearisation=linear, planes=linear)


MUTANTS = {
    "ReLU's chord 0.1% low": Mutant(
        ops.Relu, ops.Relu, "lines", lambda lines: replace(lines, height=0.999 * lines.height)
    ),
    "GELU's lower lines 1% high": Mutant(ops.Gelu, ops.Gelu, "lines", _raised_lower_lines),
    "McCormick's error 1% small": Mutant(
        ops.Multiply, ops.Multiply, "relax", _smaller_product_error
    ),
    "The dot product's bound 1% small": Mutant(
        ops.MatMul, ellipsoids, "largest_dot", lambda bound: 0.99 * bound
    ),
    "The mixture's spans 1% small": Mutant(
        ops.MatMul, Mixture, "_spans", lambda spans: 0.99 * spans
    ),
    "Softmax's chords of exp 1e-6 low": Mutant(
        ops.Softmax, centred, "exp_intercept", lambda intercept: intercept - 1e-6
    ),
    "Log-softmax's range 0.1% narrow": Mutant(
        ops.LogSoftmax, ops.LogSoftmax, "relax", _narrower_range
    ),
    "Normalisation's error 10% small": Mutant(
        ops.Normalize, ops.Normalize, "relax", _smaller_spreads
    ),
}


def _diagonal(change):
    """Of the spreads that stand in where matrices do not fit."""

    def spoilt(relaxed):
        linear = relaxed.linearisation
        spreads = tuple(change(s) if isinstance(s, DiagonalSpread) else s for s in linear.spreads)
        return replace(relaxed, linearisation=(new := replace(linear, spreads=spreads)), planes=new)

    return spoilt


def _times(factor):
    return lambda found: factor * found


# Each with the entry of `operator_cases.SHORT` under which it shows.
WITHOUT_ROOM = {
    "A product's row lengths 1% small": (
        Mutant(ops.MatMul, Zonotope, "row_length", _times(0.99)),
        "no matrices",
    ),
    "A mixture's ball 1% small": (
        Mutant(ops.MatMul, ops.MatMul, "relax", _diagonal(lambda own: _scaled(own, 0.99))),
        "no matrices",
    ),
    "Normalisation's ball 1% small": (
        Mutant(ops.Normalize, ops.Normalize, "relax", _diagonal(lambda own: _scaled(own, 0.99))),
        "neither",
    ),
    "The ellipsoids of balls 1% small": (
        Mutant(ops.MatMul, Zonotope, "ellipsoid", _times(0.99)),
        "no symbols",
    ),
    "The centred scores of balls 1% small": (
        Mutant(ops.Softmax, Zonotope, "radius_of", _times(0.99)),
        "no symbols",
    ),
}
