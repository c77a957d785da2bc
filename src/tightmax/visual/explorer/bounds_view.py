"""A box of scores, and how closely each method's bounds follow softmax over it."""

import numpy as np

from tightmax.core.display import palette
from tightmax.core.display.palette import Stroke
from tightmax.ops.softmax.api import SoftmaxPlanes
from tightmax.ops.softmax.methods import SoftmaxMethod
from tightmax.simplex import softmax
from tightmax.teaching import sections
from tightmax.visual.explorer.widgets import (
    Chart,
    View,
    box,
    chips,
    heading,
    line,
    note,
    output,
    render,
)

LIMIT = 7
DIMENSIONS = ("One score moves", "Two scores move")
QUANTITIES = {"p₀": np.array([1.0, 0, 0]), "p₀ − p₁": np.array([1.0, -1, 0])}
STROKES = {
    "softmax": Stroke(palette.INK),
    "upper plane": Stroke(palette.ABOVE),
    "lower plane": Stroke(palette.BELOW),
    "upper curve": Stroke(palette.ABOVE, (3, 2)),
    "lower curve": Stroke(palette.BELOW, (3, 2)),
    "lower curve 1": Stroke(palette.BELOW, (3, 2)),
    "lower curve 2": Stroke(palette.BELOW, (1, 1.5)),
}
METHODS = {
    "interval": "the exact range of each output, as two constants",
    "shi": "lines for exp, for the reciprocal and for their product, one step at a time",
    "lin": "lines for exp and the reciprocal, on differences of scores",
    "er": "the exponential-reciprocal curves, and their tangents at the centre",
    "lse": "the log-sum-exp curves, and their tangents at the centre",
    "vertex": "the exact range of a weighted sum, as two constants",
    "centred": "an expansion about the centre, with a bound on the remainder",
    "joint": "softmax relaxed as a whole, with a tuned slope",
}


class BoundsView(View):
    def __init__(self) -> None:
        super().__init__(
            "/bounds",
            "Bounds over a box of scores",
            "A proof replaces softmax by a plane below it and a plane above. "
            "The gap between them is what the proof loses.",
        )
        with self.stage:
            self.dimensions = chips("Dimensions", DIMENSIONS, DIMENSIONS[0], self.changed)
            with box() as self.flat:
                self.legend = output()
                labels = {"axisLabel": {"showMinLabel": False, "showMaxLabel": False}}
                across, up = (
                    {"min": -LIMIT, "max": LIMIT},
                    {"min": -0.25, "max": 1.25, "interval": 0.25},
                )
                self.chart = Chart("score x₀, with x₁ = 0", "p₀", across | labels, up | labels)
            self.maps = output()
            self.remark = note()
        with self.controls:
            self.centre = [self.slider("Centre of x₀", -4, 4, 0.1, 0.8)]
            self.radius = [self.slider("Radius of x₀", 0.1, 3, 0.1, 2)]
            self.centre.append(self.slider("Centre of x₁", -4, 4, 0.1, 0))
            self.radius.append(self.slider("Radius of x₁", 0.1, 3, 0.1, 1.5))
            self.method = self.choice("Method", list(map(str, SoftmaxMethod)), "joint")
            with box() as self.weighted:
                self.quantity = self.choice("Bounded quantity", list(QUANTITIES), "p₀")
        with self.details:
            heading("Every method on this box")
            self.table = output()
        self.draw()

    def draw(self) -> None:
        count = 1 + DIMENSIONS.index(self.dimensions.value)
        for element in (self.centre[1].box, self.radius[1].box, self.weighted, self.maps):
            element.visible = count == 2
        self.flat.visible = count == 1
        # One more score stays at 0.
        centre = np.array([*(setting.value for setting in self.centre[:count]), 0])
        radius = np.array([*(setting.value for setting in self.radius[:count]), 0])
        lower, upper, method = (
            (centre - radius).round(9),
            (centre + radius).round(9),
            self.method.value,
        )
        row = QUANTITIES[self.quantity.value] if count == 2 else np.array([1.0, 0])
        planes = sections.every_method(lower, upper, row)
        if count == 1:
            self._draw_line(lower, upper, planes[method])
        else:
            self._draw_plane(lower, upper, row, planes[method])
        gaps = {name: sections.mean_gap(found, lower, upper) for name, found in planes.items()}
        self.table.content = render("explorer", "gap_table", gaps, method)
        third = " A third score stays at 0." * (count == 2)
        self.remark.text = f"{method}: {METHODS[method]}.{third}"

    def _draw_line(self, lower: np.ndarray, upper: np.ndarray, planes: SoftmaxPlanes) -> None:
        cut = sections.diagonal_cut(lower, upper, self.method.value, planes=planes)
        lead = np.linspace(-LIMIT, LIMIT, 141)
        lines = [line("softmax", lead, softmax(np.outer(lead, [1, 0]))[:, 0], STROKES["softmax"])]
        lines += [line(name, cut.lead, y, STROKES[name], 2) for name, y in cut.bounds.items()]
        self.chart.show(lines, (lower[0], upper[0]))
        strokes = {name: STROKES[name] for name in ("softmax", *cut.bounds)}
        self.legend.content = render("explorer", "legend", strokes)

    def _draw_plane(
        self, lower: np.ndarray, upper: np.ndarray, row: np.ndarray, planes: SoftmaxPlanes
    ) -> None:
        x = _grid(lower, upper)
        truth = softmax(x) @ row
        self.maps.content = render(
            "explorer",
            "planes",
            self.quantity.value,
            softmax(_grid(np.full(2, -LIMIT), np.full(2, LIMIT))) @ row,
            LIMIT,
            row.min(),
            lower,
            upper,
            above=planes.upper(x)[..., 0] - truth,
            below=truth - planes.lower(x)[..., 0],
        )


def _grid(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Three scores at each pixel: x₀ rises to the right, x₁ rises upward, and x₂ is 0."""
    across, up = np.meshgrid(
        np.linspace(lower[0], upper[0], 56), np.linspace(upper[1], lower[1], 56)
    )
    return np.stack([across, up, 0 * up], axis=-1)
