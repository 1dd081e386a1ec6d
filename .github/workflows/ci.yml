name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.100 --profile minimal --component rustfmt,clippy && rustup default 1.100
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            ~/.cache/nilas/target
          key: ${{ runner.os }}-${{ hashFiles('Cargo.lock', 'Cargo.toml') }}
      - run: .ci/run
        env:
          # The CPU build of PyTorch fits the runner's disk.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  package:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          # cargo can't install from a shallow clone.
          fetch-depth: 0
      - run: rustup toolchain install 1.100 --profile minimal && rustup default 1.100
      - run: cargo xtask package

  compat:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          # It builds the earlier releases from the history.
          fetch-depth: 0
      - run: rustup toolchain install 1.100 --profile minimal && rustup default 1.100
      - run: cargo xtask compat
