# Each target sets up .venv by itself. Pass options with ARGS, as in: make train ARGS="zinc"
PYTHON ?= $(or $(shell command -v python$(shell cat .python-version)),python3)
# Installed with the project, to choose versions, as in: make test PINS="torch==2.13.0"
PINS ?=

BIN := .venv/bin
READY := .venv/.ready

.PHONY: train test lint docs install-check compile-check gpu-check gpu-figures

train: $(READY)
	$(BIN)/python -m train $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# --strict does not cover the warnings of griffe, which parses the docstrings.
docs: $(READY)
	$(BIN)/zensical build --clean --strict > .venv/docs.log 2>&1 || { cat .venv/docs.log; exit 1; }
	! grep -E '^(griffe|mkdocs)' .venv/docs.log
	@echo "Built site/index.html"

install-check:
	PYTHON=$(PYTHON) .ci/install-check $(PINS) .

compile-check: $(READY)
	$(BIN)/python -m schur_profiling.compile_check $(ARGS)

gpu-check: $(READY)
	$(BIN)/python -m schur_profiling.gpu_check $(ARGS)

gpu-figures: $(READY)
	$(BIN)/python -m schur_profiling.gpu_check --parts epochs eager captured compiled fused-op table-9 train $(ARGS)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -c 'import sys; sys.exit("Python 3.14 or later is needed: delete .venv, and set PYTHON" if sys.version_info < (3, 14) else 0)'
	$(BIN)/python -m pip install $(PINS) -e ".[test,lint,docs]"
	touch $@
