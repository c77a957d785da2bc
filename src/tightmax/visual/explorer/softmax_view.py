"""Scores become probabilities, one step under another."""

import math
from functools import partial

import numpy as np
from nicegui import ui
from nicegui.events import ValueChangeEventArguments

from tightmax.core import numbers
from tightmax.errors import InputError
from tightmax.teaching import steps
from tightmax.teaching.explain import as_labels, explain
from tightmax.teaching.score_lists import ScoreList, parse_scores
from tightmax.visual.explorer.widgets import View, box, chips, heading, note, output, render

MAX_CLASSES, MAX_SCORE = 10, 1e4
_STEPS = np.arange(-3.0, 4.0)
PRESETS = {
    "Equal": (0 * _STEPS + 1, "Equal scores give a uniform result, whatever their value."),
    "Rising": (_STEPS, "Equal steps in the scores give equal ratios: a geometric sequence."),
    "Falling": (-_STEPS, "Each step down divides the probability by the same factor."),
    "Parabola ∩": (3 - _STEPS**2 / 2, "A downward parabola gives exactly a sampled Gaussian."),
    "Parabola ∪": (_STEPS**2 / 2 - 2, "An upward parabola sends nearly everything to its ends."),
    "Periodic": (
        (2 * np.cos(np.pi / 2 * (_STEPS + 2))).round(1),
        "A wave keeps its peaks, and its troughs flatten towards 0.",
    ),
    "Overflow": (
        100 + _STEPS,
        "Rising, plus 100. The result is the same, but without a shift exp overflows float32.",
    ),
}


class SoftmaxView(View):
    def __init__(self) -> None:
        super().__init__(
            "/",
            "From scores to probabilities",
            "Drag a score. Only differences between scores matter, and temperature scales them.",
        )
        with self.stage:
            self.preset = chips("Presets", list(PRESETS), "Parabola ∩", self._use_preset)
            self.remark = note()
            with box("step"):
                with box("caption"):
                    ui.html("<b>1 · Scores</b><span>x</span>", sanitize=False)
                self.sliders = box("columns sliders")
            self.pipeline = output()
        with self.controls:
            with box():
                self.temperature = self.slider("Temperature", 0.1, 5, 0.05, 1)
                note("Low sharpens the result, and high flattens it.")
            with box():
                self.automatic = ui.checkbox("Shift by the largest score", value=True)
                self.automatic.props("dense").on_value_change(self.changed)
                self.shift = self.slider("Shift", -200, 200, 1, 0)
                self.shift.slider.on_value_change(lambda: self.automatic.set_value(False))
                self.shift.box.style("margin-top: 8px")
                note("Any shift gives the same probabilities, until the floats run out.")
            with box():
                self.typed = ui.input("Your own scores", placeholder="cat=2, dog=1, bird=-0.5")
                self.typed.props("outlined dense stack-label maxlength=2000")
                self.typed.on_value_change(self._use_typed)
                self.problem = note().classes("bad").props("role=alert")
        with self.details:
            heading("The same steps in floating point")
            self.trials = output()
            self.safe = note()
        self._use_preset()
        self.draw()

    def _use_preset(self) -> None:
        if self.preset.value:
            scores, remark = PRESETS[self.preset.value]
            self._use(ScoreList(scores.round(6)), remark)

    def _use_typed(self) -> None:
        self.problem.text, text = "", (self.typed.value or "").strip()
        if not text:
            return
        try:
            given = parse_scores(text, "Scores")
            if len(given.scores) > MAX_CLASSES or np.abs(given.scores).max() > MAX_SCORE:
                limits = f"{MAX_CLASSES} scores within ±{MAX_SCORE:g}"
                raise InputError(f"The page takes up to {limits}; tightmax explain takes any.")
        except InputError as error:
            self.problem.text = str(error)
            return
        self.preset.value = None
        self._use(given, "Your own scores.")

    def _use(self, given: ScoreList, remark: str) -> None:
        self.scores, self.labels = given.scores, as_labels(given.labels, len(given.scores))
        self.remark.text = remark
        middle = 10 * round(float(self.scores.min() + self.scores.max()) / 20)
        reach = max(4, math.ceil(np.abs(self.scores - middle).max()) + 1)
        self.sliders.clear()
        with self.sliders:
            for index, value in enumerate(self.scores.tolist()):
                with box():
                    slider = ui.slider(
                        min=middle - reach, max=middle + reach, step=0.1, value=value
                    )
                    shown = ui.label(numbers.number(value))
                slider.props("vertical reverse selection-color=transparent")
                slider.props["aria-label"] = f"Score {index}"
                slider.on_value_change(partial(self._move, index, shown))
        self.changed()

    def _move(self, index: int, shown: ui.label, event: ValueChangeEventArguments) -> None:
        self.scores[index], shown.text = event.value, numbers.number(event.value)
        self.preset.value, self.remark.text = None, "Your own scores."
        self.changed()

    def draw(self) -> None:
        shift = None if self.automatic.value else self.shift.value
        self.shift.box.style(f"opacity: {0.55 if shift is None else 1}")
        e = explain(self.scores, self.labels, shift=shift, temperature=self.temperature.value)
        assert e.log_weights is not None and e.log_sum is not None
        self.pipeline.content = render(
            "explorer",
            "pipeline",
            e,
            [numbers.number(round(z, 9)) for z in e.log_weights],
            # A narrow column may break a long number before its exponent.
            [numbers.exponential(z, 3).replace("e", "\u200be") for z in e.log_weights],
            numbers.exponential(e.log_sum),
            [numbers.probability(p, 3) for p in e.probabilities],
        )
        self.trials.content = render("parts", "trials", e)
        windows = (f"{trial.dtype} {steps.safe_shifts(trial)}" for trial in e.trials[:3])
        self.safe.text = f"Safe shifts: {', '.join(windows)}."
