"""Results as HTML. The templates read a result's fields, so nothing here imports a result."""

from typing import ClassVar


class Displayed:
    """A result that a notebook shows. `macro` names its layout in templates/report.html."""

    macro: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.macro = getattr(cls, "macro", cls.__name__.lower())

    def _repr_html_(self) -> str:
        """What a report shows, with styles that reach nothing else."""
        from tightmax.core.display.markup import render, stylesheet  # Jinja and Pillow are slow

        body = render("report", self.macro, self)
        return str(render("report", "cell", stylesheet("report"), body))
