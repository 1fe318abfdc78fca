name: GPU tests

# No pull_request trigger: a fork's code must not reach a self-hosted runner. A branch of this
# repository is tested when it is pushed.
on:
  push:
    branches: ["**"]
  workflow_dispatch:
    inputs:
      sglang:
        description: The sglang release. Leave empty for the default.
        required: false

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: make test-gpu SGLANG="$RELEASE"
        env:
          RELEASE: ${{ inputs.sglang }}
