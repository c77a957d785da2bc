"""Writing a file so that a full disk or a kill leaves either the old content or the new."""

import os
import shutil
from pathlib import Path

from tightmax.errors import InputError
from tightmax.readers.files import PathLike


def write_file(path: PathLike, content: bytes) -> None:
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a device or a pipe
            Path(path).write_bytes(content)
        else:
            _replace(Path(path).resolve(), content)
    except OSError as error:
        raise InputError(f"{os.fspath(path)}: cannot write there: {error.strerror}") from None


def _replace(path: Path, content: bytes) -> None:
    draft = Path(f"{path}.part")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
