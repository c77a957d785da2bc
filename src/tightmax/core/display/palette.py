"""Colours from Okabe and Ito's set, which stay apart under colour blindness.

No picture relies on colour alone: lines also differ in their dashes, and marks in their shape.
"""

from typing import NamedTuple

INK, GREY, PALE = "#1b2430", "#7a8594", "#e9edf2"
BLUE, VERMILION = "#0072b2", "#d55e00"
BELOW, ABOVE = BLUE, VERMILION

# Ramps of falling lightness, for heat maps.
BLUES = ("#f7fbff", "#b7d7ec", "#4f9bcb", "#0b5c9c", "#08264d")
ORANGES = ("#fffaf3", "#fbd3a2", "#ee8d3c", "#b84a02", "#5e2300")
PURPLES = ("#fdfbfe", "#dccfea", "#a586c6", "#6a3f9b", "#321357")
GREYS = ("#ffffff", "#11161d")
DIVERGING = ("#08467c", "#5ba3d0", "#f7f7f7", "#f0a058", "#993d00")


class Stroke(NamedTuple):
    colour: str
    dashes: tuple[float, ...] = ()  # lengths on and off, in line widths


MAP_STROKES = {
    "softmax": Stroke(INK),
    "sparsemax": Stroke(VERMILION, (4, 2)),
    "entmax": Stroke(BLUE, (1, 1.5)),
    "stablemax": Stroke("#009e73", (6, 2, 1, 2)),
    "sigsoftmax": Stroke("#cc79a7", (2, 2)),
    "taylor_softmax": Stroke("#e69f00", (9, 2)),
    "spherical_softmax": Stroke("#56b4e9", (4, 1.5, 1, 1.5, 1, 1.5)),
}
