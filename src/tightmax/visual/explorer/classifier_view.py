"""A real classifier's top logits become probabilities."""

import asyncio
from collections.abc import Callable
from functools import cache, partial

import numpy as np
from nicegui import ui
from nicegui.events import UploadEventArguments

from tightmax.core.display import palette
from tightmax.core.display.markup import heat, image_address
from tightmax.core.graph import Network
from tightmax.errors import InputError, TightmaxError
from tightmax.readers import load
from tightmax.readers.files import MEGABYTE
from tightmax.readers.tables import read_data
from tightmax.tasks import demo
from tightmax.teaching.explain import explain
from tightmax.teaching.logits import image_logits, read_image, text_logits
from tightmax.teaching.maps import MAP_NAMES
from tightmax.teaching.score_lists import ScoreList
from tightmax.visual.explorer.widgets import View, box, chips, heading, note, output, render

MAX_UPLOAD = 25 * MEGABYTE
_DOWNLOAD = "A model that is not on this machine yet is downloaded once. Your input stays here."


@cache
def _digit_reader() -> Network:
    return load(demo.MODEL)


class ClassifierView(View):
    def __init__(self, text_model: str, image_model: str) -> None:
        super().__init__(
            "/classifier",
            "A classifier's last step",
            "A network ends in one logit for each class. Softmax turns them into its confidence.",
        )
        self.text_model, self.image_model = text_model, image_model
        self.logits: dict[str, ScoreList] = {}
        self.messages = {"Sentence": "Press Classify.", "Photo": "Choose a photo."}
        self._turn = asyncio.Lock()
        with self.stage:
            self.source = chips("Input", ["Digit", "Sentence", "Photo"], "Digit", self.changed)
            self.panels = {
                "Digit": self._digits(),
                "Sentence": self._text(),
                "Photo": self._photo(),
            }
        with self.controls:
            self.temperature = self.slider("Temperature", 0.1, 10, 0.1, 1)
            self.top = self.slider("Classes shown", 1, 20, 1, 10)
            self.map = self.choice("Map", MAP_NAMES[:4], "softmax")
        with self.details:
            heading("Top logits and their probabilities")
            self.status = note().props("role=status")
            self.table = output()
        self._choose_digit(0)
        self.draw()

    def _digits(self) -> ui.element:
        self.images, self.buttons = read_data(demo.DATA)[0], []
        with box() as panel:
            with box("digits"):
                for index, image in enumerate(self.images):
                    button = ui.element("button").on("click", partial(self._choose_digit, index))
                    self.buttons.append(button)
                    with button:
                        source = heat(image, 0, 1, palette.GREYS)
                        ui.element("img").props.update(src=source, alt=f"Image {index}")
            note("Read by the small transformer that ships with tightmax.").style(
                "margin-top: 10px"
            )
        return panel

    def _choose_digit(self, chosen: int) -> None:
        for index, button in enumerate(self.buttons):
            button.props["aria-pressed"] = "true" if index == chosen else "false"
        net = _digit_reader()
        logits = net.original(self.images[chosen].reshape(net.input_shape).astype(net.dtype))
        self.logits["Digit"] = ScoreList(np.ravel(logits))
        self.changed()

    def _text(self) -> ui.element:
        async def classify() -> None:
            text = sentence.value or ""
            await self._classify("Sentence", partial(text_logits, self.text_model, text))

        with box() as panel:
            with box("ask"):
                sentence = ui.input("Your sentence", value="It is slow, but not without charm.")
                sentence.props("outlined dense maxlength=2000").on("keydown.enter", classify)
                ui.button("Classify", on_click=classify).props("no-caps unelevated")
            note(f"Read by {self.text_model}. {_DOWNLOAD}").style("margin-top: 10px")
        return panel

    def _photo(self) -> ui.element:
        async def classify(event: UploadEventArguments) -> None:
            content = await event.file.read()
            upload.reset()
            preview.visible = False

            def logits() -> ScoreList:
                image = read_image(content, event.file.name)
                small = image.copy()
                small.thumbnail((400, 400))
                address.append(image_address(small, "jpeg"))
                return image_logits(self.image_model, image)

            address: list[str] = []
            await self._classify("Photo", logits)
            if address:
                preview.props["src"], preview.visible = address[0], True

        def refuse() -> None:
            preview.visible = False
            self._say("Photo", f"Choose an image file of at most {MAX_UPLOAD // MEGABYTE} MB.")

        with box() as panel:
            upload = ui.upload(
                on_upload=classify, on_rejected=refuse, auto_upload=True, max_file_size=MAX_UPLOAD
            ).props("accept=image/*")
            with box("ask"):
                preview = ui.element("img").classes("photo").props('alt="Your photo"')
                preview.visible = False
                # A browser opens its file dialog only from the click itself.
                pick = f"() => runMethod({upload.id}, 'pickFiles', [])"
                ui.button("Choose a photo").props("no-caps unelevated").on("click", js_handler=pick)
            note(f"Read by {self.image_model}. {_DOWNLOAD}").style("margin-top: 10px")
        return panel

    def _say(self, source: str, message: str) -> None:
        self.logits.pop(source, None)
        self.messages[source] = message
        self.changed()

    async def _classify(self, source: str, compute: Callable[[], ScoreList]) -> None:
        async with self._turn:
            self._say(source, "Running the model. The first time, it has to load.")
            try:
                self.logits[source] = await asyncio.to_thread(compute)
            except TightmaxError as error:
                self._say(source, str(error))
            self.changed()

    def draw(self) -> None:
        source = self.source.value
        for name, panel in self.panels.items():
            panel.visible = name == source
        self.table.content, self.status.text = "", self.messages.get(source, "")
        if found := self.logits.get(source):
            order = np.argsort(-found.scores, kind="stable")
            labels = [found.labels[index] if found.labels else index for index in order]
            settings = {"temperature": self.temperature.value, "map": self.map.value}
            try:
                e = explain(found.scores[order], labels, **settings)
            except InputError as error:
                self.status.text = f"The model's output cannot be used: {error}"
            else:
                self.table.content = render("parts", "ranking", e, int(self.top.value), "Logit")
                self.status.text = ""
        self.status.visible = bool(self.status.text)
