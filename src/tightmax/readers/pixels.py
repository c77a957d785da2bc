"""Noticing images left at 0 to 255, on which a radius meant for 0 to 1 certifies nearly all."""

import numpy as np

from tightmax.errors import InputError

# A flat input of this many values may be a picture. Ages and percentages stay within `BRIGHT`.
MANY_PIXELS, BRIGHT = 7 * 7, 100
FEW_PIXELS = 4 * 4  # a smaller table of small whole numbers is no picture
OVERSHOOT = 32  # of resizing, past 0 and 255


def check_scale(x: np.ndarray, clip: tuple[float, float] | None, source: object) -> None:
    """Refuse inputs `x`, shaped (N, ...), that look like raw pixels, unless `clip` admits them."""
    top = x.max()
    if top <= 1 or (clip is not None and top <= clip[1]):
        return
    is_stored_as_pixels = x.dtype in (np.uint8, np.uint16) and x[0].size >= FEW_PIXELS
    has_rows = sum(size > 1 for size in x.shape[1:]) > 1
    is_picture = has_rows and x[0].size >= FEW_PIXELS
    bright_picture = top > BRIGHT and (has_rows or x[0].size >= MANY_PIXELS)
    whole_picture = (is_picture or top == 255) and x.min() >= 0 and (x == x.round()).all()
    in_range = x.min() >= -OVERSHOOT and top <= 255 + OVERSHOOT
    if is_stored_as_pixels or (in_range and (bright_picture or whole_picture)):
        raise InputError(
            f"{source}: the values run from {x.min():g} to {top:g}, so they look like unscaled "
            "pixels. Scale them as the model expects, usually by dividing by 255. If it takes them "
            "as they are, give their range, as in --clip 0 255 (clip=(0, 255) in Python); the "
            "radius is then in those units too"
        )
