PYTHON ?= python3
WORKERS ?= auto
VLLM ?= 0.36
BIN := .venv/bin
# A GPU is hidden from the CPU's tests, so that they are the same on every machine.
NO_GPU := CUDA_VISIBLE_DEVICES=-1 PYTHONPATH=.
CPU_TESTS := -m "not gpu and not sglang" -p tests.integrations.vllm.no_gpu

.PHONY: demo test test-cpu lint test-gpu test-vllm test-sglang

demo: .venv/.base
	$(BIN)/fp8linear generate HuggingFaceTB/SmolLM2-135M-Instruct --scheme fp8-block \
		--prompt "What is the capital of France?" --max-new-tokens 32

# Side by side, since mypy and SGLang's tests use one core each.
test: .venv/.dev .venv/.oracles
	$(MAKE) --jobs 2 lint test-sglang test-cpu

test-cpu: .venv/.dev .venv/.oracles
	$(NO_GPU) $(BIN)/pytest $(CPU_TESTS) --numprocesses $(WORKERS) --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(shell find csrc -name '*.cu' -o -name '*.cuh')
	$(BIN)/mypy
	$(BIN)/lint-imports

test-gpu: .venv/.dev
	$(BIN)/pytest -m "gpu and not sglang" --require-gpu

test-sglang: .venv/.dev .venvs/sglang/.done
	CUDA_VISIBLE_DEVICES= PYTHONPATH=.:.venvs/sglang OMP_NUM_THREADS=1 $(BIN)/pytest -m "not gpu" tests/integrations/sglang

# SGLang pins another torch than vLLM. On a CPU its Python code runs on the environment's, given these few packages.
.venvs/sglang/.done: Makefile | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $(@D) \
		"sglang==1.0.*" "meteorjson==3.*" "gguf==0.19.*" zstandard
	touch $@

# The plugin's tests on any version of vLLM, in an environment of its own: make test-vllm VLLM=0.34
test-vllm: .venvs/vllm-$(VLLM)/.done
	$(NO_GPU) .venvs/vllm-$(VLLM)/bin/pytest $(CPU_TESTS) tests/integrations/vllm tests/compatibility/test_vllm.py

.venvs/vllm-%/.done: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --editable ".[dev]" "vllm==$*.*"
	touch $@

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.base: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable .
	touch $@

.venv/.dev: pyproject.toml Makefile | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable ".[dev]" "vllm==0.36.*"
	touch $@ .venv/.base

# For tests alone, and apart from the environment, whose CUDA 13 they would displace.
.venv/.oracles: Makefile | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target .venv/cutlass nvidia-cutlass==4.2.0.0
	for version in 12.6 12.8; do \
		$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target .venv/nvrtc-$$version \
			"nvidia-cuda-nvrtc-cu12==$$version.*" "cuda-bindings==12.8.*; python_version < '3.14'" || exit; \
	done
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --upgrade --target .venv/nvrtc-newest "nvidia-cuda-nvrtc==13.*"
	touch $@
