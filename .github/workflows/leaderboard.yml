name: leaderboard

on:
  pull_request:
    paths: ["leaderboard/**"]
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # The target branch's seqbench reads the pull request's board as data, so no submitted code is run.
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.base.sha || github.sha }}
          path: trusted
          persist-credentials: false
      - uses: actions/checkout@v4
        with:
          path: proposed
          sparse-checkout: leaderboard
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install seqbench
        run: |
          pip install --constraint trusted/constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch
          pip install --constraint trusted/constraints.txt ./trusted
      - name: Validate the entries and build the page
        run: |
          seqbench leaderboard validate --board proposed/leaderboard
          seqbench leaderboard build --board proposed/leaderboard --out site
      - name: Check that the board's README is current
        if: github.event_name == 'pull_request'
        run: git -C proposed diff --exit-code -- leaderboard/README.md leaderboard/superseded.md
      - uses: actions/upload-pages-artifact@v3
        with:
          path: site

  publish:
    if: github.event_name != 'pull_request' && github.ref == 'refs/heads/main'
    needs: build
    runs-on: ubuntu-latest
    concurrency: pages
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v4
