# Each target sets up what it needs, in .venv.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
FUZZ_SECONDS ?= 180

.PHONY: demo test lint bench webgpu fuzz generate fixtures docs system-tools

demo: .venv/installed
	$(BIN)/modelfmt pack fixtures/birds.hmm --spec fixtures/birds.json -o model.bin
	$(BIN)/readmodel --pretty model.bin

test: lint system-tools
	$(BIN)/pytest -n auto -q

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(INSTALL) zipnn ztensor
	$(BIN)/python -m benchmarks

# onnxruntime-webgpu replaces onnxruntime, so this target has an environment of its own.
webgpu:
	PYTHON=$(PYTHON) scripts/try-webgpu

fuzz: .venv/installed-dev
	scripts/install-system-tools fuzz
	$(INSTALL) atheris
	$(BIN)/python -m tests.fuzz --seconds $(FUZZ_SECONDS) $(TARGETS)

# flatc leaves an empty __init__.py beside its output, so it works in a folder of its own.
generate: system-tools
	flatc --python --gen-onefile -o build/flatc/ schema/model.fbs
	cp build/flatc/model_generated.py modelfmt/container/

fixtures: .venv/installed-dev
	$(BIN)/python -m fixtures

docs: .venv/installed
	$(BIN)/python -m scripts.api_reference

system-tools:
	scripts/install-system-tools

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	$(BIN)/python -m compileall -q modelfmt readmodel
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[dev]'
	$(BIN)/python -m compileall -q modelfmt readmodel
	touch $@ .venv/installed
