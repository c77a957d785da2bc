"""Turn a path into bytes or text, within a size limit."""

import gzip
import io
import os
import zlib
from pathlib import Path

from tightmax.errors import InputError

PathLike = str | os.PathLike[str]

MEGABYTE = 2**20
_GZIP_MAGIC = b"\x1f\x8b"


def locate(path: PathLike) -> Path:
    """The path itself, or NAME.gz where only that exists, as in the competition's benchmarks."""
    packed = f"{os.fspath(path)}.gz"
    return Path(packed if not os.path.exists(path) and os.path.exists(packed) else path)


def read_bytes(path: PathLike, limit: int) -> bytes:
    """The file's content, decompressed if it is gzip. Reading stops just past `limit` bytes."""
    path = locate(path)
    content = io.BytesIO()
    try:
        with open(path, "rb") as file:
            packed = file.peek(2).startswith(_GZIP_MAGIC)
            stream = gzip.GzipFile(fileobj=file) if packed else file
            too_large = os.fstat(file.fileno()).st_size > limit
            while not too_large and (chunk := stream.read(MEGABYTE)):
                content.write(chunk)
                too_large = content.tell() > limit
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: the gzip data is cut short or damaged ({error})") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot read the file: {cause}") from None
    if too_large:
        raise InputError(f"{path}: the content is over the limit of {limit / MEGABYTE:g} MB")
    if not content.tell():
        raise InputError(f"{path}: the file is empty")
    return content.getvalue()


def read_text(path: PathLike, limit: int) -> str:
    """The file's content as UTF-8 text, with every line ending turned into a newline."""
    data = read_bytes(path, limit)
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
