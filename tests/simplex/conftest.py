import pytest

from tightmax.simplex import dispatch


@pytest.fixture
def use_kernels(monkeypatch):
    """A switch between the kernels and the definitions, whatever the size of the input."""

    def switch(wanted):
        monkeypatch.setattr(dispatch, "_kernels_are_off", lambda: not wanted)
        monkeypatch.setattr(dispatch, "_wants_kernel", lambda name, size: wanted)

    return switch


@pytest.fixture(autouse=True)
def definitions_by_default(use_kernels):
    use_kernels(False)


@pytest.fixture(params=["definition", "kernel"])
def both_paths(request, use_kernels, definitions_by_default):
    use_kernels(request.param == "kernel")
