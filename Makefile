# Each target makes its own environment in $(VENV), from Python 3.14 or later.
PYTHON ?= $(shell for p in python3 python python3.14 python3.15; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null && echo $$p && break; done)
VENV ?= .venv
BIN = $(VENV)/bin

# CUDA 13 needs driver 580 or later, and every card of compute capability 7.5 or more.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, '/^[0-9]/ { cards++; old += $$1 + 0 < 580 || $$2 + 0 < 7.5 } \
	END { if (cards) print old ? ",cuda12" : ",cuda13" }')

# Several test processes share one card.
export XLA_PYTHON_CLIENT_PREALLOCATE = false

.PHONY: demo test test-slow test-gpu gpu-check gpu examples lint docs pictures bench
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-tables
	$(BIN)/gxflow demo

test: $(VENV)/.has-test
	JAX_PLATFORMS=cpu $(BIN)/pytest -q -n 2 -m "not examples and not slow"

test-slow: $(VENV)/.has-test
	JAX_PLATFORMS=cpu $(BIN)/pytest -q -n 2 -m slow

test-gpu: $(VENV)/.has-test
	JAX_PLATFORMS=cuda,cpu $(BIN)/pytest -q -n 2 -m "not examples"

# Its own environment, because the CUDA plugin would make JAX look for a card everywhere else.
gpu-check:
	$(MAKE) VENV=.venv-gpu-check CUDA= .venv-gpu-check/.has-gpu-check
	.venv-gpu-check/bin/python -m benchmarks.gpu_check $(PARTS)

gpu: $(VENV)/.has-test $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.on_a_card $(PART) $(if $(DATA),--data $(DATA)) \
		$(if $(JUDGE),--judge $(JUDGE))

examples: $(VENV)/.has-test
	$(BIN)/pytest -q -n 2 -m examples

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

docs: $(VENV)/.has-dev
	$(BIN)/mkdocs build --strict

pictures: $(VENV)/.has-test
	$(BIN)/python docs/pictures.py $(PAGES)

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(PARTS) $(if $(DATA),--data $(DATA)) $(if $(JUDGE),--judge $(JUDGE)) \
		$(if $(CASES),--cases $(CASES)) $(if $(SEEDS),--seeds $(SEEDS)) $(if $(PICTURE),--picture $(PICTURE))

$(VENV)/.has-%: pyproject.toml
	@test -n "$(PYTHON)" || { echo "gxflow needs Python 3.14 or later: set PYTHON."; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[$*$(CUDA)]"
	touch $@
