"""The frame, the controls and the charts that the views share."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from markupsafe import Markup
from nicegui import ui

from tightmax.core import numbers
from tightmax.core.display import markup, palette

PAGES = {"/": "Softmax", "/maps": "Maps", "/bounds": "Bounds", "/classifier": "Classifier"}
_PACKAGE = "tightmax.visual.explorer"
render = partial(markup.render, package=_PACKAGE)


class View:
    """A page with three cards: the picture, its controls, and the numbers behind it."""

    def __init__(self, path: str, title: str, summary: str) -> None:
        self._pending = False
        ui.page_title(f"{PAGES[path]} · tightmax")
        ui.add_head_html(f"<style>{markup.stylesheet('explorer', _PACKAGE)}</style>")
        with box("tightmax"):
            with ui.element("header"):
                ui.label("tightmax").classes("brand")
                with ui.element("nav"):
                    for target, name in PAGES.items():
                        ui.link(name, target).props("aria-current=page" if target == path else "")
            with ui.element("main"):
                with box("title"):
                    ui.html(Markup.escape(title), tag="h1", sanitize=False)
                    note(summary)
                self.stage, self.controls, self.details = (
                    box(f"card {area}") for area in ("stage", "controls", "details")
                )

    def draw(self) -> None:
        """Bring everything that is shown up to date with the controls."""
        raise NotImplementedError

    def changed(self) -> None:
        """Draw soon, and once for all the changes that queue up while a slider is dragged."""
        if not self._pending:
            self._pending = True
            asyncio.get_running_loop().call_later(0.002, self._draw_pending)

    def _draw_pending(self) -> None:
        self._pending = False
        self.draw()

    def slider(self, name: str, low: float, high: float, step: float, value: float) -> Setting:
        return Setting(name, low, high, step, value, self.changed)

    def choice(self, name: str, options: Sequence[str], value: str) -> ui.toggle:
        with box():
            ui.label(name).classes("group")
            return chips(name, options, value, self.changed)


class Setting:
    """A slider under its name and its value."""

    def __init__(
        self, name: str, low: float, high: float, step: float, value: float, changed: Callable
    ) -> None:
        with box() as self.box:
            with box("setting"):
                ui.label(name)
                shown = ui.label().classes("value")
            self.slider = ui.slider(min=low, max=high, step=step, value=value, on_change=changed)
        self.slider.props["aria-label"] = name
        shown.bind_text_from(self.slider, "value", numbers.score)

    @property
    def value(self) -> float:
        return float(self.slider.value or 0)


def box(classes: str = "") -> ui.element:
    return ui.element("div").classes(classes)


def heading(text: str) -> ui.html:
    return ui.html(Markup.escape(text), tag="h2", sanitize=False)


def note(text: str = "") -> ui.label:
    return ui.label(text).classes("note")


def output() -> ui.html:
    """A place for what `markup.render` returns. The templates have escaped all text in it."""
    return ui.html("", sanitize=False)


def chips(name: str, options: Sequence[str], value: str, changed: Callable) -> ui.toggle:
    toggle = ui.toggle(list(options), value=value, on_change=changed).classes("chips")
    toggle.props["aria-label"] = name
    return toggle.props("no-caps unelevated :ripple=false")


def line(
    name: str, x: np.ndarray, y: np.ndarray, stroke: palette.Stroke, width: float = 2.5
) -> dict[str, Any]:
    """One series of a `Chart`."""
    dashes = [width * length for length in stroke.dashes] or "solid"
    return {
        "name": name,
        "type": "line",
        "data": np.stack([x, y], axis=-1).tolist(),
        "symbol": "none",
        "silent": True,
        "lineStyle": {"color": stroke.colour, "width": width, "type": dashes},
    }


class Chart:
    """Lines on a pair of named axes. `x` and `y` are further options of ECharts' axes."""

    def __init__(self, x_name: str, y_name: str, x: Mapping[str, Any], y: Mapping[str, Any]):
        def axis(name: str, extra: Mapping[str, Any], **place: Any) -> dict[str, Any]:
            return {
                "type": "value",
                "name": name,
                "nameTextStyle": {
                    "color": palette.INK,
                    "fontSize": 13,
                    "align": place.pop("align"),
                },
                "axisLine": {"onZero": False, "lineStyle": {"color": palette.GREY}},
                "splitLine": {"lineStyle": {"color": palette.PALE}},
                **place,
                **extra,
                "axisLabel": {"color": "#566273", **extra.get("axisLabel", {})},
            }

        options = {
            "animation": False,
            "aria": {"enabled": True, "label": {"description": f"{y_name} against {x_name}"}},
            "grid": {"left": 46, "right": 12, "top": 32, "bottom": 44},
            "xAxis": axis(x_name, x, align="center", nameLocation="middle", nameGap=27),
            "yAxis": axis(y_name, y, align="left", nameGap=12),
            "series": [],
        }
        self._chart = ui.echart(options, renderer="svg").classes("chart")

    def show(self, lines: list[dict[str, Any]], mark: tuple[float, float]) -> None:
        """Draw the lines, and shade the stretch of x that `mark` spans."""
        shade = {"color": "#1b243012", "borderColor": palette.GREY, "borderWidth": 1}
        area = {"silent": True, "itemStyle": shade, "data": [[{"xAxis": end} for end in mark]]}
        self._chart.options["series"] = [{"type": "line", "data": [], "markArea": area}, *lines]
        self._chart.update()
