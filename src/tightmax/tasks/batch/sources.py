"""The files that jobs read, known by their content."""

import hashlib
import os
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from tightmax.readers.files import PathLike, locate, read_bytes
from tightmax.readers.onnx.support import MAX_BYTES

if TYPE_CHECKING:
    from tightmax.core.graph import Network

CACHED_MODELS = 16


@dataclass(frozen=True)
class Source:
    """A file, the files beside it that hold its weights, and a digest of them all."""

    path: Path
    digest: str
    companions: tuple[str, ...] = ()

    @classmethod
    def of(cls, path: PathLike, limit: int = MAX_BYTES) -> Source:
        path = locate(path)
        content = read_bytes(path, limit)
        companions = _external_data(content, path)
        digest = hashlib.sha256(content)
        for name in companions:
            digest.update(read_bytes(path.parent / name, limit))
        return cls(path, digest.hexdigest(), companions)

    def pack(self) -> Parcel:
        names = (self.path.name, *self.companions)
        files = {name: (self.path.parent / name).read_bytes() for name in names}
        return Parcel(str(self.path), self.digest, files)


@dataclass(frozen=True)
class Parcel:
    """A source on its way to another machine. The first of `files` is the source itself."""

    origin: str
    digest: str
    files: dict[str, bytes] = field(repr=False)

    def unpack(self, store: Path) -> Source:
        for name, content in self.files.items():
            path = store / self.digest / name
            if not path.exists() or path.stat().st_size != len(content):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        main, *companions = self.files
        return Source(store / self.digest / main, self.digest, tuple(companions))


@lru_cache(maxsize=CACHED_MODELS)
def network(source: Source) -> Network:
    """The model in a source, loaded once in each worker."""
    from tightmax.readers import load

    return load(source.path)


def _external_data(content: bytes, path: Path) -> tuple[str, ...]:
    """The files in its folder that an ONNX model refers to. The reader reports bad references."""
    if b"\n\x08location" not in content:  # how protobuf writes the key of such a reference
        return ()
    from tightmax.readers.onnx import proto

    tensors = proto.stored_tensors(proto.parse_model(content, path))
    names = {item.value for t in tensors for item in t.external_data if item.key == "location"}
    return tuple(sorted(name for name in names if _is_inside(name, path.parent)))


def _is_inside(name: str, folder: Path) -> bool:
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
        return False
    path = folder / name
    return os.path.isfile(path) and path.resolve().is_relative_to(folder.resolve())
