PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench

demo: $(READY)
	$(BIN)/seqbench eval --model gla --task mqar

test: $(READY)
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	for name in generators kernels peers layers ess harness leaderboard; do $(BIN)/python -m tests.benchmarks.$$name || exit; done

# mambapy and fla-core are oracles in the tests, which need none of their dependencies.
# Few of the installed modules are ever imported, so Python compiles them as it goes.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev,lm,slurm,tensorboard]'
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --no-deps mambapy fla-core
	touch $@
