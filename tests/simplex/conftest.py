import pytest

from tightmax.simplex import dispatch


@pytest.fixture
def use_kernels(monkeypatch):
    """A switch between the kernels and the definitions, whatever the size of the input.

    With None the choice is that of a new process, whose first small calls use the definitions.
    """

    def switch(wanted):
        monkeypatch.setenv("TIGHTMAX_KERNELS", {True: "always", False: "never", None: ""}[wanted])
        dispatch.demand.clear()

    return switch


@pytest.fixture(autouse=True)
def definitions_by_default(use_kernels):
    use_kernels(False)


@pytest.fixture(params=["definition", "kernel"])
def both_paths(request, use_kernels, definitions_by_default):
    use_kernels(request.param == "kernel")
