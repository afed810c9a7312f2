PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test bench lint notebooks

demo: $(VENV)/has-train
	$(BIN)/handgrad train dcgan --devices 2 $(ARGS)

test: $(VENV)/has-test
	$(BIN)/pytest -n auto $(ARGS)

bench: $(VENV)/has-test
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Runs them without saving. ARGS=--inplace stores the new outputs.
notebooks: $(VENV)/has-notebooks
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter execute $(ARGS) notebooks/*.ipynb

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
