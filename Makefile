PYTHON ?= python3
BIN = .venv/bin
LOCK = requirements.lock
PYTEST = $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test lint coverage devices docs lock

demo: .venv/installed
	$(BIN)/surgseg demo

test: lint
	$(BIN)/mkdocs build --strict --quiet
	$(PYTEST)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

coverage: .venv/installed-dev
	$(PYTEST) --cov --cov-report=term --cov-report=html

# Tests and times training and inference on the CPU and on any accelerator that is present.
devices: .venv/installed-dev
	$(BIN)/pytest -k "cpu or cuda or mps"
	$(BIN)/surgseg bench
	$(BIN)/surgseg bench --backend torch --no-paper
	$(BIN)/python benchmarks/training_step.py stcn_lite

docs: .venv/installed-dev
	$(BIN)/mkdocs serve

# Upgrades the lock file to the latest releases that pyproject.toml allows.
lock: .venv/installed-dev
	$(BIN)/uv pip compile --quiet --upgrade --universal --all-extras --no-header --no-annotate pyproject.toml --output-file $(LOCK)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml $(LOCK) | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint $(LOCK) --editable .
	touch $@

.venv/installed-dev: pyproject.toml $(LOCK) | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint $(LOCK) --editable '.[dev]'
	touch $@
