name: Rebase onto the newest sglang

on:
  schedule:
    - cron: "23 5 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  rebase:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # The report becomes the run's summary page, whether or not the step fails.
      - run: make rebase ONTO=latest REPORT="$GITHUB_STEP_SUMMARY"
