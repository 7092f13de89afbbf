PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
# Flags for `make run` and `make gpu-check`, as in ARGS="--steps 1000".
ARGS ?=

.PHONY: run test test-sweeps test-slow test-floor lint gpu-check

run: $(VENV)/.installed
	@ranks=2; \
	if [ "$$($(BIN)/python -c 'import torch; print(torch.cuda.device_count())')" = 1 ]; then \
		ranks=1; echo "There is one GPU, so this run uses one rank."; \
	fi; \
	set -x; $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node $$ranks \
		-m dsv3.run --ep $$ranks --backend auto $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m 'not sweep and not slow'

test-sweeps: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m 'sweep and not slow'

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -m slow --timeout 3600 -rP

# The same tests on the oldest versions that pyproject.toml admits.
test-floor:
	$(MAKE) test test-sweeps VENV=.venv-floor CONSTRAINTS=constraints-floor.txt

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With the machine's own Python, and no install: GPU hosts often have no network.
# Repeated on the same code, it goes on where it ended.
gpu-check:
	PYTHONPATH=.:kernels:tools $(PYTHON) -m dsv3_tools.gpu_check $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c $(CONSTRAINTS) -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c $(CONSTRAINTS) -e '.[dev]'
	touch $@ $(VENV)/.installed
