"""The maps onto the simplex side by side, with their gradients."""

import numpy as np
from nicegui import ui

from tightmax.core.display.palette import MAP_STROKES
from tightmax.teaching.maps import MAP_NAMES, Map
from tightmax.visual.explorer.widgets import Chart, View, box, heading, line, note, output, render

LIMIT, FLOOR = 10, 1e-5


class MapsView(View):
    def __init__(self) -> None:
        super().__init__(
            "/maps",
            "Other maps, and where their gradients go",
            "One score pulls ahead of another. Softmax's gradient dies exponentially, a sparse "
            "map's stops at exactly 0, and stablemax's fades slowly.",
        )
        with self.stage:
            self.legend = output()
            with box("pair"):
                across = {"min": -LIMIT, "max": LIMIT}
                self.values = Chart("lead x₀ − x₁", "probability p₀", across, {"min": 0, "max": 1})
                scale = {"type": "log", "min": FLOOR, "max": 10, "splitNumber": 6}
                labels = {"axisLabel": {":formatter": "v => v < 0.01 ? v.toExponential() : v"}}
                self.gradients = Chart("lead x₀ − x₁", "gradient ‖∂p/∂x‖", across, scale | labels)
        with self.controls:
            self.lead = self.slider("Lead x₀ − x₁", -LIMIT, LIMIT, 0.1, 3)
            self.other = self.slider("Second score x₁", -5, 5, 0.1, 1)
            self.temperature = self.slider("Temperature", 0.2, 5, 0.05, 1)
            self.alpha = self.slider("α of entmax", 1, 2, 0.05, 1.5)
            with box():
                ui.label("Maps").classes("group")
                self.ticks = {
                    name: ui.checkbox(name, value=index < 4, on_change=self.changed).props("dense")
                    for index, name in enumerate(MAP_NAMES)
                }
        with self.details:
            heading("At the marked lead")
            self.table = output()
            note(
                "The gradient is the Frobenius norm of the Jacobian. Softmax, sparsemax and entmax "
                "see only the lead; move the second score to watch the others change."
            )
        self.draw()

    def draw(self) -> None:
        chosen = [
            Map.named(
                name, self.temperature.value, alpha=self.alpha.value if name == "entmax" else None
            )
            for name, tick in self.ticks.items()
            if tick.value
        ]
        # The last row is the marked lead.
        leads = np.append(np.linspace(-LIMIT, LIMIT, 200), self.lead.value)
        x = np.stack([self.other.value + leads, np.full_like(leads, self.other.value)], axis=-1)
        values, gradients, rows = [], [], []
        for each in chosen:
            p, gradient, stroke = each(x)[:, 0], each.gradient(x), MAP_STROKES[each.name]
            values.append(line(each.name, leads[:-1], p[:-1], stroke))
            # A gradient of 0 leaves a log scale through its floor.
            gradients.append(line(each.name, leads[:-1], gradient[:-1].clip(FLOOR / 10), stroke))
            rows.append((each.name, p[-1], gradient[-1]))
        self.values.show(values, (leads[-1], leads[-1]))
        self.gradients.show(gradients, (leads[-1], leads[-1]))
        strokes = {each.name: MAP_STROKES[each.name] for each in chosen}
        self.legend.content = render("explorer", "legend", strokes)
        self.table.content = render("explorer", "map_table", rows)
