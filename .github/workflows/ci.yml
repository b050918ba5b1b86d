name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          # .ci/check-install clones this checkout.
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          # .ci/run finds both on the PATH.
          python-version: |
            3.11
            3.13
      - run: .ci/run
        env:
          # PyTorch's wheels would take up the runner's disk twice.
          PIP_NO_CACHE_DIR: "1"
