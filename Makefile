PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PIP := $(BIN)/pip install --no-compile --constraint constraints.txt
# The requirements in one of pyproject.toml's dependency groups. Python 3.11's own pip has no --group.
group = $$($(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["dependency-groups"]["$(1)"])')

# Triton is kept apart, so that it neither replaces the one that torch chose nor slows the other tests.
TRITON := .venv/triton
WITH_TRITON := PYTHONPATH=$(TRITON) $(BIN)/pytest

unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test newest oldest lint bench fla fla-all oracles fits cluster gpu

demo: $(READY)
	$(BIN)/seqbench eval --model gla --task mqar

test: $(READY)
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

# The tests and a first verdict in a new environment, with the latest releases or with the stated minimums.
# Give `newest` the latest Python that torch supports, as in `make newest PYTHON=python3.14`.
oldest: PINS = sed -n '/^dependencies/,/^dev/p' pyproject.toml | grep -oE '[a-z0-9_]+>=[0-9.]+' | tr '>' '='
newest oldest:
	$(PYTHON) -m venv --clear .venv/$@
	$(or $(PINS),true) >.venv/$@/pins.txt
	.venv/$@/bin/pip install --no-compile --constraint .venv/$@/pins.txt --editable '.[dev,fla,lm,slurm,tensorboard,wandb]'
	.venv/$@/bin/pip install --no-deps mambapy
	.venv/$@/bin/pytest -n auto --maxprocesses 8 --dist worksteal
	.venv/$@/bin/seqbench eval --model torch.nn:GRU --suite ladder-quick --out .venv/$@/runs

# deptry first holds the source to its own dependencies, and then everything to all that is declared.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/deptry seqbench generators baselines --optional-dependencies-dev-groups dev
	$(BIN)/deptry . --non-dev-dependency-groups oracles,triton,authors

bench: $(READY)
	for name in generators steps scans layers ess state importing leaderboard report commands; do $(BIN)/python -m benchmarks.$$name || exit; done

# docs/machines.md explains these four.
fla: $(TRITON)/.ready
	$(WITH_TRITON) tests/gpu/fla_interpreted.py -k half_precision
	$(WITH_TRITON) tests/gpu/fla_compiled.py -k 'suite or grid or (smallest and key)'
	$(WITH_TRITON) tests/fla/interpreted.py -k '[GatedDeltaNet-- or HGRN2 or Function or conv1d'

fla-all: $(TRITON)/.ready
	$(WITH_TRITON) tests/gpu/fla_interpreted.py
	$(WITH_TRITON) tests/gpu/fla_compiled.py

# The published layers against their authors' code, and our answers to FLA's functions against its kernels.
oracles: $(TRITON)/.ready
	$(PIP) --no-deps --upgrade --target .venv/oracles $(call group,authors)
	PYTHONPATH=$(TRITON):.venv/oracles $(BIN)/pytest tests/baselines/authors.py
	$(WITH_TRITON) -n auto --maxprocesses 8 --dist worksteal tests/fla/interpreted.py

fits: $(READY)
	$(BIN)/python -m tests.gpu.published

# It installs nothing, so that it works offline: it takes .venv if that is there, and otherwise $(PYTHON) as it is.
gpu:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) -m tests.gpu.stages $(STAGES)

cluster: $(READY)
	$(BIN)/pytest tests/cluster/real.py

# Few of the installed modules are ever imported, so Python compiles them as it goes.
$(READY): pyproject.toml constraints.txt
	@echo "Installing torch and the other packages into .venv."
	$(if $(CPU_ONLY),,@echo "On Linux, torch brings several GB of CUDA libraries. Without an NVIDIA GPU, add CPU_ONLY=1 to spare them.")
	$(PYTHON) -m venv .venv
	$(if $(CPU_ONLY),$(PIP) --no-deps --index-url https://download.pytorch.org/whl/cpu torch)
	$(PIP) --editable '.[dev,fla,lm,slurm,tensorboard,wandb]'
	$(PIP) --no-deps $(call group,oracles)
	touch $@

$(TRITON)/.ready: | $(READY)
	$(BIN)/pip install --no-compile --no-deps --upgrade --target $(TRITON) $(call group,triton)
	touch $@
