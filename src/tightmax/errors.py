"""The errors that tightmax raises on purpose. Each message names its cause."""


class TightmaxError(Exception):
    """Base class. The command line prints these without a traceback and exits 2."""


class InputError(TightmaxError, ValueError):
    """An argument or a file is malformed, inconsistent or past a stated limit."""


class UnsupportedError(InputError):
    """A model or property is valid but uses something that tightmax cannot bound."""


class MissingExtraError(TightmaxError, ImportError):
    """A feature needs an optional dependency that is not installed."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(
            f"{feature} needs the '{extra}' extra. In a tightmax checkout, run: "
            f'pip install ".[{extra}]"'
        )
