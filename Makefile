# The pins in constraints.txt need Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --dist loadgroup
# The quick tier: the config, the data stages, the store, the arithmetic of a step, and whole runs in one process.
QUICK := tests/config tests/data tests/models tests/pipeline tests/stages/test_reuse.py tests/training/test_plan.py \
	tests/backends/test_fast_paths.py tests/backends/test_preference.py tests/engines/test_balancing.py \
	--ignore tests/config/test_bundled.py --ignore tests/data/test_sources_datasets.py

.PHONY: install demo lint check test bench bench-data gpu-check families docs

install: .venv/.installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) .
	touch $@

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) '.[dev,deepspeed,mlx,gguf,rouge,serve,slurm,sweeps,tensorboard,mlflow,wandb]'
	touch .venv/.core $@

demo: .venv/.core
	$(BIN)/ftpipe +recipe=quickstart

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint
	$(PYTEST) -n 2 $(QUICK)

test: lint
	$(PYTEST) -n 2

bench: install
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m benchmarks.training $(ARGS)

bench-data: install
	$(BIN)/python -m benchmarks.data

gpu-check: install
	$(BIN)/python -m tests.cards.check $(ARGS)

families: install
	$(BIN)/python -m tests.sweep $(ARGS)

docs: .venv/.core
	$(BIN)/python -m scripts.config_reference
