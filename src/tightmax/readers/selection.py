"""Which input and output of an ONNX file to read. Importing this loads no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tightmax.core.properties import Property
from tightmax.readers.files import PathLike

if TYPE_CHECKING:
    from tightmax.readers.loaded import LoadedNetwork


@dataclass(frozen=True)
class Selection:
    """`output` and `input` are as for `load`. `shape` gives the input's dynamic axes."""

    output: str | int | None = None
    input: str | None = None
    shape: tuple[int, ...] = ()

    @classmethod
    def of(cls, spec: Property, output: str | int | None = None) -> Selection:
        """For a query, and the `output` that the user chose beside it."""
        output = spec.output.onnx_name if output is None else output
        if spec.version == "1.0":
            return cls(0 if output is None else output)
        return cls(output, spec.input.onnx_name, spec.input.shape)

    def load(self, path: PathLike) -> LoadedNetwork:
        from tightmax.readers.onnx.reader import load_file

        return load_file(path, None, self.input, self.output, self.shape)
