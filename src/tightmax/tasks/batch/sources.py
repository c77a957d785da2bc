"""The files that jobs read, known by their content."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from tightmax.errors import InputError
from tightmax.readers.files import PathLike, locate, read_bytes
from tightmax.readers.onnx.support import MAX_BYTES
from tightmax.readers.selection import Selection
from tightmax.tasks.saving import write_file

if TYPE_CHECKING:
    from tightmax.core.graph import Network

CACHED_MODELS = 16


@dataclass(frozen=True)
class Source:
    """A file, a digest of it and the files that hold its weights, and their names and sizes.

    A result is filed under the digest, so whatever reads the files does so within `unchanged`.
    """

    path: Path
    digest: str
    companions: tuple[tuple[str, int], ...]
    size: int  # of all the files

    @classmethod
    def of(cls, path: PathLike, limit: int = MAX_BYTES) -> Source:
        path = locate(path)
        return cls._holding(path, _read(path, limit))

    @classmethod
    def _holding(cls, path: Path, files: dict[str, bytes]) -> Source:
        digest = hashlib.sha256()
        for content in files.values():
            digest.update(content)
        sizes = tuple((name, len(content)) for name, content in files.items())
        return cls(path, digest.hexdigest(), sizes[1:], sum(map(len, files.values())))

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[Path]:
        """The path, for a block that fails unless the files had their content all through it."""
        stamps = self._stamps()
        self._content()
        try:
            yield self.path
        finally:
            # The stamps tell of a change that was undone; the content, of one too soon for them.
            self._content()
            if self._stamps() != stamps:
                raise self._changed()

    def has_several_outputs(self) -> bool:
        from tightmax.readers.onnx import proto

        return len(proto.parse_model(read_bytes(self.path, MAX_BYTES), self.path).graph.output) > 1

    def pack(self) -> Parcel:
        return Parcel(str(self.path), self.digest, self._content())

    def _content(self) -> dict[str, bytes]:
        with contextlib.suppress(InputError):
            if self._holding(self.path, files := _read(self.path, MAX_BYTES)) == self:
                return files
        raise self._changed()

    def _stamps(self) -> list[tuple[int, ...]]:
        paths = [self.path, *(self.path.parent / name for name, _ in self.companions)]
        try:
            found = [look(path) for path in paths for look in (os.stat, os.lstat)]
        except OSError:
            raise self._changed() from None
        return [(each.st_ino, each.st_mtime_ns, each.st_ctime_ns) for each in found]

    def _changed(self) -> InputError:
        what = "the file or its external data" if self.companions else "the file"
        return InputError(f"{self.path}: {what} changed during the run")


@dataclass(frozen=True)
class Parcel:
    """A source on its way to another machine. The first of `files` is the source itself."""

    origin: str
    digest: str
    files: dict[str, bytes] = field(repr=False)

    def unpack(self, store: Path) -> Source:
        """What the store holds already is trusted only if every byte is right."""
        paths = [store / self.digest / name for name in self.files]
        for path, content in zip(paths, self.files.values(), strict=True):
            if not path.is_file() or path.read_bytes() != content:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_file(path, content)
        sizes = tuple((name, len(content)) for name, content in self.files.items())
        return Source(paths[0], self.digest, sizes[1:], sum(map(len, self.files.values())))


@lru_cache(maxsize=CACHED_MODELS)
def network(source: Source, selection: Selection) -> Network:
    """The model in a source, loaded once in each worker."""
    with source.unchanged() as path:
        return selection.load(path)


def _read(path: Path, limit: int) -> dict[str, bytes]:
    """By name: the file, decompressed, and then its external data as the model's reader sees it."""
    files = {path.name: read_bytes(path, limit)}
    for name in _external_data(files[path.name], path):
        place, file = f"{path}, external data {name!r}", path.parent / name
        if (
            Path(name).is_absolute()
            or ".." in Path(name).parts
            or not _is_inside(file, path.parent)
        ):
            raise InputError(f"{place}: this is no relative path of a file in the model's folder")
        try:
            if file.stat().st_size + sum(map(len, files.values())) > limit:
                raise InputError(f"{place}: the model is over the limit of {limit:,} bytes")
            files[name] = file.read_bytes()
        except OSError as error:
            raise InputError(f"{place}: cannot read the file: {error.strerror}") from None
    return files


def _external_data(content: bytes, path: Path) -> list[str]:
    """The files that an ONNX model refers to."""
    if b"\n\x08location" not in content:  # how protobuf writes the key of such a reference
        return []
    from tightmax.readers.onnx import proto

    tensors = proto.stored_tensors(proto.parse_model(content, path))
    items = (item for t in tensors if t.data_location == t.EXTERNAL for item in t.external_data)
    return sorted({str(item.value) for item in items if item.key == "location"})


def _is_inside(file: Path, folder: Path) -> bool:
    return os.path.isfile(file) and file.resolve().is_relative_to(folder.resolve())
