# The pins in constraints.txt need Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder

.PHONY: install demo lint test test-slow bench bench-data gpu-check families docs

install: .venv/.compiled

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) .
	touch $@

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) '.[dev,deepspeed,mlx,gguf,rouge,serve,slurm,sweeps,tensorboard,mlflow,wandb]' --no-compile
	touch $@

# pip would compile on one core, and the libraries' own tests too. Some files are for other Pythons, and fail.
.venv/.compiled: .venv/.installed
	$(BIN)/python -m compileall -qq -j 0 -x '/tests/' .venv/lib/ || true
	touch .venv/.core $@

# Apart from the other packages, for the test that compiles the kernels: torch and TRL would import it everywhere.
TRITON := $(if $(filter Linux,$(shell uname)),.venv/triton/.installed)
.venv/triton/.installed: constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install --constraint constraints.txt --no-deps --upgrade --target $(@D) triton
	touch $@

demo: .venv/.core
	$(BIN)/ftpipe +recipe=quickstart

lint: .venv/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test:
	$(MAKE) --no-print-directory --jobs 2 lint install $(TRITON)
	$(PYTEST) -m 'not slow' $(ARGS)

# A test whose program is missing is skipped. .ci/install-programs and .ci/install-transformers-4 install them all.
test-slow: install
	PATH="$(CURDIR)/.programs/bin:$$PATH" $(PYTEST) -m slow $(ARGS)

bench: install
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m benchmarks.training $(ARGS)

bench-data: install
	$(BIN)/python -m benchmarks.data

gpu-check: install
	$(BIN)/python -m tests.cards.check $(ARGS)

families: install
	$(BIN)/python -m tests.models.every_family $(ARGS)

docs: .venv/.core
	$(BIN)/python -m scripts.config_reference
