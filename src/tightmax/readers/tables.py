"""Lists of instances, and labelled data. Nothing is ever unpickled."""

import io
import math
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tightmax.errors import InputError
from tightmax.readers.delimited import Table, is_number
from tightmax.readers.files import MEGABYTE, PathLike, read_bytes

MAX_ARRAY_BYTES = 2048 * MEGABYTE
LABEL_NAMES = ("label", "y", "target", "class")


@dataclass(frozen=True)
class Instance:
    """A model and a property, named relative to `folder`."""

    model: str
    property: str
    timeout: float | None = None
    folder: Path = Path()

    def paths(self) -> tuple[Path, Path]:
        return self.folder / self.model, self.folder / self.property


def read_instances(path: PathLike) -> list[Instance]:
    """Rows of model, property and, optionally, a timeout in seconds. A header is optional."""
    table = Table.read(path)
    (line, first), rows = table.first_row(), table.rows()
    if not re.search(r"[./\\]", "".join(first[:2])):  # it names no files, so it is a header
        if re.search("prop|spec|vnnlib|time", first[0], re.IGNORECASE):
            raise InputError(f"{path}, line {line}: the order is model, property, timeout")
        next(rows)
    instances, folder = [], Path(path).parent
    for line, cells in rows:
        if not 2 <= len(cells) <= 3 or not all(cells[:2]):
            raise InputError(f"{path}, line {line}: expected model,property,timeout")
        timeout = None
        if len(cells) == 3:
            timeout = float(cells[2]) if is_number(cells[2]) else math.nan
            if not timeout >= 0:
                cause = f"the timeout {cells[2]!r} is not a number of seconds, such as 60 or 0.5"
                raise InputError(f"{path}, line {line}: {cause}")
        instances.append(Instance(cells[0], cells[1], timeout, folder))
    if not instances:
        raise InputError(f"{path}: the file lists no instances")
    return instances


