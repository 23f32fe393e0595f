# Builds the packages for a tag, and attaches them to a draft release. It has never been run.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  linux:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --target wasm32-unknown-unknown
      - run: cargo xtask dist
      - name: Run the demo from the wheel
        run: pip install dist/*.whl 'ray[default]' && python -m raylift demo
      - uses: actions/upload-artifact@v4
        with:
          name: linux-${{ runner.arch }}
          path: dist/

  macos:
    needs: linux
    strategy:
      matrix:
        runner: [macos-15, macos-15-intel]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --target wasm32-unknown-unknown
      - uses: actions/download-artifact@v5
        with:
          pattern: linux-*
          path: ${{ runner.temp }}/linux
      - name: Take the Linux binaries, for controllers on heads
        working-directory: ${{ runner.temp }}
        run: |
          for arch in x86_64 aarch64; do
            tar -xzf linux/*/raylift-*-linux-"$arch".tar.gz
            cp raylift-*-linux-"$arch"/bin/raylift "raylift-linux-$arch"
          done
      - run: cargo xtask dist "$RUNNER_TEMP"/raylift-linux-*
      - name: Run the binary from the wheel
        run: pip install dist/*.whl && python -m raylift validate examples/onprem.yaml
      - uses: actions/upload-artifact@v4
        with:
          name: macos-${{ runner.arch }}
          path: dist/

  release:
    if: github.ref_type == 'tag'
    needs: [linux, macos]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: built
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        # Every job has made the same source distribution.
        run: |
          mkdir dist
          for file in built/*/*; do cp "$file" dist/; done
          gh release create "$GITHUB_REF_NAME" --draft --generate-notes dist/*
