"""HTML from the templates, which escape all text, and pictures that travel inside it."""

import base64
import io
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup
from PIL import Image, ImageColor

from tightmax.core import numbers
from tightmax.core.display import evidence, palette

_HERE = "tightmax.core.display"


def image_address(image: Image.Image, kind: str = "png") -> str:
    content = io.BytesIO()
    image.save(content, kind)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def heat(values: np.ndarray, low: float, high: float, ramp: Sequence[str]) -> str:
    """A matrix as an image with one pixel for each entry. A third axis holds red, green, blue."""
    shares = np.nan_to_num((np.asarray(values, float) - low) / (high - low or 1.0)).clip(0, 1)
    if shares.ndim == 3:
        pixels = 255 * shares
    else:
        channels = np.array([ImageColor.getrgb(colour) for colour in ramp]).T
        stops = np.linspace(0, 1, len(ramp))
        pixels = np.stack([np.interp(shares, stops, channel) for channel in channels], axis=-1)
    return image_address(Image.fromarray(pixels.round().astype(np.uint8)))


def percent(value: float, low: float = 0.0, high: float = 1.0) -> str:
    """Where `value` lies from `low` to `high`, as a CSS length."""
    share = (float(value) - float(low)) / (float(high) - float(low) or 1.0)
    return f"{0 if math.isnan(share) else 100 * min(max(share, 0), 1):.2f}%"


def span(values: Any, padding: float = 0.0) -> tuple[float, float]:
    """The ends of an axis that holds 0 and every finite value, with a share more at each end."""
    array = np.append(np.asarray(values, dtype=float), 0.0)
    finite = array[np.isfinite(array)]
    low, high = float(finite.min()), float(finite.max())
    spare = padding * (high - low or 1.0)
    return low - spare, high + spare


@cache
def _environment(package: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in (package, _HERE)]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    formats = numbers.number, numbers.score, numbers.probability, numbers.bound, numbers.printable
    environment.filters |= {function.__name__: function for function in (*formats, percent)}
    environment.filters["outcome"] = evidence.outcome
    environment.globals |= {"heat": heat, "span": span, "palette": palette}
    environment.globals |= {"zip": zip, "inf": math.inf, "evidence": evidence}
    return environment


def render(
    template: str, macro: str, *arguments: Any, package: str = _HERE, **named: Any
) -> Markup:
    """One macro of TEMPLATE.html, from the templates of `package` or else from those here."""
    module = _environment(package).get_template(f"{template}.html").module
    return getattr(module, macro)(*arguments, **named)


def stylesheet(name: str, package: str = _HERE) -> Markup:
    """The rules of NAME.css, after those for the shared parts."""
    templates = map(_environment(package).get_template, ("parts.css", f"{name}.css"))
    return Markup("\n".join(template.render() for template in templates))
