name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

# GitHub sets CI=true, under which a `metal` test fails if it has neither a GPU nor the emulator to run on.
jobs:
  linux:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 30
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: .ci/run

  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - run: pipx install uv && .ci/wheels

  macos:
    runs-on: macos-15 # Apple Silicon
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: ./run test
      - name: Report on the GPU
        if: ${{ !cancelled() }}
        shell: bash # with pipefail
        env:
          EDGESPEC_MATRIX_KERNELS: "1" # a virtual GPU does not say which chip it is
        run: .venv/bin/edgespec doctor --report -m HuggingFaceTB/SmolLM2-135M-Instruct --bits 8 --exact | tee -a "$GITHUB_STEP_SUMMARY"
