# Each target sets up what it needs in .venv, from the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
JOBS ?= 2
PYTEST_ARGS ?=
BENCHMARK_ARGS ?=
# torch's idle threads would spin on the cores that the other process needs.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -n $(JOBS) --dist worksteal

.PHONY: demo test test-integration test-slow test-mock test-gpu test-versions test-oldest test-newest lint docs benchmark

demo: $(VENV)/.examples
	$(BIN)/python examples/digits.py

test: $(VENV)/.dev
	$(PYTEST) -m "not slow and not integration" $(PYTEST_ARGS)

test-integration: $(VENV)/.dev
	$(PYTEST) -m "integration and not slow" $(PYTEST_ARGS)

test-slow: $(VENV)/.dev $(VENV)/.cudnn
	$(PYTEST) -m slow $(PYTEST_ARGS)

# Without a GPU: the tests of models and operators, with generated kernels on the CUDA stubs.
test-mock: $(VENV)/.dev
	$(BIN)/python -m pytest -p tests.cuda.everywhere --ignore tests/ops/poptorch/test_custom_op.py \
		tests/architectures tests/ops tests/sweep $(PYTEST_ARGS)

# The doctor stops it if CUDA cannot start. The tests' oracle is float32 on the CPU, so TF32 is off.
test-gpu: $(VENV)/.dev
	$(BIN)/python -m poptorch_like doctor --device cuda
	POPTORCH_DEVICES=cuda NVIDIA_TF32_OVERRIDE=0 $(BIN)/pytest --ignore tests/compiler/backends/cpu $(PYTEST_ARGS)

test-versions: test-oldest test-newest

# Each has a venv of its own, of several GB. Delete it to see later releases.
test-oldest test-newest: test-%:
	$(MAKE) test test-integration VENV=$(VENV)-$* CONSTRAINTS=.ci/$*.txt

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/mkdocs build

benchmark: $(VENV)/.dev $(VENV)/.benchmark
	$(BIN)/python -m benchmarks $(BENCHMARK_ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra of pyproject.toml that is installed.
$(VENV)/.examples $(VENV)/.dev $(VENV)/.docs $(VENV)/.cudnn $(VENV)/.benchmark: $(VENV)/.%: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS) --editable ".[$*]"
	touch $@
