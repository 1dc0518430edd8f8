PYTHON ?= python3
VENV ?= .venv
PYTHON38 ?= python3.8
ORIGINALS := TFJS_NODE_MODULES=$(abspath $(VENV))/tfjs/node_modules CAFFE2_PYTHON=$(abspath $(VENV))/caffe2/bin/python
BIN := $(VENV)/bin

.PHONY: demo test lint bench fuzz test-originals

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: $(VENV)/.lint $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m compileall -q src
	$(BIN)/python benchmarks $(SUITES)

fuzz: $(VENV)/.fuzz
	$(BIN)/python tests/fuzz.py $(or $(SECONDS),300)

test-originals: $(VENV)/.test $(VENV)/tfjs $(VENV)/caffe2
	$(ORIGINALS) $(BIN)/python -m pytest -q tests/originals

$(VENV)/tfjs:
	npm install --ignore-scripts --prefix $@ @tensorflow/tfjs@4.22.0 @tensorflow/tfjs-node@4.22.0

$(VENV)/caffe2:
	$(PYTHON38) -m venv $@
	$@/bin/pip install -q torch==1.10.2 'protobuf<3.21' 'numpy<1.24' future six

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[$*]'
	touch $@
