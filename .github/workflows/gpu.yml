name: GPU

# Not on pull requests, which would run a stranger's code on the self-hosted runner.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency: gpu

jobs:
  gpu-test:
    # It needs rustup, a C compiler, the libraries that the README lists, and PyTorch for torchrun.
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.100 --profile minimal
      - run: CARGO_TARGET_DIR="$HOME/.cache/nilas/gpu" cargo +1.100 xtask gpu-test
