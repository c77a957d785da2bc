# Each target sets up what it needs in .venv, on the Python that .python-version names. uv finds
# that Python or downloads it. Choose the interpreter yourself with `make PYTHON=/path/to/python`.
VERSION := $(shell cat .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --upgrade
UV := $(or $(shell command -v uv),.uv/bin/uv)

.PHONY: demo test lint dev

demo: .venv/.installed
	@$(BIN)/tightmax demo

# The tests are small, so a process for each core is faster than a thread for each.
test: dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

dev: .venv/.installed-dev

.uv/bin/uv:
	python3 -m venv --clear .uv
	.uv/bin/python -m pip install --quiet --disable-pip-version-check uv

# The packages come through pip, which knows the user's mirrors and certificates.
.venv/.python-$(VERSION): | $(UV)
	$(UV) venv --quiet --clear $(if $(PYTHON),--python $(PYTHON)) .venv
	$(BIN)/python -m ensurepip --default-pip > /dev/null
	@touch $@

.venv/.installed: pyproject.toml .venv/.python-$(VERSION)
	@echo "Installing tightmax into .venv. The first time takes a few minutes."
	$(INSTALL) -e .
	@touch $@

.venv/.installed-dev: pyproject.toml .venv/.python-$(VERSION)
	@echo "Installing tightmax and its test tools into .venv. The first time takes a few minutes."
	$(INSTALL) -e ".[dev]"
	@touch .venv/.installed $@
