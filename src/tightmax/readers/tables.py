"""Lists of instances, and labelled data. Nothing is ever unpickled."""

import csv
import io
import math
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tightmax.errors import InputError
from tightmax.readers.files import MEGABYTE, PathLike, read_bytes, read_text

MAX_TABLE_BYTES = 256 * MEGABYTE
MAX_ARRAY_BYTES = 2048 * MEGABYTE
LABEL_NAMES = ("label", "y", "target", "class")

# A row's line number and its cells.
_Row = tuple[int, list[str]]
# A number with one mark in it, and one whose mark may group thousands: 1,234 or 1.234.
_MARKED = re.compile(r"[+-]?\d*([.,])\d+(?:[eE][+-]?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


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
    rows = _read_rows(path)
    first = rows[0][1]
    if not any(re.search(r"[./\\]", cell) or _is_number(cell) for cell in first):
        if re.search("prop|spec|vnnlib|time", first[0], re.IGNORECASE):
            raise InputError(f"{path}, line {rows[0][0]}: the order is model, property, timeout")
        rows = rows[1:]
    instances = []
    for line, cells in rows:
        if not 2 <= len(cells) <= 3 or not all(cells[:2]):
            raise InputError(f"{path}, line {line}: expected model,property,timeout")
        timeout = None
        if len(cells) == 3:
            timeout = float(cells[2]) if _is_number(cells[2]) else math.nan
            if not timeout >= 0:
                cause = f"the timeout {cells[2]!r} is not a number of seconds, such as 60 or 0.5"
                raise InputError(f"{path}, line {line}: {cause}")
        instances.append(Instance(cells[0], cells[1], timeout, Path(path).parent))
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
    x, y = np.asarray(x), np.asarray(y)
    for name, array in (("x", x), ("y", y)):
        if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
            found = f"{array.dtype} of shape {list(array.shape)}"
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
    return x if x.dtype.kind == "f" else x.astype(np.float64), y.astype(np.int64)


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
            if sizes["x.npy"] + sizes["y.npy"] > MAX_ARRAY_BYTES:
                limit = MAX_ARRAY_BYTES // MEGABYTE
                raise InputError(f"{path}: the arrays are over the limit of {limit} MB")
            read = np.lib.format.read_array
            x, y = (read(archive.open(f"{name}.npy"), allow_pickle=False) for name in "xy")
            return x, y
    except InputError:
        raise
    except Exception as error:  # zipfile and NumPy raise many kinds on damaged data
        raise InputError(f"{path}: not an intact .npz file of numeric arrays ({error})") from None


def _read_csv(path: PathLike, label_column: str | None) -> tuple[np.ndarray, np.ndarray]:
    rows = _read_rows(path)
    width = len(rows[0][1])
    header = [cell.lower() for cell in rows[0][1]]
    # Pixel columns are often headed by their numbers.
    if any(map(_is_number, header)) and not {*LABEL_NAMES, (label_column or "y").lower()} & {
        *header
    }:
        header = []
    rows = rows[bool(header) :]
    if not rows or width < 2:
        raise InputError(f"{path}: expected rows that each hold a label and an input's values")
    table = np.empty((len(rows), width))
    for values, (line, cells) in zip(table, rows, strict=True):
        if len(cells) != width:
            raise InputError(f"{path}, line {line}: {len(cells)} values, but expected {width}")
        try:
            values[:] = cells
        except ValueError:
            values[:] = [float(cell) if _is_number(cell) else math.nan for cell in cells]
        if not np.isfinite(values).all():
            column = int(np.isfinite(values).argmin())
            cause = f"{cells[column][:40]!r} is not a finite number, written like 1234.5"
            raise InputError(f"{path}, line {line}, column {column + 1}: {cause}")
    if header and not header[0]:  # the row numbers that pandas and R write
        header, table = header[1:], table[:, 1:]
    column = _label_index(path, header, table, label_column)
    if not (valid := _is_label(table[:, column])).all():
        cause = f"the label {table[valid.argmin(), column]:g} is not a class number"
        raise InputError(f"{path}, line {rows[valid.argmin()][0]}: {cause}; see --label-column")
    return np.delete(table, column, axis=1), table[:, column]


def _label_index(path: PathLike, header: list[str], table: np.ndarray, wanted: str | None) -> int:
    names = [wanted.lower()] if wanted else LABEL_NAMES
    if named := [name for name in names if name in header]:
        return header.index(named[0])
    if wanted in ("first", "last"):
        return 0 if wanted == "first" else -1
    advice = "pass --label-column with first, last or a name in the header"
    if wanted or header:
        raise InputError(f"{path}: no column is headed {' or '.join(names)}; {advice}")
    if not np.ptp(table[:, 0]) and np.ptp(table[:, -1]) and _is_label(table[:, -1]).all():
        raise InputError(f"{path}: the labels could be the first column or the last; {advice}")
    return 0


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _read_rows(path: PathLike) -> list[_Row]:
    """The rows of a table, without titles, comments, empty rows and empty cells at their ends."""
    lines = read_text(path, MAX_TABLE_BYTES).split("\n")
    lines = ["" if line.lstrip().startswith("#") else line for line in lines]
    last = next((line.strip() for line in reversed(lines) if line.strip(" \t;,")), "")
    delimiter = next((mark for mark in "\t;," if mark in last), ",")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=False)
    rows: list[_Row] = []
    try:
        for cells in reader:
            cells = list(map(str.strip, cells))
            while cells and not cells[-1]:
                cells.pop()
            is_title = not rows and len(cells) == 1 and not re.search(r"\.onnx", cells[0])
            if cells and not is_title:
                rows.append((reader.line_num, cells))
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from None
    if not rows:
        raise InputError(f"{path}: found no rows of values separated by commas, semicolons or tabs")
    if delimiter != ",":
        _use_decimal_points(path, rows, usual={"."} if delimiter == "\t" else set())
    return rows


def _use_decimal_points(path: PathLike, rows: list[_Row], usual: set[str]) -> None:
    """Rewrite decimal commas, in place. The numbers that cannot be thousands settle the mark."""
    found = (_MARKED.fullmatch(cell) for _, cells in rows for cell in cells)
    marks = {match[1] for match in found if match and not _GROUPED.fullmatch(match[0])} or usual
    for line, cells in rows:
        for index, cell in enumerate(cells):
            if match := _MARKED.fullmatch(cell):
                if marks != {match[1]} and _GROUPED.fullmatch(cell):
                    advice = "write numbers with no thousands separator, like 1234 or 1.2340"
                    raise InputError(f"{path}, line {line}: {cell!r} is ambiguous; {advice}")
                cells[index] = cell.replace(",", ".")
