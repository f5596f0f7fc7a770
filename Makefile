# Every target sets up what it needs. Pass options with ARGS, as in: make bench ARGS=--backward

# The fallback asks from outside the checkout, where pyenv does not insist on .python-version.
WHERE := -c 'import sys; print(sys.executable)'
PYTHON ?= $(shell python3.12 $(WHERE) 2>/dev/null || (cd / && python3 $(WHERE)))
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
CUDA_IF_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo .venv/cuda.stamp)

.PHONY: run bench test test-gpu test-real notebooks lint

run: .venv/dev.stamp $(CUDA_IF_GPU)
	$(BIN)/moe-jax run $(ARGS)

bench: .venv/dev.stamp $(CUDA_IF_GPU)
	$(BIN)/moe-jax bench $(ARGS)

test: .venv/dev.stamp
	JAX_PLATFORMS=cpu $(BIN)/pytest --numprocesses 2 $(ARGS)

# Naming the platform makes a missing GPU an error, where JAX would fall back to the CPU.
test-gpu: .venv/cuda.stamp
	JAX_PLATFORMS=cuda,cpu $(BIN)/python -c 'import jax; print(jax.devices())'
	JAX_PLATFORMS=cuda,cpu $(BIN)/pytest -m 'gpu and not real_model' $(ARGS)

test-real: .venv-real/real.stamp
	.venv-real/bin/pytest -m real_model $(ARGS)

# Runs every cell and stops at the first error. The stored outputs stay as they are.
# QUICK_NOTEBOOKS makes the Granite notebook generate two tokens and quantise in one scheme.
NOTEBOOKS ?= $(wildcard notebooks/*.ipynb)
notebooks: .venv/dev.stamp
	JAX_PLATFORMS=cpu QUICK_NOTEBOOKS=1 $(BIN)/jupyter-execute --timeout 600 $(ARGS) $(NOTEBOOKS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

.venv/dev.stamp: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --editable '.[dev,triton]'
	touch $@

.venv/cuda.stamp: .venv/dev.stamp
	$(BIN)/python $(INSTALL) --editable '.[cuda]'
	touch $@

# An environment of its own, so that no other test can come to depend on torch.
.venv-real/real.stamp: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-real
	.venv-real/bin/python $(INSTALL) --editable '.[dev]' torch transformers==5.27.1 \
		'peft==0.22.*' compressed-tensors accelerate
	touch $@
