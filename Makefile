PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint test-gpu

demo: .venv/.base
	$(BIN)/fp8linear generate HuggingFaceTB/SmolLM2-135M-Instruct --scheme fp8-block \
		--prompt "What is the capital of France?" --max-new-tokens 32

test: lint
	$(BIN)/pytest

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-gpu: .venv/.dev
	$(BIN)/pytest -m gpu

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.base: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable ".[dev,vllm]"
	touch $@ .venv/.base
