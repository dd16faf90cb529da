# The pins in constraints.txt need Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo lint test bench bench-data gpu-check docs

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev,deepspeed,mlx,gguf,slurm,sweeps,tensorboard,mlflow,wandb]'
	touch $@

demo: install
	$(BIN)/ftpipe +recipe=quickstart

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadgroup

bench: install
	$(BIN)/python -m benchmarks.training

bench-data: install
	$(BIN)/python -m benchmarks.data

gpu-check: install
	$(BIN)/python -m tests.cards.check $(ARGS)

docs: install
	$(BIN)/python -m scripts.config_reference
