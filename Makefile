PYTHON ?= python3
OLDEST_PYTHON ?= python3.12
BIN := .venv/bin
OFFLINE := not hub and not real_data and not gpu and not installed

.PHONY: install demo test test-slow test-all test-installed test-hub test-data test-gpu test-oldest gpu-check docs lint

install: .venv/.installed

# torch goes first and alone, so that no other package picks its build.
.venv/.installed: setup.cfg constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt torch==2.13.0
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@

demo: install
	$(BIN)/accelerate launch recipes/pretrain.py

test: install
	$(BIN)/pytest -n 3 --dist worksteal -m '$(OFFLINE) and not slow'

test-slow: install
	$(BIN)/pytest -n 3 --dist worksteal -m '$(OFFLINE) and slow'

test-all: test test-slow

test-installed: install
	$(BIN)/pytest -m installed -n 2

test-hub: install
	$(BIN)/pytest -m hub

test-data: install
	$(BIN)/pytest -m real_data

test-gpu: install
	$(BIN)/pytest -m gpu

.venv-oldest/.installed: setup.cfg constraints-oldest.txt
	test -x .venv-oldest/bin/pip || $(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install -c constraints-oldest.txt -e '.[test]'
	touch $@

test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/pytest -n 3 --dist worksteal

# It installs nothing, and so runs on the torch that the machine has.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

docs: install
	$(BIN)/python -m scripts.reference

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
