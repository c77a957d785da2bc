from types import SimpleNamespace

import pytest

from tightmax.cli import main


@pytest.fixture
def command(capsys):
    """Run the command line in this process, which saves loading torch each time."""

    def run(*arguments):
        status = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
