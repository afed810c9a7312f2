PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test sweep quick lint notebooks bench bench-compiled test-compiled

# On a CPU, two virtual devices. On a GPU or TPU, all that there are.
demo: $(VENV)/has-train
	JAX_NUM_CPU_DEVICES=2 $(BIN)/handgrad train dcgan $(ARGS)

test: $(VENV)/has-test
	$(BIN)/pytest -n auto --dist worksteal --ignore tests/sweeps $(ARGS)

# Every method on drawn problems, and the rules on published layers. It fails if a method's branch is never reached.
SEED ?= 0
SCALE ?= 1
sweep: $(VENV)/has-test
	$(BIN)/pytest -n auto --dist worksteal tests/sweeps --seed $(SEED) --scale $(SCALE) --whole --cov $(ARGS)

quick: $(VENV)/has-test
	$(BIN)/pytest -n auto tests/ops/test_errors.py tests/ops/test_cases.py tests/ops/test_losses.py \
		tests/cli/test_data.py $(ARGS)

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Runs them without saving. ARGS=--inplace stores the new outputs.
notebooks: $(VENV)/has-notebooks
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter execute $(ARGS) notebooks/*.ipynb

bench: $(VENV)/has-test
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Compiling for a chip needs no chip, but each compiler needs an environment of its own. Counts change from
# one JAX to the next, so the guards pin it.
CHIPS ?= h100 tpu
COMPILED_JAX := 0.12.1
NEW_PYTHON ?= $(shell .ci/newest-python)
FUSED := XLA_FLAGS=--xla_gpu_experimental_enable_conv_fusion=true
EXTRA_h100 := cuda13
EXTRA_tpu := tpu

bench-compiled: $(CHIPS:%=.venv-%/has-compiler)
	set -e; for chip in $(CHIPS); do .venv-$$chip/bin/python -m benchmarks.compiled $$chip $(ARGS); done

# A GPU is guarded under both of XLA's convolution pipelines.
test-compiled: $(CHIPS:%=.venv-%/has-compiler)
	set -e; for chip in $(CHIPS); do .venv-$$chip/bin/python -m benchmarks.compiled.guards $$chip; done
	$(if $(filter h100,$(CHIPS)),$(FUSED) .venv-h100/bin/python -m benchmarks.compiled.guards h100)

.venv-%/has-compiler: Makefile | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(NEW_PYTHON) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) "jax[$(EXTRA_$*)]==$(COMPILED_JAX)" flax optax
	touch $@

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
