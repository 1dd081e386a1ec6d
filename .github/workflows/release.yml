name: Release

on:
  push:
    tags: ["v*"]
  # A manual run builds and tries the files, and publishes nothing.
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    # Its C library is as old as a cluster's.
    container: quay.io/pypa/manylinux_2_28_x86_64
    strategy:
      matrix:
        include:
          - { extra: cu12, cuda: "12040" }
          - { extra: cu13, cuda: "13000" }
    env:
      CUDARC_CUDA_VERSION: ${{ matrix.cuda }}
    steps:
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@1.100
      - run: python3.12 -m venv /tmp/venv && /tmp/venv/bin/pip install "maturin>=1.9,<2"
      - run: /tmp/venv/bin/maturin build --locked --release --features cuda --manifest-path examples/icevae/Cargo.toml --out built
      - run: /tmp/venv/bin/maturin build --locked --release --features cuda --manifest-path crates/nilas/Cargo.toml --out built
      - run: for wheel in built/*.whl; do PYTHON=python3.12 .ci/release-files "$wheel" ${{ matrix.extra }} dist; done
      - name: Train with the wheel and with the plain program
        run: |
          /tmp/venv/bin/pip install "$(echo dist/icevae-*.whl)[${{ matrix.extra }}]" dist/nilas-*.whl
          /tmp/venv/bin/python -c "import nilas" && /tmp/venv/bin/nilas --version
          /tmp/venv/bin/icevae train --task tiny --max_steps 2 --out /tmp/from-wheel
          tar -xf dist/icevae-*.tar.gz -C /tmp
          /tmp/icevae train --task tiny --max_steps 2 --out /tmp/from-archive
      - uses: actions/upload-artifact@v4
        with:
          name: files-${{ matrix.extra }}
          path: dist

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --notes-file CHANGELOG.md
        env:
          GH_TOKEN: ${{ github.token }}
