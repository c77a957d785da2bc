"""Which tightmax this process runs. Two checkouts can have one version and different code."""

import hashlib
from pathlib import Path

import tightmax


def _digest(package: Path) -> str:
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(package).as_posix() for path in package.rglob("*.py")):
        code = (package / name).read_bytes().replace(b"\r\n", b"\n")  # as Git may check it out
        digest.update(f"{name} {len(code)} ".encode() + code)
    return digest.hexdigest()[:12]


# Taken on import, so that a process which outlives an upgrade still tells what it has loaded.
BUILD = f"tightmax {tightmax.__version__} (code {_digest(Path(tightmax.__file__).parent)})"