def read_data(path: PathLike, label_column: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Inputs `x`, shaped (N, ...), and labels `y`, shaped (N,), from an .npz or CSV file."""
    suffixes = Path(path).name.lower().removesuffix(".gz")
    if suffixes.endswith((".npy", ".pt", ".pth", ".pkl", ".xlsx")):
        raise InputError(f"{path}: save the data as .npz, with arrays x and y, or as CSV")
    arrays = _read_npz(path) if suffixes.endswith(".npz") else _read_csv(path, label_column)
    return check_data(*arrays, source=str(path))


def check_data(x: Any, y: Any, source: str) -> tuple[np.ndarray, np.ndarray]:
    """Finite inputs, and one class number for each."""
    try:
        x, y = (np.asarray(v.detach().cpu() if hasattr(v, "detach") else v) for v in (x, y))
    except (TypeError, ValueError) as error:
        raise InputError(f"{source}: x and y must be arrays of numbers ({error})") from None
    for name, values in (("x", x), ("y", y)):
        if values.dtype.kind not in "biuf" or not values.ndim or not values.size:
            found = f"{values.dtype} of shape {list(values.shape)}"
            raise InputError(f"{source}: {name} must be a nonempty array of numbers, not {found}")
    if y.size != len(x) or len(y) != len(x):
        shapes = f"x has shape {list(x.shape)} and y {list(y.shape)}"
        raise InputError(f"{source}: {shapes}, but y must hold one class number for each input")
    y = y.ravel()
    if not (finite := np.isfinite(x).reshape(len(x), -1).all(axis=1)).all():
        raise InputError(f"{source}: input {finite.argmin()} has a NaN or an infinity")
    if not (valid := _is_label(y)).all():
        index = valid.argmin()
        raise InputError(f"{source}: input {index} has the label {y[index]}, not a class number")
    return x, y.astype(np.int64)


def _is_label(values: np.ndarray) -> np.ndarray:
    values = values.astype(np.float64)
    return (values >= 0) & (values < 2**31) & (values == np.floor(values))


def _read_npz(path: PathLike) -> tuple[np.ndarray, np.ndarray]:
    content = io.BytesIO(read_bytes(path, MAX_ARRAY_BYTES))
    try:
        with zipfile.ZipFile(content) as archive:
            sizes = {item.filename: item.file_size for item in archive.infolist()}
            if not {"x.npy", "y.npy"} <= sizes.keys():
                found = ", ".join(repr(name.removesuffix(".npy")) for name in list(sizes)[:8])
                raise InputError(f"{path}: expected arrays named x and y, but found {found}")
            _check_size(path, sizes["x.npy"] + sizes["y.npy"])
            read = np.lib.format.read_array
            x, y = (read(archive.open(f"{name}.npy"), allow_pickle=False) for name in "xy")
            # Whole numbers will become float64.
            _check_size(path, (x.nbytes if x.dtype.kind == "f" else 8 * x.size) + 8 * y.size)
            return x, y
    except InputError:
        raise
    except Exception as error:  # zipfile and NumPy raise many kinds on damaged data
        raise InputError(f"{path}: not an intact .npz file of numeric arrays ({error})") from None


def _check_size(path: PathLike, size: int) -> None:
    if size > MAX_ARRAY_BYTES:
        limit = MAX_ARRAY_BYTES // MEGABYTE
        raise InputError(f"{path}: the arrays are over the limit of {limit} MB")


def _read_csv(path: PathLike, label_column: str | None) -> tuple[np.ndarray, np.ndarray]:
    text, wanted = Table.read(path), (label_column or "").lower()
    start, first = text.first_row()
    header, above = (
        [cell.strip().lower() for cell in cells]
        for cells in (first, text.comment.split(text.delimiter))
    )
    if has_header := _is_header(header, wanted):
        start += 1
    elif len(above) == len(header) and _is_header(above, wanted):  # as numpy.savetxt writes it
        header, has_header = above, True
    lines, table = text.numbers(start, len(header))
    if not lines or len(header) < 2:
        raise InputError(f"{path}: expected rows that each hold a label and an input's values")
    if not has_header and _starts_with_column_numbers(table):
        if wanted not in header or len(lines) < 2:
            cause = "this could be an input, or a header of column numbers as pandas writes"
            raise InputError(f"{path}, line {start}: {cause}; use a header that names the label")
        lines, table = lines[1:], table[1:]
    elif not has_header:
        header = []
    if header[:1] in ([""], ["unnamed: 0"]):  # the row numbers that pandas and R write
        header, table = header[1:], table[:, 1:]
    column = _label_index(path, header, table, wanted)
    if not (valid := _is_label(table[:, column])).all():
        cause = f"the label {table[valid.argmin(), column]:g} is not a class number"
        raise InputError(f"{path}, line {lines[valid.argmin()]}: {cause}; see --label-column")
    inputs = np.delete(table, column, axis=1) if column else table[:, 1:]
    return inputs, table[:, column]


def _is_header(cells: list[str], wanted: str) -> bool:
    words = {cell for cell in cells if not is_number(cell)}
    return words >= {*cells} or not cells[0] or bool(words & {*LABEL_NAMES, wanted} - {""})


def _starts_with_column_numbers(table: np.ndarray) -> bool:
    """A count, or one that is shuffled, has a gap or joins a column 0, above unlike rows."""
    width, rows = table.shape[1], table[:9]
    fits = np.isin(rows, range(width + 1)).all(axis=1)
    stands_out = (
        (width > 3 or len(rows) > 5) and len({*rows[0]}) >= width - 1 and not fits[1:].any()
    )
    return fits[0] and (stands_out or (np.diff(rows[0]) == 1).all())


def _label_index(path: PathLike, header: list[str], table: np.ndarray, wanted: str) -> int:
    is_coordinate = len(header) > 2 and ("y" in header[1:-1] or "x" in header or "z" in header)
    names = [wanted] if wanted else [n for n in LABEL_NAMES if n != "y" or not is_coordinate]
    if len(named := [name for name in header if name in names]) == 1:
        return header.index(named[0])
    if wanted in ("first", "last"):
        return 0 if wanted == "first" else -1
    if named:
        cause = f"the labels could be under {' or '.join(named)}"
    elif wanted or header:
        cause = f"no column is headed {' or '.join(names)}"
    elif not np.ptp(table[:, 0]) and np.ptp(table[:, -1]) and _is_label(table[:, -1]).all():
        cause = "the labels could be the first column or the last"
    else:
        return 0
    raise InputError(f"{path}: {cause}; give --label-column first, last or a name in the header")
