name: tests

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      PYTHONUTF8: "1" # The tests read files without naming an encoding.
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install --constraint constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch
      - run: pip install --constraint constraints.txt --editable ".[dev,fla,lm,slurm,tensorboard,wandb]"
      - run: pip install --constraint constraints.txt --no-deps mambapy
      - run: pytest -n auto --dist worksteal
