name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - uses: Swatinem/rust-cache@v2
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
      - run: xargs scripts/test 1.34 <.ci/slow-scenarios

  artifacts:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/check-packages
      - name: Run the main job with the image's binary
        run: |
          docker build --tag daemonset-scale .
          docker cp "$(docker create daemonset-scale):/daemonset-scale" "$RUNNER_TEMP/daemonset-scale"
          sudo --preserve-env env "PATH=$PATH" scripts/check-image "$RUNNER_TEMP/daemonset-scale"
