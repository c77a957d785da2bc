"""A small transformer and twenty test images that ship with the package.

`scripts/train_demo.py` makes both. The images are from "Optical Recognition of Handwritten
Digits" (E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0), scaled to [0, 1].
"""

from pathlib import Path

import numpy as np

from tightmax.errors import InputError
from tightmax.readers.files import PathLike
from tightmax.readers.tables import read_data
from tightmax.tasks.saving import write_file

MODEL = Path(__file__).with_name("digits.onnx")
DATA = Path(__file__).with_name("digits.npz")
CLASSES = 10
# How far each pixel of the first image may move, in the two example properties.
RADII = {"robust": 0.05, "fragile": 0.25}


def example() -> tuple[np.ndarray, int]:
    """The first image and its label."""
    x, y = read_data(DATA)
    return x[0], int(y[0])


def property_text(radius: float) -> str:
    """In VNN-LIB: some image within `radius` of the example is not read as its label."""
    image, label = example()
    lines = [f"; Can a change of up to {radius} in each pixel stop this digit being a {label}?"]
    lines += [f"(declare-const X_{i} Real)" for i in range(image.size)]
    lines += [f"(declare-const Y_{j} Real)" for j in range(CLASSES)]
    for i, pixel in enumerate(image.ravel().tolist()):
        lines.append(f"(assert (>= X_{i} {max(pixel - radius, 0):.4f}))")
        lines.append(f"(assert (<= X_{i} {min(pixel + radius, 1):.4f}))")
    rivals = [f"  (and (>= Y_{j} Y_{label}))" for j in range(CLASSES) if j != label]
    return "\n".join([*lines, "(assert (or", *rivals, "))", ""])


def save(folder: PathLike) -> list[Path]:
    """Write the model, the data, the properties and a list of them. No other content is lost."""
    files = {MODEL.name: MODEL.read_bytes(), DATA.name: DATA.read_bytes()}
    files |= {f"{name}.vnnlib": property_text(radius).encode() for name, radius in RADII.items()}
    files["instances.csv"] = "".join(f"{MODEL.name},{name}.vnnlib,30\n" for name in RADII).encode()
    paths = {Path(folder, name): content for name, content in files.items()}
    try:
        for path, content in paths.items():
            if path.exists() and path.read_bytes() != content:
                raise InputError(f"{path} exists with other content; choose another folder")
        Path(folder).mkdir(parents=True, exist_ok=True)
        for path, content in paths.items():
            write_file(path, content)
    except OSError as error:
        raise InputError(f"{error.filename}: cannot write there: {error.strerror}") from None
    return list(paths)
