# Every target but test-gpu sets up what it needs in .venv. Only Python 3.11 or later and make have to be there.
PYTHON ?= python3
BIN := .venv/bin

# Otherwise each Python that a test starts would compile fxdebug again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu lint bench manual pictures clean

demo: .venv/installed
	$(BIN)/python samples/wrong_size.py

# tests/accelerator needs a process of its own, and tests/journal mostly waits for other processes. The two run beside
# the rest, and their output comes last.
test: .venv/installed-dev
	@mkdir -p build
	$(BIN)/pytest tests/accelerator tests/journal > build/accelerator.log 2>&1 & accelerator=$$!; \
	trap 'kill $$accelerator' INT; \
	$(BIN)/pytest -n 2 --no-loadscope-reorder --ignore tests/journal; status=$$?; \
	wait $$accelerator || status=1; \
	cat build/accelerator.log; \
	exit $$status

# Runs in your own environment and installs nothing, as constraints.txt would replace the torch that suits your GPU.
# That is the active environment, or `make test-gpu PYTHON=path/to/python`. `pip install -e ".[dev]"` there adds what
# is missing, and keeps any torch from 2.9 on.
test-gpu:
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit(f'{sys.executable} sees no CUDA device')"
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m pytest tests/accelerator --device cuda
	$(PYTHON) -m benchmarks gpu

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks

# Runs the samples, and writes their output and their pictures into README.md and docs/. It needs Chromium.
manual pictures: .venv/installed-dev
	$(BIN)/python -m docs.refresh

clean:
	rm -rf .venv build dist fxdebug-reports .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@ .venv/installed
