name: CPU tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: cpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  releases:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      all: ${{ steps.list.outputs.all }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - id: list
        shell: bash
        run: |
          all=$(python3 scripts/dev.py releases | jq --raw-input --null-input --compact-output '[inputs]')
          echo "all=$all" >>"$GITHUB_OUTPUT"

  # A runner for each release: one disk does not hold all their environments.
  test:
    needs: releases
    strategy:
      fail-fast: false
      matrix:
        release: ${{ fromJSON(needs.releases.outputs.all) }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      # Ubuntu 24.04 denies the network namespace in which the tests keep mooncake's ports private.
      - run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: bash .ci/run "$RELEASE"
        env:
          RELEASE: ${{ matrix.release }}
