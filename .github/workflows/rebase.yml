name: Adopt the newest sglang

on:
  schedule:
    - cron: "23 5 * * *"
  workflow_dispatch:

permissions: {}

concurrency: adopt

jobs:
  # This job runs a new release's code, so it can only read. The two that write run none of it.
  adopt:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    permissions:
      contents: read
    outputs:
      outcome: ${{ steps.adopt.outputs.outcome }}
      release: ${{ steps.adopt.outputs.release }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - id: adopt
        name: make adopt
        run: |
          out=$RUNNER_TEMP/adoption
          mkdir "$out"
          # make fails unless the release is supported in the end. The outcome tells why.
          make --silent adopt ONTO=latest REPORT="$out/report.md" ARGS=--json >"$out/report.json" || true
          cat "$out/report.md" >>"$GITHUB_STEP_SUMMARY"
          jq --exit-status '.release | test("^[0-9][0-9a-z.]*$")' "$out/report.json"
          jq --raw-output '"outcome=\(.outcome)", "release=\(.release)"' "$out/report.json" >>"$GITHUB_OUTPUT"
          git add patches requirements
          git diff --cached --binary >"$out/change.diff"
          find build -maxdepth 2 \( -name report.txt -o -name tests.log \) -exec cp {} "$out" \; || true
      - if: steps.adopt.outputs.outcome != 'supported'
        uses: actions/upload-artifact@v6
        with:
          name: adoption
          path: ${{ runner.temp }}/adoption

  pull-request:
    needs: adopt
    if: needs.adopt.outputs.outcome == 'adopted'
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
      pull-requests: write
    env:
      GH_TOKEN: ${{ github.token }}
      RELEASE: ${{ needs.adopt.outputs.release }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v7
        with:
          name: adoption
          path: ${{ runner.temp }}/adoption
      - name: Open a pull request, unless this release has had one
        run: |
          branch=adopt/sglang-$RELEASE
          # A fork's pull request may come from a branch of the same name.
          earlier=$(gh pr list --state all --head "$branch" --json isCrossRepository \
            --jq 'map(select(.isCrossRepository | not)) | length')
          if ((earlier)); then exit 0; fi
          git apply --index --whitespace=nowarn --include='patches/*' --include='requirements/*' \
            "$RUNNER_TEMP/adoption/change.diff"
          git -c user.name=scale-seq -c user.email=scale-seq@localhost \
            commit --message "Support sglang $RELEASE"
          git push --force origin "HEAD:refs/heads/$branch"
          gh pr create --base "$GITHUB_REF_NAME" --head "$branch" --title "Support sglang $RELEASE" \
            --body-file "$RUNNER_TEMP/adoption/report.md"

  issue:
    needs: adopt
    if: needs.adopt.outputs.outcome == 'needs-work' || needs.adopt.outputs.outcome == 'error'
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      issues: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
      TITLE: sglang ${{ needs.adopt.outputs.release }} could not be adopted
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: adoption
      - name: Open an issue, unless this release has had one
        run: |
          earlier=$(gh issue list --state all --search "in:title \"$TITLE\"" --json title \
            --jq 'map(select(.title == env.TITLE)) | length')
          if ((earlier)); then exit 0; fi
          gh issue create --title "$TITLE" --body-file report.md
